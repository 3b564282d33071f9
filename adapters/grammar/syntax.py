"""The declarative description of a model's output. The grammar, parser and draft template derive from it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from .delimiters import fill_placeholders, get_literal_prefix, is_tag
from .notation import ArgumentStyle

# "open": the prompt ends inside a thinking block. "optional": the model may start one. "closed": it may not.
ThinkingMode = Literal["open", "optional", "closed"]


@dataclass(frozen=True)
class CallSyntax:
    """The delimiters of an assistant turn. docs/formats.md describes each field.

    turn:   leading_whitespace (think_open REASONING think_close)? (answer | preamble? calls)
    answer: text_open TEXT text_close
    preamble: preamble_open TEXT preamble_close
    calls:  list_open call (call_separator call)* list_close turn_end
    call:   call_open ARGUMENTS call_close

    `call_open` and `call_close` may contain ${name}, ${id} and ${index}.
    """

    marker: str  # the start of `list_open + call_open` that distinguishes calls from text
    call_open: str
    call_close: str
    list_open: str = ""
    call_separator: str | None = None  # None allows one call per turn
    list_close: str = ""
    turn_end: str = ""  # the model may stop anywhere in this text, and in `text_close`
    argument_style: ArgumentStyle = field(default_factory=ArgumentStyle)
    optional_id: str = ""  # the part of `call_open` or `call_close` with ${id} that the model may omit
    alternate_call_open: str = ""  # with channels, another header for a turn's only call
    first_index: int = 0
    marker_optional: bool = False  # `marker` may precede `list_open`, and is not part of it
    allows_empty_list: bool = False  # the model writes an empty list to make no call
    leading_whitespace: str = ""
    think_open: str = "<think>\n"
    think_close: str = "\n</think>\n\n"
    text_open: str = ""
    text_close: str = ""
    preamble_open: str = ""
    preamble_close: str = ""

    @property
    def has_channels(self) -> bool:
        """Whether text has an opening delimiter, so that the start of a message determines its kind."""
        return bool(self.text_open)

    @property
    def before_name(self) -> str:
        """The text of a call before its first placeholder."""
        return get_literal_prefix(self.call_open)

    @property
    def calls_prefix(self) -> str:
        """The text before the first placeholder of the first call."""
        return self.list_open + self.before_name

    @property
    def marker_after_text(self) -> str:
        """The text that ends a preamble and starts the calls, or "" if no text can precede calls."""
        if self.has_channels and not self.preamble_open and not is_tag(self.marker):
            return ""
        return (self.preamble_close + self.marker).lstrip()

    @property
    def can_skip_reasoning(self) -> bool:
        """Whether output that starts with the marker is calls, even if the prompt opens the reasoning."""
        return (
            is_tag(self.marker)
            and not self.has_channels
            and not self.think_close.lstrip().startswith(self.marker)
        )

    def format_call_header(self, name: str) -> str:
        """Return the text of a call up to its arguments, or up to its id or index if it has one."""
        return get_literal_prefix(fill_placeholders(self.call_open.replace(self.optional_id, ""), name=name))

    def format_calls(self, calls: Iterable[tuple[str, str]]) -> str:
        """Format (tool name, arguments as JSON text) pairs as the model would generate them."""
        formatted_calls = []
        for index, (name, arguments) in enumerate(calls, self.first_index):
            call_open, call_close = (
                fill_placeholders(
                    delimiter.replace(self.optional_id, ""), name=name, id=f"call{index:05}", index=str(index)
                )
                for delimiter in (self.call_open, self.call_close)
            )
            formatted_calls.append(call_open + self.argument_style.format_arguments(arguments) + call_close)
        return self.list_open + (self.call_separator or "").join(formatted_calls) + self.list_close

    def format_preamble(self, text: str) -> str:
        """Format `text` as the model would generate it before calls."""
        return self.preamble_open + text + self.preamble_close
