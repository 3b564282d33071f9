"""A lazy state dict of a transformers model, with its peft layers merged. The model is never modified."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import reduce
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor

_PEFT_MODULE_TYPES = (BaseTunerLayer, AuxiliaryTrainingWrapper)


class MergedWeights(Mapping[str, Tensor]):
    """Maps the state dict keys of `meta_model` to copies of the tensors of `model`."""

    def __init__(self, model: Any, meta_model: Any) -> None:
        self._model = model
        output_embedding = meta_model.get_output_embeddings()
        omitted_names = {
            f"{name}.weight"
            for name, module in meta_model.named_modules()
            if module is output_embedding and has_tied_embeddings(model)
        }
        self._names = dict.fromkeys(name for name in meta_model.state_dict() if name not in omitted_names)

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        tensor: Tensor = reduce(_get_merged_attribute, name.split("."), self._model)
        return tensor.detach().clone()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def has_tied_embeddings(model: Any) -> bool:
    """Return whether both embeddings have one weight after merging. An adapter may change only one."""
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    if any(isinstance(module, _PEFT_MODULE_TYPES) for module in embeddings):
        return False
    return embeddings[0].weight is embeddings[1].weight


def _get_merged_attribute(parent: Any, name: str) -> Any:
    attribute = getattr(parent, name)
    if not isinstance(attribute, _PEFT_MODULE_TYPES):
        return attribute
    # peft merges in place. In 16 bits, the sum would round away much of a small update.
    layer: Any = deepcopy(attribute)
    layer.float()
    should_merge = not layer.disable_adapters
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(should_merge, safe_merge=False, adapter_names=None)
    if should_merge and not layer.merged:
        layer.merge()
    return layer.get_base_layer()
