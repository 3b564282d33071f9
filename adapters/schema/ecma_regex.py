"""Translates JSON Schema patterns, which use ECMAScript syntax, for the `regex` package."""

import regex

from ..caching import MIB, cache_by_size

_BYTES_PER_UNROLLED_CHARACTER = 400  # measured: the compiler unrolls each quantifier's minimum repeats
_ESCAPE_SOURCE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
    r"|\\u\{[0-9a-fA-F]{1,6}\}|\\[pPN]\{[^{}]*\}|\\k<\w+>|\\c[a-zA-Z]|\\."
)
_ESCAPE = regex.compile(_ESCAPE_SOURCE, regex.DOTALL)
# One token of a pattern: an escape, a character class, a `{m,n}` quantifier or a single character.
_TOKEN = regex.compile(
    _ESCAPE_SOURCE + r"|\[(?:\\.|[^\]\\])*+\]|\{(?P<min_repeats>\d{1,20})(?:,\d*)?\}|\{,\d+\}|.", regex.DOTALL
)
_TOKEN_REPLACEMENTS = {
    "$": r"\Z",  # ECMAScript's `$` does not match before a trailing newline
    r"\d": "[0-9]",
    "[^]": "(?s:.)",
    "{": r"\{",  # `regex` would parse `{s}` as a fuzzy matching constraint
}


@cache_by_size(32 * MIB, lambda _, pattern: _BYTES_PER_UNROLLED_CHARACTER * estimate_unrolled_length(pattern))
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    return regex.compile(_TOKEN.sub(_translate_token, pattern), cache_pattern=False)


def _translate_token(match: regex.Match[str]) -> str:
    token = match[0]
    return _TOKEN_REPLACEMENTS.get(token) or _ESCAPE.sub(_translate_escape, token)


def _translate_escape(match: regex.Match[str]) -> str:
    escape = match[0]
    if len(escape) == 2 or escape[1] in "pPN":  # same syntax in both dialects
        return escape
    if escape[1] == "k":  # named backreference
        return f"(?P={escape[3:-1]})"
    if escape[1] == "c":  # control character
        return rf"\x{ord(escape[2]) % 32:02x}"
    if escape[2] == "{":  # code point
        return rf"\U{escape[3:-1]:0>8}"
    return bytes.fromhex(escape.replace(r"\u", "")).decode("utf-16-be")  # surrogate pair


def estimate_unrolled_length(pattern: str) -> int:
    """Estimate the length of `pattern` after the compiler unrolls each quantifier's minimum repeats."""
    group_lengths = [0]  # a stack with one entry per open group
    last_atom_length = 0
    for token in _TOKEN.finditer(pattern):
        if token["min_repeats"]:
            group_lengths[-1] += last_atom_length * max(int(token["min_repeats"]) - 1, 0)
        elif token[0] == "(":
            group_lengths.append(0)
        else:
            closes_group = token[0] == ")" and len(group_lengths) > 1
            last_atom_length = group_lengths.pop() if closes_group else 1
            group_lengths[-1] += last_atom_length
    return sum(group_lengths)
