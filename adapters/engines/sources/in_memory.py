"""A transformers or peft model that the caller has already loaded."""

import zlib
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from peft import PeftModel
from transformers import GenerationConfig

from ...errors import InvalidRequest, NotFound
from ..options import Options
from .base import ModelSource
from .checkpoint import CheckpointSource
from .merged_weights import MergedWeights, has_tied_embeddings


class InMemorySource(ModelSource):
    """Returns only copies, because the engine modifies its model and the caller may continue training."""

    def __init__(self, model: Any, options: Options) -> None:
        self._model = _unwrap_model(model)
        self._options = options
        _verify_model(self._model)
        # Batch and eval identify the model by its name, so the name must change with the weights.
        label = self._model.name_or_path or type(self._model).__name__
        self.name = f"{label}@{_compute_checksum(self._model):08x}"

    def load_hf_config(self) -> Any:
        hf_config = deepcopy(self._model.config)
        hf_config.tie_word_embeddings = has_tied_embeddings(self._model)
        hf_config._attn_implementation = None  # the caller's may need a GPU
        hf_config.use_cache = True  # training scripts disable it
        return hf_config

    def load_hf_tokenizer(self) -> Any:
        try:
            options = replace(self._options, revision=None)
            return CheckpointSource(self._model.name_or_path, options).load_hf_tokenizer()
        except NotFound as error:
            raise InvalidRequest(
                "Cannot find the model's tokenizer. Pass it: OpenAI(model=model, tokenizer=tokenizer).",
                param="tokenizer",
            ) from error

    def load_generation_config(self) -> GenerationConfig:
        generation_config: GenerationConfig = deepcopy(self._model.generation_config)
        return generation_config

    def create_model(self, trust_remote_code: bool) -> Any:
        return type(self._model)._from_config(self.load_hf_config())

    def open_weights(self, meta_model: Any) -> MergedWeights:
        return MergedWeights(self._model, meta_model)

    def open_stored_weights(self) -> dict[str, torch.Tensor]:
        return dict(self._model.state_dict())


def _unwrap_model(model: Any) -> Any:
    """Return the transformers model inside the wrappers of `torch.compile` and peft. Its adapters remain."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, PeftModel):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InvalidRequest("model has a prompt-learning adapter, which cannot be merged.", param="model")
    return model.get_base_model()


def _verify_model(model: Any) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        problem = "is not a causal language model. Load it with AutoModelForCausalLM"
    elif getattr(model, "hf_quantizer", None):
        problem = "is quantized. Load it in 16 bits, and set `quantize`"
    elif any(parameter.is_meta for parameter in model.parameters()):
        problem = "has offloaded or uninitialized weights on the meta device. Save it, and pass its directory"
    else:
        return
    raise InvalidRequest(f"model, a {type(model).__name__}, {problem}.", param="model")


def _compute_checksum(model: Any) -> int:
    """Return the CRC-32 of all tensors, and of the adapter settings that decide how they are merged."""
    adapter_settings = [
        (module.active_adapters, module.disable_adapters, getattr(module, "scaling", None))
        for module in model.modules()
        if hasattr(module, "base_layer")
    ]
    checksum = zlib.crc32(repr(adapter_settings).encode())
    for tensor in model.state_dict().values():
        checksum = zlib.crc32(tensor.cpu().reshape(-1).view(torch.uint8).numpy(), checksum)
    return checksum
