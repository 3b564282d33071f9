"""An evaluation case and the tool calls or the object that it expects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

PhraseGroup = tuple[str, ...]
"""Alternative phrases, at least one of which a text must contain."""


@dataclass(frozen=True)
class ValueMatcher:
    """The values that one argument may take."""

    spec: Any
    """The expected value or `$` rule in case-file notation, shown in reports."""
    accepts: Callable[[Any], bool] = field(repr=False, compare=False)
    optional: bool = False


@dataclass(frozen=True)
class ExpectedCall:
    name: str
    arguments: Mapping[str, ValueMatcher]
    no_op_arguments: Mapping[str, ValueMatcher] = field(default_factory=dict, repr=False)
    """For each argument, the values equivalent to omitting it: null and the schema's default."""

    def to_dict(self) -> dict[str, Any]:
        """Return the call in case-file notation."""
        arguments = {key: matcher.spec for key, matcher in self.arguments.items()}
        return {"name": self.name, "arguments": arguments}


@dataclass(frozen=True)
class Extraction:
    """The schema that a case sends as `response_format`, and the object that it expects."""

    schema: dict[str, Any]
    expected: dict[str, Any]
    """In case-file notation, which may contain `$` rules."""


@dataclass(frozen=True)
class Case:
    """One chat request and the criteria for a correct reply."""

    id: str
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    expected: tuple[ExpectedCall, ...]
    """The expected calls, in any order. Empty if the correct reply has no call."""
    says: tuple[PhraseGroup, ...] = ()
    """The reply's text must contain one phrase from each group."""
    tags: tuple[str, ...] = ()
    any_call: bool = False
    """Whether every reply with at least one call is correct."""
    bfcl: bool = False
    """Whether the case is scored by BFCL's rules."""
    source: str = "cases"
    """The stem of the file or directory from which the case was read."""
    extraction: Extraction | None = None
    """Set if the reply must be a JSON object. The case then has no tools and expects no call."""

    @property
    def wants_call(self) -> bool:
        """Whether a correct reply contains a call."""
        return self.any_call or bool(self.expected)

    @property
    def schemas(self) -> dict[str, Any]:
        """The parameter schema of each tool, by tool name."""
        return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in self.tools}
