"""Removes the value constraints from schema variants, and keeps their structure.

Under a grammar with `maximum: 1000`, a model that is generating 2500 is stopped at 250, which is valid.
A relaxed grammar lets the model finish the value, so that the validator can reject it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from ..schema.normalization import SchemaNode
from ..schema.variants import SchemaVariant, get_variants
from .scalar_rules import NUMBER_KEYWORDS, STRING_KEYWORDS, get_count_bounds

_VALUE_KEYWORDS = (*NUMBER_KEYWORDS, *STRING_KEYWORDS, "minItems", "maxItems")
# A bounded value may exceed its maximum by this much. It stays bounded, so that a repetition loop ends.
_EXTRA_CHARACTERS = 128
_EXTRA_ITEMS = 8


def relax_variant(variant: SchemaVariant) -> tuple[list[SchemaVariant], set[str]]:
    """Return variants that also accept values which `variant` forbids, and the keywords they omit."""
    if variant.enum_values is not None:
        return _relax_enum(variant, variant.enum_values)
    keywords = set(filter(variant.get_keyword_values, _VALUE_KEYWORDS))
    length_bounds = _widen_count_bounds(variant, "Length", _EXTRA_CHARACTERS)
    item_bounds = _widen_count_bounds(variant, "Items", _EXTRA_ITEMS)
    parts = [{key: value for key, value in part.items() if key not in keywords} for part in variant.parts]
    relaxed_variant = replace(variant, parts=(*parts, length_bounds, item_bounds)) if keywords else variant
    variants = [relaxed_variant]

    # Also accept a fraction for an integer, and a string for a number or a boolean.
    other_types = []
    if "integer" in variant.types:
        other_types.append("number")
    if "string" not in variant.types and {"integer", "number", "boolean"} & set(variant.types):
        other_types.append("string")
    if other_types:
        keywords.add("type")
        variants.append(_create_scalar_variant(variant, other_types, _EXTRA_CHARACTERS))
    return variants, keywords


def iter_discriminator_nodes(variants: Sequence[SchemaVariant]) -> Iterator[SchemaNode]:
    """Yield the schemas of the constant properties that select among the objects in `variants`.

    Relaxing them would keep every branch of the union alive in the parser.
    """
    objects = [variant for variant in variants if "object" in variant.types]
    if len(objects) < 2:
        return
    for variant in objects:
        for nodes in variant.properties.values():
            enums = [child.enum_values or () for child in get_variants(variant.schema, nodes)]
            is_constant = len(enums) == 1 and len(enums[0]) == 1
            if is_constant:
                yield from nodes


def _relax_enum(variant: SchemaVariant, members: list[Any]) -> tuple[list[SchemaVariant], set[str]]:
    if not {"string", "integer", "number"} & set(variant.types):
        return [variant], set()
    json_types = ["string", "number"] if {"integer", "number"} & set(variant.types) else ["string"]
    max_length = max(len(str(member)) for member in members) + _EXTRA_CHARACTERS
    variants = [_create_scalar_variant(variant, json_types, max_length)]
    other_members = [member for member in members if type(member) not in (str, int, float)]
    if other_members:
        variants.append(SchemaVariant(variant.schema, ({"enum": other_members},)))
    return variants, {"enum"}


def _create_scalar_variant(variant: SchemaVariant, json_types: list[str], max_length: int) -> SchemaVariant:
    return SchemaVariant(variant.schema, ({"type": json_types, "maxLength": max_length},))


def _widen_count_bounds(
    variant: SchemaVariant, suffix: Literal["Items", "Length"], extra_count: int
) -> dict[str, int]:
    minimum, maximum = get_count_bounds(variant, suffix)
    # An unsatisfiable schema must stay unsatisfiable, also if it is an array that requires such an item.
    if maximum is not None and minimum > maximum:
        return {f"min{suffix}": minimum, f"max{suffix}": maximum}
    bounds = {"minItems": 1} if minimum and suffix == "Items" else {}
    return bounds if maximum is None else bounds | {f"max{suffix}": maximum + extra_count}
