"""The signals of the confidence estimate."""

import pytest

from surecall.formats.profiles import NAMED_PROFILES
from surecall.generation.decision.call_logprobs import split_logprobs
from surecall.generation.decision.grounding import TextIndex
from surecall.generation.token_confidence import TokenConfidence
from surecall.messages import ToolCall


@pytest.mark.parametrize("profile", NAMED_PROFILES, ids=lambda profile: profile.name)
def test_logprobs_are_attributed_in_every_call_syntax(profile):
    calls = [ToolCall("find", '{"a": "Zürich", "b": [1.50, true]}'), ToolCall("find", '{"a": "Quito"}')]
    output = profile.syntax.format_calls((call.name, call.arguments) for call in calls).encode()
    logprob_by_offset = {
        0: -1,
        output.index(b"find"): -2,
        output.index(b"Z"): -3,
        output.index(b"1.5") + 2: -4,
    }
    logprob_by_offset |= {output.index(b"Q"): -5, len(output) - 1: -6}
    tokens = TokenConfidence()
    for offset in range(len(output)):
        tokens.add_token(output[offset : offset + 1], logprob_by_offset.get(offset, 0))

    first, second = split_logprobs(tokens, calls)
    assert (first.opening, first.name, first.closing) == (-1, -2, 0)
    assert {key: sum(argument.value) for key, argument in first.arguments.items()} == {"a": -3, "b": -4}
    assert (second.name, sum(second.arguments["a"].value), second.closing) == (0, -5, -6)


@pytest.mark.parametrize(
    ("text", "value", "coverage"),
    [
        ("at 5%", 0.05, 1),
        ("2.5 million", 2500000, 1),
        ("1,2,3", 2, 1),
        ("三个人", 3, 1),
        ("on March 5, 2027", "2027-03-05", 1),
        ("in paris", "Paris, France", 0.5),
        ("去北京", "北京", 1),
        ("in /", "/", 1),
        ("$300,000", 0, 0),
        ("order 1234", 23, 0),
        ("someone", 1, 0),
        ("because", "US", 0),
    ],
)
def test_coverage_is_the_mentioned_part_of_a_value(text, value, coverage):
    assert TextIndex([text]).compute_coverage(value) == coverage
