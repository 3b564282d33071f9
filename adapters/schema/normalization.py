"""Checks a JSON Schema and converts it to the normalized form that the rest of surecall reads.

A normalized schema is draft 2020-12. Every reference has the form `#/$defs/<index>`, and the only
annotations are `ANNOTATION_KEYWORDS`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import regex
from jsonschema import Draft202012Validator
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT7, DRAFT202012, specification_with

from ..errors import InvalidRequest
from .ecma_regex import compile_pattern, estimate_unrolled_length
from .recursion import find_infinite_definitions

MAX_DEPTH = 64
MAX_DEFINITIONS = 10_000
MAX_UNROLLED_PATTERN_LENGTH = 50_000  # summed over the distinct patterns of one schema
JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")

SchemaNode = dict[str, Any] | bool

# Keywords whose value is one subschema, a list of subschemas, or a map from names to subschemas.
SINGLE_SCHEMA_KEYWORDS = (
    "items",
    "contains",
    "additionalProperties",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
    "unevaluatedItems",
    "unevaluatedProperties",
)
SCHEMA_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
# These do not affect validation. Speculative decoding uses them to predict values.
ANNOTATION_KEYWORDS = ("default", "description")
FORMAT_CHECKER = Draft202012Validator.FORMAT_CHECKER
_DEFINITION_KEYWORDS = ("$defs", "definitions")
_VALUE_KEYWORDS = ("const", "enum", "default", "example", "examples")
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
# Keywords besides `type` that can reject null.
_NULL_REJECTING_KEYWORDS = ("enum", "const", "allOf", "anyOf", "oneOf", "not", "if")


def _is_finite_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_finite_number(value) and value >= 0 and value == int(value)


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_type_declaration(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(name in JSON_TYPES for name in value)
    return value in JSON_TYPES


class _KeywordCheck(NamedTuple):
    is_valid: Callable[[Any], bool]
    expected: str  # describes a valid value, for the error message


ASSERTION_KEYWORDS: dict[str, _KeywordCheck] = {
    "type": _KeywordCheck(_is_type_declaration, f"one of {', '.join(JSON_TYPES)}, or a list of them"),
    "enum": _KeywordCheck(lambda value: isinstance(value, list), "a list"),
    "const": _KeywordCheck(lambda value: True, "any value"),
    "required": _KeywordCheck(_is_string_list, "a list of strings"),
    "dependentRequired": _KeywordCheck(
        lambda value: isinstance(value, dict) and all(map(_is_string_list, value.values())),
        "an object whose values are lists of strings",
    ),
    "multipleOf": _KeywordCheck(lambda value: _is_finite_number(value) and value > 0, "a positive number"),
    "uniqueItems": _KeywordCheck(lambda value: isinstance(value, bool), "true or false"),
    **dict.fromkeys(("pattern", "format"), _KeywordCheck(lambda value: isinstance(value, str), "a string")),
    **dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        _KeywordCheck(_is_finite_number, "a number"),
    ),
    **{
        prefix + suffix: _KeywordCheck(_is_count, "a non-negative integer")
        for prefix in ("min", "max")
        for suffix in ("Length", "Items", "Contains", "Properties")
    },
}


def normalize_schema(document: Any, label: str) -> dict[str, Any]:
    """Return `document` in normalized form, or raise InvalidRequest with `label` and the invalid path."""
    return _SchemaNormalizer(document, label).normalize_document()


def iter_subschemas(node: SchemaNode) -> Iterator[SchemaNode]:
    """Yield the direct subschemas of a normalized schema."""
    if isinstance(node, dict):
        yield from (node[keyword] for keyword in SINGLE_SCHEMA_KEYWORDS if keyword in node)
        for keyword in SCHEMA_LIST_KEYWORDS:
            yield from node.get(keyword, ())
        for keyword in (*SCHEMA_MAP_KEYWORDS, "$defs"):
            yield from node.get(keyword, {}).values()


def get_definition(root: dict[str, Any], reference: str) -> SchemaNode:
    """Return the target of `reference` in the normalized schema `root`."""
    definition: SchemaNode = root["$defs"][reference.rpartition("/")[2]]
    return definition


def convert_nullable(schema: Mapping[str, Any], *, prefer_type_list: bool = False) -> dict[str, Any]:
    """Replace OpenAPI 3.0's `nullable` in one schema object with a union that accepts null.

    With `prefer_type_list`, add "null" to `type` instead where that is equivalent. Validation errors
    then name the expected types.
    """
    converted = {keyword: value for keyword, value in schema.items() if keyword != "nullable"}
    if schema.get("nullable") is not True:
        return converted
    only_type_rejects_null = converted.keys().isdisjoint(_NULL_REJECTING_KEYWORDS)
    if prefer_type_list and only_type_rejects_null and isinstance(converted.get("type"), str):
        return converted | {"type": [converted["type"], "null"]}
    return {"anyOf": [converted, {"type": "null"}]}


def _upgrade_legacy_keywords(original: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the keywords of drafts 3 to 2019-09 in one schema object to their 2020-12 equivalents."""
    # Serializers write null for an unset keyword.
    schema = {key: value for key, value in original.items() if value is not None or key == "const"}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items") or [True]
        schema["items"] = schema.get("additionalItems", True)
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool):
            is_exclusive = schema.pop(exclusive)
            if is_exclusive and inclusive in schema:
                schema[exclusive] = schema.pop(inclusive)
    if isinstance(schema.get("dependencies"), dict):
        for name, dependency in schema["dependencies"].items():
            if isinstance(dependency, str):
                dependency = [dependency]
            keyword = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
            schema[keyword] = {**schema.get(keyword, {}), name: dependency}
    # In draft 3, `required` is a boolean on each property.
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if isinstance(schema.get("properties"), dict):
        required_names = [
            name
            for name, subschema in schema["properties"].items()
            if isinstance(subschema, dict) and subschema.get("required") is True
        ]
        if required_names:
            schema["required"] = [*schema.get("required", []), *required_names]
    if "divisibleBy" in schema:
        schema.setdefault("multipleOf", schema["divisibleBy"])
    if isinstance(base := schema.get("extends"), dict | list):
        schema.setdefault("allOf", base if isinstance(base, list) else [base])
    if "disallow" in schema and _is_type_declaration(schema["disallow"]):
        schema.setdefault("not", {"type": schema["disallow"]})
    return schema


def _simplify_node(node: dict[str, Any]) -> SchemaNode:
    """Drop unusable keywords, and replace the idioms of schema generators with simpler equivalents."""
    if node.get("not") in (True, {}):  # Zod's "undefined"
        return False
    if node.get("format") not in FORMAT_CHECKER.checkers:  # such as int32 or password
        node.pop("format", None)
    if not isinstance(node.get("description"), str):
        node.pop("description", None)
    # A union of distinct string constants is an enum.
    for keyword in ("anyOf", "oneOf"):
        constants = [_get_string_constant(branch) for branch in node.get(keyword, ())]
        are_distinct_strings = None not in constants and len(set(constants)) == len(constants)
        if constants and are_distinct_strings and "enum" not in node:
            del node[keyword]
            node["enum"] = constants
    return node


def _get_string_constant(node: SchemaNode) -> str | None:
    """Return the `const` of `node` if it is a string and `node` has no other constraint."""
    if isinstance(node, bool) or node.keys() - {"const", "type", *ANNOTATION_KEYWORDS}:
        return None
    constant = node.get("const")
    return constant if isinstance(constant, str) and node.get("type", "string") == "string" else None


def _iter_document_schemas(document: Any) -> Iterator[dict[str, Any]]:
    """Yield each object of an unchecked `document` that may be a schema, and none that is a JSON value."""
    stack = [document]
    while stack:
        node = stack.pop()
        if isinstance(node, list):
            stack += node
        elif isinstance(node, dict):
            yield node
            for keyword, child in node.items():
                if keyword in (*SCHEMA_MAP_KEYWORDS, *_DEFINITION_KEYWORDS) and isinstance(child, dict):
                    stack += child.values()
                elif keyword not in _VALUE_KEYWORDS:
                    stack.append(child)


class _ReferenceTarget(NamedTuple):
    schema: Any
    resolver: Any
    reference: str  # as written in the document, for error messages


class _SchemaNormalizer:
    def __init__(self, document: Any, label: str) -> None:
        self._document = document
        self._label = label
        dialect = str(document.get("$schema") if isinstance(document, dict) else None)
        self._supports_nullable = "json-schema.org" not in dialect
        self._specification = specification_with(dialect, default=DRAFT202012)
        # Some generators put a JSON pointer in `$id`. Drafts after 7 would treat it as a new document.
        nodes = list(_iter_document_schemas(document))
        has_pointer_id = any(str(node.get("$id")).startswith("#") for node in nodes)
        if self._specification is DRAFT202012 and has_pointer_id:
            self._specification = DRAFT7
        self._has_dynamic_anchors = any("$dynamicAnchor" in node for node in nodes)
        self._unrolled_pattern_length = 0
        self._checked_patterns: set[str] = set()
        self._targets: list[_ReferenceTarget] = []  # item i becomes `#/$defs/i`
        self._target_indices: dict[tuple[object, ...], int] = {}

    def normalize_document(self) -> dict[str, Any]:
        try:
            # The registry has no `retrieve` callback, so it cannot fetch a remote reference.
            resolver = Registry().resolver_with_root(self._specification.create_resource(self._document))
            root = self._normalize_node(self._document, resolver, "#", 0)
            definitions = {}
            for index, target in enumerate(self._targets):  # the loop body may append more targets
                definitions[str(index)] = self._normalize_node(
                    target.schema, target.resolver, target.reference, 0
                )
        except (AttributeError, TypeError, ValueError) as error:  # from `referencing`, on malformed input
            self._raise_invalid("#", f"the schema is malformed ({error})")
        if isinstance(root, bool):
            root = {"allOf": [root]}
        normalized = {**root, "$defs": definitions}
        self._check_reference_cycles(normalized)
        definitions |= dict.fromkeys(find_infinite_definitions(definitions), False)
        return normalized

    def _raise_invalid(self, path: str, reason: str) -> NoReturn:
        raise InvalidRequest(f"Invalid schema for {self._label} at {path}: {reason}.", code="invalid_schema")

    def _normalize_node(
        self, schema: Any, resolver: Any, path: str, depth: int, resolve_references: bool = True
    ) -> SchemaNode:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._raise_invalid(path, f"a schema must be an object, not {schema!r:.60}")
        if depth > MAX_DEPTH:
            self._raise_invalid(path, f"the schema nests deeper than the limit of {MAX_DEPTH} levels")
        if depth > 0:
            resolver = resolver.in_subresource(self._specification.create_resource(schema))

        def normalize_child(child: Any, *segments: object) -> SchemaNode:
            # References inside a definition are resolved only when the definition itself is referenced.
            resolve = resolve_references and segments[0] not in _DEFINITION_KEYWORDS
            child_path = "/".join(map(str, (path, *segments)))
            return self._normalize_node(child, resolver, child_path, depth + 1, resolve)

        node: dict[str, Any] = {}
        references = []
        for keyword, value in _upgrade_legacy_keywords(schema).items():
            keyword_path = f"{path}/{keyword}"
            if keyword in ASSERTION_KEYWORDS:
                check = ASSERTION_KEYWORDS[keyword]
                if not check.is_valid(value):
                    self._raise_invalid(keyword_path, f"must be {check.expected}, not {value!r:.60}")
                node[keyword] = value
            elif keyword in ANNOTATION_KEYWORDS or (keyword == "nullable" and self._supports_nullable):
                node[keyword] = value
            elif keyword in SINGLE_SCHEMA_KEYWORDS:
                node[keyword] = normalize_child(value, keyword)
            elif keyword in SCHEMA_LIST_KEYWORDS:
                if not isinstance(value, list) or not value:
                    self._raise_invalid(keyword_path, "must be a list of one or more schemas")
                node[keyword] = [normalize_child(child, keyword, index) for index, child in enumerate(value)]
            elif keyword in (*SCHEMA_MAP_KEYWORDS, *_DEFINITION_KEYWORDS):
                if not isinstance(value, dict):
                    self._raise_invalid(keyword_path, "must be an object whose values are schemas")
                subschemas = {name: normalize_child(child, keyword, name) for name, child in value.items()}
                if keyword in SCHEMA_MAP_KEYWORDS:
                    node[keyword] = subschemas
            elif keyword in _REFERENCE_KEYWORDS and resolve_references:
                references.append({"$ref": self._register_reference(value, resolver, keyword_path)})
        for pattern in node.get("patternProperties", ()):
            self._check_pattern(pattern, path)
        if "pattern" in node:
            self._check_pattern(node["pattern"], path)
        if references:
            node["allOf"] = [*references, *node.get("allOf", ())]
        simplified = _simplify_node(node)
        if isinstance(simplified, bool):
            return simplified
        return convert_nullable(simplified, prefer_type_list=True)

    def _register_reference(self, reference: Any, resolver: Any, path: str) -> str:
        """Queue the target of `reference` for normalization, and return the normalized reference."""
        if not isinstance(reference, str):
            self._raise_invalid(path, f"must be a string, not {reference!r:.60}")
        try:
            resolved = resolver.lookup(reference)
        except Unresolvable:
            hint = "" if reference.startswith("#") else "; remote references are never fetched"
            self._raise_invalid(path, f"{reference!r} is not in this schema{hint}")
        # The target of a $dynamicRef depends on the dynamic scope, so each scope gets its own copy.
        scope = [uri for uri, _ in resolved.resolver.dynamic_scope()] if self._has_dynamic_anchors else []
        key = (id(resolved.contents), *dict.fromkeys(reversed(scope)))
        if key not in self._target_indices:
            if len(self._targets) >= MAX_DEFINITIONS:
                self._raise_invalid(path, f"references exceed the limit of {MAX_DEFINITIONS:,} definitions")
            self._target_indices[key] = len(self._targets)
            self._targets.append(_ReferenceTarget(resolved.contents, resolved.resolver, reference))
        return f"#/$defs/{self._target_indices[key]}"

    def _check_pattern(self, pattern: str, path: str) -> None:
        if pattern in self._checked_patterns:
            return
        self._checked_patterns.add(pattern)
        self._unrolled_pattern_length += estimate_unrolled_length(pattern)
        if self._unrolled_pattern_length > MAX_UNROLLED_PATTERN_LENGTH:
            self._raise_invalid(
                path,
                "with their repeats unrolled, the schema's patterns exceed the limit of "
                f"{MAX_UNROLLED_PATTERN_LENGTH:,} characters. Use minLength for a long string",
            )
        try:
            compile_pattern(pattern)
        except (regex.error, RecursionError, OverflowError) as error:
            self._raise_invalid(path, f"the pattern {pattern!r:.80} is not a regular expression ({error})")

    def _check_reference_cycles(self, root: dict[str, Any]) -> None:
        """Reject a cycle that passes through no property or item, since validation would not terminate."""
        acyclic_node_ids: set[int] = set()

        def visit_node(node: SchemaNode, reference_chain: tuple[str, ...]) -> None:
            if isinstance(node, bool) or id(node) in acyclic_node_ids:
                return
            if reference := node.get("$ref"):
                if reference in reference_chain or len(reference_chain) > MAX_DEPTH:
                    target = self._targets[int(reference.rpartition("/")[2])]
                    self._raise_invalid(
                        target.reference, f"references form a cycle, or a chain longer than {MAX_DEPTH}"
                    )
                visit_node(get_definition(root, reference), (*reference_chain, reference))
            children = [child for keyword in ("allOf", "anyOf", "oneOf") for child in node.get(keyword, ())]
            children += [node[keyword] for keyword in ("not", "if", "then", "else") if keyword in node]
            children += node.get("dependentSchemas", {}).values()
            for child in children:
                visit_node(child, reference_chain)
            acyclic_node_ids.add(id(node))

        for definition in root["$defs"].values():
            visit_node(definition, ())
