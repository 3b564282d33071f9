import math

import pytest

from surecall.evals import compare, connect, evaluate, summarize
from surecall.evals.metrics import NO_CALL, compute_confusion_matrix
from surecall.evals.statistics import (
    compute_mcnemar_p_value,
    estimate_mean,
    estimate_paired_difference,
    estimate_proportion,
    estimate_quantile,
)
from tests.evals.mock_server import make_completion
from tests.evals.sample_cases import make_case, make_city_cases, make_weather_call, write_jsonl


def get_approximate_bounds(estimate):
    return pytest.approx((estimate.low, estimate.high), abs=1e-4)


def test_intervals_have_their_known_values():
    assert get_approximate_bounds(estimate_proportion([True] * 8 + [False] * 2)) == (0.4902, 0.9433)
    assert get_approximate_bounds(estimate_proportion([False] * 20)) == (0, 0.1611)
    assert get_approximate_bounds(estimate_quantile(range(1, 101), 0.5)) == (40, 61)
    assert estimate_quantile(range(20), 0.95).high == math.inf
    assert get_approximate_bounds(estimate_mean([2, 4, 4, 4, 5, 5, 7, 9])) == (3.5184, 6.4816)
    assert get_approximate_bounds(estimate_paired_difference(10, 2, 100)) == (0.0108, 0.1460)
    assert compute_mcnemar_p_value(10, 2) == pytest.approx(2 * (1 + 12 + 66) / 2**12)
    assert compute_mcnemar_p_value(0, 0) == 1


def test_each_metric_is_computed_over_its_own_population(tmp_path, server):
    replies = {
        "Oslo": make_completion(("weather", {"city": "Oslo"})),
        "Rome": make_completion(("weather", {"city": "Oslo"})),
        "Bern": make_completion(("clock", {})),
        "Lima": make_completion(text="No."),
        "Hi": make_completion(text="Hello"),
        "Bye": make_completion(("clock", {})),
    }
    server.respond = lambda body: replies[body["messages"][0]["content"]]
    path = write_jsonl(
        tmp_path / "cases.jsonl",
        [*make_city_cases("Oslo", "Rome", "Bern", "Lima"), make_case("Hi"), make_case("Bye")],
    )
    run = evaluate(path, connect(server.url))
    metrics = {
        name: (estimate.value, estimate.count)
        for name, estimate in summarize(run).items()
        if "latency" not in name
    }
    assert metrics == {
        "accuracy": (2 / 6, 6),
        "calls": (0.25, 4),
        "no_calls": (0.5, 2),
        "tool_choice": (0.5, 4),
        "arguments": (0.5, 2),
        "needless_calls": (0.5, 2),
        "missed_calls": (0.25, 4),
        "invalid_calls": (0, 4),
        "cut_off": (0, 6),
        "errors": (0, 6),
        "prompt_tokens": (50, 6),
        "completion_tokens": (7, 6),
    }
    assert compute_confusion_matrix(run) == {
        ("weather", "weather"): 2,
        ("weather", "clock"): 1,
        ("weather", NO_CALL): 1,
        (NO_CALL, NO_CALL): 1,
        (NO_CALL, "clock"): 1,
    }


def test_runs_are_compared_only_on_cases_that_did_not_change(tmp_path, server):
    def evaluate_with_city(city, records):
        server.respond = lambda body: make_completion(("weather", {"city": city}))
        return evaluate(write_jsonl(tmp_path / "cases.jsonl", records), connect(server.url))

    before = evaluate_with_city("Oslo", make_city_cases("Oslo", "Rome", "Bern", "Lima"))
    changed_case = make_case("Bern", make_weather_call("Rome"))
    after = evaluate_with_city("Rome", [*make_city_cases("Oslo", "Rome"), changed_case])
    comparison = compare(before, after)
    assert [result.id for result in comparison.fixed] == ["Rome"]
    assert [result.id for result in comparison.broken] == ["Oslo"]
    assert (comparison.change.count, comparison.left_out) == (2, 2)
