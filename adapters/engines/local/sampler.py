"""Samples one sequence's tokens, on the device that holds the logits."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...errors import EngineError
from ..base import SamplingParams, TokenLogprobs
from .top_logits import TopLogits

_MIN_SAMPLING_TEMPERATURE = 1e-5  # a lower temperature is greedy
_NUM_TOP_P_CANDIDATES = 256  # top-p sorts the whole vocabulary only if this many tokens do not reach `top_p`


@cache
def _build_bitmask_table(device: torch.device) -> Tensor:
    """Return a table [256, 8] that maps a bitmask byte to eight logit offsets: 0 if allowed, else -inf."""
    rows = [[0.0 if (byte >> bit) & 1 else -torch.inf for bit in range(8)] for byte in range(256)]
    return torch.tensor(rows, device=device)


class Sampler:
    """The sampler of one sequence.

    Its noise depends only on the seed and the output position, so drafts cannot change the sampled tokens.
    """

    def __init__(self, params: SamplingParams, prompt_token_ids: Sequence[int], vocab_size: int) -> None:
        self.is_greedy = params.temperature < _MIN_SAMPLING_TEMPERATURE
        self._params = params
        self._vocab_size = vocab_size  # the tokenizer's; any further logits are padding
        self._seed = random.SystemRandom().getrandbits(64) if params.seed is None else params.seed
        self._prompt_token_ids = set(prompt_token_ids) if params.repetition_penalty != 1 else set()
        self._output_token_counts: Counter[int] = Counter()

    def record_token(self, token_id: int) -> None:
        """Count an output token for the penalties."""
        self._output_token_counts[token_id] += 1

    def sample_token(
        self, logits: Tensor, mask: bytearray | None, position: int, top_logits: TopLogits | None = None
    ) -> int:
        """Sample the token at output index `position` from logits [padded_vocab_size].

        `mask` has one bit per token, least significant bit first, set if the token is allowed.
        `top_logits` avoid a synchronization with the device, and do not change the result.
        """
        if top_logits and (token_id := self._sample_from_top_logits(top_logits, mask, position)) is not None:
            return token_id
        scores = logits[: self._vocab_size].to(torch.float32, copy=True)  # [vocab_size]
        self._apply_penalties_and_bias(scores)
        if mask is not None:
            mask_bytes = torch.frombuffer(mask, dtype=torch.uint8).to(scores.device).int()  # [num_bytes]
            offsets = _build_bitmask_table(scores.device).index_select(0, mask_bytes)  # [num_bytes, 8]
            scores += offsets.view(-1)[: len(scores)]
        max_score, greedy_token_id = scores.max(0)
        if not -torch.inf < max_score.item() < torch.inf:
            raise EngineError("The model's logits are not finite. Try dtype='bfloat16' or 'float32'.")
        if self.is_greedy:
            return int(greedy_token_id)

        probabilities = scores.sub_(max_score).div_(self._params.temperature).softmax(0)  # [vocab_size]
        probabilities.masked_fill_(probabilities < self._compute_min_probability(probabilities), 0)
        token_ids = probabilities.nonzero()[:, 0]  # [num_candidates]
        return self._draw_token(token_ids.cpu().numpy(), probabilities[token_ids].cpu().numpy(), position)

    def _draw_token(self, token_ids: NDArray[numpy.int64], weights: NDArray[Any], position: int) -> int:
        """Sample in proportion to weights [num_candidates]: argmax(weights / noise) with Exp(1) noise."""
        seed = random.Random(f"{self._seed} {position}").getrandbits(64)
        return int(token_ids[(weights / _compute_noise(seed, token_ids)).argmax()])

    def _sample_from_top_logits(self, top: TopLogits, mask: bytearray | None, position: int) -> int | None:
        """Return the sampled token, or None if a token outside `top` could affect it."""
        params = self._params
        has_penalty = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
        if has_penalty or params.logit_bias or not numpy.isfinite(top.logits).all():
            return None
        is_allowed = top.token_ids < self._vocab_size
        if mask is not None:
            mask_bytes = numpy.frombuffer(mask, numpy.uint8).take(top.token_ids // 8, mode="clip")
            is_allowed &= (mask_bytes >> (top.token_ids % 8) & 1).astype(bool)
        token_ids, logits = top.token_ids[is_allowed], top.logits[is_allowed]
        if not len(token_ids) or logits[0] == top.logits[-1]:
            return None
        if self.is_greedy:
            return int(token_ids[logits == logits[0]].min())

        weights = numpy.exp((logits - logits[0]) / params.temperature)
        max_other_weight = math.exp((top.logits[-1] - logits[0]) / params.temperature)
        top_k = params.top_k if params.top_k > 0 else self._vocab_size
        max_other_mass = max_other_weight * max(top_k - len(weights), 0)
        # The threshold must be the same whether the other tokens have no mass or the most that they can have.
        thresholds = {self._find_min_weight(weights, other_mass) for other_mass in (0, max_other_mass)}
        min_weight = min(thresholds)
        if len(thresholds) > 1 or min_weight <= max_other_weight:
            return None
        is_kept = weights >= min_weight
        return self._draw_token(token_ids[is_kept], weights[is_kept], position)

    def _find_min_weight(self, weights: NDArray[Any], other_mass: float) -> float:
        """Return the threshold for weights [num_candidates], which descend from 1; 0 if there is none."""
        params = self._params
        candidates = weights[: params.top_k] if params.top_k > 0 else weights
        if params.top_p < 1:
            index = int((candidates.cumsum() < params.top_p * (candidates.sum() + other_mass)).sum())
        else:
            index = params.top_k - 1 if params.top_k > 0 else len(candidates)
        return max(float(candidates[index]) if index < len(candidates) else 0, params.min_p)

    def compute_logprobs(self, logits: Tensor, token_id: int) -> TokenLogprobs:
        """Return the logprobs of `token_id` and of the top tokens, from raw logits [padded_vocab_size]."""
        logprobs = logits[: self._vocab_size].float().log_softmax(0)  # [vocab_size]
        top = logprobs.topk(self._params.logprobs or 0)
        top_logprobs = tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        return TokenLogprobs(float(logprobs[token_id]), top_logprobs)

    def _apply_penalties_and_bias(self, scores: Tensor) -> None:
        """Apply the three penalties and `logit_bias` to scores [vocab_size], in place."""
        params = self._params
        if params.repetition_penalty != 1:
            seen_token_ids = self._prompt_token_ids.union(self._output_token_counts)
            indices = torch.tensor(list(seen_token_ids), device=scores.device)  # [num_seen_tokens]
            seen_scores = scores[indices]
            scores[indices] = torch.where(
                seen_scores > 0,
                seen_scores / params.repetition_penalty,
                seen_scores * params.repetition_penalty,
            )
        offsets = {token_id: bias for token_id, bias in params.logit_bias if 0 <= token_id < len(scores)}
        if params.frequency_penalty or params.presence_penalty:
            for token_id, count in self._output_token_counts.items():
                penalty = count * params.frequency_penalty + params.presence_penalty
                offsets[token_id] = offsets.get(token_id, 0) - penalty
        if offsets:
            scores[list(offsets)] += scores.new_tensor(list(offsets.values()))

    def _compute_min_probability(self, probabilities: Tensor) -> Tensor:
        """Return the scalar threshold on probabilities [vocab_size] for `top_k`, `top_p`, then `min_p`."""
        top_k = min(self._params.top_k, len(probabilities))
        top_p = self._params.top_p
        min_p_threshold = probabilities.max() * self._params.min_p
        # `candidates` holds the largest probabilities in descending order: [num_candidates].
        if top_k > 0:
            candidates = probabilities.topk(top_k).values
            nucleus_mass = top_p * candidates.sum()
        elif top_p < 1:
            candidates = probabilities.topk(min(_NUM_TOP_P_CANDIDATES, len(probabilities))).values
            nucleus_mass = probabilities.new_tensor(top_p)
            if candidates.sum() < nucleus_mass:
                candidates = probabilities.sort(descending=True).values
        else:
            return min_p_threshold
        last_kept_index = (candidates.cumsum(0)[:-1] < nucleus_mass).sum() if top_p < 1 else -1
        return torch.maximum(min_p_threshold, candidates[last_kept_index])


def _compute_noise(seed: int, token_ids: NDArray[numpy.int64]) -> NDArray[numpy.float64]:
    """Return Exp(1) noise for each token id. SplitMix64 gives a token's noise without that of the others."""
    state = token_ids.astype(numpy.uint64) * numpy.uint64(0x9E3779B97F4A7C15) + numpy.uint64(seed)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> numpy.uint64(shift))) * numpy.uint64(multiplier)
    uniform = ((state >> numpy.uint64(12)) + 0.5) / 2**52  # strictly between 0 and 1
    return cast(NDArray[numpy.float64], -numpy.log(uniform))
