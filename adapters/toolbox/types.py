"""Public output types of a toolbox run: calls, events and the result."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..confidence_report import WithheldCall

Message = dict[str, Any]
Status = Literal["done", "paused", "max_rounds", "repeated", "length", "failed"]
Outcome = Literal[
    "pending",
    "ok",
    "bad_arguments",
    "unknown_tool",
    "forbidden",
    "declined",
    "exception",
    "tool_error",
    "timeout",
    "interrupted",
    "not_run",
]


@dataclass(frozen=True)
class Call:
    """One tool call made by the model, with its outcome."""

    id: str
    name: str
    arguments: dict[str, Any]
    key: str = ""  # identifies this call and its arguments; stable across pause and resume
    round: int = 0
    outcome: Outcome = "pending"
    result: Any = None  # the tool's return value, never truncated
    error: str | None = None  # the error message sent to the model if the call failed
    seconds: float = 0.0
    cached: bool = False
    exception: BaseException | None = field(default=None, repr=False, compare=False)
    confidence: float | None = None  # the probability that the call is correct; None if it was not reported
    argument_confidence: dict[str, float] = field(default_factory=dict)


def copy_call(call: Call) -> Call:
    """Copy `call`, so that application code cannot modify the recorded arguments."""
    return replace(call, arguments=copy.deepcopy(call.arguments))


@dataclass(frozen=True)
class Result:
    """The final status, text and transcript of a run."""

    status: Status
    text: str
    messages: list[Message]  # the input messages, followed by the messages that the run added
    calls: list[Call]
    rounds: int
    state: dict[str, Any] | None = field(default=None, repr=False)  # JSON-serializable; set when paused
    pending: list[Call] = field(default_factory=list)  # the calls that await approval
    summary: str | None = None  # replaced the oldest messages in the last request, if they did not fit
    withheld_calls: list[WithheldCall] = field(default_factory=list)  # of all rounds; never executed


@dataclass(frozen=True)
class TextDelta:
    """A chunk of the model's text."""

    text: str
    type: Literal["text"] = "text"


@dataclass(frozen=True)
class CallStarted:
    """Emitted for each call before it is approved, rejected or executed."""

    call: Call
    type: Literal["call"] = "call"


@dataclass(frozen=True)
class CallFinished:
    """Emitted for each call once all calls of its round have an outcome."""

    call: Call
    type: Literal["result"] = "result"


@dataclass(frozen=True)
class Finished:
    """The last event of a run."""

    result: Result
    type: Literal["finished"] = "finished"


Event = TextDelta | CallStarted | CallFinished | Finished
