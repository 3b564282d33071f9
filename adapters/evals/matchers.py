"""Matchers for the expected values of a case file: literal JSON, or `$` rules that accept several values."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from .types import PhraseGroup, ValueMatcher

Predicate = Callable[[Any], bool]


def compile_matcher(spec: Any) -> ValueMatcher:
    """Compile a literal value or an object of `$` rules. Raises ValueError for an invalid rule."""
    if not has_rules(spec):
        return ValueMatcher(spec, _compile_literal(spec))
    optional = spec.get("$optional", False)
    if not isinstance(optional, bool):
        raise ValueError(f"$optional must be true or false, not {optional!r}")
    predicates = [_compile_rule(name, operand) for name, operand in spec.items() if name != "$optional"]
    return ValueMatcher(spec, lambda value: all(predicate(value) for predicate in predicates), optional)


def has_rules(spec: Any) -> bool:
    return isinstance(spec, dict) and any(key.startswith("$") for key in spec)


def parse_phrase_groups(spec: Any, field_name: str) -> tuple[PhraseGroup, ...]:
    """Parse a phrase or a list of required phrases, in which a nested list holds alternatives."""
    groups = tuple(tuple(ensure_list(item)) for item in ensure_list(spec))
    for group in groups:
        if not group or not all(isinstance(phrase, str) and phrase.strip() for phrase in group):
            raise ValueError(f"{field_name} must be a phrase in quotes or a list of phrases, not {spec!r}")
    return groups


def contains_any_phrase(text: str, phrases: PhraseGroup) -> bool:
    """Return whether `text` contains a phrase at word boundaries: 18 is in "18°C", but not in "18.5"."""
    normalized_text = _normalize_text(text)
    return any(
        re.search(_build_phrase_pattern(_normalize_text(phrase)), normalized_text) for phrase in phrases
    )


def ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def find_bipartite_matching(candidates: list[list[int]], *, greedy: bool = False) -> dict[int, int]:
    """Assign rows to distinct columns from `candidates[row]` and return {column: row}.

    The matching is maximum (augmenting paths). With `greedy`, an assigned row is never reassigned.
    """
    row_by_column: dict[int, int] = {}

    def assign_row(row: int, visited_columns: set[int]) -> bool:
        unassigned_first = sorted(candidates[row], key=lambda column: column in row_by_column)
        for column in unassigned_first:
            if column in visited_columns:
                continue
            visited_columns.add(column)
            is_unassigned = column not in row_by_column
            if is_unassigned or (not greedy and assign_row(row_by_column[column], visited_columns)):
                row_by_column[column] = row
                return True
        return False

    for row in range(len(candidates)):
        assign_row(row, set())
    return row_by_column


def _build_phrase_pattern(phrase: str) -> str:
    # Only digits and Latin letters get a boundary, because Chinese has no spaces between words.
    pattern = re.escape(phrase)
    if phrase[0].isdigit():
        pattern = r"(?<!\d)(?<!\d[.,])" + pattern
    elif "a" <= phrase[0] <= "z":
        pattern = r"(?<![a-z])" + pattern
    if phrase[-1].isdigit():
        pattern += r"(?![.,]?\d)"
    elif "a" <= phrase[-1] <= "z":
        pattern += r"(?![a-z])"
    return pattern


def _normalize_text(text: str) -> str:
    """Normalize Unicode form, letter case, apostrophes and whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split())


def _compile_rule(name: str, operand: Any) -> Predicate:
    if name == "$any" and operand is True:
        return lambda value: True
    if name == "$one_of" and isinstance(operand, list) and operand:
        alternatives = [compile_matcher(spec) for spec in operand]
        return lambda value: any(matcher.accepts(value) for matcher in alternatives)
    if name == "$contains":
        groups = parse_phrase_groups(operand, name)
        return lambda value: (
            isinstance(value, str) and all(contains_any_phrase(value, group) for group in groups)
        )
    if name == "$exactly":
        # The type check separates True from 1, which compare equal.
        return lambda value: value == operand and isinstance(value, bool) == isinstance(operand, bool)
    if name == "$any_order" and isinstance(operand, list):
        item_matchers = [compile_matcher(spec) for spec in operand]
        return lambda value: isinstance(value, list) and _match_unordered_items(item_matchers, value)
    raise ValueError(
        f"{name}: {operand!r} is not a rule. The rules are $one_of and $any_order (each with a list), "
        "$contains, $exactly, $any and $optional (each with true)"
    )


def _compile_literal(expected: Any) -> Predicate:
    if isinstance(expected, str):
        return lambda value: isinstance(value, str) and _normalize_text(value) == _normalize_text(expected)
    if _is_number(expected):
        return lambda value: _is_number(value) and _match_number(expected, value)
    if isinstance(expected, list):
        item_matchers = [compile_matcher(spec) for spec in expected]
        return lambda value: isinstance(value, list) and _match_ordered_items(item_matchers, value)
    if isinstance(expected, dict):
        property_matchers = {key: compile_matcher(spec) for key, spec in expected.items()}
        return lambda value: isinstance(value, dict) and _match_properties(property_matchers, value)
    return lambda value: value is expected


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _match_number(expected: float, value: float) -> bool:
    if isinstance(expected, float) and isinstance(value, float):
        return math.isclose(value, expected, rel_tol=1e-14)
    # Integers get no tolerance: they are often identifiers, in which every digit matters.
    return value == expected


def _match_properties(matchers: Mapping[str, ValueMatcher], value: dict[str, Any]) -> bool:
    if not value.keys() <= matchers.keys():
        return False
    return all(
        matcher.accepts(value[key]) if key in value else matcher.optional for key, matcher in matchers.items()
    )


def _match_ordered_items(matchers: list[ValueMatcher], items: list[Any]) -> bool:
    if len(matchers) != len(items):
        return False
    return all(matcher.accepts(item) for matcher, item in zip(matchers, items, strict=True))


def _match_unordered_items(matchers: list[ValueMatcher], items: list[Any]) -> bool:
    if len(matchers) != len(items):
        return False
    candidates = [
        [index for index, item in enumerate(items) if matcher.accepts(item)] for matcher in matchers
    ]
    return len(find_bipartite_matching(candidates)) == len(matchers)
