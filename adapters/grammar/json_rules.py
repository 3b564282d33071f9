"""Grammar rules for JSON values that match a schema, with object keys in any order.

llguidance's `%json` fixes the key order and rejects a whole schema if one keyword is unsupported,
so it is used only for individual strings and numbers.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..errors import InvalidRequest
from ..schema.normalization import ANNOTATION_KEYWORDS, SchemaNode
from ..schema.validation import Schema
from ..schema.variants import MAX_PROPERTIES, MAX_VARIANTS, SchemaVariant, get_variants, merge_object_variants
from .lark import RuleSet, format_quantifier, join_alternatives, quote_literal
from .relaxation import iter_discriminator_nodes, relax_variant
from .scalar_rules import (
    JSON_STRING,
    NUMBER_KEYWORDS,
    STRING_KEYWORDS,
    build_number_rule,
    build_string_rule,
    convert_pattern_to_terminal,
    get_count_bounds,
)

_MAX_TRACKED_KEYS = 64  # the number of bits in the parameter of an llguidance parametric rule
_MAX_TOTAL_VARIANTS = 5_000
_MAX_RULE_DEPTH = 80
_MAX_ENFORCED_ITEM_COUNT = 1_000
# Keywords that the grammar does not enforce exactly: for any type, and for specific types.
_VALIDATOR_ONLY_KEYWORDS = ("not", "if", "oneOf")
_VALIDATOR_ONLY_KEYWORDS_BY_TYPE = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": (
        "dependentRequired",
        "dependentSchemas",
        "minProperties",
        "maxProperties",
        "patternProperties",
        "propertyNames",
        "unevaluatedProperties",
    ),
}
_STRING_SCHEMA: SchemaNode = {"type": "string"}
_COMMA = '", "'
_COLON = '": "'
_LINE_BREAK = r"/\n[ \t]{0,32}/"


class JsonRuleBuilder:
    """Adds the rules for one schema to `rules`.

    A `build_*` method returns a Lark expression, or None if no value can match. Its `path` locates the
    value, as in `stops[].city`, for `unenforced_keywords`: the (path, keyword) pairs left to the validator.

    With `simplified`, strings and numbers are constrained only by type, and a union's objects are merged.
    With `relaxed`, the rules omit value constraints, and `relaxed_keywords` collects them.
    With `allows_indentation`, a line break and its indentation may precede each member and closing bracket.
    """

    def __init__(
        self,
        rules: RuleSet,
        schema: Schema,
        special_token_pattern: re.Pattern[str],
        simplified: bool = False,
        *,
        relaxed: bool = False,
        allows_indentation: bool = False,
    ) -> None:
        self.rules = rules
        self.schema = schema
        self.special_token_pattern = special_token_pattern
        self.simplified = simplified
        self.unenforced_keywords: set[tuple[str, str]] = set()
        self.relaxed_keywords: set[str] = set()
        self._relaxed = relaxed
        self._discriminator_ids: set[int] = set()
        self._padding = f"{_LINE_BREAK}?" if allows_indentation else ""
        self._comma = rules.add_terminal(f'"," (" " | {_LINE_BREAK})') if allows_indentation else _COMMA
        self._colon = _COLON
        # Maps node ids to (rule name, nodes). Storing the nodes prevents reuse of their ids.
        self._rule_cache: dict[tuple[int, ...], tuple[str | None, Sequence[SchemaNode]]] = {}
        self._variant_count = 0
        self._depth = 0

    def build_root_rule(self) -> str:
        rule = self._build_value_rule([self.schema.root], "")
        if rule is None:
            self.raise_unsatisfiable()
        return rule

    def raise_unsatisfiable(self) -> NoReturn:
        message = f"Invalid schema for {self.schema.label} at #: no value can satisfy it."
        raise InvalidRequest(message, code="invalid_schema")

    def mark_unenforced(self, path: str, *keywords: str) -> None:
        self.unenforced_keywords.update((path, keyword) for keyword in keywords)

    def expand_variants(self, nodes: Sequence[SchemaNode], path: str) -> list[SchemaVariant]:
        """Return the variants of `nodes`, counting them and recording their validator-only keywords."""
        variants = get_variants(self.schema, nodes)
        if self.simplified:
            variants = merge_object_variants(self.schema, nodes, variants)
        for variant in variants:
            # An abandoned expansion costs as much as the largest one that completes.
            is_expansion_abandoned = variant.unions_dropped and not self.simplified
            self._variant_count += MAX_VARIANTS if is_expansion_abandoned else 1
            if variant.unions_dropped:
                self.mark_unenforced(path, "anyOf")
            if variant.enum_values is None:
                self.mark_unenforced(path, *_find_validator_only_keywords(variant))
        return self._relax_variants(nodes, variants) if self._relaxed else variants

    def build_variant_rules(
        self, variant: SchemaVariant, path: str, json_types: Sequence[str] | None = None
    ) -> list[str]:
        """Return a rule for the variant's enum, or one for each of `json_types` (default: all its types)."""
        if variant.enum_values is not None:
            literals = [self._build_json_literal(value) for value in variant.enum_values]
            return [self.rules.add_terminal(join_alternatives(literals))] if literals else []
        if json_types is None:
            json_types = variant.types
        rules = [self._build_type_rule(variant, json_type, path) for json_type in json_types]
        return [rule for rule in rules if rule]

    def simplify_scalar_variant(self, variant: SchemaVariant, path: str) -> SchemaVariant:
        """Return an unconstrained variant if `simplified` is set, and otherwise `variant` itself."""
        if not self.simplified:
            return variant
        self.mark_unenforced(path, *filter(variant.get_keyword_values, (*STRING_KEYWORDS, *NUMBER_KEYWORDS)))
        return SchemaVariant(self.schema, ())

    def build_object_rule(self, variant: SchemaVariant, path: str, open_by_default: bool) -> str | None:
        """Return the rule for a JSON object. See `get_undeclared_properties` for `open_by_default`."""

        def build_property_rule(key: str, nodes: list[SchemaNode]) -> str | None:
            value_rule = self._build_value_rule(nodes, _join_path(path, key))
            return f"{self._build_key_rule(key)} {self._colon} {value_rule}" if value_rule else None

        if len(variant.properties) > MAX_PROPERTIES:
            self.mark_unenforced(path, "properties")
            return self.build_object_rule(SchemaVariant(self.schema, ()), path, open_by_default=True)
        undeclared_rules = []
        for pattern, nodes in get_undeclared_properties(variant, open_by_default):
            key_rule = self._build_undeclared_key_rule(variant, pattern, path)
            if key_rule and (value_rule := self._build_value_rule(nodes, _join_path(path, "*"))):
                undeclared_rules.append(f"{key_rule} {self._colon} {value_rule}")
        body = self.build_properties_rule(variant, path, build_property_rule, undeclared_rules, self._comma)
        return None if body is None else f'"{{" {self._padding} {body} {self._padding} "}}"'

    def build_properties_rule(
        self,
        variant: SchemaVariant,
        path: str,
        build_property_rule: Callable[[str, list[SchemaNode]], str | None],
        undeclared_rules: list[str],
        separator: str,
    ) -> str | None:
        """Return the rule for a list of properties in any order, with each declared key at most once.

        It is a parametric rule whose parameter is a bitmask of the keys generated so far. Required keys
        take the lowest bits. Keys beyond `_MAX_TRACKED_KEYS` are untracked, like undeclared keys.
        """
        rules_by_key = {}
        for key, nodes in variant.properties.items():
            if rule := build_property_rule(key, nodes):
                rules_by_key[key] = rule
        if any(key not in rules_by_key for key in variant.required):
            return None
        required_rules = [rules_by_key.pop(key) for key in variant.required]
        declared_rules = [*required_rules, *rules_by_key.values()]
        tracked_rules = declared_rules[:_MAX_TRACKED_KEYS]
        untracked_rules = declared_rules[_MAX_TRACKED_KEYS:] + undeclared_rules
        if len(declared_rules) > _MAX_TRACKED_KEYS:
            self.mark_unenforced(path, "required")
        if not tracked_rules:
            any_property = join_alternatives(untracked_rules)
            return f"({any_property} ({separator} {any_property})*)?" if untracked_rules else ""

        next_property = self.rules.reserve_name()
        after_property = self.rules.reserve_name()
        alternatives = [
            f"{self.rules.add_rule(rule)} {after_property}::set_bit({bit}) %if bit_clear({bit})"
            for bit, rule in enumerate(tracked_rules)
        ]
        alternatives += [f"{self.rules.add_rule(rule)} {after_property}::_" for rule in untracked_rules]
        required_bit_count = min(len(required_rules), _MAX_TRACKED_KEYS)
        end_of_list = f'"" %if is_ones([0:{required_bit_count}])' if required_rules else '""'
        continuation = f"{separator} {next_property}::_"
        if not untracked_rules:  # no separator after the last available key
            continuation += f" %if not(is_ones([0:{len(tracked_rules)}]))"
        self.rules.define_rule(f"{next_property}::_", " | ".join(alternatives))
        self.rules.define_rule(f"{after_property}::_", f"{end_of_list} | {continuation}")
        list_rule = self.rules.add_rule(f"{next_property}::0x0")
        return list_rule if required_rules else f"{list_rule}?"

    def _relax_variants(
        self, nodes: Sequence[SchemaNode], variants: list[SchemaVariant]
    ) -> list[SchemaVariant]:
        if not self._discriminator_ids.isdisjoint(map(id, nodes)):
            return variants
        for node in iter_discriminator_nodes(variants):
            self._discriminator_ids |= {id(node), id(self._unwrap_reference(node))}
        relaxed_variants = []
        for variant in variants:
            replacements, keywords = relax_variant(variant)
            relaxed_variants += replacements
            self.relaxed_keywords |= keywords
        return relaxed_variants

    def _build_value_rule(self, nodes: Sequence[SchemaNode], path: str) -> str | None:
        """Return the name of the rule for a value that matches all of `nodes`."""
        nodes = [self._unwrap_reference(node) for node in nodes if node not in (True, {})]
        cache_key = tuple(sorted(set(map(id, nodes))))
        if cache_key in self._rule_cache:
            return self._rule_cache[cache_key][0]
        is_over_limit = self._variant_count > _MAX_TOTAL_VARIANTS or self._depth > _MAX_RULE_DEPTH
        if nodes and is_over_limit:
            self.mark_unenforced(path, "type")
            return self._build_value_rule([], path)
        name = self.rules.reserve_name()
        self._rule_cache[cache_key] = (name, nodes)
        self._depth += 1
        alternatives = []
        for variant in self.expand_variants(nodes, path):
            alternatives += self.build_variant_rules(variant, path)
        self._depth -= 1
        # A recursive schema may already refer to the name, so define it even if no value can match.
        self.rules.define_rule(name, join_alternatives(alternatives or ['"null"']))
        if not alternatives:
            self._rule_cache[cache_key] = (None, nodes)
            return None
        return name

    def _unwrap_reference(self, node: SchemaNode) -> SchemaNode:
        """Return the target if `node` is only a reference, so that all such references share one rule."""
        if isinstance(node, dict) and node.keys() - ANNOTATION_KEYWORDS == {"allOf"}:
            child, *siblings = node["allOf"]
            if not siblings and isinstance(child, dict) and "$ref" in child:
                return self.schema.resolve_reference(child["$ref"])
        return node

    def _build_key_rule(self, key: str) -> str:
        return self._build_json_literal(key)

    def _build_json_literal(self, value: Any) -> str:
        # Forced text that contains a special token would be encoded as that token, which the grammar
        # rejects. A \u escape of its first character prevents that.
        def escape_first_character(match: re.Match[str]) -> str:
            return f"\\u{ord(match[0][0]):04x}{match[0][1:]}"

        text = json.dumps(value, ensure_ascii=False)
        return quote_literal(self.special_token_pattern.sub(escape_first_character, text))

    def _build_type_rule(self, variant: SchemaVariant, json_type: str, path: str) -> str | None:
        if json_type == "object":
            return self.build_object_rule(variant, path, open_by_default=True)
        if json_type == "array":
            return self._build_array_rule(variant, path)
        if json_type == "boolean":
            return '"true" | "false"'
        if json_type == "null":
            return '"null"'
        variant = self.simplify_scalar_variant(variant, path)
        if json_type == "string":
            rule, unenforced = build_string_rule(self.rules, variant)
        else:
            rule, unenforced = build_number_rule(
                self.rules, variant, json_type, allows_overflow=self._relaxed
            )
        self.mark_unenforced(path, *unenforced)
        return rule

    def _build_array_rule(self, variant: SchemaVariant, path: str) -> str | None:
        min_items, max_items = get_count_bounds(variant, "Items")
        if max_items is not None and min_items > max_items:
            return None
        if min_items > _MAX_ENFORCED_ITEM_COUNT:
            min_items = 0
            self.mark_unenforced(path, "minItems")
        if max_items is not None and max_items > _MAX_ENFORCED_ITEM_COUNT:
            max_items = None
            self.mark_unenforced(path, "maxItems")

        # One rule per `prefixItems` index, and a last rule for all later items.
        prefix_length = max(map(len, variant.get_keyword_values("prefixItems")), default=0)
        item_rules = [
            self._build_value_rule([_get_item_schema(part, index) for part in variant.parts], f"{path}[]")
            for index in range(prefix_length + 1)
        ]
        if None in item_rules:  # the array must end before the first unsatisfiable item
            limit = _MAX_ENFORCED_ITEM_COUNT if max_items is None else max_items
            max_items = min(item_rules.index(None), limit)
            if min_items > max_items:
                return None
        if max_items == 0:
            return '"[" "]"'
        item_rules = item_rules[:max_items]

        # Build from the end: each item's rule contains the rule for the items after it.
        min_repeats = max(min_items - len(item_rules), 0)
        max_repeats = None if max_items is None else max_items - len(item_rules)
        body = ""
        if max_repeats != 0:
            body = f"({self._comma} {item_rules[-1]}){format_quantifier(min_repeats, max_repeats)}"
        for index in reversed(range(len(item_rules))):
            separator = self._comma if index > 0 else ""
            body = self.rules.add_rule(f"{separator} {item_rules[index]} {body}")
            if index >= min_items:
                body += "?"
        return f'"[" {self._padding} {body} {self._padding} "]"'

    def _build_undeclared_key_rule(
        self, variant: SchemaVariant, pattern: str | None, path: str
    ) -> str | None:
        name_schemas = variant.get_keyword_values("propertyNames")
        if name_schemas and not variant.properties and not pattern:
            return self._build_value_rule([*name_schemas, _STRING_SCHEMA], path)
        constraints = [f"({JSON_STRING})"]
        if pattern and not self.simplified and (terminal := convert_pattern_to_terminal(pattern)):
            constraints.append(f'("\\"" {terminal} "\\"")')
        # Each key that could parse as either declared or undeclared would double the parser's work.
        if variant.properties:
            constraints.append(f"~{join_alternatives(map(self._build_json_literal, variant.properties))}")
        return self.rules.add_terminal(" & ".join(constraints))


def get_undeclared_properties(
    variant: SchemaVariant, open_by_default: bool
) -> list[tuple[str | None, list[SchemaNode]]]:
    """Return (key pattern or None for any key, value schemas) for the undeclared keys that are allowed.

    Applications call `f(**arguments)`, so an object that declares keys gets no others unless its schema
    explicitly allows them. With `open_by_default`, an object that declares none accepts any key.
    """
    undeclared: list[tuple[str | None, list[SchemaNode]]] = [
        (pattern, [node])
        for pattern_properties in variant.get_keyword_values("patternProperties")
        for pattern, node in pattern_properties.items()
    ]
    is_open = variant.allows_additional_properties
    if is_open is None:
        declares_keys = bool(undeclared) or any(variant.get_keyword_values("properties"))
        expects_keys = (
            open_by_default
            or bool(variant.get_keyword_values("propertyNames"))
            or any(variant.get_keyword_values("minProperties"))
        )
        is_open = expects_keys and not declares_keys
    if is_open:
        undeclared.append((None, variant.get_keyword_values("additionalProperties")))
    return undeclared


def _join_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _get_item_schema(array_schema: dict[str, Any], index: int) -> SchemaNode:
    prefix_items = array_schema.get("prefixItems", ())
    node: SchemaNode = prefix_items[index] if index < len(prefix_items) else array_schema.get("items", True)
    return node


def _find_validator_only_keywords(variant: SchemaVariant) -> set[str]:
    candidates = list(_VALIDATOR_ONLY_KEYWORDS)
    for json_type in variant.types:
        candidates += _VALIDATOR_ONLY_KEYWORDS_BY_TYPE.get(json_type, ())
    keywords = set(filter(variant.get_keyword_values, candidates))
    if not any(variant.get_keyword_values("uniqueItems")):  # `uniqueItems: false` constrains nothing
        keywords.discard("uniqueItems")
    return keywords
