"""The `calls` and `withheld_calls` entries of a response's `surecall` field, for its writers and readers."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

Probability = Annotated[float, Field(ge=0, le=1, strict=True)]


@dataclass(frozen=True, kw_only=True)
class CallConfidence:
    """The estimated probability that a returned call is correct, and the same for each argument."""

    choice: int
    id: str | None = None  # None for the legacy `function_call`, which has no id
    name: str
    namespace: str | None = None
    confidence: Probability
    argument_confidence: dict[str, Probability]
    withheld_arguments: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class WithheldCall:
    """A call that the model generated and that the decision policy did not return."""

    choice: int
    name: str
    namespace: str | None = None
    arguments: str  # JSON text
    confidence: Probability
    argument_confidence: dict[str, Probability]
    reason: str  # "not_requested" or "missing_value"
    missing_arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class ConfidenceReport:
    calls: tuple[CallConfidence, ...] = ()
    withheld_calls: tuple[WithheldCall, ...] = ()

    def to_json_object(self) -> dict[str, Any]:
        """Return the entries of the `surecall` field, without empty lists."""
        entries: dict[str, Any] = _get_adapter().dump_python(self, mode="json", exclude_defaults=True)
        return entries


def parse_confidence_report(surecall_field: object) -> ConfidenceReport:
    """Return the entries of the first choice. They are empty if `surecall_field` is absent or malformed."""
    try:
        report = _get_adapter().validate_python(surecall_field or {})
    except ValidationError:
        return ConfidenceReport()
    return ConfidenceReport(
        tuple(call for call in report.calls if call.choice == 0),
        tuple(call for call in report.withheld_calls if call.choice == 0),
    )


@cache
def _get_adapter() -> TypeAdapter[ConfidenceReport]:
    return TypeAdapter(ConfidenceReport)
