"""The latency of a forward pass as a function of its token count, which determines the draft size."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..model_runner import ModelRunner

_NUM_PROFILE_TRIALS = 3
_RECALIBRATION_RATIO = 0.6  # recalibrate if a forward pass takes less than this fraction of its estimate


class ForwardCostModel:
    """A piecewise-linear function through measured (token count, seconds) points."""

    def __init__(
        self, token_counts: Sequence[int], latencies: Sequence[float], supports_tree_attention: bool
    ) -> None:
        self.supports_tree_attention = supports_tree_attention
        self._token_counts = token_counts
        # Measurement noise only adds time, so cap each latency by those of the larger token counts.
        self._latencies = list(accumulate(reversed(latencies), min))[::-1]

    @classmethod
    def profile_runner(cls, runner: ModelRunner) -> "ForwardCostModel":
        """Measure `runner` once, at load time, so that identical requests get identical drafts."""
        token_counts = runner.profile_token_counts
        trials = [
            [runner.measure_forward_seconds(num_tokens) for num_tokens in token_counts]
            for _ in range(_NUM_PROFILE_TRIALS)
        ]
        latencies = [min(samples) for samples in zip(*trials, strict=True)]
        return cls(token_counts, latencies, runner.supports_tree_attention)

    def record_latency(self, num_tokens: int, seconds: float) -> None:
        """Lower the estimates if a real forward pass shows that profiling ran on a busy machine."""
        if seconds < _RECALIBRATION_RATIO * self.estimate_seconds(num_tokens):
            self._latencies = [
                min(latency, seconds * math.ceil(token_count / num_tokens))
                for token_count, latency in zip(self._token_counts, self._latencies, strict=True)
            ]

    def scale_to_batch(self, batch_size: int) -> "ForwardCostModel":
        """Return the per-sequence cost model, assuming that all sequences add equally many tokens."""
        if batch_size == 1:
            return self
        latencies = [self.estimate_seconds(count * batch_size) / batch_size for count in self._token_counts]
        return ForwardCostModel(self._token_counts, latencies, self.supports_tree_attention)

    def estimate_marginal_seconds(self, num_tokens: int) -> float:
        """Return the lowest cost per added token of extending a forward pass over `num_tokens` tokens."""
        base_seconds = self.estimate_seconds(num_tokens)
        return min((self.estimate_seconds(num_tokens + added) - base_seconds) / added for added in (1, 4, 16))

    def estimate_seconds(self, num_tokens: int) -> float:
        """Interpolate between the measured points, or extrapolate from the nearest two."""
        token_counts = self._token_counts
        latencies = self._latencies
        upper = bisect_left(token_counts, num_tokens, lo=1, hi=len(token_counts) - 1)
        slope = (latencies[upper] - latencies[upper - 1]) / (token_counts[upper] - token_counts[upper - 1])
        return latencies[upper] + slope * (num_tokens - token_counts[upper])


@dataclass(frozen=True)
class DraftBudget:
    """The cost of verifying draft tokens, against the time that an accepted one saves."""

    cost_model: ForwardCostModel  # of the target model
    num_known_tokens: int
    seconds_saved_per_token: float

    def find_best_size(self, probabilities: Sequence[float]) -> tuple[int, float]:
        """Return how many leading draft tokens save the most time, and the expected seconds saved."""
        base_seconds = self.cost_model.estimate_seconds(self.num_known_tokens)
        best_size, best_saving = 0, 0.0
        num_accepted = 0.0
        for size, probability in enumerate(probabilities, 1):
            num_accepted += probability
            added_seconds = self.cost_model.estimate_seconds(self.num_known_tokens + size) - base_seconds
            saving = num_accepted * self.seconds_saved_per_token - added_seconds
            if saving > best_saving:
                best_size, best_saving = size, saving
        return best_size, best_saving
