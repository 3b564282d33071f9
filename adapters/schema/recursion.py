"""Finds the definitions of a normalized schema that only an infinitely nested value could satisfy."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any


def find_infinite_definitions(definitions: dict[str, Any]) -> set[str]:
    """Return the names in `definitions` whose every value must contain another, without end.

    This is the least fixed point: a definition is finite once it needs only finite definitions.
    """
    infinite_names = set(definitions)
    waiting_names: defaultdict[str, set[str]] = defaultdict(set)  # by the name that they wait for
    queue = list(definitions)

    def is_finite_reference(reference: str) -> bool:
        target_name = reference.rpartition("/")[2]
        waiting_names[target_name].add(name)
        return target_name not in infinite_names

    while queue:
        name = queue.pop()
        if name in infinite_names and _has_finite_value(definitions[name], is_finite_reference):
            infinite_names.remove(name)
            queue += waiting_names.pop(name, ())
    return infinite_names


def _has_finite_value(node: Any, is_finite_reference: Callable[[str], bool]) -> bool:
    """Return False only if every value of `node` needs a reference that is not finite."""

    def is_finite(child: Any) -> bool:
        return _has_finite_value(child, is_finite_reference)

    if isinstance(node, bool):
        return node
    if "$ref" in node and not is_finite_reference(node["$ref"]):
        return False
    if not all(map(is_finite, node.get("allOf", ()))):
        return False
    if not all(any(map(is_finite, node[keyword])) for keyword in ("anyOf", "oneOf") if keyword in node):
        return False
    if node.get("type") in ("object", ["object"]):
        properties = node.get("properties", {})
        return all(is_finite(properties.get(key, True)) for key in node.get("required", ()))
    if node.get("type") in ("array", ["array"]) and node.get("minItems"):
        first_item, *_ = node.get("prefixItems") or [node.get("items", True)]
        return is_finite(first_item)
    return True
