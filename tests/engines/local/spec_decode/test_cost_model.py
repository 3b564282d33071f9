import pytest

from surecall.engines.local.spec_decode.cost_model import ForwardCostModel


def test_a_much_faster_forward_pass_recalibrates_the_estimates():
    cost_model = ForwardCostModel((1, 6, 24), (3.0, 3.0, 3.0), supports_tree_attention=True)
    cost_model.record_latency(6, 2.5)
    assert cost_model.estimate_seconds(6) == 3.0
    cost_model.record_latency(6, 0.15)
    estimates = [cost_model.estimate_seconds(num_tokens) for num_tokens in (1, 6, 24)]
    assert estimates == pytest.approx([0.15, 0.15, 0.6])
