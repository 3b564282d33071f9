"""Maps each parameter of a transformers model to its GGUF tensors, and undoes llama.cpp's changes to them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gguf
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.gguf.utils import get_gguf_conversion_mapping

from .architectures import ROPE_TENSOR_NAMES, Architecture, get_architecture
from .reader import GgufFile

# Parameters of expert layers, which gguf's table knows only under their names in checkpoint files.
_EXPERT_PARAMETER_PATTERN = re.compile(
    r"model\.layers\.(?P<layer>\d+)\.mlp\.(?P<name>experts\.\w+|gate\.weight)"
)
_EXPERT_TENSOR_NAMES = {
    "experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    "experts.down_proj": ("ffn_down_exps",),
    "gate.weight": ("ffn_gate_inp",),
}


@dataclass(frozen=True)
class ParameterLayout:
    """How one parameter is stored."""

    tensor_names: tuple[str, ...]  # several only for stacked experts, whose rows are concatenated
    # No quantization block spans two rows, so this may be applied to the encoded bytes.
    reorder_rows: Callable[[Tensor], Tensor] = lambda rows: rows
    convert_values: Callable[[Tensor], Tensor] | None = None  # applies to float32 values


def build_layouts(file: GgufFile, meta_model: Any) -> dict[str, ParameterLayout]:
    """Return the layout of each parameter, except for a tied output embedding."""
    parameter_names = [name for name, _ in meta_model.named_parameters()]
    architecture = get_architecture(file)
    if architecture is None:
        layouts = _build_transformers_layouts(file, meta_model.config)
        return {name: layouts.get(name, ParameterLayout((name,))) for name in parameter_names}
    architecture_ids = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    layer_count = meta_model.config.num_hidden_layers
    name_map = gguf.get_tensor_name_map(architecture_ids[file.architecture], layer_count)
    head_dim = meta_model.config.head_dim
    return {name: _build_layout(name, name_map, architecture, head_dim) for name in parameter_names}


def list_model_tensors(file: GgufFile) -> set[str]:
    """Return the names of the tensors that must become parameters."""
    # The last layers may predict further tokens for llama.cpp's speculative decoding.
    layer_count = file.get_hyperparameter("block_count")
    first_draft_layer = layer_count - file.get_hyperparameter("nextn_predict_layers", 0)
    draft_prefixes = tuple(f"blk.{index}." for index in range(first_draft_layer, layer_count))
    return {
        name for name in file.tensors if name not in ROPE_TENSOR_NAMES and not name.startswith(draft_prefixes)
    }


def _build_layout(
    parameter_name: str, name_map: gguf.TensorNameMap, architecture: Architecture, head_dim: int
) -> ParameterLayout:
    if match := _EXPERT_PARAMETER_PATTERN.fullmatch(parameter_name):
        names = _EXPERT_TENSOR_NAMES[match["name"]]
        return ParameterLayout(tuple(f"blk.{match['layer']}.{name}.weight" for name in names))
    name = name_map.get_name(parameter_name, try_suffixes=(".weight", ".bias")) or parameter_name
    if architecture.interleaves_rope_rows and (".attn_q." in name or ".attn_k." in name):
        return ParameterLayout((name,), reorder_rows=partial(_deinterleave_rows, head_dim=head_dim))
    if name.endswith("norm.weight"):
        return ParameterLayout(
            (name,), convert_values=lambda weight: weight - architecture.norm_weight_offset
        )
    return ParameterLayout((name,))


def _deinterleave_rows(data: Tensor, head_dim: int) -> Tensor:
    """Reorder each head's rows from llama.cpp's RoPE pairs (0, 1), (2, 3) to transformers' two halves."""
    pairs = data.view(len(data) // head_dim, head_dim // 2, 2, -1)
    return pairs.transpose(1, 2).reshape(data.shape)


def _build_transformers_layouts(file: GgufFile, hf_config: Any) -> dict[str, ParameterLayout]:
    transforms = get_gguf_conversion_mapping(file.architecture, hf_config)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    operations_by_pattern = {
        pattern: converter.operations for converter in converters for pattern in converter.source_patterns
    }
    layouts: dict[str, ParameterLayout] = {}
    for tensor_name in sorted(file.tensors):  # an expert's gate precedes its up projection
        name, pattern = rename_source_key(tensor_name, renamings, converters)
        if name in layouts:
            layouts[name] = ParameterLayout((*layouts[name].tensor_names, tensor_name))
            continue
        layouts[name] = ParameterLayout((tensor_name,))
        if pattern is not None:
            convert_values = partial(_apply_operations, operations_by_pattern[pattern])
            layouts[name] = replace(layouts[name], convert_values=convert_values)
    return layouts


def _apply_operations(operations: Sequence[Any], tensor: Tensor) -> Tensor:
    for operation in operations:
        tensor = operation.convert({"weight": tensor}, ["weight"], ["weight"])["weight"]
    return tensor
