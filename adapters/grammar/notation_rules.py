"""Grammar rules for values in a model's own notation: JSON with other spacing, quotes or constants."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..schema.validation import Schema
from ..schema.variants import SchemaVariant
from .delimiter_rules import DelimiterRuleBuilder
from .json_rules import JsonRuleBuilder
from .lark import RuleSet, join_alternatives, quote_literal
from .notation import UNQUOTED_KEY_PATTERN, ValueNotation
from .scalar_rules import SINGLE_QUOTED_STRING, STRING_KEYWORDS
from .tokenizer import Tokenizer


class NotationRuleBuilder(JsonRuleBuilder):
    """Builds the rules of `notation`. Where JSON can express the same value, its form is accepted too."""

    def __init__(
        self,
        rules: RuleSet,
        schema: Schema,
        tokenizer: Tokenizer,
        notation: ValueNotation,
        simplified: bool = False,
        relaxed: bool = False,
    ) -> None:
        super().__init__(
            rules,
            schema,
            tokenizer.special_token_pattern,
            simplified,
            relaxed=relaxed,
            allows_indentation=notation.indent > 0,
        )
        self.delimiters = DelimiterRuleBuilder(rules, tokenizer)
        self._notation = notation
        self._colon = quote_literal(notation.key_separator)
        if not notation.indent:
            self._comma = quote_literal(notation.item_separator)

    def build_variant_rules(
        self, variant: SchemaVariant, path: str, json_types: Sequence[str] | None = None
    ) -> list[str]:
        if variant.enum_values is None or self._notation.is_json:
            return super().build_variant_rules(variant, path, json_types)
        return self.build_constant_rules(variant.enum_values, self._notation)

    def build_constant_rules(self, values: Sequence[Any], notation: ValueNotation) -> list[str]:
        """Return alternatives that match exactly `values`."""
        texts = []
        for value in values:
            native_text = notation.format_value(value)
            if notation.has_raw_strings or not self.delimiters.contains_special_token(native_text):
                texts.append(native_text)
            if not notation.has_raw_strings or not isinstance(value, str | list | dict):
                texts.append(json.loads(self._build_json_literal(value)))  # unquotes the Lark literal
        return self.delimiters.build_choice(texts)

    def build_string_rules(self, variant: SchemaVariant, path: str, notation: ValueNotation) -> list[str]:
        """Return the alternative rules for a quoted string."""
        keywords = list(filter(variant.get_keyword_values, STRING_KEYWORDS))
        if notation.has_raw_strings:
            self.mark_unenforced(path, *keywords)
            quote = notation.quote
            return [f"{self.delimiters.build_literal(quote)} {self.delimiters.build_text_through(quote)}"]
        json_rule = super()._build_type_rule(variant, "string", path)
        rules = [json_rule] if json_rule else []
        if notation.quote == "'":
            # The keywords can be enforced only on the double-quoted form.
            self.mark_unenforced(path, *keywords)
            rules.append(self.rules.add_terminal(SINGLE_QUOTED_STRING))
        return rules

    def _build_type_rule(self, variant: SchemaVariant, json_type: str, path: str) -> str | None:
        notation = self._notation
        if notation.is_json or json_type not in ("string", "boolean", "null"):
            return super()._build_type_rule(variant, json_type, path)
        if json_type == "string":
            return join_alternatives(self.build_string_rules(variant, path, notation))
        values = [None] if json_type == "null" else [True, False]
        return join_alternatives(self.build_constant_rules(values, notation))

    def _build_key_rule(self, key: str) -> str:
        if self._notation.is_json:
            return super()._build_key_rule(key)
        if self._notation.format_key(key) == key:
            return quote_literal(key)
        return join_alternatives(self.build_constant_rules([key], self._notation))

    def _build_undeclared_key_rule(
        self, variant: SchemaVariant, pattern: str | None, path: str
    ) -> str | None:
        notation = self._notation
        if notation.is_json or (notation.quotes_keys and not notation.has_raw_strings):
            json_rule = super()._build_undeclared_key_rule(variant, pattern, path)
            if json_rule is None or notation.quote == '"':
                return json_rule
            return join_alternatives([json_rule, self.rules.add_terminal(SINGLE_QUOTED_STRING)])
        if notation.quotes_keys:
            return self.build_string_rules(SchemaVariant(self.schema, ()), path, notation)[0]
        return self.build_unquoted_key_rule(variant)

    def build_unquoted_key_rule(self, variant: SchemaVariant) -> str:
        """Match an unquoted key that `variant` does not declare."""
        terminal = f"/{UNQUOTED_KEY_PATTERN}/"
        if declared_keys := [key for key in variant.properties if re.fullmatch(UNQUOTED_KEY_PATTERN, key)]:
            terminal += f" & ~{join_alternatives(map(quote_literal, declared_keys))}"
        return self.rules.add_terminal(terminal)
