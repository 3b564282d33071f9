"""Grammar rules for a tool call's arguments: one object, or named arguments."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..errors import InvalidRequest
from ..schema.normalization import SchemaNode
from ..schema.variants import SchemaVariant, get_json_type
from .delimiters import KEY
from .json_rules import get_undeclared_properties
from .lark import join_alternatives, quote_literal
from .notation import CONSTANT_VALUES, JSON_CONSTANTS, PYTHON_CONSTANTS, ArgumentStyle
from .notation_rules import NotationRuleBuilder
from .scalar_rules import STRING_KEYWORDS, build_bare_string_rule

_CONSTANTS_BY_TYPE = {"boolean": (True, False), "null": (None,)}


def build_arguments_rule(builder: NotationRuleBuilder, style: ArgumentStyle) -> str:
    """Return the rule for the arguments in `builder.schema`. It is empty if no named argument is allowed."""
    variants = builder.expand_variants([builder.schema.root], "")
    objects = [variant for variant in variants if "object" in variant.types]
    if style.value_format == "json":
        if not objects or any(variant.enum_values is not None for variant in objects):
            return builder.build_root_rule()
        alternatives = [builder.build_object_rule(variant, "", open_by_default=False) for variant in objects]
    elif variants and not objects:
        raise InvalidRequest(
            f"Invalid schema for {builder.schema.label} at #/type: this model writes named arguments, "
            "so the parameters must be an object.",
            code="invalid_schema",
        )
    else:
        alternatives = list(map(_NamedArgumentRuleBuilder(builder, style).build_list_rule, objects))
    # None is an unsatisfiable variant, and "" is a variant without arguments.
    nonempty_rules = [rule for rule in alternatives if rule]
    if style.empty_arguments and not all(variant.required for variant in objects):
        nonempty_rules.append(builder.delimiters.build_literal(style.empty_arguments, split_words=True))
    if "" in alternatives:
        return f"{join_alternatives(nonempty_rules)}?" if nonempty_rules else ""
    if not nonempty_rules:
        builder.raise_unsatisfiable()
    return join_alternatives(nonempty_rules)


class _NamedArgumentRuleBuilder:
    def __init__(self, builder: NotationRuleBuilder, style: ArgumentStyle) -> None:
        self._builder = builder
        self._delimiters = builder.delimiters
        self._style = style

    def build_list_rule(self, variant: SchemaVariant) -> str | None:
        def build_declared_rule(key: str, nodes: list[SchemaNode]) -> str | None:
            return self._build_argument_rule(key, self._delimiters.build_literal(key), nodes)

        undeclared_rules: list[str] = []
        for _, nodes in get_undeclared_properties(variant, open_by_default=False):
            key_rule = self._builder.build_unquoted_key_rule(variant)
            undeclared_rules += filter(None, [self._build_argument_rule(None, key_rule, nodes)])
        separator = self._delimiters.build_literal(self._style.separator, split_words=True)
        return self._builder.build_properties_rule(
            variant, "", build_declared_rule, undeclared_rules, separator
        )

    def _build_argument_rule(self, key: str | None, key_rule: str, nodes: list[SchemaNode]) -> str | None:
        """Return the rule for one argument, or None if it is unsatisfiable. An undeclared `key` is None."""
        style = self._style
        path = "*" if key is None else key
        types_by_label: dict[str, list[tuple[SchemaVariant, str]]] = defaultdict(list)
        for variant in self._builder.expand_variants(nodes, path):
            for json_type in _get_written_types(variant, style):
                types_by_label[style.get_type_label(json_type)].append((variant, json_type))
        # If the closing delimiter repeats an undeclared key, the value ends before that key.
        closing = style.argument_close if key is None else style.format_argument_close(key)
        terminator, placeholder, after_key = closing.partition(KEY)
        closing_rest = self._delimiters.build_delimiter(placeholder + after_key, key=key_rule)
        alternatives = []
        for label, typed_variants in types_by_label.items():
            opening = self._delimiters.build_delimiter(
                style.argument_open,
                split_words=True,
                key=key_rule,
                type=self._delimiters.build_literal(label),
            )
            if value_rules := self._build_value_rules(typed_variants, path, terminator):
                alternatives.append(f"{opening} {join_alternatives(value_rules)} {closing_rest}")
        return join_alternatives(alternatives) if alternatives else None

    def _build_value_rules(
        self, typed_variants: list[tuple[SchemaVariant, str]], path: str, terminator: str
    ) -> list[str]:
        """Return the alternative rules for a value and `terminator`."""
        builder, style = self._builder, self._style
        constants: list[Any] = []
        strings: list[SchemaVariant] = []
        rules: list[str] = []
        for variant, json_type in typed_variants:
            if variant.enum_values is not None:
                constants += [value for value in variant.enum_values if get_json_type(value) == json_type]
            elif json_type in _CONSTANTS_BY_TYPE:
                constants += _CONSTANTS_BY_TYPE[json_type]
            elif json_type == "string":
                strings.append(variant)
            else:
                rules += builder.build_variant_rules(variant, path, [json_type])

        if style.value_format == "literal":
            for variant in strings:
                rules += builder.build_string_rules(variant, path, style.scalars)
            containers = [value for value in constants if isinstance(value, dict | list)]
            scalars = [value for value in constants if not isinstance(value, dict | list)]
            rules += builder.build_constant_rules(containers, style.containers)
            rules += builder.build_constant_rules(scalars, style.scalars)
            return [f"({rule}) {self._delimiters.build_literal(terminator)}" for rule in rules]

        texts = [text for value in constants for text in self._iter_bare_forms(value)]
        # Without quotes, the lexer cannot distinguish a string from JSON until the terminator.
        if (strings and rules) or any(map(self._delimiters.contains_special_token, texts)):
            builder.mark_unenforced(path, "type")
            return [self._build_any_bare_value(terminator)]
        return [
            *(self._build_bare_string(variant, path, terminator) for variant in strings),
            *(f"({rule}) {self._delimiters.build_literal(terminator)}" for rule in rules),
            *self._delimiters.build_choice([text + terminator for text in texts]),
        ]

    def _iter_bare_forms(self, value: Any) -> Iterator[str]:
        """Yield each accepted text of `value`: chat templates write `True` or `true`."""
        yield self._style.format_value(value)
        if value is None or isinstance(value, bool):
            index = CONSTANT_VALUES.index(value)
            yield from (JSON_CONSTANTS[index], PYTHON_CONSTANTS[index])

    def _build_bare_string(self, variant: SchemaVariant, path: str, terminator: str) -> str:
        builder = self._builder
        variant = builder.simplify_scalar_variant(variant, path)
        keywords = list(filter(variant.get_keyword_values, STRING_KEYWORDS))
        if not keywords or self._style.verbatim_open or self._delimiters.contains_special_token(terminator):
            builder.mark_unenforced(path, *keywords)
            return self._build_any_bare_value(terminator)
        rule, unenforced = build_bare_string_rule(builder.rules, variant, terminator)
        builder.mark_unenforced(path, *unenforced)
        return rule

    def _build_any_bare_value(self, terminator: str) -> str:
        """Match any text and `terminator`, whose leading whitespace the model may omit."""
        terminator = terminator.lstrip() or terminator
        verbatim_open, verbatim_close = self._style.verbatim_open, self._style.verbatim_close
        if not verbatim_open or self._delimiters.contains_special_token(verbatim_open):
            return self._delimiters.build_text_through(terminator)
        verbatim_text = f"({quote_literal(verbatim_open)} /(?s:.*)/)"
        return join_alternatives(
            [
                self._delimiters.build_text_through(terminator, f" & ~{verbatim_text}"),
                self._delimiters.build_text_through(verbatim_close + terminator, f" & {verbatim_text}"),
            ]
        )


def _get_written_types(variant: SchemaVariant, style: ArgumentStyle) -> list[str]:
    """Return the JSON types of the values of `variant`."""
    if variant.enum_values is not None:
        return list(dict.fromkeys(map(get_json_type, variant.enum_values)))
    if "number" in variant.types and style.get_type_label("number") != style.get_type_label("integer"):
        return [*variant.types, "integer"]
    return variant.types
