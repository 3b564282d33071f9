"""Grammar rules for delimiters, which may mix plain text, special tokens and placeholders."""

import re
from collections.abc import Sequence

from .delimiters import ID, ID_PATTERN, INDEX, INDEX_PATTERN, PLACEHOLDER_PATTERN, split_atoms
from .lark import (
    ANY_TEXT,
    NONEMPTY_TEXT,
    RuleSet,
    join_alternatives,
    match_text_through,
    match_text_without,
    quote_literal,
)
from .tokenizer import Tokenizer

_PLACEHOLDER_RULES = {ID: f"/{ID_PATTERN}/", INDEX: f"/{INDEX_PATTERN}/"}
_WORD_OR_CHARACTER = re.compile(r"\w+|.", re.DOTALL)


class DelimiterRuleBuilder:
    """Each `build_*` method returns a Lark expression, and adds the terminals that it refers to."""

    def __init__(self, rules: RuleSet, tokenizer: Tokenizer) -> None:
        self._rules = rules
        self._tokenizer = tokenizer

    def contains_special_token(self, text: str) -> bool:
        return self._tokenizer.special_token_pattern.search(text) is not None

    def build_literal(self, text: str, split_words: bool = False) -> str:
        """Match `text`. Special tokens in it are referenced by id, since a quoted string rejects them.

        The lexer never backtracks, so alternatives with a common prefix need `split_words`.
        """
        special_tokens = self._tokenizer.special_tokens
        expressions = []
        for segment in filter(None, self._tokenizer.special_token_pattern.split(text)):
            if segment in special_tokens:
                expressions.append(f"<[{special_tokens[segment]}]>")
            else:
                lexemes = _WORD_OR_CHARACTER.findall(segment) if split_words else [segment]
                expressions += map(quote_literal, lexemes)
        return " ".join(expressions)

    def build_choice(self, texts: Sequence[str]) -> list[str]:
        """Return alternatives that match any of `texts`. The plain ones share a terminal, for speed."""
        alternatives = [self.build_literal(text) for text in texts if self.contains_special_token(text)]
        if plain_texts := [text for text in texts if not self.contains_special_token(text)]:
            alternatives.append(self._rules.add_terminal(join_alternatives(map(quote_literal, plain_texts))))
        return alternatives

    def build_delimiter(self, delimiter: str, split_words: bool = False, **placeholder_rules: str) -> str:
        """Match `delimiter`. `placeholder_rules` gives the expression for each placeholder, by name."""
        rules = _PLACEHOLDER_RULES | {f"${{{name}}}": rule for name, rule in placeholder_rules.items()}
        return " ".join(
            rules[part] if part in rules else self.build_literal(part, split_words)
            for part in PLACEHOLDER_PATTERN.split(delimiter)
        )

    def build_any_prefix(self, text: str) -> str:
        """Match any prefix of `text` that ends between two atoms, including the empty one."""
        expression = ""
        for index, segment in reversed(list(enumerate(self._tokenizer.special_token_pattern.split(text)))):
            is_special_token = index % 2 == 1
            for atom in [segment] if is_special_token else reversed(split_atoms(segment)):
                expression = f"({self.build_literal(atom, split_words=True)} {expression})?"
        return expression

    def build_optional_text(self, expression: str) -> str:
        """Match the terminal `expression` or nothing. A terminal itself must not match the empty string."""
        return self._rules.add_terminal(f"{expression} & {NONEMPTY_TEXT}") + "?"

    def build_text_through(self, terminator: str, condition: str = "") -> str:
        """Match any text and the first `terminator`. `condition` is a terminal suffix such as `& ~X`."""
        plain_prefix, *special_part = self._tokenizer.special_token_pattern.split(terminator)
        if not special_part:
            return self._rules.add_terminal(match_text_through(terminator) + condition)
        # The parser sees only text, so the special token must not be spelled with ordinary tokens.
        text = match_text_without(plain_prefix + special_part[0]) + condition
        if plain_prefix:
            text_rule = self._rules.add_terminal(f"{text} & ({ANY_TEXT} {quote_literal(plain_prefix)})")
        else:
            text_rule = self.build_optional_text(text)
        return f"{text_rule} {self.build_literal(''.join(special_part))}"
