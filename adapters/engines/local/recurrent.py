"""Runs linear-attention, convolution and state-space layers on a flattened batch with draft trees."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from .attention import get_forward_context
from .kv_cache import PreallocatedKVCache
from .model_runner import SequenceInput

# A chunked scan pads its input to 64 tokens or more, so this many tokens are faster one at a time.
MAX_STEPPED_TOKENS = 4


@dataclass(frozen=True)
class MixerSpec:
    """A recurrent module, and those of its children that can run on the whole batch at once."""

    name: str
    input_projections: tuple[str, ...]  # the children that receive the module's input
    output_projection: str | None  # the child whose output the module returns


def find_cache_argument(module: nn.Module) -> str | None:
    """transformers 5.27 renamed `past_key_values` and `cache_params` to `cache`."""
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in ("cache", "cache_params", "past_key_values") if name in parameters), None)


def is_recurrent_mixer(module: nn.Module) -> bool:
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    return has_convolution and hasattr(module, "layer_idx") and find_cache_argument(module) is not None


class _PrecomputedProjection(nn.Module):
    """Replaces an input projection, and returns the current step's rows of its precomputed output."""

    def __init__(self, projection: nn.Module) -> None:
        super().__init__()
        self.projection = projection
        self.weight = getattr(projection, "weight", None)  # model code reads its dtype and device
        self.step_output = torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        return self.step_output


class RecurrentMixer(nn.Module):
    """Wraps a recurrent module, and keeps its state after each draft token, so that none is recomputed.

    The module runs once for a sequence's known tokens, and once for each draft token from its parent's state.
    Its input and output projections, which hold nearly all its weights, run once for the whole batch.
    """

    def __init__(self, mixer: Any, spec: MixerSpec, hf_config: Any, resumes_with_one_token: bool) -> None:
        super().__init__()
        self.mixer = mixer
        self._layer_index: int = mixer.layer_idx
        self._resumes_with_one_token = resumes_with_one_token
        self._cache_argument = str(find_cache_argument(mixer))
        self._hf_cache = DynamicCache(config=hf_config)
        self._empty_state = self._hf_cache.layers[self._layer_index]
        self._input_projections = [
            _PrecomputedProjection(getattr(mixer, name)) for name in spec.input_projections
        ]
        for name, projection in zip(spec.input_projections, self._input_projections, strict=True):
            setattr(mixer, name, projection)
        self.output_projection: nn.Module = nn.Identity()
        if spec.output_projection:
            self.output_projection = getattr(mixer, spec.output_projection)
            identity: Any = nn.Identity()
            identity.weight = getattr(self.output_projection, "weight", None)
            setattr(mixer, spec.output_projection, identity)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Map hidden_states [1, num_tokens, hidden_size] to the same shape. No other argument applies."""
        context = get_forward_context()
        context.raise_if_aborted()
        # Each [1, num_tokens, size]: the module's input, then the output of each input projection.
        tensors = [hidden_states, *(module.projection(hidden_states) for module in self._input_projections)]
        outputs: list[Tensor] = []
        for sequence_input, group in zip(context.inputs, context.groups, strict=True):
            outputs += self._run_sequence(sequence_input, [x[:, group.token_slice] for x in tensors])
        output: Tensor = self.output_projection(torch.cat(outputs, 1))
        return output

    def _run_sequence(self, sequence_input: SequenceInput, tensors: list[Tensor]) -> list[Tensor]:
        kv_cache = sequence_input.kv_cache
        assert isinstance(kv_cache, PreallocatedKVCache)
        num_known_tokens = sequence_input.num_known_tokens
        committed_state = kv_cache.recurrent_state.get(self._layer_index)
        prefers_single_steps = self._resumes_with_one_token or num_known_tokens <= MAX_STEPPED_TOKENS
        step_len = 1 if committed_state and prefers_single_steps else num_known_tokens
        state = copy.deepcopy(committed_state or self._empty_state)
        outputs = [
            self._run_step(state, tensors, slice(start, start + step_len))
            for start in range(0, num_known_tokens, step_len)
        ]
        states = {num_known_tokens - 1: state}  # keyed by input index
        for index, parent in enumerate(sequence_input.draft_parents, num_known_tokens):
            states[index] = copy.deepcopy(states[parent])
            outputs.append(self._run_step(states[index], tensors, slice(index, index + 1)))
        for index, state in states.items():
            kv_cache.uncommitted_states.setdefault(index, {})[self._layer_index] = state
        return outputs

    def _run_step(self, state: Any, tensors: list[Tensor], rows: slice) -> Tensor:
        """Advance `state` in place by the tokens in `rows`."""
        hidden_states, *projected = (x[:, rows] for x in tensors)
        for module, step_output in zip(self._input_projections, projected, strict=True):
            module.step_output = step_output
        self._hf_cache.layers[self._layer_index] = state
        output: Tensor = self.mixer(hidden_states, **{self._cache_argument: self._hf_cache})
        for module in self._input_projections:
            module.step_output = torch.empty(0)  # releases the whole batch's projection
        return output
