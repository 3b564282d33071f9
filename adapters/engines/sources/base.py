"""The interfaces of a model source, and of the quantized weights that it may supply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import transformers
from torch import Tensor
from transformers import GenerationConfig


class QuantizedMatrix(ABC):
    """A weight matrix that stays in its stored encoding until a kernel or an embedding lookup reads it."""

    is_high_precision: bool  # whether it is a layer's weight with more bits than most others

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def encoding(self) -> str: ...

    @abstractmethod
    def __getitem__(self, row_indices: Tensor) -> Tensor:
        """Return the float32 rows [*row_indices.shape, in_features]."""

    @abstractmethod
    def split(self, num_rows: int) -> Sequence["QuantizedMatrix"]: ...

    @abstractmethod
    def dequantize_into(self, output: Tensor) -> None:
        """Fill output [out_features, in_features]."""


Weight = Tensor | QuantizedMatrix


class ModelSource(Protocol):
    """Supplies a model in transformers' terms, whatever format it is stored in."""

    name: str

    @property
    def quantized_bits(self) -> float | None:
        """The bits per weight, if the weights are stored as `QuantizedMatrix`."""
        return None

    def load_hf_config(self) -> Any: ...

    def load_hf_tokenizer(self) -> Any: ...

    def load_generation_config(self) -> GenerationConfig: ...

    def create_model(self, trust_remote_code: bool) -> Any:
        """Instantiate the model on the default device, without loading its weights."""
        hf_config = self.load_hf_config()
        return get_auto_class(hf_config).from_config(hf_config, trust_remote_code=trust_remote_code)

    def open_weights(self, meta_model: Any) -> Mapping[str, Weight] | None:
        """Return a lazy state dict for `meta_model`, or None if `from_pretrained` can read the weights."""

    def open_stored_weights(self) -> Mapping[str, Weight]:
        """Return the tensors that distinguish this model from others, without converting or merging any."""


def get_auto_class(hf_config: Any) -> Any:
    is_multimodal = type(hf_config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and type(hf_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
