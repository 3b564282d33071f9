"""Addresses the values inside a parsed JSON document."""

from collections.abc import Iterator
from typing import Any

# The keys and indices that lead from the root to a value.
Location = tuple[str | int, ...]


def iter_values(document: Any, location: Location = ()) -> Iterator[tuple[Location, Any]]:
    """Yield `document` and every value nested in it, each with its location."""
    yield location, document
    if isinstance(document, dict):
        for key, child in document.items():
            yield from iter_values(child, (*location, key))
    elif isinstance(document, list):
        for index, child in enumerate(document):
            yield from iter_values(child, (*location, index))


def iter_scalars(document: Any) -> Iterator[str | float]:
    """Yield every string and number in `document`."""
    return (value for _, value in iter_values(document) if isinstance(value, str) or is_number(value))


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def get_value(document: Any, location: Location) -> Any:
    """Return the value at `location`, or None if `document` has none there."""
    try:
        for step in location:
            if isinstance(document, str):
                return None
            document = document[step]
    except (LookupError, TypeError):
        return None
    return document


def replace_value(document: Any, location: Location, value: Any) -> Any:
    """Return a copy of `document` with `value` at `location`."""
    if not location:
        return value
    copy = document.copy()
    copy[location[0]] = replace_value(document[location[0]], location[1:], value)
    return copy
