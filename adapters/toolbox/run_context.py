"""The user, permissions and injected values of one run."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from uuid import UUID

from .tools import Tool

_IMMUTABLE_TYPES = (str, int, float, bool, bytes, Decimal, UUID, type(None))


@dataclass(frozen=True)
class RunContext:
    """Supplied by the application on every run and resume, and never read from a saved state."""

    user: str | None
    permissions: frozenset[str]
    inject: Mapping[str, Any]

    def is_permitted(self, tool: Tool) -> bool:
        return tool.rules.permission is None or tool.rules.permission in self.permissions

    def get_injected_values(self, tool: Tool) -> dict[str, Any]:
        return {name: self.inject[name] for name in tool.injected if name in self.inject}

    def get_immutable_values(self, tool: Tool | None = None) -> tuple[tuple[str, str], ...]:
        """Return sorted (name, repr) pairs of the injected values that are safe to compare by value.

        With `tool`, return only the values that it takes.
        """
        values = self.get_injected_values(tool) if tool else self.inject
        pairs = [(name, repr(value)) for name, value in values.items() if type(value) in _IMMUTABLE_TYPES]
        return tuple(sorted(pairs))

    def get_object_ids(self, tool: Tool | None = None) -> frozenset[tuple[str, int]]:
        """Return (name, id) pairs of the injected values that can be compared only by identity."""
        values = self.get_injected_values(tool) if tool else self.inject
        return frozenset(
            (name, id(value)) for name, value in values.items() if type(value) not in _IMMUTABLE_TYPES
        )
