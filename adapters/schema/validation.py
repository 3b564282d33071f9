"""Validates a value against a full JSON Schema, with a CPU time limit."""

import json
import re
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from ..caching import MIB, cache_by_size
from ..errors import InvalidRequest
from .ecma_regex import compile_pattern
from .normalization import FORMAT_CHECKER, SchemaNode, get_definition, iter_subschemas, normalize_schema

MAX_SCHEMA_CHARACTERS = 1_000_000
VALIDATION_TIMEOUT_SECONDS = 2.0
SCHEMA_CACHE_BYTES = 64 * MIB  # for each cache whose entries keep schemas alive
_BYTES_PER_SCHEMA_CHARACTER = 40  # of JSON text, for the normalized form, its variants and draft templates
_MAX_REPORTED_ISSUES = 5
# (keyword, depth in the value) of errors which show that a value belongs to another union branch:
# its type is wrong, or a discriminator property is.
_BRANCH_MISMATCHES = (("type", 0), ("const", 1), ("enum", 1))

_deadline: ContextVar[float] = ContextVar("deadline")
# Maps (reference, id(value)) to its errors, for the duration of one validation.
_reference_cache: ContextVar[dict[tuple[str, int], list[ValidationError]]] = ContextVar("reference_cache")


@dataclass(frozen=True)
class ValidationIssue:
    path: str  # such as `stops[2].city`; empty for the root value
    rule: str  # the violated keyword
    message: str  # may contain the value; retry prompts show it to the model
    location: tuple[str | int, ...] = ()  # the keys and indices of `path`

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


class Schema:
    """A normalized JSON Schema and its validator.

    The constructor raises InvalidRequest, with `label` and the invalid path, if `document` is invalid.
    """

    def __init__(self, document: Any, label: str) -> None:
        self.label = label
        self.root = normalize_schema(document, label)
        self.nbytes = _BYTES_PER_SCHEMA_CHARACTER * len(
            json.dumps(self.root, ensure_ascii=False)
        )  # an estimate
        # Filled by the `variants` module. Stored here so that entries live as long as the schema.
        self.variant_cache: dict[Hashable, Any] = {}
        self._has_pattern_properties = any(_find_nodes_with_pattern_properties(self.root))
        self._filter_budget_seconds = VALIDATION_TIMEOUT_SECONDS

    def find_issues(self, value: Any, max_count: int = _MAX_REPORTED_ISSUES) -> list[ValidationIssue]:
        """Return the first `max_count` violations in `value`, or an empty list if it is valid."""
        try:
            with self._create_validator(self.root, value, VALIDATION_TIMEOUT_SECONDS) as validator:
                errors = islice(validator.iter_errors(value), max_count)
                return [_create_issue(error) for error in errors]
        except (TimeoutError, RecursionError):
            return [ValidationIssue("", "limit", "the value is too complex to check against its schema")]

    def filter_valid_values(self, values: list[Any], subschema: SchemaNode) -> list[Any]:
        """Return the `values` that match `subschema`.

        All calls share one time budget. Once it is exhausted, `values` is returned unfiltered.
        """
        root = {"allOf": [subschema], "$defs": self.root["$defs"]}
        start_time = time.thread_time()
        try:
            with self._create_validator(root, values, self._filter_budget_seconds) as validator:
                return list(filter(validator.is_valid, values))
        except (TimeoutError, RecursionError):
            return values
        finally:
            self._filter_budget_seconds -= time.thread_time() - start_time

    def resolve_reference(self, reference: str) -> SchemaNode:
        return get_definition(self.root, reference)

    @contextmanager
    def _create_validator(self, root: dict[str, Any], value: Any, timeout: float) -> Iterator[Any]:
        _deadline.set(time.thread_time() + timeout)
        _check_deadline()
        if self._has_pattern_properties:
            root = _expand_pattern_properties(root, value)
        reset_token = _reference_cache.set({})
        try:
            yield _Validator(root, registry=Registry())
        finally:
            _reference_cache.reset(reset_token)


def get_cached_schema(document: Any, label: str) -> Schema:
    text = json.dumps(document, ensure_ascii=False)
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequest(
            f"The schema for {label} is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters."
        )
    return _parse_schema(text, label)


@cache_by_size(SCHEMA_CACHE_BYTES, lambda schema, text, label: schema.nbytes + len(text))
def _parse_schema(text: str, label: str) -> Schema:
    return Schema(json.loads(text), label)


def _find_root_cause(error: ValidationError) -> ValidationError:
    """For a failed union, return the error from the one branch that the value resembles, if there is one."""
    # The error of a `false` branch has no schema path. In the others, the path starts with the branch index.
    branch_errors = [child for child in error.context if child.relative_schema_path]
    mismatched_branches = {
        child.relative_schema_path[0]
        for child in branch_errors
        if (child.validator, len(child.relative_path)) in _BRANCH_MISMATCHES
    }
    candidates = [
        child for child in branch_errors if child.relative_schema_path[0] not in mismatched_branches
    ]
    if len({child.relative_schema_path[0] for child in candidates}) == 1:
        return _find_root_cause(candidates[0])
    best_error: ValidationError = best_match([error])
    return best_error


def _create_issue(error: ValidationError) -> ValidationIssue:
    cause = _find_root_cause(error)
    message = cause.message
    if cause.validator == "contains":  # jsonschema's message omits the expected item
        message += f": add an item that passes {json.dumps(cause.validator_value, ensure_ascii=False)}"
    if len(message) > 300:
        message = f"{message[:150]} … {message[-150:]}"
    path = cause.json_path.removeprefix("$").removeprefix(".")
    return ValidationIssue(path, str(cause.validator), message, tuple(cause.absolute_path))


def _check_deadline() -> float:
    """Return the remaining seconds, or raise TimeoutError if there are none."""
    # Thread CPU time, so that load on the machine cannot make a valid value fail.
    remaining_seconds = _deadline.get() - time.thread_time()
    if remaining_seconds <= 0:
        raise TimeoutError
    return remaining_seconds


def _matches_pattern(pattern: str, text: str) -> bool:
    return compile_pattern(pattern).search(text, timeout=_check_deadline(), concurrent=True) is not None


def _find_nodes_with_pattern_properties(node: SchemaNode) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict) and node.get("patternProperties"):
        yield node
    for child in iter_subschemas(node):
        yield from _find_nodes_with_pattern_properties(child)


def _iter_nested_keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        for child in value.values():
            yield from _iter_nested_keys(child)
    elif isinstance(value, list):
        for child in value:
            yield from _iter_nested_keys(child)


def _expand_pattern_properties(root: dict[str, Any], value: Any) -> dict[str, Any]:
    """Copy `root`, replacing each `patternProperties` pattern with the literal keys of `value` it matches.

    jsonschema would run the original patterns without a timeout.
    """
    expanded_root: dict[str, Any] = json.loads(json.dumps(root))
    keys = set(_iter_nested_keys(value))
    for node in list(_find_nodes_with_pattern_properties(expanded_root)):
        expanded = {}
        for index, (pattern, subschema) in enumerate(node["patternProperties"].items()):
            matching_keys = [re.escape(key) for key in keys if _matches_pattern(pattern, key)]
            alternation = "|".join(matching_keys) if matching_keys else "(?!)"
            # The `(?#index)` comment keeps two patterns that match the same keys distinct.
            expanded[rf"(?#{index})\A(?:{alternation})\Z"] = subschema
        node["patternProperties"] = expanded
    return expanded_root


def _validate_pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches_pattern(pattern, value):
        yield ValidationError(f"{value!r} does not match the pattern {pattern}")


def _validate_reference(validator: Any, reference: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    # Without the cache, a recursive union takes time exponential in the depth of the value.
    cache = _reference_cache.get()
    key = (reference, id(value))
    if key not in cache:
        errors = Draft202012Validator.VALIDATORS["$ref"](validator, reference, value, schema)
        cache[key] = [_copy_error(_find_root_cause(error)) for error in islice(errors, _MAX_REPORTED_ISSUES)]
    yield from map(_copy_error, cache[key])


def _copy_error(error: ValidationError) -> ValidationError:
    """Copy a cached error, because jsonschema mutates an error's path as it propagates."""
    keyword: Any = error.validator
    return ValidationError(error.message, validator=keyword, path=error.absolute_path)


def _validate_format(validator: Any, format_name: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    try:
        if isinstance(value, str) and format_name.startswith("iri"):
            # The IRI parser takes minutes on long input. An IRI is a URI with unescaped non-ASCII characters.
            uri = re.sub(r"[^\x00-\x9f]", "%20", value)
            is_valid = FORMAT_CHECKER.conforms(uri, format_name.replace("iri", "uri"))
        else:
            is_valid = FORMAT_CHECKER.conforms(value, format_name)
    except (ArithmeticError, ValueError):  # a number in a duration or a regex overflowed
        is_valid = False
    if not is_valid:
        yield ValidationError(f"{value!r} is not a {format_name!r}")


def _validate_multiple_of(
    validator: Any, divisor: float, value: Any, schema: Any
) -> Iterator[ValidationError]:
    # Use exact arithmetic: in binary floating point, 19.99 is not a multiple of 0.01.
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(divisor)) != 0:
        yield ValidationError(f"{value!r} is not a multiple of {divisor}")


def _to_hashable(value: Any) -> Hashable:
    """Return a key that compares like the JSON value: `true` differs from `1`, and key order is ignored."""
    if isinstance(value, dict):
        return frozenset((key, _to_hashable(child)) for key, child in value.items())
    if isinstance(value, list):
        return ("list", *map(_to_hashable, value))
    return (isinstance(value, bool), value)


def _validate_unique_items(
    validator: Any, must_be_unique: bool, value: Any, schema: Any
) -> Iterator[ValidationError]:
    # jsonschema's implementation takes quadratic time on a list of objects.
    if not must_be_unique or not isinstance(value, list):
        return
    seen: set[Hashable] = set()
    for item in value:
        key = _to_hashable(item)
        if key in seen:
            # A small model repeats the same list unless the message includes the corrected one.
            unique_items = {_to_hashable(element): element for element in value}.values()
            corrected = json.dumps(list(unique_items), ensure_ascii=False)
            hint = f": {corrected}" if len(corrected) < 200 else ""
            yield ValidationError(f"{item!r} appears more than once, but the items must be unique{hint}")
            return
        seen.add(key)


def _add_deadline_check(validate_keyword: Callable[..., Any]) -> Callable[..., Any]:
    def validate_before_deadline(*arguments: Any) -> Any:
        _check_deadline()
        return validate_keyword(*arguments)

    return validate_before_deadline


_KEYWORD_VALIDATORS = {
    **Draft202012Validator.VALIDATORS,
    "$ref": _validate_reference,
    "format": _validate_format,
    "multipleOf": _validate_multiple_of,
    "pattern": _validate_pattern,
    "uniqueItems": _validate_unique_items,
}
# Keywords whose cost is not bounded by the size of the value.
_EXPENSIVE_KEYWORDS = (
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "if",
    "contains",
    "enum",
    "format",
    "unevaluatedItems",
    "unevaluatedProperties",
)
_Validator: Any = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    _KEYWORD_VALIDATORS
    | {keyword: _add_deadline_check(_KEYWORD_VALIDATORS[keyword]) for keyword in _EXPENSIVE_KEYWORDS},
)
