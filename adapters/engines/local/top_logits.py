"""Reduces a row of logits to what sampling, logprobs and drafts need from it."""

from typing import NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

_NUM_TOP_LOGITS = 64
_GROUP_SIZE = 32  # logits


class TopLogits(NamedTuple):
    """The largest logits of one row, in descending order, on the host."""

    token_ids: NDArray[numpy.int64]  # [k]
    logits: NDArray[numpy.float32]  # [k]
    log_normalizer: float  # the logsumexp of the whole row

    def find_logprob(self, token_id: int) -> float | None:
        """Return the token's logprob, or None if it is not among `token_ids`."""
        (ranks,) = (self.token_ids == token_id).nonzero()
        return float(self.logits[ranks[0]]) - self.log_normalizer if len(ranks) else None


def fetch_top_logits(logits: Tensor) -> list[TopLogits]:
    """Reduce all rows of logits [num_logits, vocab_size] with one copy to the host.

    A row's grammar mask depends on the tokens accepted before it, so the mask is applied later, on the host.
    """
    if not len(logits):
        return []
    top_values, top_ids = _select_top_logits(logits)  # each [num_logits, k]
    top_values = top_values.float()
    relative_sums = (logits - top_values[:, :1]).exp_().sum(1, keepdim=True)  # [num_logits, 1]
    # float32 represents a token id below 2**24 exactly.
    packed = torch.cat([top_ids.float(), top_values, relative_sums], 1).cpu().numpy()
    token_ids, values = numpy.split(packed[:, :-1], 2, axis=1)
    # In float32, adding the maximum would round a logprob near 0 to a multiple of about 1e-6.
    log_normalizers = numpy.log(packed[:, -1], dtype=numpy.float64) + values[:, 0]
    return list(map(TopLogits, token_ids.astype(numpy.int64), values, log_normalizers.tolist()))


def _select_top_logits(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values and indices of `topk`, which on a CPU is far slower than `amax`.

    The k largest logits lie in the k groups with the largest maxima, so only those groups are searched.
    """
    num_rows, vocab_size = logits.shape
    num_groups = vocab_size // _GROUP_SIZE
    if not logits.is_cpu or num_groups < _NUM_TOP_LOGITS:
        return logits.topk(min(_NUM_TOP_LOGITS, vocab_size))
    num_grouped = num_groups * _GROUP_SIZE
    # Group i holds every id that equals i modulo `num_groups`.
    group_maxima = logits[:, :num_grouped].view(num_rows, _GROUP_SIZE, num_groups).amax(1)
    top_groups = group_maxima.topk(_NUM_TOP_LOGITS, sorted=False).indices  # [num_rows, k]
    member_ids = top_groups[..., None] + torch.arange(0, num_grouped, num_groups)
    ungrouped_ids = torch.arange(num_grouped, vocab_size).expand(num_rows, -1)
    candidate_ids = torch.cat([member_ids.flatten(1), ungrouped_ids], 1)  # [num_rows, num_candidates]
    top = logits.gather(1, candidate_ids).topk(_NUM_TOP_LOGITS)
    return top.values, candidate_ids.gather(1, top.indices)
