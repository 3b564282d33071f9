"""Scores a reply against its case and classifies the failure."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from ..strict_json import parse_strict_json
from .matchers import compile_matcher, contains_any_phrase, find_bipartite_matching, has_rules
from .types import Case, ExpectedCall

PredictedCall = tuple[str, Any]
"""A tool name and its arguments: a dict, or the model's raw output if that is not a JSON object."""


class Cause(StrEnum):
    """The reason why a reply is incorrect. The values are stored in results files."""

    NEEDLESS_CALL = "needless call"
    MISSED_CALL = "missed call"
    WRONG_TOOL = "wrong tool"
    TOO_FEW_CALLS = "too few calls"
    TOO_MANY_CALLS = "too many calls"
    MISSING_ARGUMENT = "missing argument"
    UNEXPECTED_ARGUMENT = "unexpected argument"
    WRONG_VALUE = "wrong value"
    MISSING_WORDS = "missing words"
    INVALID_CALL = "invalid call"
    NO_REPLY = "no reply"
    MISSING_FIELD = "missing field"
    UNEXPECTED_FIELD = "unexpected field"
    INVALID_OBJECT = "invalid object"


@dataclass(frozen=True)
class Verdict:
    """The score of one reply. `cause` is None if the reply is correct."""

    cause: Cause | None = None
    detail: str = ""

    @property
    def right(self) -> bool:
        return self.cause is None


def score(case: Case, calls: Sequence[PredictedCall], text: str | None = "") -> Verdict:
    """Score a reply's `calls` against `case.expected`, and its `text` against `extraction` and `says`."""
    verdict = _score_calls(case, calls)
    if verdict.right and case.extraction:
        verdict = _score_object(case.extraction.expected, text or "")
    if not verdict.right:
        return verdict
    for phrases in case.says:
        if not contains_any_phrase(text or "", phrases):
            alternatives = " or ".join(map(_format_value, phrases))
            return Verdict(Cause.MISSING_WORDS, f"The text does not contain {alternatives}.")
    return verdict


def parse_json_object(text: str) -> dict[str, Any] | None:
    """Return None unless `text` is exactly one JSON object."""
    try:
        value = parse_strict_json(text, allow_duplicate_keys=True)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _score_object(expected: dict[str, Any], text: str) -> Verdict:
    value = parse_json_object(text)
    if value is None:
        return Verdict(Cause.INVALID_OBJECT, "The text is not a JSON object.")
    return next(_iter_field_mismatches(expected, value, path=""), Verdict())


def _iter_field_mismatches(spec: Any, value: Any, path: str) -> Iterator[Verdict]:
    """Descend into objects and arrays, so that each verdict names the innermost field that differs."""
    if isinstance(spec, dict) and isinstance(value, dict) and not has_rules(spec):
        for key in spec | value:
            yield from _iter_property_mismatches(spec, value, key, f"{path}.{key}" if path else key)
    elif isinstance(spec, list) and isinstance(value, list) and len(spec) == len(value):
        for index, item in enumerate(value):
            yield from _iter_field_mismatches(spec[index], item, f"{path}[{index}]")
    elif not compile_matcher(spec).accepts(value):
        detail = f"{path or 'The object'} is {_format_value(value)}, not {_format_value(spec)}."
        yield Verdict(Cause.WRONG_VALUE, detail)


def _iter_property_mismatches(
    spec: dict[str, Any], value: dict[str, Any], key: str, path: str
) -> Iterator[Verdict]:
    """Compare one property. Null and an omitted property are equivalent."""
    if value.get(key) is None:
        matcher = compile_matcher(spec.get(key))
        if not matcher.optional and not matcher.accepts(None):
            yield Verdict(Cause.MISSING_FIELD, f"{path} is {'null' if key in value else 'missing'}.")
    elif key in spec:
        yield from _iter_field_mismatches(spec[key], value[key], path)
    else:
        yield Verdict(
            Cause.UNEXPECTED_FIELD, f"{path} is {_format_value(value[key])}, but should be omitted."
        )


def diff_tool_names(
    expected_names: Sequence[str], called_names: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Return the missing names and the extra names of `called_names`, compared as multisets."""
    missing_names = []
    extra_names = list(called_names)
    for name in expected_names:
        if name in extra_names:
            extra_names.remove(name)
        else:
            missing_names.append(name)
    return missing_names, extra_names


def is_argument_correct(expected: ExpectedCall, key: str, value: Any) -> bool:
    """Return True if `expected` accepts `value`, or if `value` is equivalent to an allowed omission."""
    matcher = expected.arguments.get(key)
    if matcher and matcher.accepts(value):
        return True
    may_be_omitted = matcher is None or matcher.optional
    return may_be_omitted and key in expected.no_op_arguments and expected.no_op_arguments[key].accepts(value)


def _score_calls(case: Case, calls: Sequence[PredictedCall]) -> Verdict:
    called_names = [name for name, _ in calls]
    if not case.wants_call:
        return Verdict(Cause.NEEDLESS_CALL, f"Called {called_names[0]}.") if calls else Verdict()
    if not calls:
        return Verdict(Cause.MISSED_CALL, "No call was made.")
    if case.any_call:
        return Verdict()
    missing_names, extra_names = diff_tool_names([call.name for call in case.expected], called_names)
    if missing_names and extra_names:
        return Verdict(Cause.WRONG_TOOL, f"Called {extra_names[0]} instead of {missing_names[0]}.")
    if missing_names:
        return Verdict(Cause.TOO_FEW_CALLS, f"A call to {missing_names[0]} is missing.")
    if extra_names:
        return Verdict(Cause.TOO_MANY_CALLS, f"There is an extra call to {extra_names[0]}.")
    return _score_arguments(case, calls)


def _score_arguments(case: Case, calls: Sequence[PredictedCall]) -> Verdict:
    """Pair each expected call with a call of the same tool whose arguments match."""
    # mismatch_table[expected_index][call_index] lists the mismatches of that pair.
    mismatch_table = [
        {
            call_index: _find_mismatches(expected, arguments)
            for call_index, (name, arguments) in enumerate(calls)
            if name == expected.name
        }
        for expected in case.expected
    ]
    candidates = [[call_index for call_index in row if not row[call_index]] for row in mismatch_table]
    expected_index_by_call = find_bipartite_matching(candidates, greedy=case.bfcl)
    unmatched_pairs = [
        mismatches
        for expected_index, row in enumerate(mismatch_table)
        for call_index, mismatches in row.items()
        if call_index not in expected_index_by_call and expected_index not in expected_index_by_call.values()
    ]
    if not unmatched_pairs:
        return Verdict()
    # The pair with the fewest mismatches gives the most informative detail.
    return min(unmatched_pairs, key=len)[0]


def _find_mismatches(expected: ExpectedCall, arguments: Any) -> list[Verdict]:
    if not isinstance(arguments, dict):
        return [Verdict(Cause.INVALID_CALL, f"The arguments of {expected.name} are not a JSON object.")]
    mismatches = []
    for key, matcher in expected.arguments.items():
        label = f"{expected.name}: {key}"
        if key not in arguments:
            if not matcher.optional:
                mismatches.append(Verdict(Cause.MISSING_ARGUMENT, f"{label} is missing."))
        elif not is_argument_correct(expected, key, arguments[key]):
            detail = f"{label} is {_format_value(arguments[key])}, not {_format_value(matcher.spec)}."
            mismatches.append(Verdict(Cause.WRONG_VALUE, detail))
    for key, value in arguments.items():
        if key not in expected.arguments and not is_argument_correct(expected, key, value):
            detail = f"{expected.name}: {key} is {_format_value(value)}, but should be omitted."
            mismatches.append(Verdict(Cause.UNEXPECTED_ARGUMENT, detail))
    return mismatches


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
