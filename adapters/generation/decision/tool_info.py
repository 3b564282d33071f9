"""The facts about a tool that the features of its calls depend on."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ...messages import ToolDefinition
from ...schema.validation import Schema
from ...schema.variants import SchemaVariant, get_variants
from .grounding import TextIndex, contains_chinese, extract_terms, extract_text_terms

_MAX_SUMMARY_LENGTH = 600  # a coding agent's descriptions continue with pages of usage rules


class ToolInfo:
    """Each property is computed on first use, so a tool that is not called costs little."""

    def __init__(self, tool: ToolDefinition, schema: Schema) -> None:
        self._tool = tool
        self._schema = schema

    @cached_property
    def properties(self) -> dict[str, Any]:
        return {key: nodes for variant in self._root_variants for key, nodes in variant.properties.items()}

    @cached_property
    def required_keys(self) -> set[str]:
        """The keys that every variant of the schema requires."""
        key_sets = [set(variant.required) for variant in self._root_variants]
        return set.intersection(*key_sets) if key_sets else set()

    @cached_property
    def name_terms(self) -> frozenset[str]:
        return extract_text_terms(self._tool.name)

    @cached_property
    def summary_terms(self) -> frozenset[str]:
        """The terms of the tool's name and of the start of its description."""
        return self.name_terms | extract_text_terms((self._tool.description or "")[:_MAX_SUMMARY_LENGTH])

    @cached_property
    def topic_terms(self) -> frozenset[str]:
        """`summary_terms`, and the terms of the parameters' names."""
        keys = (self._tool.parameters or {}).get("properties") or ()
        return self.summary_terms | extract_text_terms(" ".join(keys))

    @cached_property
    def schema_terms(self) -> frozenset[str]:
        return extract_text_terms(str(self._tool.parameters))

    @property
    def language(self) -> str:
        return "zh" if contains_chinese(self._tool.description or "") else "en"

    def get_value_variants(self, key: str) -> list[SchemaVariant]:
        """Return the variants of the argument `key` and, if it is an array, of its items."""
        variants = get_variants(self._schema, self.properties.get(key, ()))
        item_nodes = [variant.get_keyword_values("items") for variant in variants]
        return variants + [
            item for nodes in item_nodes if nodes for item in get_variants(self._schema, nodes)
        ]

    def has_example(self, key: str, scalars: Sequence[str | float]) -> bool:
        """Return True if the description of the tool or of the argument `key` contains one of `scalars`."""
        declared = ((self._tool.parameters or {}).get("properties") or {}).get(key)
        index = TextIndex([self._tool.description or "", str(declared), str(self.properties.get(key))])
        return any(extract_terms(scalar) and index.contains_verbatim(scalar) for scalar in scalars)

    @cached_property
    def _root_variants(self) -> list[SchemaVariant]:
        return get_variants(self._schema, [self._schema.root])
