"""The protocol-independent input of the generation pipeline."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from ..grammar.user_grammar import UserGrammar
from ..messages import Message, ToolDefinition

if TYPE_CHECKING:
    from .decision.features import CallFeatures

FeatureObserver = Callable[[list["CallFeatures"]], None]


@dataclass(frozen=True)
class ResponseFormat:
    """Requires the answer to be JSON that is valid under `schema`."""

    schema: Mapping[str, Any]
    description: str | None = None


@dataclass(frozen=True)
class AttemptTrace:
    """What one attempt sent to the model, and what came back."""

    choice_index: int
    prompt: str
    output: str
    problems: tuple[str, ...]  # why the output needs a repair; empty if it needs none


@dataclass(frozen=True)
class GenerationRequest:
    """A request for the next assistant message, as converted from any wire protocol."""

    messages: tuple[Message, ...]
    tools: tuple[ToolDefinition, ...] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    # None allows every tool. A named tool choice is one name here, with tool_choice="required".
    allowed_tools: tuple[str, ...] | None = None
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    answer_grammar: UserGrammar | None = None  # see `generation.completion`
    reasoning_effort: str | None = None  # none, minimal, low, medium, high, xhigh or max
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # variables for the chat template
    sampling_overrides: Mapping[str, Any] = field(default_factory=dict)  # by SamplingParams field name
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    n: int = 1
    stream: bool = False  # whether the client receives events as they are generated
    assistant_prefix: str | None = None  # the start of the answer, which the model continues
    cache_salt: str = ""  # identifies the tenant; see `CacheScope`
    on_attempt: Callable[[AttemptTrace], None] | None = None  # called after each attempt is validated
    on_features: FeatureObserver | None = None  # called whenever calls are scored
