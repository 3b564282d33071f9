"""Draft templates: the predicted structure of an output, as a tree of literal text, slots and branches.

A template guides speculative decoding only. The grammar decides which outputs are valid.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, eq=False)
class Slot:
    """A value whose text is not known in advance.

    A `string` slot holds JSON-escaped text. `string`, `bare` and `prose` slots end at `terminator`.
    """

    kind: Literal["string", "bare", "prose", "number", "json"]
    terminator: str = ""
    examples: tuple[str, ...] = ()  # values that the schema mentions
    keywords: frozenset[str] = frozenset()  # word stems expected near the value in a source text


@dataclass(frozen=True, eq=False)
class Branch:
    """A branch of an `Alternation`, or a member of a `MemberList`."""

    template: "DraftTemplate"
    probability: float = 1.0  # prior; in an `Alternation`, an unnormalized weight
    keywords: frozenset[str] = frozenset()  # word stems that raise the prior if the user message has them


@dataclass(frozen=True, eq=False)
class Alternation:
    """Exactly one of `branches`."""

    branches: tuple[Branch, ...]


@dataclass(frozen=True, eq=False)
class MemberList:
    """Each of `members` at most once, most likely in the listed order, joined by `separator`."""

    members: tuple[Branch, ...]
    separator: str


@dataclass(frozen=True, eq=False)
class Repetition:
    """One or more occurrences of `item`, joined by `separator`."""

    item: "DraftTemplate"
    separator: str


# A string is literal text, and a tuple is a concatenation.
DraftTemplate = str | Slot | Alternation | MemberList | Repetition | tuple["DraftTemplate", ...]
