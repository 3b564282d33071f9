"""Builds the draft template that an engine uses for speculative decoding.

Hints affect only speed, never the output. Each branch probability is a rough relative prior.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..caching import cache_by_size
from ..engines.base import DraftHints
from ..engines.draft_template import Alternation, Branch, DraftTemplate, MemberList, Repetition, Slot
from ..grammar.builder import OutputConstraints
from ..grammar.delimiters import ID, INDEX, PLACEHOLDER_PATTERN, fill_placeholders
from ..grammar.notation import ArgumentStyle, ValueNotation
from ..grammar.syntax import CallSyntax
from ..messages import Message, ToolDefinition
from ..schema.normalization import SchemaNode
from ..schema.validation import SCHEMA_CACHE_BYTES, Schema
from ..schema.variants import SchemaVariant, get_variants
from ..stemming import extract_stems
from .history import get_message_texts

_ANSWER_INDENTS = (0, 2, 4)  # spaces per nesting level of a JSON answer; 0 is a single line
# A schema may be recursive. Beyond these limits, a value becomes a generic JSON slot.
_MAX_DEPTH = 4
_MAX_VALUE_COUNT = 256
_MAX_VARIANTS_PER_VALUE = 4
_INDEX_PROBABILITIES = (1.0, 0.5, 0.2, 0.1)  # of the first call indices
_MAX_DESCRIPTION_LENGTH = 300  # characters of a tool description that provide keywords
_QUOTED_EXAMPLE_PATTERN = re.compile(r"""(?<!\w)(['"`])([^'"`\n]{1,40})\1(?!\w)""")


def build_draft_hints(
    messages: Sequence[Message],
    tools: Sequence[ToolDefinition],
    constraints: OutputConstraints,
    syntax: CallSyntax,
) -> DraftHints:
    """Return a template of the likely output, and the message texts that its values may be copied from."""
    branches = []
    text_open = "" if constraints.continues_text else syntax.text_open
    allows_text = not constraints.must_call and not constraints.answer_schema
    if constraints.answer_schema and not constraints.must_call:
        for indent in _ANSWER_INDENTS:
            style = ArgumentStyle(containers=ValueNotation(indent=indent))
            answer = _build_schema_template(constraints.answer_schema, style)
            branches.append(Branch((text_open, answer, syntax.text_close)))
    if allows_text and text_open:
        branches.append(Branch((text_open, Slot("prose", syntax.text_close), syntax.text_close)))
    if constraints.tools:
        prefix = syntax.calls_prefix
        calls = _build_calls_template(tools, constraints, syntax)
        follows_tool_result = messages[-1].role == "tool"
        branches.append(Branch((prefix, calls), probability=0.4 if follows_tool_result else 6))
        if syntax.alternate_call_open:
            alternate = replace(syntax, call_open=syntax.alternate_call_open)
            branches.append(
                Branch(
                    (alternate.before_name, _build_calls_template(tools, constraints, alternate)),
                    probability=3,
                )
            )
        # Text may precede the calls. This branch also recovers after an unexpected start of the output.
        prefix = syntax.preamble_close.lstrip() + prefix
        preamble = (syntax.preamble_open, Slot("prose", prefix), prefix)
        branches.append(Branch((preamble, calls), probability=1 if allows_text else 1e-3))
    template: DraftTemplate = Alternation(tuple(branches)) if branches else ()

    think_close = syntax.think_close.strip()
    reasoning = (Slot("prose", think_close), think_close, _build_optional_whitespace(syntax))
    if constraints.thinking == "open":
        template = (reasoning, template)
    elif constraints.thinking == "optional":
        with_reasoning = Branch((syntax.think_open, reasoning))
        template = (Alternation((with_reasoning, Branch((), probability=0.3))), template)
    if syntax.leading_whitespace and constraints.thinking != "open":
        template = (Alternation((Branch(syntax.leading_whitespace), Branch((), probability=0.2))), template)

    source_texts = [text for message in reversed(messages) for text in get_message_texts(message) if text]
    return DraftHints(template, tuple(source_texts))


def add_predicted_output(hints: DraftHints, predicted_output: str) -> DraftHints:
    """Return `hints` with `predicted_output` as the most likely branch and the first source text."""
    template = Alternation((Branch(predicted_output, probability=20), Branch(hints.template)))
    return DraftHints(template, (predicted_output, *hints.source_texts))


def _build_optional_whitespace(syntax: CallSyntax) -> DraftTemplate:
    """Return the template for the whitespace after the reasoning, most likely the chat template's own."""
    trailing_whitespace = syntax.think_close.removeprefix(syntax.think_close.rstrip())
    expected_whitespace = trailing_whitespace or syntax.leading_whitespace
    other_texts = dict.fromkeys(("", "\n", "\n\n", trailing_whitespace + syntax.leading_whitespace))
    others = (Branch(text, probability=0.2) for text in other_texts if text != expected_whitespace)
    return Alternation((Branch(expected_whitespace), *others))


def _build_calls_template(
    tools: Sequence[ToolDefinition], constraints: OutputConstraints, syntax: CallSyntax
) -> DraftTemplate:
    """Return the template from the first placeholder of the first call to the end of the turn."""
    descriptions = {tool.name: tool.description or "" for tool in tools}
    branches = []
    for name, schema in constraints.tools:
        call = (
            _build_delimiter_template(syntax.call_open.removeprefix(syntax.before_name), name, syntax),
            _build_schema_template(schema, syntax.argument_style),
            _build_delimiter_template(syntax.call_close, name, syntax),
        )
        branches.append(
            Branch(call, keywords=_extract_tool_keywords(name, descriptions.get(name, ""), schema))
        )
    calls: DraftTemplate = Alternation(tuple(branches))
    if constraints.max_calls > 1 and syntax.call_separator is not None:
        calls = Repetition(calls, syntax.call_separator + syntax.before_name)
    return (calls, syntax.list_close + syntax.turn_end)


def _build_delimiter_template(delimiter: str, name: str, syntax: CallSyntax) -> DraftTemplate:
    if syntax.optional_id and syntax.optional_id in delimiter:
        forms = [delimiter.replace(syntax.optional_id, ""), delimiter]
        return Alternation(tuple(Branch(_convert_placeholders(form, name, syntax)) for form in forms))
    return _convert_placeholders(delimiter, name, syntax)


def _convert_placeholders(delimiter: str, name: str, syntax: CallSyntax) -> DraftTemplate:
    parts = PLACEHOLDER_PATTERN.split(fill_placeholders(delimiter, name=name))
    template: list[DraftTemplate] = []
    for part, next_part in zip(parts, [*parts[1:], ""], strict=True):
        if part == INDEX:
            indices = enumerate(_INDEX_PROBABILITIES, syntax.first_index)
            branches = [Branch(str(index), probability) for index, probability in indices]
            template.append(Alternation((*branches, Branch(Slot("number"), probability=0.01))))
        elif part == ID:
            template.append(Slot("bare", terminator=next_part[:1]))
        else:
            template.append(part)
    return tuple(template)


@cache_by_size(SCHEMA_CACHE_BYTES, lambda _, name, description, schema: len(description) + schema.nbytes)
def _extract_tool_keywords(name: str, description: str, schema: Schema) -> frozenset[str]:
    keys = [key for variant in get_variants(schema, [schema.root])[:1] for key in variant.properties]
    return extract_stems(" ".join([name, description[:_MAX_DESCRIPTION_LENGTH], *keys]))


@cache_by_size(SCHEMA_CACHE_BYTES, lambda _, schema, style: schema.nbytes)
def _build_schema_template(schema: Schema, style: ArgumentStyle) -> DraftTemplate:
    builder = _SchemaTemplateBuilder(schema, style)
    if style.value_format == "json":
        return builder.build_value([schema.root], key="", depth=0)
    arguments = tuple(map(builder.build_named_arguments, get_variants(schema, [schema.root])[:1]))
    if not style.empty_arguments:
        return arguments
    return Alternation((Branch(arguments), Branch(style.empty_arguments, probability=0.1)))


class _SchemaTemplateBuilder:
    """Converts a JSON schema into a draft template of bounded size."""

    def __init__(self, schema: Schema, style: ArgumentStyle) -> None:
        self._schema = schema
        self._style = style
        self._notation = style.containers
        self._value_count = 0

    def build_named_arguments(self, variant: SchemaVariant) -> MemberList:
        style = self._style
        members = []
        for key, nodes in variant.properties.items():
            json_types = [name for child in get_variants(self._schema, nodes) for name in child.types]
            opening = style.format_argument_open(key, json_types[0] if json_types else "string")
            value = self.build_value(nodes, key, depth=0, is_named=True)
            members.append(_build_member(variant, key, (opening, value, style.format_argument_close(key))))
        return MemberList(tuple(members), style.separator)

    def build_value(
        self, nodes: Sequence[SchemaNode], key: str, depth: int, is_named: bool = False
    ) -> DraftTemplate:
        """Return the template for a value that satisfies all of `nodes`. `key` is its property name."""
        self._value_count += 1
        branches: list[Branch] = []
        if self._value_count < _MAX_VALUE_COUNT and depth <= _MAX_DEPTH:
            for variant in get_variants(self._schema, nodes)[:_MAX_VARIANTS_PER_VALUE]:
                branches += self._iter_scalar_branches(variant, key, is_named)
                if variant.enum_values is None:
                    branches += self._iter_container_branches(variant, key, depth)
        if not branches:
            is_bare = is_named and self._style.value_format == "bare"
            return Slot("bare", self._style.format_argument_close(key)) if is_bare else Slot("json")
        return branches[0].template if len(branches) == 1 else Alternation(tuple(branches))

    def _iter_scalar_branches(self, variant: SchemaVariant, key: str, is_named: bool) -> Iterator[Branch]:
        """Yield a branch for each enum value of `variant`, or for each scalar type that it allows."""
        format_value = self._style.format_value if is_named else self._notation.format_value
        types = set(variant.types)
        default_texts = [format_value(value) for value in variant.get_keyword_values("default")]
        if variant.enum_values is not None:
            for value in variant.enum_values:
                text = format_value(value)
                keywords = extract_stems(json.dumps(value, ensure_ascii=False))
                yield Branch(text, probability=2 if text in default_texts else 1, keywords=keywords)
            return
        if "string" in types:
            yield Branch(self._build_string(variant, key, is_named))
        if types & {"number", "integer"}:
            yield Branch(Slot("number", examples=tuple(default_texts), keywords=extract_stems(key)))
        if "boolean" in types:
            yield Branch(format_value(True), probability=0.7)
            yield Branch(format_value(False), probability=0.3)
        if "null" in types:
            yield Branch(format_value(None), probability=0.2)

    def _iter_container_branches(self, variant: SchemaVariant, key: str, depth: int) -> Iterator[Branch]:
        types, notation = set(variant.types), self._notation
        item_schemas = variant.get_keyword_values("items")
        inner_break, outer_break = self._format_line_break(depth + 1), self._format_line_break(depth)
        separator = "," + inner_break if inner_break else notation.item_separator
        if "array" in types and item_schemas:
            items = Repetition(self.build_value(item_schemas, key, depth + 1), separator)
            yield Branch(("[" + inner_break, items, outer_break + "]"))
            yield Branch("[]", probability=0.05)
        elif "object" in types and (variant.properties or depth == 0):
            members = []
            for name, nodes in variant.properties.items():
                label = notation.format_key(name) + notation.key_separator
                members.append(
                    _build_member(variant, name, (label, self.build_value(nodes, name, depth + 1)))
                )
            yield Branch(("{" + inner_break, MemberList(tuple(members), separator), outer_break + "}"))
        if types & {"array", "object"}:
            yield Branch(Slot("json"), probability=0.01)

    def _format_line_break(self, depth: int) -> str:
        indent = self._notation.indent
        return "\n" + " " * (self._notation.base_indent + indent * depth) if indent else ""

    def _build_string(self, variant: SchemaVariant, key: str, is_named: bool) -> DraftTemplate:
        """Return a string slot whose examples are the default and any quoted text in the description."""
        examples = [value for value in variant.get_keyword_values("default") if isinstance(value, str)]
        for description in variant.get_keyword_values("description"):
            examples += [example for _, example in _QUOTED_EXAMPLE_PATTERN.findall(description)]
        keywords = extract_stems(key)
        if is_named and self._style.value_format == "bare":
            return Slot("bare", self._style.format_argument_close(key), tuple(examples), keywords)
        notation = self._style.scalars if is_named else self._notation
        quote = notation.quote
        contents = tuple(notation.format_value(example)[len(quote) : -len(quote)] for example in examples)
        slot = Slot("bare" if notation.has_raw_strings else "string", quote, contents, keywords)
        return (quote, slot, quote)


def _build_member(variant: SchemaVariant, key: str, template: DraftTemplate) -> Branch:
    return Branch(template, 0.98 if key in variant.required else 0.4, extract_stems(key))
