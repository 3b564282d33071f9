import pytest

from surecall.evals import Cause, score
from tests.evals.sample_cases import load_case, make_case, make_weather_call

OSLO_CALL = ("weather", {"city": "Oslo"})
ROME_CALL = ("weather", {"city": "Rome"})
CLOCK_CALL = ("clock", {})


@pytest.mark.parametrize(
    ("expected", "calls", "cause"),
    [
        ([], [], None),
        ([], [OSLO_CALL], Cause.NEEDLESS_CALL),
        ([make_weather_call("Oslo")], [], Cause.MISSED_CALL),
        ([make_weather_call("Oslo")], [CLOCK_CALL], Cause.WRONG_TOOL),
        ([make_weather_call("Oslo")], [ROME_CALL], Cause.WRONG_VALUE),
        ([make_weather_call("Oslo")], [OSLO_CALL, OSLO_CALL], Cause.TOO_MANY_CALLS),
        ([make_weather_call("Oslo")], [("weather", "{")], Cause.INVALID_CALL),
        ([make_weather_call("Oslo"), make_weather_call("Rome")], [OSLO_CALL], Cause.TOO_FEW_CALLS),
        ([make_weather_call("Oslo"), make_weather_call("Rome")], [ROME_CALL, OSLO_CALL], None),
        ([make_weather_call("Oslo"), make_weather_call("Rome")], [OSLO_CALL, OSLO_CALL], Cause.WRONG_VALUE),
        ([make_weather_call({"$any": True}), make_weather_call("Oslo")], [OSLO_CALL, ROME_CALL], None),
        ([make_weather_call("Oslo", days=2)], [OSLO_CALL], Cause.MISSING_ARGUMENT),
        ([make_weather_call("Oslo", days={"$optional": True})], [OSLO_CALL], None),
        ([make_weather_call("Oslo")], [("weather", {"city": "Oslo", "days": 2})], Cause.UNEXPECTED_ARGUMENT),
        # Passing the default is equivalent to omitting the argument.
        ([make_weather_call("Oslo")], [("weather", {"city": "Oslo", "unit": "C", "days": None})], None),
        ([make_weather_call("Oslo", unit="C")], [OSLO_CALL], None),
        (
            [make_weather_call("Oslo", unit="C")],
            [("weather", {"city": "Oslo", "unit": "F"})],
            Cause.WRONG_VALUE,
        ),
        ([make_weather_call("Oslo", unit="F")], [OSLO_CALL], Cause.MISSING_ARGUMENT),
    ],
)
def test_each_mismatch_has_the_expected_cause(tmp_path, expected, calls, cause):
    verdict = score(load_case(tmp_path, make_case("?", *expected)), calls, "")
    assert (verdict.cause, verdict.right) == (cause, cause is None)


@pytest.mark.parametrize(
    ("spec", "matching", "mismatching"),
    [
        ("New York", [" new  york"], ["NewYork", "New York City", None]),
        ("-1.5", ["-1.5"], ["15", "1.5", -1.5]),
        (1, [1, 1.0], [True, "1", 2]),
        (10**18, [10**18], [10**18 + 1]),
        (0.3, [0.1 + 0.2], [0.30001]),
        (False, [False], [0, None]),
        ([1, "a"], [[1, "A"]], [["a", 1], [1]]),
        ({"$any_order": [1, "a"]}, [["A", 1]], [[1, 1], [1, "a", "a"]]),
        ({"a": 1, "b": {"$optional": True}}, [{"a": 1}, {"a": 1, "b": 2}], [{}, {"a": 1, "c": 2}]),
        ({"$one_of": ["a", 2]}, ["A", 2], ["b"]),
        ({"$exactly": "Pa55"}, ["Pa55"], ["pa55"]),
        ({"$contains": ["late", ["bus", "train"]]}, ["Train is late."], ["late", "bus later", 5]),
    ],
)
def test_values_match_by_literal_or_rule(tmp_path, spec, matching, mismatching):
    case = load_case(tmp_path, make_case("?", make_weather_call(spec)))
    accepted = [
        value for value in matching + mismatching if score(case, [("weather", {"city": value})]).right
    ]
    assert repr(accepted) == repr(matching)


@pytest.mark.parametrize(
    ("says", "text", "is_correct"),
    [
        ("18", "It is 18°C.", True),
        ("18", "气温１８度", True),
        ("18", "It is 18.5, or 118, or 0.18.", False),
        ("no", "I know.", False),
        ("don't", "I don’t know.", True),
        ("武汉", "快递在武汉转运中心", True),
        (["a.c"], "abc", False),
        (["sun", ["warm", "hot"]], "Hot, with sun", True),
        (["sun", ["warm", "hot"]], "Hot", False),
    ],
)
def test_the_text_must_contain_the_expected_phrases(tmp_path, says, text, is_correct):
    verdict = score(load_case(tmp_path, make_case("?", says=says)), [], text)
    assert verdict.cause == (None if is_correct else Cause.MISSING_WORDS)


def test_the_detail_describes_the_mismatched_call(tmp_path):
    case = load_case(tmp_path, make_case("?", make_weather_call("Oslo"), make_weather_call("Rome")))
    assert (
        score(case, [("weather", {"city": "Bern"}), OSLO_CALL]).detail
        == 'weather: city is "Bern", not "Rome".'
    )
