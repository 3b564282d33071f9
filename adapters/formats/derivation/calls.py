"""Derives the delimiters of calls, from renderings of one call, two calls, and text with a call."""

import re
from dataclasses import replace

from ...grammar.delimiters import (
    ID,
    INDEX,
    NAME,
    get_literal_prefix,
    is_tag,
    split_atoms,
)
from ...grammar.syntax import CallSyntax
from .arguments import derive_argument_style
from .comparison import DerivationError, get_common_prefix, get_common_suffix, take_from_last_tag
from .frames import TurnFrame
from .probes import DEFAULT_ARGUMENTS, TEXT, TOOL_NAMES, Prober

_TAG = r"(?:<[^<>]+>|\[[A-Z_]+\])"
# A model may omit an id that is the last member of a JSON call, or that has a tag of its own after the name.
_OPTIONAL_ID_PATTERN = re.compile(
    rf',\s*"\w+":\s*"{re.escape(ID)}"(?=\s*\}})|(?<={re.escape(NAME)}){_TAG}{re.escape(ID)}(?={_TAG})'
)
_CHANNEL_HEADER_PATTERN = re.compile(
    rf"(?P<recipient>[\w=.]+{re.escape(NAME)})(?P<tag>{_TAG})(?P<channel>\w+)"
)


def derive_call_syntax(prober: Prober, frame: TurnFrame) -> CallSyntax:
    """Return the syntax of a template that renders calls. Raises DerivationError if it fits none."""
    style, arguments_text = derive_argument_style(
        lambda values: frame.render_output(prober.build_calls(values))
    )

    def split_at_arguments(call_count: int, content: str = "") -> list[str]:
        output = frame.render_output(prober.build_calls(*[DEFAULT_ARGUMENTS] * call_count, content=content))
        return [_insert_placeholders(part) for part in frame.cut_turn_end(output).split(arguments_text)]

    single, double = split_at_arguments(1), split_at_arguments(2)
    if len(single) != 2:
        raise DerivationError(f"expected the arguments {arguments_text!r} once in a call")
    opening, closing = single[0].lstrip(), single[1]
    if len(double) == 3:
        syntax = _split_parallel_calls(opening, double[1], double[2])
        if not closing.endswith(syntax.list_close):  # only parallel calls have the closing delimiter
            syntax = replace(syntax, list_close="", turn_end=syntax.list_close)
    else:
        syntax = CallSyntax("", call_open=opening, call_close="", list_close=closing)
    syntax = frame.apply_to_syntax(replace(syntax, argument_style=style))
    syntax = _split_turn_end(syntax, frame.ends_with_stop_token(prober.build_calls()))
    if syntax.call_separator is None:
        syntax = replace(syntax, call_close=syntax.list_close, list_close="")
    if NAME not in syntax.call_open + syntax.call_close:
        raise DerivationError("the tool's name is not part of each call")
    optional_id = _OPTIONAL_ID_PATTERN.search(syntax.call_open + "\0" + syntax.call_close)
    syntax = replace(syntax, optional_id=optional_id[0] if optional_id else "")
    syntax = replace(syntax, alternate_call_open=_reorder_channel_header(syntax))
    return _add_preamble(_add_marker(syntax), split_at_arguments(1, TEXT)[0])


def _insert_placeholders(text: str) -> str:
    return re.sub("call0000[01]", ID, re.sub("|".join(TOOL_NAMES), NAME, text))


def _split_parallel_calls(opening: str, between_calls: str, closing: str) -> CallSyntax:
    """Find what repeats for each call, given the text before, between and after two calls' arguments."""
    first_index = 0
    opening_atoms, between_atoms, closing_atoms = map(split_atoms, (opening, between_calls, closing))
    # Align the ends and then the starts. A number that increases from one call to the next is an index.
    for first_atoms, second_atoms, positions in (
        (opening_atoms, between_atoms, range(-1, -min(len(opening_atoms), len(between_atoms)) - 1, -1)),
        (between_atoms, closing_atoms, range(min(len(between_atoms), len(closing_atoms)))),
    ):
        for position in positions:
            first, second = first_atoms[position], second_atoms[position]
            if first.isdecimal() and second.isdecimal() and first != second:
                first_index = int(first)
                first_atoms[position] = second_atoms[position] = INDEX
            elif first != second:
                break
    opening, between_calls, closing = map("".join, (opening_atoms, between_atoms, closing_atoms))
    call_close = get_common_prefix(between_calls, closing).rstrip()
    between_calls = between_calls.removeprefix(call_close)
    call_open = get_common_suffix(opening, between_calls).lstrip()
    return CallSyntax(
        marker="",
        call_open=call_open,
        call_close=call_close,
        list_open=opening.removesuffix(call_open),
        call_separator=between_calls.removesuffix(call_open),
        list_close=closing.removeprefix(call_close),
        first_index=first_index,
    )


def _split_turn_end(syntax: CallSyntax, has_stop_token: bool) -> CallSyntax:
    """Move the end of `list_close` that may be or precede a stop token into `turn_end`."""
    closing = syntax.list_close.rstrip()
    turn_end = get_common_suffix(closing, syntax.text_close.rstrip())
    if not turn_end.strip() and not has_stop_token and is_tag(last_tag := take_from_last_tag(closing)):
        turn_end = last_tag
    list_close = closing.removesuffix(turn_end).rstrip()
    return replace(
        syntax, list_close=list_close, turn_end=syntax.list_close.removeprefix(list_close) + syntax.turn_end
    )


def _reorder_channel_header(syntax: CallSyntax) -> str:
    """Return `call_open` with its channel before its recipient, or "" if it does not have these two fields.

    If the channel's tag also opens text, a model that writes the tag first could otherwise never call.
    """
    match = _CHANNEL_HEADER_PATTERN.match(syntax.call_open)
    if not match or not syntax.text_open.startswith(match["tag"]):
        return ""
    return f"{match['tag']}{match['channel']} {match['recipient']}{syntax.call_open[match.end() :]}"


def _add_marker(syntax: CallSyntax) -> CallSyntax:
    """Select the shortest start of the calls that ordinary text is unlikely to contain."""
    prefix = get_literal_prefix(syntax.list_open + syntax.call_open)
    marker = ""
    for atom in split_atoms(prefix):
        if atom == "{" and not syntax.has_channels:
            break
        marker += atom
        if is_tag(atom) and not syntax.text_close.lstrip().startswith(marker):
            break
    marker = marker.rstrip()
    if syntax.has_channels or re.search(r"\w", marker) or len(marker) > 2:
        return replace(syntax, marker=marker)
    return replace(syntax, marker="", marker_optional=True)


def _add_preamble(syntax: CallSyntax, before_arguments: str) -> CallSyntax:
    """Add the delimiters of text before calls, given the start of a turn that has both."""
    preamble_open, found_text, after_text = before_arguments.partition(TEXT)
    opening = syntax.list_open + syntax.call_open
    opening = opening.replace(INDEX, str(syntax.first_index))
    is_reasoning = preamble_open.strip() == syntax.think_open.strip()
    if not found_text or is_reasoning or not after_text.endswith(opening):
        return syntax
    return replace(
        syntax,
        preamble_open=preamble_open.lstrip(),
        preamble_close=after_text.removesuffix(opening),
    )
