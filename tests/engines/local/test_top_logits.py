import math

import pytest
import torch

from surecall.engines.local.top_logits import fetch_top_logits
from tests.engines.local.tiny_engines import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("vocab_size", [20, 300, 4096, 5003])
def test_top_logits_equal_topk_and_logsumexp(vocab_size, device):
    padded_logits = torch.randn(3, vocab_size + 8, generator=torch.Generator().manual_seed(0))
    logits = padded_logits.to(device)[:, :vocab_size]
    logits[0, -1] = 9  # after the last whole group
    logits[1, :: max(vocab_size // 32, 1)] += 9  # all in one group
    for row, top in zip(logits, fetch_top_logits(logits), strict=True):
        expected = row.topk(min(64, vocab_size))
        assert top.token_ids.tolist() == expected.indices.tolist()
        assert top.logits.tolist() == expected.values.tolist()
        assert top.log_normalizer == pytest.approx(row.logsumexp(0).item())


def test_a_logprob_near_zero_keeps_its_precision_beside_a_large_logit():
    (top,) = fetch_top_logits(torch.tensor([[100.0, 87.0]]))
    assert top.find_logprob(0) == pytest.approx(-math.exp(-13), rel=0.05)
