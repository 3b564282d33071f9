"""The protocol-independent output of the generation pipeline. An emitted event is never retracted.

Choices are generated sequentially. Each consists of any number of `ReasoningDelta` and `ContentDelta`
events, at most one `ToolCalls`, then `ChoiceFinished`. One `Usage` ends the stream, and `KeepAlive`
may appear anywhere before it.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ..messages import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class TokenLogprob:
    """A generated token's bytes and logprob, with the most likely tokens at its position in `top`."""

    token: bytes
    logprob: float
    top: tuple[tuple[bytes, float], ...]


@dataclass(frozen=True)
class ReasoningDelta:
    """New text of the model's reasoning."""

    choice_index: int
    text: str


@dataclass(frozen=True)
class ContentDelta:
    """New text of the answer."""

    choice_index: int
    text: str
    logprobs: tuple[TokenLogprob, ...] = ()


@dataclass(frozen=True)
class ToolCalls:
    """Complete, validated tool calls, each with a new id."""

    choice_index: int
    calls: tuple[ToolCall, ...]


@dataclass(frozen=True)
class KeepAlive:
    """Signals that generation is in progress but has no new output."""

    choice_index: int


@dataclass(frozen=True)
class ScoredCall:
    """A call, with the estimated probability that it is correct, and the same for each argument by key."""

    call: ToolCall
    confidence: float
    argument_confidence: Mapping[str, float]
    withheld_arguments: tuple[str, ...] = ()  # optional arguments that were removed from `call` as invented


@dataclass(frozen=True)
class WithheldCall:
    """A call that the model generated and that the decision policy did not return."""

    scored: ScoredCall
    reason: Literal["not_requested", "missing_value"]
    missing_arguments: tuple[str, ...] = ()  # the required arguments that the reply asks the user for


@dataclass(frozen=True)
class ChoiceFinished:
    """The last event of a choice."""

    choice_index: int
    reason: FinishReason
    stop_string: str | None = None
    scored_calls: tuple[ScoredCall, ...] = ()  # one for each call of the choice's `ToolCalls`, with its id
    withheld_calls: tuple[WithheldCall, ...] = ()


@dataclass(frozen=True)
class Usage:
    """Token and work counts. The usage of a request is the sum over all of its attempts."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    repairs: int = 0
    forward_passes: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: count + getattr(other, name) for name, count in vars(self).items()})


GenerationEvent = ReasoningDelta | ContentDelta | ToolCalls | KeepAlive | ChoiceFinished | Usage


@dataclass(frozen=True)
class CompletedChoice:
    """The merged events of one choice."""

    text: str
    reasoning: str
    calls: tuple[ToolCall, ...]
    logprobs: tuple[TokenLogprob, ...]
    finished: ChoiceFinished


def collect_events(events: Iterable[GenerationEvent]) -> tuple[list[CompletedChoice], Usage]:
    """Consume an event stream and return its choices and usage, for a non-streaming response."""
    choices: list[CompletedChoice] = []
    choice_events: list[GenerationEvent] = []
    usage = Usage()
    for event in events:
        if isinstance(event, Usage):
            usage = event
        elif isinstance(event, ChoiceFinished):
            choices.append(_merge_events(choice_events, event))
            choice_events = []
        else:
            choice_events.append(event)
    return choices, usage


def _merge_events(events: Sequence[GenerationEvent], finished: ChoiceFinished) -> CompletedChoice:
    text_deltas = [event for event in events if isinstance(event, ContentDelta)]
    return CompletedChoice(
        text="".join(delta.text for delta in text_deltas),
        reasoning="".join(event.text for event in events if isinstance(event, ReasoningDelta)),
        calls=tuple(call for event in events if isinstance(event, ToolCalls) for call in event.calls),
        logprobs=tuple(logprob for delta in text_deltas for logprob in delta.logprobs),
        finished=finished,
    )
