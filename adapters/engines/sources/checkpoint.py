"""A checkpoint in the `save_pretrained` format, in a directory or on the hub."""

import errno
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils.hub import cached_file

from ...errors import EngineError, NotFound
from ..options import Options
from .base import ModelSource
from .safetensors_weights import SafetensorsWeights

# Failures of this machine, which say nothing about the model's name or files.
_SYSTEM_ERROR_NUMBERS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EMFILE, errno.ENOMEM)


class CheckpointSource(ModelSource):
    def __init__(self, name: str, options: Options) -> None:
        self.name = name
        self._options = options

    def load_hf_config(self) -> Any:
        with translate_load_errors(self.name):
            return AutoConfig.from_pretrained(self.name, **get_hub_kwargs(self._options))

    def load_hf_tokenizer(self) -> Any:
        with translate_load_errors(self.name):
            return AutoTokenizer.from_pretrained(self.name, **get_hub_kwargs(self._options))

    def load_generation_config(self) -> GenerationConfig:
        with suppress(OSError):  # generation_config.json is optional
            return GenerationConfig.from_pretrained(self.name, revision=self._options.revision or "main")
        return GenerationConfig.from_model_config(self.load_hf_config())

    def open_weights(self, meta_model: Any) -> None:
        return None

    def open_stored_weights(self) -> SafetensorsWeights:
        return SafetensorsWeights(self.name, self._options.revision)

    def find_file(self, filename: str) -> str | None:
        """Return the local path of one file, downloading it if necessary, or None if it is unavailable."""
        with suppress(OSError, ValueError):
            return cached_file(self.name, filename, revision=self._options.revision)
        return None


@contextmanager
def translate_load_errors(model_name: str) -> Iterator[None]:
    """Convert the errors that transformers raises for missing or invalid model files to `NotFound`."""
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        if system_error := _find_system_error(error):
            raise EngineError(
                f"Cannot load the model {model_name!r}: {system_error}. Downloads are stored under HF_HOME.",
                param="model",
            ) from error
        if isinstance(error, RuntimeError):
            raise
        cause = str(error).strip().partition("\n")[0]
        if os.path.isdir(model_name):
            hint = "The directory must contain a chat model in the `save_pretrained` format"
        else:
            hint = (
                "It is not a local directory, and downloading it from the Hugging Face hub failed. "
                "Check the spelling and the network, and set HF_TOKEN for a gated model"
            )
        raise NotFound(f"Cannot load the model {model_name!r}. {hint}. ({cause})", param="model") from error


def _find_system_error(error: BaseException) -> str | None:
    """Return the line of the exception chain that reports one of `_SYSTEM_ERROR_NUMBERS`, if any."""
    # Search the text, because the hub's Rust downloader and transformers' wrappers do not keep `errno`.
    lines = "".join(traceback.format_exception(error, limit=0)).splitlines()
    messages = [os.strerror(number) for number in _SYSTEM_ERROR_NUMBERS]
    return next((line for line in lines if any(message in line for message in messages)), None)


def get_hub_kwargs(options: Options) -> dict[str, Any]:
    """Return the keyword arguments for `from_pretrained`."""
    return {"revision": options.revision, "trust_remote_code": options.trust_remote_code}
