"""Message, tool call and tool definition types, independent of any wire protocol."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from .grammar.user_grammar import UserGrammar


@dataclass(frozen=True)
class ToolDefinition:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON Schema
    input_grammar: "UserGrammar | None" = None  # of a custom tool; see `generation.custom_input`
    # False if a message already holds the definition. Adding it to the tool list would change the prefix.
    is_listed: bool = True


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON text, so that numbers keep their exact digits
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # in a tool message, the id of the call that produced the result
    name: str = ""  # the participant's name or, in a tool message, the tool's name
    reasoning: str = ""
