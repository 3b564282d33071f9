"""Reports which schema keywords the grammar enforces, and tool definitions that reduce accuracy."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import combinations
from typing import Any

from ..grammar.argument_rules import build_arguments_rule
from ..grammar.lark import RuleSet
from ..grammar.notation import ArgumentStyle
from ..grammar.notation_rules import NotationRuleBuilder
from ..grammar.tokenizer import Tokenizer
from ..messages import ToolDefinition
from ..schema.normalization import (
    ASSERTION_KEYWORDS,
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    SINGLE_SCHEMA_KEYWORDS,
    SchemaNode,
    iter_subschemas,
)
from ..schema.validation import get_cached_schema

MAX_RECOMMENDED_TOOLS = 20
_NAME_SIMILARITY_THRESHOLD = 0.85
_REPORTED_KEYWORDS = {
    *ASSERTION_KEYWORDS,
    *SINGLE_SCHEMA_KEYWORDS,
    *SCHEMA_LIST_KEYWORDS,
    *SCHEMA_MAP_KEYWORDS,
} - {"allOf"}
# Keywords that only modify another keyword, and are reported under that keyword.
_PARENT_KEYWORDS = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}
# Keywords that are reported as a whole, without the keywords of their subschemas.
_CONDITIONAL_KEYWORDS = ("not", "if", "then", "else", "contains")


@dataclass(frozen=True)
class KeywordEnforcement:
    """The keywords of a tool's schema, split by the component that enforces them."""

    by_grammar: list[str]
    by_validator: list[tuple[str, str]]  # (path, keyword)


def analyze_enforcement(
    tool: ToolDefinition, style: ArgumentStyle, tokenizer: Tokenizer
) -> KeywordEnforcement:
    """Build the grammar rules for `tool`, and report which keywords they do and do not enforce."""
    schema = get_cached_schema(tool.parameters or {}, f"the tool {tool.name!r}")
    builder = NotationRuleBuilder(RuleSet(), schema, tokenizer, style.containers)
    build_arguments_rule(builder, style)
    unenforced_keywords = {keyword for _, keyword in builder.unenforced_keywords}
    used_keywords = {_PARENT_KEYWORDS.get(keyword, keyword) for keyword in _iter_keywords(schema.root)}
    return KeywordEnforcement(
        by_grammar=sorted(used_keywords - unenforced_keywords),
        by_validator=sorted(builder.unenforced_keywords),
    )


def lint_tools(tools: Sequence[ToolDefinition]) -> Iterator[str]:
    """Yield a warning for each likely mistake in `tools`, and each likely cause of wrong calls."""
    if len(tools) > MAX_RECOMMENDED_TOOLS:
        yield (
            f"{len(tools)} tools are too many for a small model to choose among; "
            f"try {MAX_RECOMMENDED_TOOLS} or fewer."
        )
    for tool in tools:
        if not (tool.description or "").strip():
            yield f"{tool.name} has no description, so the model must guess when to call it."
        properties = (tool.parameters or {}).get("properties") or {}
        yield from _lint_schema(tool, properties)
        undescribed_keys = [
            key
            for key, schema in properties.items()
            if isinstance(schema, dict) and not schema.get("description")
        ]
        if undescribed_keys:
            yield f"{tool.name} has parameters with no description: {', '.join(undescribed_keys)}."
    for first, second in combinations(tools, 2):
        if _are_names_similar(first.name, second.name):
            yield f"{first.name} and {second.name} look alike; give them names that are easy to tell apart."
        elif first.description and first.description == second.description:
            yield f"{first.name} and {second.name} have the same description."


def _lint_schema(tool: ToolDefinition, properties: Mapping[str, Any]) -> Iterator[str]:
    """Yield warnings for constructs that are valid JSON Schema but almost certainly unintended."""
    schema = tool.parameters or {}
    keywords_by_normalized_name = {_normalize_name(keyword): keyword for keyword in _REPORTED_KEYWORDS}
    for key, value in schema.items():
        if key in _REPORTED_KEYWORDS:
            continue
        correction = keywords_by_normalized_name.get(_normalize_name(key))
        if correction:
            yield f'{tool.name} has the unknown keyword "{key}", which is ignored. Write "{correction}".'
        elif not properties and isinstance(value, dict) and isinstance(value.get("type"), str):
            yield f'{tool.name} has "{key}" outside "properties", so it is not a parameter.'
    required = schema.get("required")
    if properties and isinstance(required, list):
        for key in required:
            if key not in properties:
                yield f'{tool.name} requires "{key}", which is not among its properties.'


def _iter_keywords(node: SchemaNode) -> Iterator[str]:
    if not isinstance(node, dict):
        return
    yield from _REPORTED_KEYWORDS.intersection(node)
    conditional_schemas = [node.get(keyword) for keyword in _CONDITIONAL_KEYWORDS]
    for subschema in iter_subschemas(node):
        if not any(subschema is conditional for conditional in conditional_schemas):
            yield from _iter_keywords(subschema)


def _are_names_similar(first_name: str, second_name: str) -> bool:
    matcher = SequenceMatcher(None, _normalize_name(first_name), _normalize_name(second_name))
    # quick_ratio is a cheap upper bound on ratio.
    return (
        matcher.quick_ratio() >= _NAME_SIMILARITY_THRESHOLD and matcher.ratio() >= _NAME_SIMILARITY_THRESHOLD
    )


def _normalize_name(name: str) -> str:
    """Return `name` in lowercase, with only its letters and digits."""
    return re.sub(r"[\W_]", "", name.lower())
