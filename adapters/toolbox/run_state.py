"""The state of a run, and its signed JSON form for pausing."""

import hashlib
import hmac
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

from ..confidence_report import CallConfidence, ConfidenceReport, WithheldCall, parse_confidence_report
from ..errors import InvalidRequest
from .exact_json import ExactNumber
from .pagination import serialize_result
from .run_context import RunContext
from .types import Call, Message

# Version 2 adds `confirm_below`. A release that ignored it would execute a pending call without approval.
STATE_VERSION = 2
# A result can be very large, and the transcript already holds the part that the model received.
_UNSAVED_CALL_FIELDS = ("result", "exception")


@dataclass
class RunState:
    """The progress of a run. The user, permissions and injected values are in `RunContext`."""

    id: str
    messages: list[Message]
    request_options: dict[str, Any]
    max_rounds: int
    rounds: int = 0
    calls: list[Call] = field(default_factory=list)
    pending_keys: frozenset[str] = frozenset()  # of the calls that awaited approval in a loaded state
    confirm_below: float = 0  # a call with a lower confidence, or with none, requires approval
    call_confidences: tuple[CallConfidence, ...] = ()  # of the last reply
    withheld_calls: list[WithheldCall] = field(default_factory=list)

    @property
    def pause_id(self) -> str:
        return f"{self.id}/{self.rounds}"


def compute_digest(value: Any, secret: bytes = b"") -> str:
    """Return the HMAC-SHA256 of `value` as canonical JSON."""
    # A database may reorder keys, and JavaScript writes 1.0 as 1.
    normalized = json.loads(json.dumps(value), parse_float=_normalize_number, parse_int=_normalize_number)
    return hmac.new(secret, json.dumps(normalized, sort_keys=True).encode(), hashlib.sha256).hexdigest()


def _normalize_number(text: str) -> float:
    return float(text) + 0.0  # the addition converts -0.0 to 0.0


def _compute_signature(payload: dict[str, Any], user: str | None, secret: bytes) -> str:
    return compute_digest([payload, str(user)], secret)


def save_state(
    state: RunState, pending_calls: Collection[Call], user: str | None, secret: bytes
) -> dict[str, Any]:
    """Return a JSON-serializable copy of `state`. Its `seal` key holds a signature bound to `user`."""
    if not user:
        # The identity may be in an injected object, a context variable or a closure, none of which is saved.
        raise InvalidRequest(
            "A call requires approval, but a run cannot pause without `user`: anyone could resume it. Pass "
            "user=... (any constant in a single-user program) or a confirm callback. The call was not run.",
            param="user",
            code="user_required",
        )
    payload = {
        "version": STATE_VERSION,
        "id": state.id,
        "messages": state.messages,
        "request": {
            name: value for name, value in state.request_options.items() if _should_save_option(name, value)
        },
        "max_rounds": state.max_rounds,
        "rounds": state.rounds,
        "calls": [_serialize_call(call) for call in state.calls],
        "pending": [
            {"key": call.key, "name": call.name, "arguments": call.arguments, "confidence": call.confidence}
            for call in pending_calls
        ],
        "confirm_below": state.confirm_below,
        "confidence": ConfidenceReport(state.call_confidences, tuple(state.withheld_calls)).to_json_object(),
    }
    # An `ExactNumber` is saved as a string, which a database or JavaScript cannot round.
    payload = json.loads(json.dumps(payload, default=_serialize_exact_number))
    return {**payload, "seal": _compute_signature(payload, user, secret)}


def _serialize_exact_number(value: object) -> str:
    if not isinstance(value, ExactNumber):
        raise TypeError(f"A {type(value).__name__} cannot be saved in the state of a paused run.")
    return str(value)


def _should_save_option(name: str, value: Any) -> bool:
    # `extra_headers`, `extra_query` and `extra_body` can contain credentials.
    if name.startswith("extra_") or name in ("user", "timeout"):
        return False
    return value is None or isinstance(value, str | int | float | list | tuple | dict)


def _serialize_call(call: Call) -> dict[str, Any]:
    field_names = [call_field.name for call_field in fields(call)]
    return {name: getattr(call, name) for name in field_names if name not in _UNSAVED_CALL_FIELDS}


def parse_state(saved_state: object) -> Mapping[str, Any]:
    """Return `saved_state` as a mapping, decoding it first if it is JSON text."""
    with suppress(ValueError, RecursionError):
        decoded = json.loads(saved_state) if isinstance(saved_state, str | bytes) else saved_state
        if isinstance(decoded, Mapping):
            return decoded
    raise InvalidRequest("To resume, pass the `state` of a paused result, or its JSON. Nothing was run.")


def load_state(saved_state: Mapping[str, Any], context: RunContext, secret: bytes) -> RunState:
    """Verify the version and signature of a state from `save_state`, and rebuild the `RunState`."""
    payload = json.loads(serialize_result(dict(saved_state)))  # a deep copy with JSON types only
    if "seal" not in payload or "version" not in payload:
        raise InvalidRequest(
            "Expected a list of messages or the `state` of a paused result, but got a mapping that lacks "
            "the key 'seal' or 'version'."
        )
    if payload["version"] not in range(1, STATE_VERSION + 1):
        raise InvalidRequest(
            f"This paused run has state version {payload['version']!r}, but this release reads versions "
            f"1 to {STATE_VERSION}. Upgrade surecall to resume it."
        )
    signature = str(payload.pop("seal"))
    expected_signature = _compute_signature(payload, context.user, secret)
    if not hmac.compare_digest(signature.encode(), expected_signature.encode()):
        raise InvalidRequest(
            "This paused run was changed, or was paused with another `user` or `secret`. Nothing was run.",
            code="state_changed",
        )
    # Only release 0.1.0 paused a run without a user.
    if not context.user and context.get_object_ids():
        raise InvalidRequest(
            "This run was paused without `user`, so the injected objects may belong to someone else. Verify "
            'who owns it, then resume it with user="None". Nothing was run.',
            param="user",
            code="user_required",
        )
    confidence_report = parse_confidence_report(payload.get("confidence"))
    return RunState(
        id=payload["id"],
        messages=payload["messages"],
        request_options=payload["request"],
        max_rounds=payload["max_rounds"],
        rounds=payload["rounds"],
        calls=[Call(**call_fields) for call_fields in payload["calls"]],
        pending_keys=frozenset(call["key"] for call in payload["pending"]),
        confirm_below=payload.get("confirm_below", 0),
        call_confidences=confidence_report.calls,
        withheld_calls=list(confidence_report.withheld_calls),
    )
