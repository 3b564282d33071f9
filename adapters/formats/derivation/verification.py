"""Checks a format against what the chat template itself renders, without model weights."""

import json
from dataclasses import dataclass
from typing import Any

from ...errors import GrammarError
from ...grammar.builder import OutputConstraints, build_grammar
from ...grammar.syntax import CallSyntax, ThinkingMode
from ...grammar.tokenizer import Tokenizer
from ...schema.validation import Schema
from ...schema.variants import get_property_types
from ..stream_parser import ParserConfig, StreamParser
from .frames import TurnFrame
from .probes import ANSWER, REASONING, TEXT, TOOL_NAMES, Prober, add_reasoning

_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_GUEST = {"type": "object", "properties": {"age": _INTEGER, "tags": {"type": "array", "items": _STRING}}}
_PARAMETERS = {
    "type": "object",
    "properties": {"city": _STRING, "days": _INTEGER, "hourly": {"type": "boolean"}, "guest": _GUEST},
}
_FLAT_ARGUMENTS = {"days": 3, "hourly": True, "city": "São Paulo"}
_NESTED_ARGUMENTS = {"guest": {"age": 41, "tags": ["a", "b c"]}}


@dataclass(frozen=True)
class RoundTripResult:
    """Whether the grammar and the parser handle one sample output."""

    label: str
    output: str
    is_rendered_by_template: bool  # if not, the sample was written from the format itself
    grammar_accepts: bool
    parser_matches: bool  # the parser recovers the sample's calls, text and reasoning

    @property
    def passed(self) -> bool:
        return self.grammar_accepts and self.parser_matches


def verify_syntax(
    syntax: CallSyntax, prober: Prober, frame: TurnFrame, tokenizer: Tokenizer, renders_calls: bool
) -> tuple[RoundTripResult, ...]:
    """Return the results for one call, for parallel calls if there can be any, and for a text answer."""
    verifier = _Verifier(syntax, tokenizer)
    results = []
    for label, arguments in (("A call", [_FLAT_ARGUMENTS]), ("Parallel calls", [_NESTED_ARGUMENTS, {}])):
        calls = list(zip(TOOL_NAMES, arguments, strict=False))
        output = frame.render_output(prober.build_calls(*arguments)) if renders_calls else ""
        is_rendered = all(name in output for name, _ in calls)
        if is_rendered:
            output = frame.cut_turn_end(output)
            # Whitespace after an empty reasoning block belongs to the prompt.
            output = syntax.leading_whitespace + output.lstrip()
        elif len(calls) == 1 or syntax.call_separator is not None:
            output = syntax.format_calls(
                (name, json.dumps(values, ensure_ascii=False)) for name, values in calls
            )
        else:
            continue
        results.append(
            RoundTripResult(label, output, is_rendered, *verifier.check_output(output, "closed", calls))
        )
    output = frame.render_completion(add_reasoning(ANSWER))
    if REASONING in output:
        results.append(
            RoundTripResult(
                "An answer with reasoning", output, True, *verifier.check_output(output, "optional", [])
            )
        )
    elif TEXT in (output := frame.cut_turn_end(frame.render_output(ANSWER))):
        results.append(
            RoundTripResult("An answer", output, True, *verifier.check_output(output, "closed", []))
        )
    return tuple(results)


class _Verifier:
    def __init__(self, syntax: CallSyntax, tokenizer: Tokenizer) -> None:
        self._syntax = syntax
        self._tokenizer = tokenizer
        self._schema = Schema(_PARAMETERS, "the sample tool")

    def check_output(
        self, output: str, thinking: ThinkingMode, calls: list[tuple[str, Any]]
    ) -> tuple[bool, bool]:
        """Return whether the grammar accepts `output`, and whether the parser reads it correctly."""
        expected = (REASONING if REASONING in output else "", "" if calls else TEXT, calls)
        return self._is_accepted(output, thinking), self._parse_output(output, thinking) == expected

    def _is_accepted(self, output: str, thinking: ThinkingMode) -> bool:
        tools = tuple((name, self._schema) for name in TOOL_NAMES)
        constraints = OutputConstraints(tools, max_calls=len(tools), thinking=thinking)
        token_ids = self._tokenizer.encode_output(output)
        try:
            matcher = self._tokenizer.create_matcher(
                build_grammar(constraints, self._syntax, self._tokenizer).text
            )
            matcher.consume_tokens(token_ids)
        except GrammarError:
            return False
        return matcher.is_accepting

    def _parse_output(self, output: str, thinking: ThinkingMode) -> tuple[str, str, object]:
        config = ParserConfig(
            self._syntax, thinking, TOOL_NAMES, lambda _, key: get_property_types(self._schema, key)
        )
        parser = StreamParser(config)
        segments = parser.feed(output)
        final_segments, parsed = parser.finish()
        reasoning, text = (
            "".join(segment.text for segment in segments + final_segments if segment.kind == kind).strip()
            for kind in ("reasoning", "text")
        )
        if parsed is None or parsed.malformed:
            return reasoning, text, parsed or []
        return reasoning, text, [(call.name, json.loads(call.arguments)) for call in parsed.calls]
