"""Test helpers that build an output grammar and check which texts it accepts."""

import functools
import json

from surecall.formats.renderer import PromptRenderer
from surecall.grammar.builder import OutputConstraints, build_grammar
from surecall.prompt_loader import PromptLoader
from surecall.schema.validation import Schema
from surecall.testing import ScriptedEngine
from tests import tiny_models

STRING = {"type": "string"}
INTEGER = {"type": "integer"}


def make_object_schema(value_schema, **keywords):
    """Return the schema of an object with one required property, "v"."""
    return {"type": "object", "properties": {"v": value_schema}, "required": ["v"], **keywords}


def make_tagged_union_schema(branch_count, key_count):
    """Return an object schema whose "v" is one of `branch_count` objects, distinguished by "kind"."""

    def make_branch(index):
        fields = {f"f{index}_{key}": {"type": "array", "uniqueItems": True} for key in range(key_count)}
        return {"type": "object", "properties": {"kind": {"const": f"k{index}"}, **fields}}

    definitions = {f"B{index}": make_branch(index) for index in range(branch_count)}
    union = {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in definitions]}
    return make_object_schema(union) | {"$defs": definitions}


@functools.cache
def load_tokenizer_and_syntax(template):
    tokenizer = ScriptedEngine([], tokenizer=tiny_models.load_tokenizer(template)).model_config.tokenizer
    return tokenizer, PromptRenderer(template, tokenizer, PromptLoader()).profile.syntax


class GrammarChecker:
    """The grammar for `tools`, a map from name to schema. Other keywords go to OutputConstraints."""

    def __init__(self, tools, template="smollm2", answer_schema=None, **constraint_fields):
        self.tokenizer, self.syntax = load_tokenizer_and_syntax(template)
        self.schemas = {name: Schema(schema, name) for name, schema in tools.items()}
        self.answer_schema = None if answer_schema is None else Schema(answer_schema, "answer")
        constraints = OutputConstraints(
            tuple(self.schemas.items()), answer_schema=self.answer_schema, **constraint_fields
        )
        self.grammar = build_grammar(constraints, self.syntax, self.tokenizer)
        self.initial_matcher = self.tokenizer.create_matcher(self.grammar.text)

    def accepts_tokens(self, token_ids):
        matcher = self.initial_matcher.copy()
        if matcher.count_valid_tokens(token_ids) < len(token_ids):
            return False
        matcher.consume_tokens(token_ids)
        return matcher.is_accepting

    def accepts_text(self, text):
        return self.accepts_tokens(self.tokenizer.encode(text))

    def accepts_call(self, arguments, name="f"):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return self.accepts_text(self.syntax.format_calls([(name, text)]))
