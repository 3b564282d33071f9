"""Flattens a schema's references, `allOf` and unions into a list of variants (disjunctive normal form)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from .normalization import JSON_TYPES, SchemaNode
from .validation import Schema

MAX_VARIANTS = 256
# llguidance allows 2,000 parser items per position, and each key that may come next uses two.
MAX_PROPERTIES = 800
# Union branches accept each other's keys while (object variants) x (distinct keys) is within this limit.
_MAX_SHARED_PROPERTIES = 200
_MAX_EXPANSION_STEPS = MAX_VARIANTS * 8
_UNION_KEYWORDS = ("anyOf", "oneOf")
_JSON_TYPE_NAMES = {
    dict: "object",
    list: "array",
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
}


@dataclass(frozen=True)
class SchemaVariant:
    """One combination of union branches. A value matches the variant if it matches all of `parts`."""

    schema: Schema
    parts: tuple[dict[str, Any], ...]
    unions_dropped: bool = False  # the unions in `parts` were not expanded, so only the validator checks them
    includes_sibling_properties: bool = True  # also accept the keys that other union branches declare

    def get_keyword_values(self, keyword: str) -> list[Any]:
        """Return the value of `keyword` from each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    @cached_property
    def types(self) -> list[str]:
        """The allowed JSON types. "integer" is omitted when "number" is allowed."""
        types = set(JSON_TYPES)
        for declaration in self.get_keyword_values("type"):
            declared = {declaration} if isinstance(declaration, str) else set(declaration)
            if "number" in declared:
                declared.add("integer")
            types &= declared
        if self.enum_values is not None:
            types &= set(map(get_json_type, self.enum_values))
        if "number" in types:
            types.discard("integer")
        return [name for name in JSON_TYPES if name in types]

    @cached_property
    def enum_values(self) -> list[Any] | None:
        """The `enum` or `const` values that match every part, or None if no part has either keyword."""
        enums = [[value] for value in self.get_keyword_values("const")] + self.get_keyword_values("enum")
        if not enums:
            return None
        candidates = enums[0]
        # Checking each candidate against its own enum would take quadratic time.
        constraints = [
            {keyword: value for keyword, value in part.items() if value is not candidates}
            for part in self.parts
        ]
        return self.schema.filter_valid_values(candidates, {"allOf": constraints})

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(key for keys in self.get_keyword_values("required") for key in keys))

    @cached_property
    def properties(self) -> dict[str, list[SchemaNode]]:
        """Each declared or required key, mapped to the schemas that its value must match."""
        declared_keys = [key for declared in self.get_keyword_values("properties") for key in declared]
        properties = {key: self.get_property_schemas(key) for key in (*declared_keys, *self.required)}
        for key, schemas in self._collect_reachable_properties().items():
            if key not in declared_keys:
                properties[key] = [*self.get_property_schemas(key), self._intern_union(schemas)]
        return {key: schemas for key, schemas in properties.items() if False not in schemas}

    def get_property_schemas(self, key: str) -> list[SchemaNode]:
        """Return the schemas that `properties` and `additionalProperties` apply to the value of `key`."""
        schemas = []
        for part in self.parts:
            if key in part.get("properties", ()):
                schemas.append(part["properties"][key])
            elif "additionalProperties" in part and not part.get("patternProperties"):
                schemas.append(part["additionalProperties"])
        return schemas

    @property
    def allows_additional_properties(self) -> bool | None:
        """Whether the schema explicitly allows undeclared keys, or None if it does not specify."""
        for keyword in ("additionalProperties", "unevaluatedProperties"):
            if schemas := self.get_keyword_values(keyword):
                return False not in schemas
        return None

    def _intern_union(self, nodes: list[SchemaNode]) -> SchemaNode:
        """Return one shared `anyOf` node per set of `nodes`.

        Rules are memoized by node id, so a new node on each call would expand a recursive schema forever.
        """
        nodes_by_id = {id(node): node for node in nodes}
        union: SchemaNode = self.schema.variant_cache.setdefault(
            frozenset(nodes_by_id), {"anyOf": list(nodes_by_id.values())}
        )
        return union

    def _collect_reachable_properties(self) -> dict[str, list[SchemaNode]]:
        """Collect every key that a valid value may have, including from sibling branches and conditionals."""
        combinators = ("allOf", *_UNION_KEYWORDS) if self.includes_sibling_properties else ("allOf",)
        properties: dict[str, list[SchemaNode]] = {}
        mentioned_keys: list[str] = []
        queue: list[SchemaNode] = list(self.parts)
        visited_ids: set[int] = set()
        while queue:
            node = queue.pop(0)
            if isinstance(node, bool) or id(node) in visited_ids:
                continue
            visited_ids.add(id(node))
            for key, subschema in node.get("properties", {}).items():
                properties.setdefault(key, []).append(subschema)
            for keys in (node.get("required", ()), *node.get("dependentRequired", {}).values()):
                mentioned_keys += keys
            queue += [child for keyword in combinators for child in node.get(keyword, ())]
            queue += [node[keyword] for keyword in ("then", "else") if keyword in node]
            # `if` mentions keys, but does not constrain their values.
            for condition in _collect_parts(self.schema, [node.get("if", False)]) or ():
                mentioned_keys += [*condition.get("properties", ()), *condition.get("required", ())]
            queue += node.get("dependentSchemas", {}).values()
            if "$ref" in node:
                queue.append(self.schema.resolve_reference(node["$ref"]))
        for key in mentioned_keys:
            properties.setdefault(key, [True])
        return properties


def get_json_type(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return _JSON_TYPE_NAMES.get(type(value), "null")


def get_variants(schema: Schema, nodes: Sequence[SchemaNode]) -> list[SchemaVariant]:
    """Return the variants of a value that matches all of `nodes`. An empty list means that none can."""
    key = tuple(map(id, nodes))
    if key not in schema.variant_cache:
        # Storing `nodes` keeps them alive, so that the ids in `key` are not reused.
        schema.variant_cache[key] = (_compute_variants(schema, nodes), nodes)
    variants: list[SchemaVariant] = schema.variant_cache[key][0]
    return variants


def get_property_types(schema: Schema, key: str) -> set[str]:
    """Return the JSON types allowed for the top-level property `key`."""
    types: set[str] = set()
    for root_variant in get_variants(schema, [schema.root]):
        nodes = root_variant.properties.get(key) or root_variant.get_property_schemas(key)
        for variant in get_variants(schema, nodes):
            types.update(variant.types)
    return types


def merge_object_variants(
    schema: Schema, nodes: Sequence[SchemaNode], variants: list[SchemaVariant]
) -> list[SchemaVariant]:
    """Replace the object variants among `variants` with one variant that has all of their properties."""
    objects = [variant for variant in variants if "object" in variant.types and variant.enum_values is None]
    if len(objects) < 2:
        return variants
    type_part = {"type": [name for variant in objects for name in variant.types]}
    common_parts = _collect_parts(schema, nodes) or ()
    merged = SchemaVariant(schema, (*common_parts, type_part), unions_dropped=True)
    object_ids = set(map(id, objects))
    return [merged, *(variant for variant in variants if id(variant) not in object_ids)]


def _compute_variants(schema: Schema, nodes: Sequence[SchemaNode]) -> list[SchemaVariant]:
    parts = _collect_parts(schema, nodes)
    if parts is None:
        return []
    unexpanded = [SchemaVariant(schema, parts, unions_dropped=True)]
    step_budget = iter(range(_MAX_EXPANSION_STEPS))
    try:
        variants = list(islice(_expand_unions(schema, parts, 0, step_budget), MAX_VARIANTS + 1))
    except (_ExpansionLimitError, RecursionError):
        return unexpanded
    if len(variants) > MAX_VARIANTS:
        return unexpanded
    if len(variants) < 2:
        return variants
    # Use the most precise representation that fits the matcher's limits.
    isolated = [replace(variant, includes_sibling_properties=False) for variant in variants]
    property_maps = [variant.properties for variant in isolated if "object" in variant.types]
    distinct_key_count = len(set().union(*property_maps))
    if len(property_maps) * distinct_key_count <= _MAX_SHARED_PROPERTIES:
        return variants
    if sum(map(len, property_maps)) <= MAX_PROPERTIES:
        return isolated
    return merge_object_variants(schema, nodes, isolated)


class _ExpansionLimitError(Exception):
    """Union expansion took more than `_MAX_EXPANSION_STEPS` steps."""


def _collect_parts(
    schema: Schema, nodes: Sequence[SchemaNode], initial_parts: tuple[dict[str, Any], ...] = ()
) -> tuple[dict[str, Any], ...] | None:
    """Extend `initial_parts` with `nodes`, following `allOf` and `$ref`. Return None on a `false` schema."""
    parts = {id(part): part for part in initial_parts}
    stack = list(reversed(nodes))
    while stack:
        node = stack.pop()
        if node is False:
            return None
        if isinstance(node, dict) and id(node) not in parts:
            parts[id(node)] = node
            stack += reversed(node.get("allOf", ()))
            if "$ref" in node:
                stack.append(schema.resolve_reference(node["$ref"]))
    return tuple(parts.values())


def _expand_unions(
    schema: Schema, parts: tuple[dict[str, Any], ...], union_index: int, step_budget: Iterator[int]
) -> Iterator[SchemaVariant]:
    """Yield a variant for each combination of branches of the unions in `parts`, from `union_index` on."""
    if next(step_budget, None) is None:
        raise _ExpansionLimitError
    unions = [part[keyword] for part in parts for keyword in _UNION_KEYWORDS if keyword in part]
    if union_index == len(unions):
        yield SchemaVariant(schema, parts)
        return
    for branch in unions[union_index]:
        branch_parts = _collect_parts(schema, [branch], parts)
        if branch_parts is not None:
            yield from _expand_unions(schema, branch_parts, union_index + 1, step_budget)
