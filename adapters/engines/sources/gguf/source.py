"""A model in GGUF files. Its config, tokenizer, chat template and stop tokens come from their metadata."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationConfig

from ..base import ModelSource
from .architectures import build_hf_config, get_architecture
from .locator import locate_gguf_files
from .ollama import OLLAMA_PREFIX, read_ollama_sampling_params
from .reader import GgufError, GgufFile
from .tokenizer import build_hf_tokenizer, get_stop_token_ids
from .weights import GgufWeights

_SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "top_k": "general.sampling.top_k",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


class GgufSource(ModelSource):
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self._file = GgufFile(locate_gguf_files(name, revision))
        get_architecture(self._file)  # an unsupported architecture is the first error to report

    @property
    def quantized_bits(self) -> float | None:
        bits_per_weight = self._file.get_dominant_bits_per_weight()
        return bits_per_weight if bits_per_weight < 16 else None

    def load_hf_config(self) -> Any:
        with self._translate_metadata_errors():
            return build_hf_config(self._file)

    def load_hf_tokenizer(self) -> Any:
        with self._translate_metadata_errors():
            return build_hf_tokenizer(self._file)

    def load_generation_config(self) -> GenerationConfig:
        metadata = self._file.metadata
        # Rounding undoes the conversion to float32, which turns 0.6 into 0.6000000238.
        values = {name: round(metadata[key], 6) for name, key in _SAMPLING_KEYS.items() if key in metadata}
        if self.name.startswith(OLLAMA_PREFIX):
            values |= read_ollama_sampling_params(self.name)
        if values.keys() - {"repetition_penalty"}:
            values["do_sample"] = True
        config_class: Any = GenerationConfig  # its constructor is untyped
        generation_config: GenerationConfig = config_class(
            eos_token_id=get_stop_token_ids(self._file), **values
        )
        return generation_config

    def open_weights(self, meta_model: Any) -> GgufWeights:
        return GgufWeights(self._file, meta_model)

    def open_stored_weights(self) -> GgufWeights:
        with torch.device("meta"):
            meta_model = self.create_model(trust_remote_code=False)
        return self.open_weights(meta_model)

    @contextmanager
    def _translate_metadata_errors(self) -> Iterator[None]:
        try:
            yield
        except GgufError:
            raise
        except Exception as error:  # the tokenizers package raises plain `Exception`
            raise GgufError(self._file.path, f"its metadata is invalid ({error!r}).") from error
