"""Checks each model runner against the stock forward pass of an architecture, before any weight is read.

The check runs the model's own code on surrogate weights, for which a linear layer is a scaled gather. It
therefore takes a fraction of a second for a model of any size, and is exact in float32 for every kernel.
"""

import copy
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from cachetools import LRUCache, cached
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .attention import set_attention_implementation
from .batched_runner import BatchedRunner
from .kernels import LinearFunction
from .kv_cache import KVCacheSpec
from .layer_conversion import ConversionConfig, LayerConverter, initialize_buffers
from .layers import PackedExperts, get_linear_shape, is_experts, is_linear
from .model_runner import ModelRunner, SequenceInput
from .model_structure import ModelStructure, trace_model_structure
from .recurrent import MAX_STEPPED_TOKENS
from .threads import limit_torch_threads
from .transformers_runner import TransformersRunner

_logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")  # a GPU may round float32 products to fewer bits
_MAX_RELATIVE_ERROR = 1e-3
_INPUT_PERTURBATION = 1e-5  # relative; well above float32's rounding error
_MAX_CACHED_RESULTS = 32
# Config fields under which attention changes only at positions far beyond those that the check reaches.
_LONG_CONTEXT_FIELDS = ("attn_temperature_tuning", "index_topk")
_PREFIX = [11, 5, 23, 8]
_KNOWN_TOKENS = list(range(30, 31 + MAX_STEPPED_TOKENS))  # enough for a recurrent layer's chunked scan
_ACCEPTED_DRAFT = [29, 13]
_REJECTED_DRAFT = [7]
_SUFFIX = [19]
_SEQUENCE = _PREFIX + _KNOWN_TOKENS + _ACCEPTED_DRAFT + _SUFFIX


@dataclass(frozen=True)
class ArchitectureSupport:
    """How an architecture can run."""

    structure: ModelStructure | None  # None if its forward pass cannot be traced
    is_batched: bool = False  # `BatchedRunner` reproduces the stock pass
    is_incorrect: bool = False  # no runner does


@cached(
    LRUCache(_MAX_CACHED_RESULTS),
    key=lambda meta_model: (type(meta_model), meta_model.config.to_json_string()),
    lock=threading.Lock(),
)
def check_architecture(meta_model: Any) -> ArchitectureSupport:
    """Return the fastest way of running `meta_model` that gives the logits of its stock pass."""
    try:
        with torch.no_grad(), limit_torch_threads(1):  # the tensors are too small to divide
            return _ArchitectureChecker(meta_model).find_support()
    except Exception:  # model code can raise anything; the stock pass on real weights may still work
        _logger.info("Cannot trace %s", type(meta_model).__name__, exc_info=True)
        return ArchitectureSupport(structure=None)


def _create_surrogate(shape: Sequence[int], seed: int) -> Tensor:
    """Return a random tensor of `shape` that overlaps itself, so that it takes almost no memory."""
    values = torch.randn(sum(shape) + 1, generator=torch.Generator().manual_seed(seed))
    values = values * 0.2 + 0.6 if len(shape) == 1 else values * 0.3
    return values.as_strided(shape, [1] * len(shape))


def _build_surrogate_linear(weight: Tensor, bias: Tensor | None) -> LinearFunction:
    """A `LinearKernel` for which row i of `weight` selects one input feature and gives its scale."""

    def apply_linear(x: Tensor) -> Tensor:
        feature_indices = (weight[:, 0].abs() * 1e6).long() % x.shape[-1]
        output = x.index_select(-1, feature_indices) * (2 * weight[:, 1])
        return output if bias is None else output + bias * 0.1

    return apply_linear


class _SurrogateWeights(Mapping[str, Tensor]):
    """Surrogates for a model's tensors. The weights of `narrow_modules` have only two input features."""

    def __init__(self, meta_model: Any, narrow_modules: set[str]) -> None:
        self._meta_model = meta_model
        self._narrow_modules = narrow_modules
        self._meta_tensors: Mapping[str, Tensor] = meta_model.state_dict()
        self._seeds = {name: index for index, name in enumerate(self._meta_tensors)}

    def __getitem__(self, name: str) -> Tensor:
        meta_tensor = self._meta_tensors[name]
        if not meta_tensor.is_floating_point():
            return torch.zeros_like(meta_tensor, device=_CPU)
        if meta_tensor.numel() == 1:  # such as a factor of the residual stream, which must not vanish
            return torch.ones(meta_tensor.shape)
        module_name, _, attribute = name.rpartition(".")
        module = self._meta_model.get_submodule(module_name)
        shape = list(meta_tensor.shape)
        is_expert_weight = is_experts(module) and attribute.endswith("_proj")
        if is_expert_weight or (attribute == "weight" and module_name in self._narrow_modules):
            is_transposed = isinstance(module, Conv1D) or getattr(module, "is_transposed", False)
            shape[-2 if is_transposed else -1] = 2
        return _create_surrogate(shape, self._seeds[name])

    def __contains__(self, name: object) -> bool:
        return name in self._meta_tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._meta_tensors)

    def __len__(self) -> int:
        return len(self._meta_tensors)


class _ArchitectureChecker:
    def __init__(self, meta_model: Any) -> None:
        self._meta_model = meta_model

    def find_support(self) -> ArchitectureSupport:
        structure = trace_model_structure(self._build_traceable_model())
        unfused_groups = tuple((name,) for group in structure.linear_groups for name in group)
        unfused = replace(
            structure, linear_groups=unfused_groups, final_linears=frozenset(), has_reducible_overhead=False
        )
        stock_model = self._build_model(unfused)
        reference = _StockReference(stock_model)

        def create_batched_runner(candidate: ModelStructure) -> ModelRunner:
            kv_spec = KVCacheSpec(candidate.attention_layers, _CPU, torch.float32, torch.float32, 0)
            return BatchedRunner(self._build_model(candidate), candidate, kv_spec)

        def create_stock_runner(candidate: ModelStructure) -> ModelRunner:
            return TransformersRunner(stock_model, candidate.resumes_with_one_token)

        # Fastest first.
        attempts = [(unfused, create_stock_runner)]
        if self._may_batch(structure):
            attempts = [(structure, create_batched_runner), (unfused, create_batched_runner), *attempts]
        for base_structure, create_runner in attempts:
            for resumes_with_one_token in (False, True):
                candidate = replace(base_structure, resumes_with_one_token=resumes_with_one_token)
                try:
                    if reference.matches_runner(create_runner(candidate)):
                        return ArchitectureSupport(
                            candidate, is_batched=create_runner is create_batched_runner
                        )
                except Exception:  # model code can raise anything
                    _logger.info("A runner failed on %s", type(stock_model).__name__, exc_info=True)
        # If the model amplifies rounding errors, a mismatch is no reason to refuse it.
        return ArchitectureSupport(unfused, is_incorrect=reference.is_stable())

    def _may_batch(self, structure: ModelStructure) -> bool:
        text_config = self._meta_model.config.get_text_config(decoder=True)
        if structure.has_custom_mask or any(
            getattr(text_config, name, None) for name in _LONG_CONTEXT_FIELDS
        ):
            return False
        return bool(structure.attention_layers or structure.mixers)

    def _build_traceable_model(self) -> Any:
        """Return a copy that keeps its linear modules and their full-size weights, but does not use them."""
        model = _copy_meta_model(self._meta_model)
        initialize_buffers(model, _CPU, torch.float32)
        weights = _SurrogateWeights(self._meta_model, narrow_modules=set())
        for name, meta_tensor in model.state_dict(keep_vars=True).items():
            module_name, _, attribute = name.rpartition(".")
            tensor = weights[name]
            if isinstance(meta_tensor, nn.Parameter):
                tensor = nn.Parameter(tensor, requires_grad=False)
            setattr(model.get_submodule(module_name), attribute, tensor)
        for module in model.modules():
            if is_linear(module):
                weight = _create_surrogate((get_linear_shape(module)[0], 2), seed=0)
                module.forward = _build_surrogate_linear(weight, None)
            elif is_experts(module):
                tensors = {name: getattr(module, name) for name in PackedExperts.get_parameter_names(module)}
                module.forward = PackedExperts(module, tensors, _build_surrogate_linear)
        return model.eval()

    def _build_model(self, structure: ModelStructure) -> Any:
        model = _copy_meta_model(self._meta_model)
        linear_names = {name for group in structure.linear_groups for name in group}
        weights = _SurrogateWeights(self._meta_model, linear_names)
        config = ConversionConfig(_CPU, torch.float32, _build_surrogate_linear, packs_experts=True)
        LayerConverter(model, weights, structure, config).convert_model()
        return model


def _decode_sequence(runner: ModelRunner) -> tuple[Tensor, list[int]]:
    """Run `_SEQUENCE` as the scheduler would. Returns logits [num_logits, vocab_size] and their positions."""
    kv_cache = runner.create_kv_cache()
    runner.forward([SequenceInput(kv_cache, _PREFIX, logits_indices=[])])
    kv_cache.commit_tokens(_PREFIX)
    root = len(_KNOWN_TOKENS) - 1
    positions = list(range(len(_PREFIX) + root, len(_SEQUENCE)))
    if runner.supports_tree_attention:
        # Another sequence precedes this one in the batch, and a rejected draft precedes the accepted one.
        other_input = SequenceInput(runner.create_kv_cache(), _PREFIX, logits_indices=[len(_PREFIX) - 1])
        positions.insert(0, len(_PREFIX) - 1)
        token_ids = _KNOWN_TOKENS + _REJECTED_DRAFT + _ACCEPTED_DRAFT
        accepted_indices = [root + 2, root + 3]
        tree_input = SequenceInput(kv_cache, token_ids, [root, *accepted_indices], [root, root, root + 2])
        logits = runner.forward([other_input, tree_input])
        kv_cache.commit_tokens(token_ids, len(tree_input.draft_parents), accepted_indices)
    else:
        token_ids = _KNOWN_TOKENS + _ACCEPTED_DRAFT
        logits = runner.forward([SequenceInput(kv_cache, token_ids, [root, root + 1, root + 2])])
        kv_cache.commit_tokens(token_ids)
    last_logits = runner.forward([SequenceInput(kv_cache, _SUFFIX, [0])])
    return torch.cat([logits, last_logits]), positions


def _compute_relative_error(logits: Tensor, expected_logits: Tensor) -> float:
    """Relate the error to the variation between positions. Each is [num_logits, vocab_size]."""
    return float((logits - expected_logits).norm() / (expected_logits - expected_logits.mean(0)).norm())


class _StockReference:
    """The logits of the stock forward pass on `_SEQUENCE`, with eager attention and no KV cache."""

    def __init__(self, model: Any) -> None:
        set_attention_implementation(model, "eager")
        self._model = model
        self._logits = self._compute_logits()

    def is_stable(self) -> bool:
        """Return whether the logits are finite and survive a slight perturbation of the input."""

        def perturb_output(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            return output * (1 + _INPUT_PERTURBATION * _create_surrogate(output.shape, seed=0))

        with self._model.get_input_embeddings().register_forward_hook(perturb_output):
            return _compute_relative_error(self._compute_logits(), self._logits) < _MAX_RELATIVE_ERROR / 4

    def matches_runner(self, runner: ModelRunner) -> bool:
        logits, positions = _decode_sequence(runner)
        error = _compute_relative_error(logits, self._logits[positions])
        _logger.info("%s has a relative error of %.1e", type(runner).__name__, error)
        return error < _MAX_RELATIVE_ERROR

    def _compute_logits(self) -> Tensor:
        logits: Tensor = self._model(input_ids=torch.tensor([_SEQUENCE]), use_cache=False).logits[0]
        return logits


def _copy_meta_model(meta_model: Any) -> Any:
    """Return a copy that shares the meta tensors, which is much faster than copying them too."""
    shared_tensors = {id(tensor): tensor for tensor in (*meta_model.parameters(), *meta_model.buffers())}
    return copy.deepcopy(meta_model, shared_tensors)
