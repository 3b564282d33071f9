"""Traces one forward pass of a model, to learn which of its modules can be replaced, fused or batched."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from .attention import set_attention_implementation
from .kv_cache import AttentionLayerSpec, AttentionWindow, iter_tensors
from .layers import get_linear_shape, is_experts, is_linear
from .recurrent import MixerSpec, is_recurrent_mixer

_TRACING_IMPLEMENTATION = "surecall_tracing"
_TRACED_TOKEN_IDS = [[3, 4, 5, 6, 7]]
_thread_state = threading.local()


@dataclass(frozen=True)
class ModelStructure:
    """What a forward pass showed about a model. Modules are identified by their qualified names."""

    attention_layers: tuple[AttentionLayerSpec, ...] = ()  # in call order
    has_custom_mask: bool = False  # attention depends on more than causality and an `AttentionWindow`
    mixers: tuple[MixerSpec, ...] = ()  # the recurrent layers
    # A recurrent layer discards its state if it is given several tokens, as Mamba-1 does.
    resumes_with_one_token: bool = False
    linear_groups: tuple[tuple[str, ...], ...] = ()  # the replaceable linear layers; a group shares its input
    final_linears: frozenset[str] = frozenset()  # called once, for all tokens, after the last attention layer
    indexed_embeddings: frozenset[str] = frozenset()  # their weights are only indexed, so they need no cast
    unused_modules: tuple[str, ...] = ()  # such as a vision tower
    has_reducible_overhead: bool = False  # `reduce_layer_overhead` applies
    num_layer_parameters: int = 1
    num_lm_head_parameters: int = 0


@dataclass
class _Call:
    name: str
    input: Tensor
    output: Any = None


@dataclass
class _Trace:
    linear_calls: list[_Call] = field(default_factory=list)
    mixer_calls: list[_Call] = field(default_factory=list)
    attention_layers: list[AttentionLayerSpec] = field(default_factory=list)
    has_custom_mask: bool = False
    num_calls_before_last_layer: int = 0  # the linear calls up to the last attention or mixer call


class _WeightReadRecorder(TorchFunctionMode):
    """Records which weights the model reads directly instead of calling their modules."""

    def __init__(self, module_names: Mapping[int, str]) -> None:
        super().__init__()
        self.read_modules: set[str] = set()
        self._module_names = module_names  # keyed by the id of the module's weight

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_attribute_access = getattr(func, "__name__", "") == "__get__"
        reads_only_metadata = is_attribute_access and not isinstance(result, Tensor)  # `.shape`, but not `.T`
        if func is not functional.embedding and not reads_only_metadata:
            weight_ids = self._module_names.keys() & map(id, iter_tensors([args, kwargs]))
            self.read_modules.update(self._module_names[weight_id] for weight_id in weight_ids)
        return result


def trace_model_structure(model: Any) -> ModelStructure:
    """Trace `model`, whose weights must be untied. It is left with hooks, so the caller must discard it."""
    trace = _thread_state.trace = _Trace()
    modules = dict(model.named_modules())
    linears = {name: module for name, module in modules.items() if is_linear(module)}
    embeddings = {name: module for name, module in modules.items() if isinstance(module, nn.Embedding)}
    for name, module in modules.items():
        if name in linears or is_recurrent_mixer(module):
            module.register_forward_hook(_make_call_recorder(trace, name), with_kwargs=True)
    set_attention_implementation(model, _TRACING_IMPLEMENTATION)
    recorder = _WeightReadRecorder(
        {id(module.weight): name for name, module in (linears | embeddings).items()}
    )
    with recorder:
        model(input_ids=torch.tensor(_TRACED_TOKEN_IDS, device=model.device), use_cache=False)
    del _thread_state.trace

    call_counts = Counter(call.name for call in trace.linear_calls)
    unused_modules = tuple(
        name
        for name, module in modules.items()
        if name and isinstance(module, PreTrainedModel)
        if not any(called_name.startswith(f"{name}.") for called_name in call_counts)
    )
    unused_prefixes = tuple(f"{name}." for name in unused_modules)
    # A router, which has one output per expert, is not replaced: a rounding error selects another expert.
    expert_counts = {len(module.down_proj) for module in modules.values() if is_experts(module)}
    replaceable_names = [
        name
        for name, module in linears.items()
        if name not in recorder.read_modules and not name.startswith(unused_prefixes)
        if get_linear_shape(module)[0] not in expert_counts
    ]
    single_calls = [call for call in trace.linear_calls if call_counts[call.name] == 1]
    final_calls = trace.linear_calls[trace.num_calls_before_last_layer :]
    num_lm_head_parameters = sum(parameter.numel() for parameter in _get_lm_head_parameters(model))
    return ModelStructure(
        attention_layers=tuple(trace.attention_layers),
        has_custom_mask=trace.has_custom_mask,
        mixers=tuple(_describe_mixer(call, single_calls) for call in trace.mixer_calls),
        linear_groups=_group_siblings(replaceable_names, single_calls),
        final_linears=frozenset(
            call.name
            for call in final_calls
            if call_counts[call.name] == 1 and _has_row_per_token(call.input)
        ),
        indexed_embeddings=frozenset(embeddings.keys() - recorder.read_modules),
        unused_modules=unused_modules,
        has_reducible_overhead=True,
        num_layer_parameters=max(model.num_parameters(exclude_embeddings=True) - num_lm_head_parameters, 1),
        num_lm_head_parameters=num_lm_head_parameters,
    )


def _get_lm_head_parameters(model: Any) -> list[Tensor]:
    lm_head = model.get_output_embeddings()
    return [] if lm_head is None else list(lm_head.parameters())


def _has_row_per_token(x: Tensor) -> bool:
    return x.shape[:-1] == (1, len(_TRACED_TOKEN_IDS[0]))


def _make_call_recorder(trace: _Trace, name: str) -> Callable[..., None]:
    def record_call(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        call = _Call(name, next(iter_tensors([args, kwargs])), output)
        if is_linear(module):
            trace.linear_calls.append(call)
        else:
            trace.mixer_calls.append(call)
            trace.num_calls_before_last_layer = len(trace.linear_calls)

    return record_call


def _group_siblings(names: list[str], single_calls: list[_Call]) -> tuple[tuple[str, ...], ...]:
    """Group the layers in `names` that have the same parent module and input tensor, in call order."""
    ungrouped_names = dict.fromkeys(names)
    groups: dict[tuple[str, int], list[str]] = defaultdict(list)
    for call in single_calls:
        if call.name in ungrouped_names:
            del ungrouped_names[call.name]
            parent_name = call.name.rpartition(".")[0]
            groups[parent_name, id(call.input)].append(call.name)
    single_layer_groups = [(name,) for name in ungrouped_names]
    return (*map(tuple, groups.values()), *single_layer_groups)


def _describe_mixer(mixer_call: _Call, single_calls: list[_Call]) -> MixerSpec:
    input_projections = []
    output_projection = None
    for call in single_calls:
        parent_name, _, child_name = call.name.rpartition(".")
        if parent_name == mixer_call.name and call.input is mixer_call.input:
            input_projections.append(child_name)
        elif parent_name == mixer_call.name and call.output is mixer_call.output:
            output_projection = child_name
    return MixerSpec(mixer_call.name, tuple(input_projections), output_projection)


def _create_traced_mask(**kwargs: Any) -> Tensor | None:
    """Return the eager mask with its `AttentionWindow` as an attribute, which any modified copy lacks."""
    mask: Any = eager_mask(**kwargs)
    if mask is None:  # bidirectional attention needs no mask
        return None
    mask.window = None
    if size := kwargs.get("local_size"):
        is_chunked = size == getattr(kwargs["config"], "attention_chunk_size", None)
        mask.window = AttentionWindow(size, is_chunked)
    return mask  # type: ignore[no-any-return]


def _trace_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **kwargs: Any
) -> tuple[Tensor, None]:
    trace: _Trace = _thread_state.trace
    trace.has_custom_mask |= not hasattr(attention_mask, "window")
    head_dim = max(key.shape[-1], value.shape[-1])
    window = getattr(attention_mask, "window", None)
    trace.attention_layers.append(AttentionLayerSpec(key.shape[1], head_dim, window))
    trace.num_calls_before_last_layer = len(trace.linear_calls)
    batch_size, num_heads, query_len, _ = query.shape
    return query.new_ones(batch_size, query_len, num_heads, value.shape[-1]), None


AttentionInterface.register(_TRACING_IMPLEMENTATION, _trace_attention)
AttentionMaskInterface.register(_TRACING_IMPLEMENTATION, _create_traced_mask)
