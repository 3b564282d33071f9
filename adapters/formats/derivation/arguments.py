"""Derives how a template writes arguments, from calls that differ only in their arguments."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ...grammar.delimiters import KEY, TYPE
from ...grammar.notation import JSON_CONSTANTS, PYTHON_CONSTANTS, ArgumentStyle, ValueNotation
from .comparison import DerivationError, get_common_prefix, get_common_suffix, get_text_between
from .probes import DEFAULT_ARGUMENTS, KEYS, NUMBERS, STRING

RenderArguments = Callable[[Mapping[str, Any]], str]  # returns the turn of one call with these arguments

_NUMBER, _SECOND_NUMBER = map(str, NUMBERS)
_OBJECT_PATTERN = re.compile(rf"""\{{\s*(["']){KEYS[0]}\1\s*:\s*{_NUMBER}(?P<padding>\s*)\}}""")
_CONTAINER = {KEYS[1]: [NUMBERS[1], STRING, True, False, None]}
_CONTAINER_PATTERN = re.compile(
    rf"\{{(?P<padding>\s*)(?P<key_quote>[^\s{{]*?){KEYS[1]}(?P=key_quote)(?P<key_separator>\s*[:=]\s*)"
    rf"\[(?P<inner_padding>\s*){_SECOND_NUMBER}(?P<item_separator>,\s*)(?P<quote>\S+?){STRING}(?P=quote)"
    r",\s*(?P<true>\w+),\s*(?P<false>\w+),\s*(?P<null>\w+)"
)
# For each JSON type, a value and a pattern for where its text starts.
_SAMPLES_BY_TYPE: dict[str, tuple[Any, str]] = {
    "string": (STRING, STRING),
    "integer": (NUMBERS[0], _NUMBER),
    "number": (NUMBERS[0] + 0.5, _NUMBER),
    "boolean": (True, "true|True"),
    "null": (None, "null|None"),
    "array": ([NUMBERS[0]], rf"\[\s*{_NUMBER}"),
    "object": ({KEYS[1]: NUMBERS[0]}, rf"\{{[^{{]*?{KEYS[1]}"),
}
_MARKUP_STRING = f"{STRING}<&\n{STRING}"


def derive_argument_style(render: RenderArguments) -> tuple[ArgumentStyle, str]:
    """Return the style, and the text in which it writes DEFAULT_ARGUMENTS."""
    containers = _derive_notation(render({KEYS[0]: _CONTAINER}))
    if match := _OBJECT_PATTERN.search(render(DEFAULT_ARGUMENTS)):
        base_indent = len(match["padding"].removeprefix("\n")) if containers.indent else 0
        return ArgumentStyle(containers=replace(containers, base_indent=base_indent)), match[0]
    style = replace(_NamedArgumentDeriver(render).derive_style(), containers=containers)
    return style, style.format_argument_open(KEYS[0], "integer") + _NUMBER + style.format_argument_close(
        KEYS[0]
    )


def _derive_notation(turn: str) -> ValueNotation:
    match = _CONTAINER_PATTERN.search(turn)
    if match is None:
        return ValueNotation()
    indent = len(match["inner_padding"]) - len(match["padding"])
    return ValueNotation(
        item_separator=", " if indent else match["item_separator"],
        key_separator=match["key_separator"],
        indent=indent,
        quote=match["quote"],
        quotes_keys=bool(match["key_quote"]),
        constants=(match["true"], match["false"], match["null"]),
    )


class _NamedArgumentDeriver:
    def __init__(self, render: RenderArguments) -> None:
        self._render = render
        self._before_number, _, self._after_number = render(DEFAULT_ARGUMENTS).partition(_NUMBER)

    def derive_style(self) -> ArgumentStyle:
        before_string, found_string, after_string = self._render({KEYS[0]: STRING}).partition(STRING)
        if not found_string or not after_string.endswith(self._after_number):
            raise DerivationError("a string argument and a number argument end differently")
        string_close = after_string.removesuffix(self._after_number)
        is_quoted = bool(string_close) and before_string.endswith(string_close)
        quote = string_close if is_quoted else ""
        style = self._derive_delimiters()
        style = replace(style, empty_arguments=self._derive_empty_arguments(style))
        if not is_quoted:
            style = self._add_verbatim_delimiters(style, "" if string_close else before_string)
        is_python = "True" in self._render({KEYS[0]: True}).partition(KEYS[0])[2]
        scalars = ValueNotation(
            quote=quote or '"', constants=PYTHON_CONSTANTS if is_python else JSON_CONSTANTS
        )
        style = replace(style, value_format="literal" if is_quoted else "bare", scalars=scalars)
        return self._add_type_labels(style, quote or style.verbatim_open)

    def _derive_delimiters(self) -> ArgumentStyle:
        turn = self._render(dict(zip(KEYS, NUMBERS, strict=True)))
        between_arguments = get_text_between(turn, _NUMBER, KEYS[1])
        before_first_key, _, after_key = self._before_number.partition(KEYS[0])
        argument_close = get_common_prefix(between_arguments, self._after_number)
        between_arguments = between_arguments.removeprefix(argument_close)
        before_key = get_common_suffix(before_first_key, between_arguments)
        return ArgumentStyle(
            argument_open=before_key + KEY + after_key.replace(KEYS[0], KEY),
            argument_close=argument_close.replace(KEYS[0], KEY),
            separator=between_arguments.removesuffix(before_key),
        )

    def _derive_empty_arguments(self, style: ArgumentStyle) -> str:
        before = self._before_number.removesuffix(style.format_argument_open(KEYS[0], "integer"))
        after = self._after_number.removeprefix(style.format_argument_close(KEYS[0]))
        turn = self._render({})
        has_same_frame = turn.startswith(before) and turn.removeprefix(before).endswith(after)
        return turn.removeprefix(before).removesuffix(after) if has_same_frame else ""

    def _add_verbatim_delimiters(self, style: ArgumentStyle, before_plain_string: str) -> ArgumentStyle:
        """Find the delimiters around a string that contains markup, such as those of a CDATA section."""
        before, found_string, after = self._render({KEYS[0]: _MARKUP_STRING}).partition(_MARKUP_STRING)
        verbatim_close = after.removesuffix(self._after_number)
        if not found_string or not verbatim_close:
            return style
        verbatim_open = before.removeprefix(before_plain_string or self._before_number)
        return replace(style, verbatim_open=verbatim_open, verbatim_close=verbatim_close)

    def _add_type_labels(self, style: ArgumentStyle, string_open: str) -> ArgumentStyle:
        """Replace the part of `argument_open` that depends on the value's type with a placeholder."""
        argument_open = style.format_argument_open(KEYS[0], "integer")
        start = len(self._before_number) - len(argument_open)
        openings = {}
        for json_type, (value, pattern) in _SAMPLES_BY_TYPE.items():
            turn = self._render({KEYS[0]: value})
            # The label may spell a constant too, so the value is the last match.
            if matches := list(re.finditer(pattern, turn)):
                opening = turn[start : matches[-1].start()].replace(KEYS[0], KEY)
                openings[json_type] = opening.removesuffix(string_open) if json_type == "string" else opening
        prefix = get_common_prefix(*openings.values())
        suffix = get_common_suffix(*(opening.removeprefix(prefix) for opening in openings.values()))
        labels = {
            name: opening.removeprefix(prefix).removesuffix(suffix) for name, opening in openings.items()
        }
        if not any(labels.values()):
            return style
        if any(len(label) > 40 or KEY in label for label in labels.values()):
            raise DerivationError("the delimiters of an argument differ by its type in more than a label")
        return replace(
            style,
            argument_open=prefix + TYPE + suffix,
            type_labels=tuple(labels.items()),
        )
