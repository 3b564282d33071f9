"""Builds the grammar for a model's whole output: optional thinking, then text, tool calls or JSON."""

import re
from dataclasses import dataclass
from functools import cached_property

from ..schema.validation import Schema
from .argument_rules import build_arguments_rule
from .delimiter_rules import DelimiterRuleBuilder
from .delimiters import fill_placeholders, get_leading_whitespace, get_literal_prefix
from .json_rules import JsonRuleBuilder
from .lark import ANY_TEXT, RuleSet, format_quantifier, join_alternatives, match_text_without, quote_literal
from .notation_rules import NotationRuleBuilder
from .syntax import CallSyntax, ThinkingMode
from .tokenizer import Tokenizer

_OPTIONAL_WHITESPACE = r"/[ \n]{1,4}/?"
_NONBLANK_TEXT = r"/\s*\S(?s:.*)/"
_PROSE_TEXT = r"/[^\s<\[{`](?s:.*)/"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.', re.DOTALL)


@dataclass(frozen=True)
class OutputConstraints:
    """What the model is allowed to generate."""

    tools: tuple[tuple[str, Schema], ...] = ()  # (name, parameters) of each callable tool
    must_call: bool = False
    max_calls: int = 1
    answer_schema: Schema | None = None  # None allows free text
    markup_is_text: bool = False  # the conversation involves no tools, so the call marker is ordinary text
    thinking: ThinkingMode = "closed"
    continues_text: bool = False  # the prompt ends inside the answer text, so the output may be empty
    starts_with_prose: bool = False  # the text may not start with a character that opens markup
    simplified: bool = False  # build a cheaper, looser grammar; see JsonRuleBuilder
    relaxed: bool = False  # enforce structure only, and leave values to the validator; see `relaxation`


@dataclass(frozen=True)
class Grammar:
    text: str
    answer_is_exact: bool  # every answer that the grammar accepts is valid under `answer_schema`
    relaxed_keywords: frozenset[str]  # the value keywords that `OutputConstraints.relaxed` removed


def build_grammar(constraints: OutputConstraints, syntax: CallSyntax, tokenizer: Tokenizer) -> Grammar:
    return _GrammarBuilder(constraints, syntax, tokenizer).build_grammar()


class _GrammarBuilder:
    """Each private `_build_*` method returns a Lark expression, and adds the rules that it refers to."""

    def __init__(self, constraints: OutputConstraints, syntax: CallSyntax, tokenizer: Tokenizer) -> None:
        self._constraints = constraints
        self._syntax = syntax
        self._tokenizer = tokenizer
        self._rules = RuleSet()
        self._delimiters = DelimiterRuleBuilder(self._rules, tokenizer)
        self._json_builders: list[JsonRuleBuilder] = []

    def build_grammar(self) -> Grammar:
        constraints = self._constraints
        allows_text = not constraints.must_call and constraints.answer_schema is None
        alternatives = []
        answer_is_exact = False
        if allows_text:
            alternatives.append(self._enclose_answer(self._build_text_answer()))
        if constraints.tools:
            alternatives.append(self._rules.add_rule(self._build_calls(allows_text)))
        if constraints.answer_schema and not constraints.must_call:
            json_builder = self._create_answer_builder(constraints.answer_schema)
            alternatives.append(self._enclose_answer(json_builder.build_root_rule()))
            answer_is_exact = not json_builder.unenforced_keywords and not json_builder.relaxed_keywords
        padding = _OPTIONAL_WHITESPACE if self._syntax.leading_whitespace else ""
        turn = self._prepend_thinking(join_alternatives(alternatives))
        start_rule = f"{padding} {turn} {self._build_stop_tokens()}"
        relaxed_keywords = frozenset().union(*(builder.relaxed_keywords for builder in self._json_builders))
        return Grammar(self._rules.render_grammar(start_rule), answer_is_exact, relaxed_keywords)

    def _create_answer_builder(self, schema: Schema) -> JsonRuleBuilder:
        builder = JsonRuleBuilder(
            self._rules,
            schema,
            self._tokenizer.special_token_pattern,
            self._constraints.simplified,
            relaxed=self._constraints.relaxed,
            allows_indentation=True,
        )
        self._json_builders.append(builder)
        return builder

    def _build_stop_tokens(self) -> str:
        """Match an optional stop token other than EOS, which llguidance allows implicitly."""
        token_ids = sorted(self._tokenizer.stop_token_ids - {self._tokenizer.eos_token_id})
        if not token_ids:
            return ""
        return join_alternatives(f"<[{token_id}]>" for token_id in token_ids) + "?"

    def _build_opening(self, text: str) -> str:
        """Match a delimiter at the start of a message. Channel headers often have a common prefix."""
        return self._delimiters.build_literal(text, split_words=self._syntax.has_channels)

    def _enclose_answer(self, answer: str) -> str:
        syntax = self._syntax
        opening = "" if self._constraints.continues_text else self._build_opening(syntax.text_open)
        return f"{opening} {answer} {self._delimiters.build_any_prefix(syntax.text_close)}"

    def _prepend_thinking(self, answer: str) -> str:
        syntax = self._syntax
        if self._constraints.thinking == "closed":
            return answer
        reasoning = f"{self._build_reasoning()} {_OPTIONAL_WHITESPACE}"
        think_close = syntax.think_close.strip()
        if think_close in self._tokenizer.special_tokens and not syntax.has_channels:
            # A model may repeat the closing token before a text answer. Masking it can force a call.
            reasoning += f" ({self._delimiters.build_literal(think_close)} {_OPTIONAL_WHITESPACE})?"
        if self._constraints.thinking == "optional":
            return f"({self._build_opening(syntax.think_open.strip())} {reasoning})? {answer}"
        if not self._constraints.tools or not self._can_skip_reasoning():
            return f"{reasoning} {answer}"
        calls = self._rules.add_rule(self._build_calls(allows_text=False))
        return f"({reasoning} {answer} | {_OPTIONAL_WHITESPACE} {calls})"

    def _can_skip_reasoning(self) -> bool:
        """Return whether calls may directly follow a prompt that opens the reasoning."""
        return self._constraints.thinking == "open" and self._syntax.can_skip_reasoning

    def _build_reasoning(self) -> str:
        """Match the reasoning and its closing delimiter."""
        syntax, delimiters = self._syntax, self._delimiters
        think_close = syntax.think_close.strip()
        reasoning = delimiters.build_text_through(think_close)
        if self._can_skip_reasoning() and not delimiters.contains_special_token(syntax.marker):
            reasoning = delimiters.build_text_through(
                think_close, rf" & ~(/\s*/ {quote_literal(syntax.marker)} {ANY_TEXT})"
            )
        # The reasoning may contain a draft of a call, including its special tokens.
        style = syntax.argument_style
        call_markup = (
            syntax.marker + syntax.format_calls([("", "{}")]) + style.argument_open + style.argument_close
        )
        call_tokens = self._tokenizer.special_token_pattern.findall(call_markup + style.scalars.quote)
        if not call_tokens or think_close not in self._tokenizer.special_tokens:
            return reasoning
        text = delimiters.build_optional_text(match_text_without(think_close))
        first_text = self._rules.add_terminal(f"{match_text_without(think_close)} & {_NONBLANK_TEXT}")
        token = join_alternatives(map(delimiters.build_literal, call_tokens))
        drafts = f"{first_text if self._can_skip_reasoning() else text} {token} ({text} {token})*"
        return f"({drafts})? {reasoning}"

    def _build_prefix_exclusion(self) -> str:
        """Return a terminal suffix that excludes text starting like an unmarked call or a thinking block."""
        syntax = self._syntax
        prefixes = []
        if syntax.marker_optional:
            prefixes += [
                syntax.list_open + syntax.format_call_header(name) for name, _ in self._constraints.tools
            ]
        if self._constraints.thinking == "optional":
            prefixes.append(syntax.think_open.strip())
        if not prefixes or syntax.has_channels:
            return ""
        return f" & ~({join_alternatives(map(quote_literal, prefixes))} {ANY_TEXT})"

    def _build_text_answer(self) -> str:
        """Match free text with at least one non-whitespace character, unless the answer has begun."""
        marker = self._syntax.marker_after_text
        text = ANY_TEXT if self._constraints.markup_is_text or not marker else match_text_without(marker)
        text += self._build_prefix_exclusion()
        if self._constraints.starts_with_prose:
            text += f" & {_PROSE_TEXT}"
        if self._constraints.continues_text:
            return self._delimiters.build_optional_text(text)
        return self._rules.add_terminal(f"{text} & {_NONBLANK_TEXT}")

    def _build_calls(self, allows_text: bool) -> str:
        """Match the calls of a turn, after optional free text if `allows_text`."""
        syntax = self._syntax
        markers = [self._build_opening(syntax.marker)]
        if allows_text and syntax.marker_after_text:
            preamble = self._delimiters.build_text_through(
                syntax.marker_after_text, self._build_prefix_exclusion()
            )
            if self._constraints.continues_text or not (syntax.has_channels or syntax.preamble_close.strip()):
                markers = [preamble]
            else:
                markers.append(f"{self._build_opening(syntax.preamble_open or syntax.text_open)} {preamble}")
        if syntax.marker_optional:
            markers.append("")
        marker_rule = join_alternatives(marker or '""' for marker in markers)
        alternatives = [f"{marker_rule} {self._call_list_rule}"]
        if syntax.alternate_call_open:
            turn_end = self._delimiters.build_any_prefix(syntax.turn_end)
            for name, rest in self._call_rests.items():
                name_rule = self._delimiters.build_literal(name)
                header = self._delimiters.build_delimiter(
                    syntax.alternate_call_open, split_words=True, name=name_rule
                )
                alternatives.append(f"{header} {rest} {turn_end}")
        return join_alternatives(alternatives)

    @cached_property
    def _call_rests(self) -> dict[str, str]:
        """For each tool, the rule for its arguments and the closing delimiter."""
        return {name: self._build_call_rest(name, schema) for name, schema in self._constraints.tools}

    @cached_property
    def _call_list_rule(self) -> str:
        """The rule for everything after the marker."""
        constraints, syntax, delimiters = self._constraints, self._syntax, self._delimiters
        call_rests = self._call_rests
        header = syntax.call_open.removeprefix(syntax.before_name)
        call = self._rules.add_rule(
            join_alternatives(
                f"{self._build_call_delimiter(header, name)} {rest}" for name, rest in call_rests.items()
            )
        )
        prefix = syntax.calls_prefix.removeprefix(syntax.marker)
        calls = f"{delimiters.build_literal(prefix, syntax.has_channels or syntax.allows_empty_list)} {call}"
        if syntax.marker_optional:
            calls = join_alternatives(
                f"{self._build_unmarked_header(name)} {rest}" for name, rest in call_rests.items()
            )
        list_close = syntax.list_close
        if constraints.max_calls > 1 and syntax.call_separator is not None:
            # Whitespace after a call must not commit the model to another call.
            gap = _OPTIONAL_WHITESPACE if get_leading_whitespace(syntax.call_separator) else ""
            separator = syntax.call_separator.lstrip() + syntax.before_name
            next_call = f"{gap} {delimiters.build_literal(separator, split_words=True)} {call}"
            calls += f" ({next_call}){format_quantifier(0, constraints.max_calls - 1)} {gap}"
            list_close = list_close.lstrip() if gap else list_close
        if syntax.allows_empty_list and not constraints.must_call:
            list_open = syntax.list_open.removeprefix(syntax.marker)
            calls = f"({calls} | {delimiters.build_literal(list_open, split_words=True)})"
        closing = delimiters.build_literal(list_close, split_words=True)
        return self._rules.add_rule(f"{calls} {closing} {delimiters.build_any_prefix(syntax.turn_end)}")

    def _build_call_rest(self, name: str, schema: Schema) -> str:
        """Match the arguments of a call and its closing delimiter."""
        constraints, style = self._constraints, self._syntax.argument_style
        builder = NotationRuleBuilder(
            self._rules,
            schema,
            self._tokenizer,
            style.containers,
            constraints.simplified,
            constraints.relaxed,
        )
        self._json_builders.append(builder)
        closing = self._build_call_delimiter(self._syntax.call_close, name)
        return f"{build_arguments_rule(builder, style)} {closing}"

    def _build_call_delimiter(self, delimiter: str, name: str) -> str:
        syntax = self._syntax
        parts = delimiter.partition(syntax.optional_id) if syntax.optional_id else (delimiter, "", "")
        # These delimiters compete with others: an optional id, or the next named argument.
        split_words = bool(parts[1]) or syntax.argument_style.value_format != "json"
        before, optional_id, after = (
            self._delimiters.build_delimiter(part, split_words, name=self._delimiters.build_literal(name))
            for part in parts
        )
        return f"{before} ({optional_id})? {after}" if optional_id else before

    def _build_unmarked_header(self, name: str) -> str:
        """Match the header of the first call. It is one lexeme, because free text competes with it."""
        syntax = self._syntax
        header = fill_placeholders(syntax.list_open + syntax.call_open, name=name)
        prefix = get_literal_prefix(header)
        prefix_rule = self._delimiters.build_literal(prefix)
        if self._constraints.answer_schema:
            # A JSON answer can share a prefix with the header, so both must split into the same lexemes.
            prefix_rule = " ".join(map(self._delimiters.build_literal, _JSON_LEXEME.findall(prefix)))
        return f"{prefix_rule} {self._delimiters.build_delimiter(header.removeprefix(prefix))}"
