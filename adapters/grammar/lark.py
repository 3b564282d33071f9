"""Builds grammar text in llguidance's dialect of Lark.

The lexer is greedy and never backtracks, so a terminal must not be able to match into the text after it.
"""

import json
from collections.abc import Iterable

# vLLM selects the llguidance backend only for a grammar that starts with this line.
GRAMMAR_HEADER = "%llguidance {}\n"
ANY_TEXT = "/(?s:.*)/"
NONEMPTY_TEXT = "/(?s:.+)/"


def quote_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def join_alternatives(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"


def match_text_without(substring: str) -> str:
    """Return a terminal expression for any text that does not contain `substring`."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} {quote_literal(substring)} {ANY_TEXT})"


def match_text_through(delimiter: str) -> str:
    """Return a terminal expression for any text up to and including the first `delimiter`."""
    literal = quote_literal(delimiter)
    return f"({ANY_TEXT} {literal}) & ~({ANY_TEXT} {literal} {NONEMPTY_TEXT})"


def format_quantifier(min_count: int, max_count: int | None) -> str:
    """Return `{min_count,max_count}`. A `max_count` of None means unbounded."""
    return f"{{{min_count},{'' if max_count is None else max_count}}}"


class RuleSet:
    """The rules of a grammar under construction. The `add_*` methods deduplicate, and return a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._name_count = 0

    def reserve_name(self, prefix: str = "r") -> str:
        """Return an unused name, so that a recursive rule can be referenced before it is defined."""
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def define_rule(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}\n")

    def add_rule(self, body: str, prefix: str = "r") -> str:
        if (prefix, body) not in self._names:
            name = self._names[prefix, body] = self.reserve_name(prefix)
            self.define_rule(name, body)
        return self._names[prefix, body]

    def add_terminal(self, body: str) -> str:
        return self.add_rule(body, "T")

    def add_lazy_terminal(self, body: str) -> str:
        """Add a terminal that matches the shortest possible text."""
        if ("lazy", body) not in self._names:
            name = self._names["lazy", body] = self.reserve_name()
            self.define_rule(f"{name}[lazy]", self.add_terminal(body))
        return self._names["lazy", body]

    def render_grammar(self, start_rule: str) -> str:
        return f"{GRAMMAR_HEADER}start: {start_rule}\n{''.join(self._lines)}"
