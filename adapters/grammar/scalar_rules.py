"""Grammar rules for strings and numbers.

Each `build_*_rule` function returns a Lark expression and the keywords that it leaves to the validator.
"""

import json
import math
import re
from typing import Any, Literal

from llguidance import regex_to_lark

from ..caching import MIB, cache_by_size
from ..schema.variants import SchemaVariant
from .lark import (
    ANY_TEXT,
    GRAMMAR_HEADER,
    RuleSet,
    format_quantifier,
    join_alternatives,
    match_text_through,
    quote_literal,
)
from .matcher import is_valid_grammar

NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")

# Escaped surrogates must come in pairs, because a lone surrogate cannot be encoded as UTF-8.
_JSON_CHARACTER = (
    r'/[^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u([0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2})'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}/"
)
JSON_STRING = f'"\\"" {_JSON_CHARACTER}* "\\""'
SINGLE_QUOTED_STRING = r"/'([^'\\\n\r\x00]|\\['\"\\nrt])*'/"
_INTEGER = "/-?(0|[1-9][0-9]*)/"
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?/"
_FINITE_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE](-[0-9]{1,3}|\+?[012]?[0-9]{1,2}))?/"
_UNBOUNDED_LENGTH = format_quantifier(0, None)

_MAX_EXACT_FLOAT_INTEGER = 2**53
_MAX_EXPONENT = 40
_MAX_ENFORCED_LENGTH = 1_000_000
_LAZY_MIN_LENGTH_THRESHOLD = 16  # a bare string with a larger `minLength` uses a lazy terminal

_DATE = r"[12][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_BARE_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def get_count_bounds(variant: SchemaVariant, suffix: Literal["Items", "Length"]) -> tuple[int, int | None]:
    """Return the tightest `min<suffix>` and `max<suffix>` of `variant`. None means no maximum."""
    minimum = max(variant.get_keyword_values(f"min{suffix}"), default=0)
    maximum = min(variant.get_keyword_values(f"max{suffix}"), default=None)
    return int(minimum), None if maximum is None else int(maximum)


def build_number_rule(
    rules: RuleSet, variant: SchemaVariant, json_type: str, allows_overflow: bool
) -> tuple[str, set[str]]:
    """With `allows_overflow`, an exponent may exceed the range of a float, which the validator rejects."""
    constraints = [
        (keyword, value) for keyword in NUMBER_KEYWORDS for value in variant.get_keyword_values(keyword)
    ]
    # llguidance stores bounds as floats, so it would round larger ones.
    exact = [(keyword, value) for keyword, value in constraints if abs(value) <= _MAX_EXACT_FLOAT_INTEGER]
    rule, unenforced = _build_native_json_rule(rules, json_type, exact)
    unenforced |= {keyword for keyword, value in constraints if (keyword, value) not in exact}
    if rule is None:
        number_pattern = _NUMBER if allows_overflow else _FINITE_NUMBER
        return rules.add_terminal(_INTEGER if json_type == "integer" else number_pattern), unenforced
    if json_type == "number" and not variant.get_keyword_values("multipleOf"):
        exponent_patterns = _build_exponent_patterns(variant)
        if exponent_patterns:
            rule = join_alternatives([rule, rules.add_terminal(join_alternatives(exponent_patterns))])
    return rule, unenforced


def _build_exponent_patterns(variant: SchemaVariant) -> list[str]:
    """Return scientific notation patterns for each exponent whose whole range is within the bounds.

    llguidance's bounded numbers have no exponent, so a model generating 1e-5 would be cut off at 1.
    """
    exclusive_minimums = variant.get_keyword_values("exclusiveMinimum")
    exclusive_maximums = variant.get_keyword_values("exclusiveMaximum")
    lower = max([*variant.get_keyword_values("minimum"), *exclusive_minimums], default=-math.inf)
    upper = min([*variant.get_keyword_values("maximum"), *exclusive_maximums], default=math.inf)
    excluded = [*exclusive_minimums, *exclusive_maximums]
    patterns = []
    for sign in ("", "-"):
        exponent_patterns = []
        for exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1):
            range_start = float(f"{sign}1e{exponent}")
            range_end = float(f"{sign}1e{exponent + 1}")
            if lower <= range_start <= upper and lower <= range_end <= upper and range_start not in excluded:
                exponent_sign = "-" if exponent < 0 else r"\+?"
                zero_padding = "0?" if abs(exponent) < 10 else ""
                exponent_patterns.append(f"{exponent_sign}{zero_padding}{abs(exponent)}")
        if exponent_patterns:
            patterns.append(rf"/{sign}[1-9](\.[0-9]+)?[eE]({'|'.join(exponent_patterns)})/")
    return patterns


def build_string_rule(rules: RuleSet, variant: SchemaVariant) -> tuple[str, set[str]]:
    has_format = bool(variant.get_keyword_values("format"))
    # A format's regex is approximate: for example, it accepts February 30.
    unenforced = {"format"} if has_format else set()
    if has_format or variant.get_keyword_values("pattern"):
        constraints = [
            (keyword, value)
            for keyword in reversed(STRING_KEYWORDS)
            for value in variant.get_keyword_values(keyword)
        ]
        rule, unsupported = _build_native_json_rule(rules, "string", constraints)
        unenforced |= unsupported
        if rule:
            return rule, unenforced
    quantifier, unenforced_lengths = _build_length_quantifier(variant)
    return rules.add_terminal(f'"\\"" {_JSON_CHARACTER}{quantifier} "\\""'), unenforced | unenforced_lengths


def build_bare_string_rule(rules: RuleSet, variant: SchemaVariant, terminator: str) -> tuple[str, set[str]]:
    """Build the rule for a string without quotes or escapes, followed by `terminator`."""
    quantifier, unenforced = _build_length_quantifier(variant)
    constraints = [] if quantifier == _UNBOUNDED_LENGTH else [f"/(?s:.){quantifier}/"]
    for format_name in variant.get_keyword_values("format"):
        unenforced.add("format")
        if format_name in _BARE_FORMAT_PATTERNS:
            constraints.append(f"/{_BARE_FORMAT_PATTERNS[format_name]}/")
    patterns = variant.get_keyword_values("pattern")
    for pattern in patterns:
        if terminal := convert_pattern_to_terminal(pattern):
            constraints.append(terminal)
        else:
            unenforced.add("pattern")
    min_length, max_length = get_count_bounds(variant, "Length")
    counts_characters = (
        max_length is not None
        or min_length > _LAZY_MIN_LENGTH_THRESHOLD
        or any("{" in pattern for pattern in patterns)
    )
    terminator_literal = quote_literal(terminator)
    if constraints and counts_characters:
        # Counting characters while also excluding `terminator` exceeds the lexer's limits, so the
        # validator must catch a string that `terminator` ends too early.
        content = " & ".join(f"({constraint})" for constraint in constraints)
        return rules.add_lazy_terminal(f"({content}) {terminator_literal}"), unenforced
    terminated = [f"({constraint} {terminator_literal})" for constraint in constraints]
    return rules.add_terminal(" & ".join([match_text_through(terminator), *terminated])), unenforced


def _build_length_quantifier(variant: SchemaVariant) -> tuple[str, set[str]]:
    min_length, max_length = get_count_bounds(variant, "Length")
    is_too_long = max(min_length, max_length or 0) > _MAX_ENFORCED_LENGTH
    is_contradictory = max_length is not None and min_length > max_length
    if is_too_long or is_contradictory:
        return _UNBOUNDED_LENGTH, set(filter(variant.get_keyword_values, ("minLength", "maxLength")))
    return format_quantifier(min_length, max_length), set()


def convert_pattern_to_terminal(pattern: str) -> str | None:
    """Return a terminal expression for the strings that contain a match of `pattern`.

    Return None if llguidance rejects the pattern, or if an anchor applies to only part of it.
    """
    anchored_start = pattern.startswith("^")
    anchored_end = pattern.endswith("$") and not pattern.endswith("\\$")
    body = pattern.removeprefix("^")
    if anchored_end:
        body = body.removesuffix("$")
    # Remove escapes and character classes, then groups, to find the top-level operators.
    operators = re.sub(r"\\.|\[(?:\\.|[^\]\\])*+\]", "", body)
    if not body or "^" in operators or "$" in operators:
        return None
    while (without_groups := re.sub(r"\([^()]*\)", "", operators)) != operators:
        operators = without_groups
    if "|" in operators and (anchored_start or anchored_end):
        return None
    prefix = "" if anchored_start else ANY_TEXT
    suffix = "" if anchored_end else ANY_TEXT
    terminal = f"{prefix} /{regex_to_lark(body, 'dw')}/ {suffix}"  # "dw": \d and \w are ASCII only
    return terminal if _is_valid_rule(f"T\nT: {terminal}") else None


def _build_native_json_rule(
    rules: RuleSet, json_type: str, constraints: list[tuple[str, Any]]
) -> tuple[str | None, set[str]]:
    """Build a `%json` rule from the `constraints` that llguidance supports. The rule is None if none are."""
    supported: dict[str, Any] = {}
    unenforced = set()
    for keyword, value in constraints:
        conflicts = keyword in supported and supported[keyword] != value
        if not conflicts and _is_valid_rule(_format_json_directive(json_type, supported | {keyword: value})):
            supported[keyword] = value
        else:
            unenforced.add(keyword)
    if not supported:
        return None, unenforced
    return rules.add_rule(_format_json_directive(json_type, supported)), unenforced


def _format_json_directive(json_type: str, keywords: dict[str, Any]) -> str:
    schema = {"type": json_type, **keywords, "x-guidance": {"whitespace_flexible": False}}
    return f"%json {json.dumps(schema)}"


@cache_by_size(4 * MIB, lambda _, body: len(body))
def _is_valid_rule(body: str) -> bool:
    return is_valid_grammar(f"{GRAMMAR_HEADER}start: {body}")
