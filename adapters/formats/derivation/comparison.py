"""Compares renderings atom by atom, so that a common part never ends inside a tag or a word."""

from itertools import takewhile

from ...grammar.delimiters import is_tag, split_atoms


class DerivationError(Exception):
    """The template's renderings do not fit any format that `CallSyntax` can describe."""


def _take_common_atoms(atom_lists: list[list[str]]) -> list[str]:
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*atom_lists, strict=False))
    return [column[0] for column in columns]


def get_common_prefix(*texts: str) -> str:
    return "".join(_take_common_atoms([split_atoms(text) for text in texts]))


def get_common_suffix(*texts: str) -> str:
    return "".join(_take_common_atoms([split_atoms(text)[::-1] for text in texts])[::-1])


def get_text_between(text: str, start: str, end: str) -> str:
    """Return the text between the first `start` and the next `end`."""
    _, found_start, rest = text.partition(start)
    between, found_end, _ = rest.partition(end)
    if not found_start or not found_end:
        raise DerivationError(f"expected {start!r} and then {end!r} in {text!r}")
    return between


def take_through_first_tag(text: str) -> str:
    """Return `text` up to the end of its first tag, or all of it if it has none."""
    tag = next(filter(is_tag, split_atoms(text)), None)
    return text[: text.index(tag) + len(tag)] if tag else text


def take_from_last_tag(text: str) -> str:
    """Return `text` from the start of its last tag, or "" if it has none."""
    tag = next(filter(is_tag, reversed(split_atoms(text))), None)
    return text[text.rindex(tag) :] if tag else ""


def remove_loose_prefix(text: str, prefix: str) -> str:
    """Remove `prefix` from `text` if it comes first, ignoring differences in whitespace."""
    rest = text
    for word in prefix.split():
        if not rest.lstrip().startswith(word):
            return text
        rest = rest.lstrip().removeprefix(word)
    return rest
