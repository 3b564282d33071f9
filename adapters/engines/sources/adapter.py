"""A peft adapter, such as LoRA, in a directory or on the hub, together with its base model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel, load_peft_weights
from torch import Tensor
from transformers import GenerationConfig

from ...errors import EngineError, NotFound
from ..options import Options
from .base import ModelSource, get_auto_class
from .checkpoint import CheckpointSource, get_hub_kwargs, translate_load_errors
from .merged_weights import MergedWeights

_WEIGHT_FILENAMES = ("adapter_model.safetensors", "adapter_model.bin")
_ADAPTER_NAME = "default"


class AdapterSource(ModelSource):
    """The base model's config and weights, with the adapter's own tokenizer if it has one."""

    def __init__(self, checkpoint: CheckpointSource, options: Options) -> None:
        self.name = checkpoint.name
        self._checkpoint = checkpoint
        weights_path = next(filter(None, map(checkpoint.find_file, _WEIGHT_FILENAMES)), None)
        if weights_path is None:
            raise NotFound(
                f"The adapter {self.name!r} has no {_WEIGHT_FILENAMES[0]}, or its download failed.",
                param="model",
            )
        self.directory = str(Path(weights_path).parent.absolute())
        self.peft_config = self._load_peft_config()
        self.base_options = replace(options, revision=self.peft_config.revision)
        self.base = CheckpointSource(self.peft_config.base_model_name_or_path or "", self.base_options)
        self._hf_config = self._load_base_config()

    @property
    def tokenizer_source(self) -> CheckpointSource:
        """The adapter if it was saved with a tokenizer, which training may have changed. Else the base."""
        return self._checkpoint if self._checkpoint.find_file("tokenizer_config.json") else self.base

    def load_hf_config(self) -> Any:
        return self._hf_config

    def load_hf_tokenizer(self) -> Any:
        return self.tokenizer_source.load_hf_tokenizer()

    def load_generation_config(self) -> GenerationConfig:
        source = self._checkpoint if self._checkpoint.find_file("generation_config.json") else self.base
        return source.load_generation_config()

    def open_weights(self, meta_model: Any) -> MergedWeights:
        """Return the merged weights. `meta_model` is resized if training added tokens."""
        with translate_load_errors(self.base.name):
            # The weights stay memory-mapped, because `dtype` is that of the files.
            model = get_auto_class(self._hf_config).from_pretrained(
                self.base.name, dtype="auto", **get_hub_kwargs(self.base_options)
            )
        vocab_size = self._read_saved_vocab_size(model)
        if vocab_size not in (None, model.get_input_embeddings().num_embeddings):
            for resized_model in (model, meta_model):
                resized_model.resize_token_embeddings(vocab_size, mean_resizing=False)
        self._apply_adapter(model)
        return MergedWeights(model, meta_model)

    def open_stored_weights(self) -> dict[str, Tensor]:
        return dict(load_peft_weights(self.directory, device="cpu"))

    def _apply_adapter(self, model: Any) -> None:
        try:
            result = PeftModel(model, self.peft_config).load_adapter(
                self.directory, _ADAPTER_NAME, torch_device="cpu"
            )
        except (RuntimeError, ValueError) as error:
            raise self._build_mismatch_error(
                " ".join(str(error).split("\n")[:2]).replace("\t", "")
            ) from error
        # peft only warns about these, and would run the base model unchanged.
        if unmatched_names := [*result.unexpected_keys, *result.missing_keys]:
            raise self._build_mismatch_error(f"{unmatched_names[0]} is in only one of them.")

    def _build_mismatch_error(self, cause: str) -> EngineError:
        return EngineError(
            f"The adapter {self.name!r} does not fit its base model {self.base.name!r}: {cause}",
            param="model",
        )

    def _read_saved_vocab_size(self, model: Any) -> int | None:
        """Return the row count of the input embedding, if it was saved with the adapter."""
        embedding = model.get_input_embeddings()
        prefix = next(
            f"base_model.model.{name}" for name, module in model.named_modules() if module is embedding
        )
        tensors = load_peft_weights(self.directory, device="cpu")
        for suffix in ("weight", "base_layer.weight", "token_adapter.base_layer.weight"):
            if f"{prefix}.{suffix}" in tensors:
                return len(tensors[f"{prefix}.{suffix}"])
        return None

    def _load_peft_config(self) -> Any:
        try:
            peft_config = PeftConfig.from_pretrained(self.directory)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise EngineError(
                f"The adapter_config.json of {self.name!r} is not a valid peft config ({error!r}).",
                param="model",
            ) from error
        if peft_config.is_prompt_learning or peft_config.task_type not in (None, "CAUSAL_LM"):
            raise EngineError(
                f"{self.name!r} is a {type(peft_config).__name__} adapter for {peft_config.task_type}, "
                "which cannot be merged into a causal language model.",
                param="model",
            )
        return peft_config

    def _load_base_config(self) -> Any:
        remedy = f"Set base_model_name_or_path in {os.path.join(self.name, 'adapter_config.json')}"
        try:
            hf_config = self.base.load_hf_config()
        except NotFound as error:
            raise NotFound(
                f"The adapter {self.name!r} needs the base model {self.base.name!r}, which is not a model "
                f"directory and could not be downloaded. {remedy} to its hub id or directory, "
                "and set HF_TOKEN if it is gated.",
                param="model",
            ) from error
        if getattr(hf_config, "quantization_config", None):
            raise EngineError(
                f"The base model {self.base.name!r} is quantized, so the adapter cannot be merged into it. "
                f"{remedy} to the 16-bit model.",
                param="model",
            )
        return hf_config
