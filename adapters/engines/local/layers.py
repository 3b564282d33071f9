"""The modules that replace a transformers model's linear layers and experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .attention import get_forward_context
from .kernels import LinearFunction, LinearKernel


def is_linear(module: nn.Module) -> bool:
    """A subclass is excluded, because its `forward` may compute something else."""
    return type(module) in (nn.Linear, Conv1D)


def is_experts(module: nn.Module) -> bool:
    """Return whether `module` stores stacked weights in the layout of transformers' experts interface."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed") and hasattr(module, "down_proj")


def get_linear_shape(module: Any) -> tuple[int, int]:
    """Return (out_features, in_features)."""
    return (module.nf, module.nx) if isinstance(module, Conv1D) else (module.out_features, module.in_features)


class PackedLinear(nn.Module):
    """A linear layer whose weights belong to a kernel."""

    def __init__(self, function: LinearFunction, placeholder_weight: Tensor) -> None:
        super().__init__()
        self.forward = function
        self.weight = placeholder_weight  # empty; model code reads its dtype and device


class FusedProjections:
    """One matrix product for sibling projections that are called in order with the same input."""

    def __init__(self, function: LinearFunction, output_sizes: Sequence[int]) -> None:
        self._function = function
        self._output_sizes = list(output_sizes)
        self._pending_outputs: list[Tensor] = []

    def compute_first_output(self, x: Tensor) -> Tensor:
        self._pending_outputs = list(self._function(x).split_with_sizes(self._output_sizes, -1))
        return self._pending_outputs.pop(0)

    def take_next_output(self, x: Tensor) -> Tensor:
        return self._pending_outputs.pop(0)


def restrict_to_output_rows(function: LinearFunction) -> LinearFunction:
    """Wrap a layer that follows the last attention layer, to skip the tokens that need no logits."""

    def apply_linear(x: Tensor) -> Tensor:
        rows = get_forward_context().output_rows
        if rows is None:
            return function(x)
        output = function(x.index_select(-2, rows))  # [..., num_logits, out_features]
        return output.new_zeros(*x.shape[:-1], output.shape[-1]).index_copy_(-2, rows, output)

    return apply_linear


class PackedExperts:
    """The `forward` of an experts module, with each expert's projections on a linear kernel."""

    def __init__(self, experts: Any, tensors: dict[str, Tensor], kernel: LinearKernel) -> None:
        """`tensors` are the parameters named by `get_parameter_names`, each [num_experts, ...]."""

        def build_linears(name: str) -> list[LinearFunction]:
            weights = tensors[name].mT if experts.is_transposed else tensors[name]
            biases = tensors.get(f"{name}_bias", [None] * len(weights))
            return [kernel(weight.contiguous(), bias) for weight, bias in zip(weights, biases, strict=True)]

        self._up_projections = build_linears("gate_up_proj" if experts.has_gate else "up_proj")
        self._down_projections = build_linears("down_proj")
        self._activate = experts._apply_gate if experts.has_gate else experts.act_fn
        self._normalize = None
        if getattr(experts, "has_post_expert_norm", False):
            self._normalize = experts._apply_post_expert_norm

    @staticmethod
    def get_parameter_names(experts: nn.Module) -> list[str]:
        names = (name for name, _ in experts.named_parameters(recurse=False))
        return [
            name for name in names if name.removesuffix("_bias") in ("gate_up_proj", "up_proj", "down_proj")
        ]

    def __call__(self, hidden_states: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
        """Map hidden_states [num_tokens, hidden_size] to the same shape.

        The routing is the expert ids and then their weights, each [num_tokens, top_k]. Their names vary.
        """
        expert_ids, routing_weights = *routing, *named_routing.values()
        sorted_ids, order = expert_ids.flatten().sort()
        token_indices = order // expert_ids.shape[1]
        active_ids, token_counts = torch.unique_consecutive(sorted_ids, return_counts=True)
        experts = active_ids.tolist()
        split_sizes = token_counts.tolist()

        def apply_projections(projections: list[LinearFunction], x: Tensor) -> Tensor:
            parts = zip(experts, x.split_with_sizes(split_sizes), strict=True)
            return torch.cat([projections[expert](part) for expert, part in parts])

        activations = self._activate(apply_projections(self._up_projections, hidden_states[token_indices]))
        outputs = apply_projections(self._down_projections, activations)  # [num_tokens * top_k, hidden_size]
        if self._normalize:
            outputs = self._normalize(outputs, sorted_ids)
        outputs *= routing_weights.flatten()[order, None]
        return torch.zeros_like(hidden_states).index_add_(0, token_indices, outputs)
