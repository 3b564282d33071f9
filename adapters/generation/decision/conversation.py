"""The facts about a conversation that the features of its calls depend on."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ...formats.escaping import parse_history_arguments
from ...messages import Message, ToolCall
from ..history import get_message_texts
from .grounding import TextIndex, detect_language, extract_text_terms

_RESULT_PREFIX_LENGTH = 300
_QUESTION_PATTERN = re.compile(r"[^.!?。！？\n]{1,200}[?？]")
_PROHIBITION_PATTERN = re.compile(
    r"\b(?:do not|don['’]t|no need to) (?!know|have|forget)[^,.;!?\n]{1,60}|(?:不要|先别|先不|不用)\w{1,8}",
    re.IGNORECASE,
)
_EMPTY_FIELD_PATTERN = re.compile(r"""["']\w+["']\s*:\s*(?:null|none|false|0|""|''|\[\]|\{\})(?![\w.])""")
_ERROR_PATTERN = re.compile("error|exception|fail|invalid|unknown|not found|错误|失败|无法|没有找到")
_RETRY_PATTERN = re.compile("again|retry|timeout|timed out|temporar|重试|再试|稍后|超时")


class Conversation:
    """Each property is computed on first use. A turn starts at the latest user message."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages
        user_indices = [index for index, message in enumerate(messages) if message.role == "user"]
        self._turn_start = max(user_indices, default=0)
        self.follows_result = messages[-1].role == "tool"

    @cached_property
    def request_text(self) -> str:
        """The latest user messages, preceded by any assistant question they answer and its context."""
        parts: list[str] = []
        for message in reversed(self._messages[: self._turn_start + 1]):
            if message.role != "assistant":
                if message.role != "user" and parts:
                    break
                parts.append(message.content)
            elif questions := _QUESTION_PATTERN.findall(message.content[-_RESULT_PREFIX_LENGTH:]):
                parts.append(questions[-1])
            else:
                break
        return "\n".join(reversed(parts))

    @cached_property
    def language(self) -> str:
        return detect_language(self.request_text)

    @cached_property
    def request_terms(self) -> frozenset[str]:
        """The terms of the request, outside of what it forbids."""
        return extract_text_terms(_PROHIBITION_PATTERN.sub(" ", self.request_text))

    @cached_property
    def index(self) -> TextIndex:
        """Covers all messages."""
        return TextIndex(text for message in self._messages for text in get_message_texts(message))

    @cached_property
    def request_index(self) -> TextIndex:
        return TextIndex([self.request_text])

    @cached_property
    def result_text(self) -> str:
        """The tool results of this turn, each after its tool's name."""
        turn = self._messages[self._turn_start :]
        return "\n".join(f"{message.name} {message.content}" for message in turn if message.role == "tool")

    @cached_property
    def result_index(self) -> TextIndex:
        return TextIndex([self.result_text])

    @cached_property
    def has_context(self) -> bool:
        """Whether a value could be inferred from a message other than the request."""
        return any(message.content not in self.request_text for message in self._messages)

    @property
    def result_is_error(self) -> bool:
        return bool(_ERROR_PATTERN.search(self._result_prefix))

    @property
    def result_suggests_retry(self) -> bool:
        return bool(_RETRY_PATTERN.search(self._result_prefix))

    @cached_property
    def turn_calls(self) -> list[ToolCall]:
        return [call for message in self._messages[self._turn_start :] for call in message.calls]

    def has_called_tool(self, name: str, in_this_turn: bool) -> bool:
        return any(call.name == name for call in (self.turn_calls if in_this_turn else self._all_calls))

    def count_identical_calls(self, call: ToolCall) -> int:
        """Count the earlier calls that equal `call`: in this turn after a result, else in all turns."""
        return self._earlier_calls.count((call.name, parse_history_arguments(call.arguments)))

    @cached_property
    def _earlier_calls(self) -> list[tuple[str, Any]]:
        calls = self.turn_calls if self.follows_result else self._all_calls
        return [(call.name, parse_history_arguments(call.arguments)) for call in calls]

    @cached_property
    def _all_calls(self) -> list[ToolCall]:
        return [call for message in self._messages for call in message.calls]

    @cached_property
    def _result_prefix(self) -> str:
        """The start of the latest result, without fields such as `"error": null`."""
        content = self._messages[-1].content if self.follows_result else ""
        return _EMPTY_FIELD_PATTERN.sub("", content[:_RESULT_PREFIX_LENGTH].lower())
