"""Loads weights into a model on the meta device, one tensor at a time, and packs them for a kernel."""

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from ..sources.base import QuantizedMatrix, Weight
from .kernels import LinearFunction, LinearKernel, add_top_k_rescoring
from .layer_overhead import reduce_layer_overhead
from .layers import (
    FusedProjections,
    PackedExperts,
    PackedLinear,
    get_linear_shape,
    is_experts,
    restrict_to_output_rows,
)
from .malloc import trim_heap
from .model_structure import ModelStructure
from .quantized_weights import bind_embedding, build_linear, concatenate_rows
from .threads import set_local_thread_count

_T = TypeVar("_T")

_LM_HEAD_CHUNK_ELEMENTS = 2**25  # weights converted at once, which bounds the temporary float32 copy


@dataclass(frozen=True)
class ConversionConfig:
    device: torch.device
    dtype: torch.dtype  # of activations, and of the parameters that no kernel takes
    kernel: LinearKernel
    packs_experts: bool  # otherwise they use transformers' grouped matrix product
    is_quantized: bool = False


class LayerConverter:
    """Turns a meta model into a runnable one. `weights` is keyed by parameter name, and is not modified."""

    def __init__(
        self, model: Any, weights: Mapping[str, Weight], structure: ModelStructure, config: ConversionConfig
    ) -> None:
        self._model = model
        self._weights = weights
        self._structure = structure
        self._config = config
        self._placeholder_weight = torch.empty(0, dtype=config.dtype, device=config.device)
        self._source_names = resolve_source_names(model, weights)
        self._loaded_tensors: dict[str, Tensor] = {}  # keyed by source name, so that tied weights stay shared

    def convert_model(self) -> None:
        model = self._model
        for name in self._structure.unused_modules:
            model.set_submodule(name, nn.Module())
        initialize_buffers(model, self._config.device, self._config.dtype)
        experts = {name: module for name, module in model.named_modules() if is_experts(module)}
        if not self._config.packs_experts:
            experts = {}
        groups = self._structure.linear_groups
        packed_names = {f"{name}.{kind}" for group in groups for name in group for kind in ("weight", "bias")}
        for name, module in experts.items():
            packed_names.update(f"{name}.{key}" for key in PackedExperts.get_parameter_names(module))
        for name, meta_tensor in model.state_dict(keep_vars=True).items():
            if name not in packed_names and isinstance(meta_tensor, Tensor):
                self._load_tensor(name, meta_tensor)

        lm_head = model.get_output_embeddings()
        tasks = [partial(self._convert_experts, name, module) for name, module in experts.items()]
        for group in groups:
            if model.get_submodule(group[0]) is lm_head and len(group) == 1:
                self._convert_lm_head(group[0])
            else:
                tasks.append(partial(self._convert_linears, group))
        _run_conversions(tasks)
        model.eval()
        if self._structure.has_reducible_overhead and self._config.device.type == "cpu":
            reduce_layer_overhead(model)

    def _read_tensor(self, name: str) -> Tensor:
        return concatenate_rows([self._read_weight(name)], self._config.device)

    def _read_weight(self, name: str) -> Weight:
        source_name = self._source_names[name]
        if self._config.device.type != "cpu" and source_name in self._loaded_tensors:
            return self._loaded_tensors[source_name]
        weight = self._weights[source_name]
        return weight.detach().to(self._config.device) if isinstance(weight, Tensor) else weight

    def _load_tensor(self, name: str, meta_tensor: Tensor) -> None:
        module_name, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(module_name)
        weight = self._read_weight(name)
        is_cpu = self._config.device.type == "cpu"
        is_indexed = is_cpu and module_name in self._structure.indexed_embeddings
        if is_indexed and isinstance(weight, QuantizedMatrix):
            bind_embedding(module, weight)
            return
        tensor = concatenate_rows([weight], self._config.device)
        if is_indexed and type(module) is nn.Embedding:
            # The weight stays memory-mapped, so only the rows in use are resident.
            dtype = self._config.dtype
            module.register_forward_hook(lambda module, args, output: output.to(dtype))
        elif tensor.is_floating_point():
            tensor = tensor.to(self._select_dtype(name))
        self._loaded_tensors[self._source_names[name]] = tensor
        is_parameter = isinstance(meta_tensor, nn.Parameter)
        setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)

    def _select_dtype(self, name: str) -> torch.dtype:
        """Apply the rule of `from_pretrained` for the parameters that a model needs in float32."""
        patterns = list(self._model._keep_in_fp32_modules_strict or ())
        if self._config.dtype == torch.float16:
            patterns += self._model._keep_in_fp32_modules or ()
        return torch.float32 if any(re.search(pattern, name) for pattern in patterns) else self._config.dtype

    def _read_linear(self, name: str) -> tuple[Weight, Tensor | None]:
        """Return weight [out_features, in_features] and bias [out_features]."""
        module = self._model.get_submodule(name)
        bias = None if module.bias is None else self._read_tensor(f"{name}.bias")
        if isinstance(module, Conv1D):
            return self._read_tensor(f"{name}.weight").T.contiguous(), bias
        return self._read_weight(f"{name}.weight"), bias

    def _convert_linears(self, names: Sequence[str]) -> None:
        """Replace sibling linear layers by one whose output concatenates theirs."""
        weights, biases = zip(*map(self._read_linear, names), strict=True)
        sizes = [get_linear_shape(self._model.get_submodule(name))[0] for name in names]
        fused_bias = None
        if any(bias is not None for bias in biases):
            parts = zip(sizes, biases, strict=True)
            fused_bias = torch.cat(
                [self._placeholder_weight.new_zeros(n) if b is None else b for n, b in parts]
            )
        function = build_linear(weights, fused_bias, self._config.kernel, self._config.device)
        if self._structure.final_linears.issuperset(names):
            function = restrict_to_output_rows(function)
        functions = [function]
        if len(names) > 1:
            fused = FusedProjections(function, sizes)
            functions = [fused.compute_first_output, *[fused.take_next_output] * (len(names) - 1)]
        for name, function in zip(names, functions, strict=True):
            self._model.set_submodule(name, PackedLinear(function, self._placeholder_weight))

    def _convert_lm_head(self, name: str) -> None:
        weight, bias = self._read_linear(name)  # [vocab_size, hidden_size]
        if self._config.device.type == "cpu" and bias is None:
            function = _build_chunked_linear(self._config.kernel, weight)
            if self._config.is_quantized:
                # A second read is a second memory mapping, whose pages are not resident.
                source_name = self._source_names[f"{name}.weight"]
                exact_weight: Weight | None = self._loaded_tensors.get(source_name)
                if exact_weight is None:
                    exact_weight = self._read_weight(f"{name}.weight")
                function = add_top_k_rescoring(function, exact_weight)
        else:
            function = build_linear([weight], bias, self._config.kernel, self._config.device)
        self._model.set_submodule(name, PackedLinear(function, self._placeholder_weight))

    def _convert_experts(self, name: str, experts: nn.Module) -> None:
        keys = PackedExperts.get_parameter_names(experts)
        tensors = {key: self._read_tensor(f"{name}.{key}") for key in keys}
        experts.forward = PackedExperts(experts, tensors, self._config.kernel)
        for key in keys:
            setattr(experts, key, nn.Parameter(self._placeholder_weight, requires_grad=False))


def resolve_source_names(meta_model: Any, weights: Mapping[str, Weight]) -> dict[str, str]:
    """Map each tensor of the model that `weights` provides to its name there. Tied tensors share a name."""
    tensors = meta_model.state_dict(keep_vars=True)
    tied_names = {id(tensor): name for name, tensor in reversed(tensors.items()) if name in weights}
    return {
        name: name if name in weights else tied_names[id(tensor)]
        for name, tensor in tensors.items()
        if id(tensor) in tied_names
    }


def initialize_buffers(meta_model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Compute the buffers that checkpoints omit, such as RoPE frequencies, as `from_pretrained` does."""
    for module in meta_model.modules():
        buffer_names = module._non_persistent_buffers_set
        # Skips the slow initialization of meta parameters. A parent may initialize a child's buffers.
        module._is_hf_initialized = not any(child._non_persistent_buffers_set for child in module.modules())
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if name in buffer_names:
                keeps_dtype = not buffer.is_floating_point() or buffer.dtype == torch.float32
                setattr(
                    module,
                    name,
                    torch.zeros_like(buffer, device=device, dtype=None if keeps_dtype else dtype),
                )
    meta_model.initialize_weights()


def _run_conversions(tasks: Sequence[Callable[[], _T]]) -> list[_T]:
    """Run weight conversions in parallel, because one conversion's operations are too small to divide."""
    pool = ThreadPoolExecutor(
        min(torch.get_num_threads(), 4), initializer=set_local_thread_count, initargs=(1,)
    )
    try:
        results = pool.map(lambda task: task(), tasks)
        return list(
            logging.tqdm(
                results, total=len(tasks), desc="Loading weights", leave=False, disable=None, delay=1
            )
        )
    finally:
        pool.shutdown(cancel_futures=True)
        trim_heap()


def _build_chunked_linear(kernel: LinearKernel, weight: Weight) -> LinearFunction:
    """Build a linear layer from weight [out_features, in_features], in chunks of a multiple of 64 rows."""
    rows_per_chunk = _LM_HEAD_CHUNK_ELEMENTS // weight.shape[1] // 64 * 64
    chunks = weight.split(rows_per_chunk)
    cpu = torch.device("cpu")
    linears = _run_conversions([partial(build_linear, [chunk], None, kernel, cpu) for chunk in chunks])
    return lambda x: torch.cat([linear(x) for linear in linears], -1)
