"""Reads an OpenAPI 3.0 or 3.1 document and converts its schemas to JSON Schema."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

from ...errors import InvalidRequest
from ...schema.normalization import (
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    SINGLE_SCHEMA_KEYWORDS,
    convert_nullable,
)
from ...strict_json import reject_conflicting_keys
from ...yaml_loader import parse_yaml_documents

_MAX_SCHEMA_NODES = 100_000  # per operation
_MAX_REFERENCE_CHAIN_LENGTH = 32
_DROPPED_KEYWORDS = ("xml", "externalDocs", "discriminator", "title", "$schema", "$id", "$defs", "example")
# Keywords whose subschemas apply to the same object as their parent.
_IN_PLACE_KEYWORDS = ("allOf", "anyOf", "oneOf", "then", "else")


def read_document(source: str | Path | Mapping[str, Any], source_label: str) -> Mapping[str, Any]:
    """Return the parsed document after checking its version. `source_label` names it in errors."""
    document = source if isinstance(source, Mapping) else _parse_file(Path(source), source_label)
    if not isinstance(document, Mapping) or not re.match(r"3\.[01]\b", str(document.get("openapi"))):
        raise InvalidRequest(
            f"{source_label} is not OpenAPI 3.0 or 3.1: it needs a line such as `openapi: 3.1.0`."
        )
    return document


def _parse_file(path: Path, source_label: str) -> Any:
    try:
        content = path.read_bytes()  # given bytes, both parsers detect UTF-8 and UTF-16
        if path.suffix.lower() == ".json":
            return json.loads(content, object_pairs_hook=reject_conflicting_keys)
        documents = parse_yaml_documents(content)
        return documents[0] if len(documents) == 1 else None
    except OSError as error:
        hint = " Save the document to a file first." if re.match("https?:/", source_label) else ""
        raise InvalidRequest(f"Cannot read {source_label}: {error.strerror}.{hint}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{source_label} is not JSON or YAML in UTF-8: {error}") from None


def _resolve_reference(document: Mapping[str, Any], reference: str) -> Any:
    """Return the node at the JSON pointer `reference`, such as "#/components/schemas/Order"."""
    if not reference.startswith("#/"):
        raise InvalidRequest(
            f"The $ref {reference!r} is not a pointer into this file. Bundle the document into one file."
        )
    # The resource is opaque because the document is not a JSON Schema: `$id` must not change the base URI.
    resolver = Registry[Any]().resolver_with_root(Resource.opaque(document))
    try:
        return resolver.lookup(reference).contents
    except (Unresolvable, ValueError, TypeError):  # the latter two: a segment that cannot index its parent
        raise InvalidRequest(f"The target of the $ref {reference!r} does not exist.") from None


def dereference_node(document: Mapping[str, Any], node: Any) -> Any:
    """Replace a top-level `$ref` with its target, repeatedly. Sibling keys override the target's."""
    for _ in range(_MAX_REFERENCE_CHAIN_LENGTH):
        if not isinstance(node, Mapping) or "$ref" not in node:
            return node
        siblings = {key: value for key, value in node.items() if key != "$ref"}
        node = {**_resolve_reference(document, node["$ref"]), **siblings}
    raise InvalidRequest(f"The $ref {node.get('$ref')!r} is circular.")


class SchemaConverter:
    """Converts one operation's schemas, and collects the schemas that they reference in `definitions`."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self.definitions: dict[str, Any] = {}
        self._document = document
        self._name_by_reference: dict[tuple[str, frozenset[str]], str] = {}
        self._node_count = 0
        self._resolve_reference = cache(partial(_resolve_reference, document))

    def convert_schema(self, schema: Any, read_only_names: frozenset[str] = frozenset()) -> Any:
        """Return a JSON Schema copy of `schema` whose references point into `#/$defs`.

        A `readOnly` property appears only in responses, so it is removed from every schema of its object.
        `read_only_names` holds those that the enclosing `allOf` declares.
        """
        self._count_node()
        if not isinstance(schema, Mapping):
            return schema
        read_only_names |= self._find_read_only_names(schema)
        converted: dict[str, Any] = {}
        for keyword, value in schema.items():
            inherited_names = read_only_names if keyword in _IN_PLACE_KEYWORDS else frozenset()
            if keyword == "$ref":
                converted[keyword] = f"#/$defs/{self._add_definition(value, read_only_names)}"
            elif keyword in SINGLE_SCHEMA_KEYWORDS:
                converted[keyword] = self.convert_schema(value, inherited_names)
            elif keyword in SCHEMA_LIST_KEYWORDS:
                converted[keyword] = [self.convert_schema(subschema, inherited_names) for subschema in value]
            elif keyword in SCHEMA_MAP_KEYWORDS:
                removed_names = read_only_names if keyword == "properties" else ()
                kept_names = [name for name in value if name not in removed_names]
                converted[keyword] = {name: self.convert_schema(value[name]) for name in kept_names}
            elif keyword not in _DROPPED_KEYWORDS and not keyword.startswith("x-"):
                self._count_nodes_recursively(value)
                converted[keyword] = value
        if read_only_names and isinstance(converted.get("required"), list):
            converted["required"] = [name for name in converted["required"] if name not in read_only_names]
        _convert_exclusive_bounds(converted)
        return convert_nullable(converted)

    def _find_read_only_names(self, schema: Any) -> frozenset[str]:
        return frozenset(
            name
            for member in self._iter_conjuncts(schema)
            for name, subschema in member.get("properties", {}).items()
            if any(part.get("readOnly") for part in self._iter_conjuncts(subschema))
        )

    def _iter_conjuncts(self, schema: Any) -> Iterator[Mapping[str, Any]]:
        """Yield `schema` and each schema that it includes through `allOf` and `$ref`, once."""
        stack = [schema]
        visited_ids = set()
        while stack:
            node = stack.pop()
            if isinstance(node, Mapping) and id(node) not in visited_ids:
                visited_ids.add(id(node))
                yield node
                stack += node.get("allOf", ())
                if "$ref" in node:
                    stack.append(self._resolve_reference(node["$ref"]))

    def _count_node(self) -> None:
        """Enforce `_MAX_SCHEMA_NODES`: YAML aliases let a small file expand exponentially."""
        self._node_count += 1
        if self._node_count > _MAX_SCHEMA_NODES:
            raise InvalidRequest(f"Its schemas have more than {_MAX_SCHEMA_NODES:,} nodes.")

    def _count_nodes_recursively(self, value: Any) -> None:
        self._count_node()
        if isinstance(value, Mapping | list):
            children = value.values() if isinstance(value, Mapping) else value
            for child in children:
                self._count_nodes_recursively(child)

    def _add_definition(self, reference: str, read_only_names: frozenset[str]) -> str:
        """Convert the target of `reference` once per set of removed properties, and return its name."""
        target = self._resolve_reference(reference)
        key = (reference, read_only_names)
        if key not in self._name_by_reference:
            name = re.sub(r"[^\w.-]", "_", reference.rpartition("/")[2], flags=re.ASCII)
            if name in self._name_by_reference.values():
                name += f"_{len(self._name_by_reference)}"
            # Register the name before converting, so that a recursive schema terminates.
            self._name_by_reference[key] = name
            self.definitions[name] = self.convert_schema(target, read_only_names)
        return self._name_by_reference[key]


def _convert_exclusive_bounds(schema: dict[str, Any]) -> None:
    """Rewrite OpenAPI 3.0's `minimum: 0, exclusiveMinimum: true` as `exclusiveMinimum: 0`, in place."""
    for bound_keyword, exclusive_keyword in (
        ("minimum", "exclusiveMinimum"),
        ("maximum", "exclusiveMaximum"),
    ):
        if isinstance(schema.get(exclusive_keyword), bool):
            is_exclusive = schema.pop(exclusive_keyword)
            if is_exclusive and bound_keyword in schema:
                schema[exclusive_keyword] = schema.pop(bound_keyword)
