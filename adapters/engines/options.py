"""The options that the client, the server and every command share."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..errors import InvalidRequest
from .base import Engine

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase

DEFAULT_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
LOADED_MODEL_NAME = "<loaded model>"  # stands for `Options.loaded_model` where a model name is required
DTYPES = ("auto", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Options:
    """Model and engine options, validated on construction. docs/client.md describes each field."""

    model: "str | Path | Module | None" = None
    engine: str | Engine = "local"
    device: str | None = None
    quantize: str | None = None
    max_repairs: int = 2
    speculate: bool = True
    prefix_cache: bool = True
    context_length: int | None = None
    dtype: str = "auto"
    revision: str | None = None
    tokenizer: "str | Path | PreTrainedTokenizerBase | None" = None
    prompts: str | Path | None = None
    chat_template: str | Path | None = None
    tool_format: str | Path | None = None
    trust_remote_code: bool = False
    engine_options: Mapping[str, Any] = field(default_factory=dict)
    engine_api_key: str | None = field(default=None, repr=False)
    draft_model: str | Path | None = None
    profile: str | Path | None = None

    def __post_init__(self) -> None:
        # Accept `torch.float32` as well as "float32".
        object.__setattr__(self, "dtype", str(self.dtype or "auto").removeprefix("torch."))

        if isinstance(self.engine, str) and self.engine not in ("local", "vllm") and not self.is_remote:
            self._reject_option("engine", '"local", "vllm" or the http(s) URL of a vLLM server')
        self._validate_loaded_objects()
        if self.quantize not in (None, "int8", "int4"):
            self._reject_option("quantize", 'None, "int8" or "int4"')
        if self.dtype not in DTYPES:
            self._reject_option("dtype", f"one of {', '.join(DTYPES)}")
        is_draft_model_name = isinstance(self.draft_model, str | Path) and self.draft_model != ""
        if self.draft_model is not None and not is_draft_model_name:
            self._reject_option("draft_model", "a hub id or a path")
        if self.draft_model and not self.speculate:
            self._reject_option("speculate", "True if draft_model is set")
        if self.profile is not None and not (isinstance(self.profile, str | Path) and self.profile):
            self._reject_option("profile", 'the path of a profile, "off" or None')
        if self.max_repairs < 0:
            self._reject_option("max_repairs", "0 or more")
        if self.context_length is not None and self.context_length <= 0:
            self._reject_option("context_length", "above 0")
        if self.prompts and not os.path.isdir(self.prompts):
            self._reject_option("prompts", "a directory of .jinja files")

    @property
    def configured_model(self) -> str | None:
        """The model name from the `model` option or, if that is unset, from `SURECALL_MODEL`."""
        if self.loaded_model is not None:
            return LOADED_MODEL_NAME
        model_name = self.model or os.environ.get("SURECALL_MODEL")
        return os.path.expanduser(str(model_name)) if model_name else None

    @property
    def loaded_model(self) -> Any:
        """The `model` option if it is a model object, or None."""
        return None if isinstance(self.model, str | os.PathLike) else self.model

    @property
    def loaded_tokenizer(self) -> Any:
        """The `tokenizer` option if it is a tokenizer object, or None."""
        return None if isinstance(self.tokenizer, str | os.PathLike) else self.tokenizer

    @property
    def is_remote(self) -> bool:
        """Whether `engine` is the URL of a vLLM server."""
        return isinstance(self.engine, str) and self.engine.startswith(("http://", "https://"))

    def _validate_loaded_objects(self) -> None:
        for name, value, required_attribute in (
            ("model", self.loaded_model, "can_generate"),
            ("tokenizer", self.loaded_tokenizer, "backend_tokenizer"),
        ):
            if value is None:
                continue
            if not hasattr(value, required_attribute):
                raise InvalidRequest(
                    f"{name} must be a name, a path or a transformers {name}, not a {type(value).__name__}.",
                    param=name,
                )
            if self.engine != "local":
                raise InvalidRequest(
                    f'A {name} object needs engine="local". For another engine, pass a directory.', param=name
                )

    def _reject_option(self, name: str, expected: str) -> NoReturn:
        raise InvalidRequest(f"{name} must be {expected}, not {getattr(self, name)!r}.", param=name)
