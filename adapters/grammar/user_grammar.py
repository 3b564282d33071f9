"""Validates a Lark or regex grammar that a request supplies, and matches text against it."""

import re
import time
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Literal

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from ..caching import MIB, cache_by_size
from ..errors import InvalidRequest
from .lark import RuleSet, join_alternatives

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

GrammarSyntax = Literal["lark", "regex"]
MAX_GRAMMAR_LENGTH = 100_000  # characters

_PARSER_LIMITS = LLParserLimits(verbose_errors=False, max_grammar_size=50_000)
_EXCERPT_LENGTH = 40
# Matching takes cubic time under an ambiguous grammar, so the CPU time is checked after each chunk.
_MATCH_TIMEOUT_SECONDS = 2
_CHUNK_LENGTH = 16
# A string, a comment or a regex. Any character may occur inside these. The closing delimiters are
# optional, so that an unterminated literal is scanned only once.
_LITERAL_PATTERN = re.compile(r'"(?:\\.|[^"\\])*+"?|(?://|#)[^\n]*|/(?:\\.|[^/\\])++/?', re.DOTALL)
# llguidance's extensions that can match a special token, or that change how the engine samples.
_FORBIDDEN_PATTERNS = {
    "a special token (<...>)": re.compile("<"),
    "negation (~)": re.compile(r"~(?!\s*\d)"),
    "a grammar reference (@)": re.compile("@"),
    "%llguidance options": re.compile(r"%llguidance(?!\s*\{\s*\})"),
    "a sampling attribute": re.compile(r"[\[,]\s*(?:stop|max_tokens|temperature)\s*="),
}


@dataclass(frozen=True)
class UserGrammar:
    """A grammar that compiles and matches only ordinary text. `compile_user_grammar` creates it."""

    lark: str

    @property
    def rule(self) -> str:
        """A Lark expression that embeds this grammar in another, with its rule names kept apart."""
        return f"%lark {{\n{self.lark}\n}}"

    def render_grammar(self, tokenizer: "Tokenizer") -> str:
        """Return an engine's grammar: this one, then any stop token. llguidance allows EOS implicitly."""
        stop_token_ids = sorted(tokenizer.stop_token_ids - {tokenizer.eos_token_id})
        rules = RuleSet()
        start_rule = rules.add_rule(self.rule)
        if stop_token_ids:
            start_rule += f" {join_alternatives(f'<[{token_id}]>' for token_id in stop_token_ids)}?"
        # Token forcing would expand a huge repetition count eagerly, and block the engine meanwhile.
        return rules.render_grammar(start_rule) + '%llguidance {"no_forcing": true}\n'

    def find_error(self, text: str) -> str | None:
        """Return where `text` departs from the grammar, or None if the whole text matches."""
        data = text.encode(errors="replace")
        matcher = _create_byte_matcher(self.lark)
        deadline = time.thread_time() + _MATCH_TIMEOUT_SECONDS
        for start in range(0, len(data), _CHUNK_LENGTH):
            chunk = list(data[start : start + _CHUNK_LENGTH])
            matched_length = matcher.try_consume_tokens(chunk)
            if matcher.is_error() or time.thread_time() > deadline:
                raise InvalidRequest(f"The grammar is too ambiguous to match {len(data):,} bytes of output.")
            if matched_length < len(chunk):
                error_offset = start + matched_length
                line_number = data.count(b"\n", 0, error_offset) + 1
                excerpt = data[error_offset:].decode(errors="ignore")[:_EXCERPT_LENGTH]
                return f"unexpected {excerpt!r} in line {line_number}"
        return None if matcher.is_accepting() else "the text ends before the grammar is complete"


def compile_user_grammar(syntax: GrammarSyntax, definition: str, param: str) -> UserGrammar:
    """Return the grammar, or raise InvalidRequest. `param` names the request field that holds it."""
    try:
        if len(definition) > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"it has {len(definition):,} characters; the limit is {MAX_GRAMMAR_LENGTH:,}")
        return _compile_grammar(syntax, definition)
    except ValueError as error:
        raise InvalidRequest(f"Invalid {syntax} grammar in {param}: {error}.", param=param) from None


@cache_by_size(8 * MIB, lambda grammar, syntax, definition: len(grammar.lark) + len(definition))
def _compile_grammar(syntax: GrammarSyntax, definition: str) -> UserGrammar:
    if syntax == "regex":
        lark = f"start: /{regex_to_lark(definition, use_ascii='') or '(?:)'}/"
    else:
        lark = definition.removeprefix("\ufeff").replace("\r\n", "\n")
    structure = _LITERAL_PATTERN.sub(" ", lark)
    for feature, pattern in _FORBIDDEN_PATTERNS.items():
        if pattern.search(structure):
            raise ValueError(f"{feature} is not allowed")
    # llguidance would read text that starts with `{` as a JSON list of grammars.
    if structure.lstrip().startswith("{"):
        raise ValueError("it must start with a rule, such as `start: ...`")
    matcher = _create_byte_matcher(lark)
    if matcher.is_error():
        raise ValueError(" ".join(matcher.get_error().split())[:300])
    if not matcher.is_accepting() and not any(matcher.validate_tokens([byte]) for byte in range(255)):
        raise ValueError("no text matches it")
    return UserGrammar(lark)


def _create_byte_matcher(lark: str) -> LLMatcher:
    return LLMatcher(_get_byte_tokenizer(), lark, log_level=0, limits=_PARSER_LIMITS)


@cache
def _get_byte_tokenizer() -> LLTokenizer:
    """Return the tokenizer whose token ids 0 to 255 are the byte values."""
    return LLTokenizer("byte")
