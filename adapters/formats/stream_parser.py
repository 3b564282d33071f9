"""Incrementally splits model output into reasoning, text and tool calls.

The result does not depend on chunk boundaries, and parsing takes linear time.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from ..grammar.delimiters import get_literal_prefix, iter_closing_forms
from ..grammar.syntax import CallSyntax, ThinkingMode
from .call_parser import ArgumentTypeLookup, ParsedCalls, parse_calls
from .fallback_parser import CODE_FENCE, FallbackParser

SegmentKind = Literal["reasoning", "text"]
ParserState = Literal[
    "start",  # a thinking block may open
    "reasoning",  # inside the thinking block
    "answer_start",  # not yet known whether the answer is text or calls
    "text",
    "possible_call",  # only the rest of the output can tell whether the buffered text is markup
    "calls",  # after the call marker
]
_INITIAL_STATES: dict[ThinkingMode, ParserState] = {
    "open": "reasoning",
    "optional": "start",
    "closed": "answer_start",
}


@dataclass(frozen=True)
class ParsedSegment:
    kind: SegmentKind
    text: str


@dataclass(frozen=True)
class ParserConfig:
    syntax: CallSyntax
    thinking: ThinkingMode
    tool_names: Collection[str]
    get_argument_types: ArgumentTypeLookup
    markup_is_text: bool = False  # treat the call marker as ordinary text
    json_answer: bool = False  # recognize the marker only at the start; later it is inside a JSON string
    continues_text: bool = False  # the prompt ends inside the answer text


class StreamParser:
    """A state machine over one output. Reasoning and text are streamed; calls are parsed in `finish`."""

    def __init__(self, config: ParserConfig) -> None:
        self.state: ParserState = "text" if config.continues_text else _INITIAL_STATES[config.thinking]
        self._config = config
        self._syntax = syntax = config.syntax
        self._fallback_parser = FallbackParser(
            syntax, config.tool_names, config.get_argument_types, config.json_answer
        )
        self._finds_calls_in_text = not config.markup_is_text and not config.json_answer
        self._closing_forms = tuple(iter_closing_forms(syntax.text_close))
        self._text_marker = syntax.marker_after_text if self._finds_calls_in_text else ""
        fence = CODE_FENCE if self._finds_calls_in_text else ""
        delimiters = filter(None, [*self._closing_forms, self._text_marker, fence])
        self._text_delimiters = sorted(delimiters, key=len, reverse=True)
        first_characters = "".join(delimiter[0] for delimiter in self._text_delimiters) + "<[{"
        self._delimiter_start = re.compile(f"[{re.escape(first_characters)}]")
        self._pending_text = ""  # may be the start of a delimiter
        self._pending_whitespace: list[str] = []  # dropped if a delimiter follows
        self._buffered_chunks: list[str] = []
        self._section_has_content = config.continues_text  # leading whitespace is dropped until this is set
        self._is_in_code_fence = False
        self._last_character = ""  # of the emitted text
        self._is_final = False  # no more text will come
        self._segments: list[ParsedSegment] = []

    def feed(self, text: str) -> list[ParsedSegment]:
        """Consume the next chunk of output, and return the segments that are ready to stream."""
        self._process_chunk(text)
        segments, self._segments = self._segments, []
        return segments

    def finish(self, truncated: bool = False) -> tuple[list[ParsedSegment], ParsedCalls | None]:
        """Return the buffered segments, and the parsed calls or None if the output started no call."""
        self._is_final = True
        if truncated and self._is_partial_markup(self._pending_text):
            self._pending_text = ""
        if self.state in ("start", "answer_start"):
            self.state = "possible_call"
        self._process_chunk("")
        parsed = None
        while self.state == "possible_call" and parsed is None:
            parsed = self._resolve_buffered_text(truncated)
        if self.state == "calls":
            text = "".join(self._buffered_chunks)
            parsed = parse_calls(text, self._syntax, self._config.get_argument_types, after_marker=True)
        if parsed is None:
            if self.state == "text" and self._pending_whitespace:
                self._segments.append(ParsedSegment("text", "".join(self._pending_whitespace)))
        elif not truncated:  # cut-off text after a call may be the start of another
            self._pending_whitespace = ["\n"]
            self._emit_segment("text", parsed.trailing_text.strip())
        return self._segments, parsed

    def _is_partial_markup(self, text: str) -> bool:
        """Return whether `text` is the start of a delimiter that the token limit cut off."""
        syntax = self._syntax
        delimiters = [syntax.marker_after_text, syntax.calls_prefix, syntax.text_close]
        delimiters += [syntax.think_open, syntax.think_close, syntax.text_open, syntax.preamble_open]
        text = text.strip()
        return len(text) > 1 and any(delimiter.lstrip().startswith(text) for delimiter in delimiters)

    def _resolve_buffered_text(self, truncated: bool) -> ParsedCalls | None:
        """Return the calls in the buffered text, or continue to parse it as text and return None."""
        text = "".join(self._buffered_chunks)
        self._buffered_chunks = []
        self.state = "text"
        closing_form = max(filter(text.startswith, self._closing_forms), key=len, default="")
        rest = text.removeprefix(closing_form).lstrip()
        if closing_form and (not rest or (self._text_marker and rest.startswith(self._text_marker))):
            self._pending_whitespace = []
            self._process_chunk(rest)
            return None
        if self._is_in_code_fence and not closing_form:
            # A closed fence holds an example. Otherwise the model has to repeat the call outside one.
            if CODE_FENCE not in text:
                return ParsedCalls(malformed=True)
        elif not self._config.markup_is_text and (
            parsed := self._fallback_parser.parse_output(text, truncated)
        ):
            return parsed
        # Skip the first character, so that the same text is not buffered again.
        skipped_count = 0 if text.startswith(CODE_FENCE) else 1
        self._emit_segment("text", text[:skipped_count])
        self._process_chunk(text[skipped_count:])
        return None

    def _process_chunk(self, chunk: str) -> None:
        text = self._pending_text + chunk
        # One chunk can pass through several states, so each `if` falls through to the next.
        if self.state == "start":
            text = self._process_start(text.lstrip())
        if self.state == "reasoning":
            text = self._process_reasoning(text)
        if self.state == "answer_start":
            text = self._process_answer_start(text.lstrip())
        if self.state == "text":
            text = self._process_text(text)
        if self.state in ("calls", "possible_call"):
            self._buffered_chunks.append(text)
            text = ""
        self._pending_text = text

    # Each `_process_*` method handles one state, may enter the next, and returns the unconsumed text.

    def _process_start(self, text: str) -> str:
        think_open = self._syntax.think_open.strip()
        if text.startswith(think_open):
            self.state = "reasoning"
        elif not think_open.startswith(text):
            self.state = "answer_start"
        return text.removeprefix(think_open)

    def _process_reasoning(self, text: str) -> str:
        syntax = self._syntax
        may_be_calls = (
            self._config.thinking == "open" and syntax.can_skip_reasoning and self._config.tool_names
        )
        if may_be_calls and not self._section_has_content:
            text = text.lstrip()
            if text.startswith(syntax.marker):
                self.state = "calls"
                return text.removeprefix(syntax.marker)
            if syntax.marker.startswith(text) and not self._is_final:
                return text
        think_close = syntax.think_close.strip()
        reasoning, found_close, rest = text.partition(think_close)
        if not found_close and not self._is_final:
            split_index = len(text) - _get_partial_match_length(text, think_close)
            reasoning, rest = text[:split_index], text[split_index:]
        self._emit_segment("reasoning", reasoning)
        if found_close:
            self.state = "answer_start"
            self._section_has_content = False
            self._last_character = ""
        return rest

    def _process_answer_start(self, text: str) -> str:
        syntax = self._syntax
        if self._config.thinking != "closed" and not syntax.has_channels:
            think_close = syntax.think_close.strip()
            while think_close and text.startswith(think_close):  # the model repeated it
                text = text.removeprefix(think_close).lstrip()
            if think_close.startswith(text):
                return text
        states_by_opening: dict[str, ParserState] = {syntax.text_open: "text", syntax.preamble_open: "text"}
        if not self._config.markup_is_text:
            states_by_opening[syntax.marker] = "calls"
            states_by_opening[get_literal_prefix(syntax.alternate_call_open)] = "calls"
        for opening in sorted(filter(None, states_by_opening), key=len, reverse=True):
            if text.startswith(opening):
                self.state = states_by_opening[opening]
                return text.removeprefix(syntax.marker if self.state == "calls" else opening)
            if opening.startswith(text):
                return text
        could_start_call = (
            False if self._config.markup_is_text else self._fallback_parser.could_start_call(text)
        )
        if text and could_start_call is not None:
            self.state = "possible_call" if could_start_call else "text"
        return text

    def _process_text(self, text: str) -> str:
        position = 0
        while match := self._delimiter_start.search(text, position):
            self._emit_segment("text", text[position : match.start()])
            position = match.start()
            delimiter = self._match_delimiter(text, position)
            is_call = not delimiter and self._starts_unmarked_call(text, position)
            if delimiter is None or is_call is None:
                return text[position:]
            if delimiter and delimiter == self._text_marker and not self._is_in_code_fence:
                self.state = "calls"
                return text[position + len(delimiter) :]
            if is_call or delimiter not in ("", CODE_FENCE):
                self.state = "possible_call"
                return text[position:]
            self._is_in_code_fence ^= delimiter == CODE_FENCE
            self._emit_segment("text", delimiter or match[0])
            position += len(delimiter or match[0])
        self._emit_segment("text", text[position:])
        return ""

    def _match_delimiter(self, text: str, position: int) -> str | None:
        """Return the longest delimiter at `position`, "" if there is none, or None if more text is needed."""
        for delimiter in self._text_delimiters:
            candidate = text[position : position + len(delimiter)]
            if candidate == delimiter:
                return delimiter
            if delimiter.startswith(candidate) and not self._is_final:
                return None
        return ""

    def _starts_unmarked_call(self, text: str, position: int) -> bool | None:
        is_in_code = self._is_in_code_fence or self._last_character == "`"
        if is_in_code or not self._finds_calls_in_text or not self._config.tool_names:
            return False
        is_call = self._fallback_parser.starts_definite_call(text, position)
        return bool(is_call) if self._is_final else is_call

    def _emit_segment(self, kind: SegmentKind, text: str) -> None:
        """Emit `text`, buffering its trailing whitespace until more content follows."""
        if not self._section_has_content:
            text = text.lstrip()
            self._pending_whitespace = []
        self._last_character = text[-1:] or self._last_character
        content = text.rstrip()
        if content:
            self._segments.append(ParsedSegment(kind, "".join(self._pending_whitespace) + content))
            self._pending_whitespace = []
            self._section_has_content = True
        if len(text) > len(content):
            self._pending_whitespace.append(text[len(content) :])


def _get_partial_match_length(text: str, delimiter: str) -> int:
    """Return the length of the longest suffix of `text` that is a prefix of `delimiter`."""
    for length in range(min(len(delimiter), len(text)), 0, -1):
        if text.endswith(delimiter[:length]):
            return length
    return 0
