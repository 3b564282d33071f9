"""Compiles grammars and computes token masks, with outlines and llguidance."""

from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ..caching import MIB, cache_by_size
from ..errors import GrammarError

# Verbose errors would include the user's schema and the model's output.
_PARSER_LIMITS = LLParserLimits(verbose_errors=False)
_GRAMMAR_CACHE_BYTES = 128 * MIB


def is_valid_grammar(grammar: str) -> bool:
    return not LLMatcher.validate_grammar(grammar, limits=_PARSER_LIMITS)


class GrammarMatcher:
    """The grammar state of one sequence. Not thread-safe."""

    def __init__(self, ll_matcher: LLMatcher) -> None:
        self._ll_matcher = ll_matcher
        self._raise_on_error()

    def compute_bitmask(self) -> bytes:
        """Return one bit per token id, least significant bit first, set if the token may come next."""
        bitmask = self._ll_matcher.compute_bitmask()
        self._raise_on_error()
        return bitmask

    def compute_forced_tokens(self) -> list[int]:
        """Return the tokens that must come next, without consuming them."""
        return self._ll_matcher.compute_ff_tokens()

    def count_valid_tokens(self, token_ids: Sequence[int]) -> int:
        """Return the length of the longest valid prefix of `token_ids`, without consuming it."""
        return self._ll_matcher.validate_tokens(list(token_ids))

    def consume_tokens(self, token_ids: Sequence[int]) -> None:
        self._ll_matcher.consume_tokens(list(token_ids))
        self._raise_on_error()

    def consume_and_fast_forward(self, token_ids: Sequence[int]) -> list[int]:
        """Consume `token_ids` and all forced tokens after them. Return the forced tokens."""
        self.consume_tokens(token_ids)
        forced_ids: list[int] = []
        while not self.is_stopped and (next_ids := self.compute_forced_tokens()):
            self.consume_tokens(next_ids)
            forced_ids += next_ids
        return forced_ids

    def rollback(self, num_tokens: int) -> None:
        self._ll_matcher.rollback(num_tokens)
        self._raise_on_error()

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._ll_matcher.deep_copy())

    @property
    def is_accepting(self) -> bool:
        """Whether the sequence may end here."""
        return self._ll_matcher.is_accepting()

    @property
    def is_stopped(self) -> bool:
        """Whether the sequence must end here."""
        return self._ll_matcher.is_stopped()

    def _raise_on_error(self) -> None:
        # llguidance does not raise: a matcher in the error state just forces EOS.
        if self._ll_matcher.is_error():
            raise GrammarError(f"The grammar failed: {self._ll_matcher.get_error().splitlines()[0]}")


def _estimate_matcher_bytes(matcher: LLMatcher, grammar: str) -> int:
    """llguidance does not report its memory, so assume a fixed part and a part that grows with `grammar`."""
    return 2 * MIB + 100 * len(grammar)


class GrammarCompiler:
    """Creates matchers for one tokenizer, with an LRU cache of compiled grammars."""

    def __init__(self, hf_tokenizer: Any) -> None:
        from outlines import from_transformers  # deferred, because it imports torch
        from outlines.backends.llguidance import LLGuidanceBackend

        model: Any = None  # the backend uses only the tokenizer
        self._backend = LLGuidanceBackend(from_transformers(model, hf_tokenizer))
        self._ll_tokenizer: LLTokenizer = self._backend.llg_tokenizer
        self._compile_cached = cache_by_size(_GRAMMAR_CACHE_BYTES, _estimate_matcher_bytes)(
            self._compile_grammar
        )

    def create_matcher(self, grammar: str) -> GrammarMatcher:
        return GrammarMatcher(self._compile_cached(grammar).deep_copy())

    def encode_bytes(self, data: bytes) -> list[int]:
        return self._ll_tokenizer.tokenize_bytes(data)

    def get_token_bytes(self, token_id: int) -> bytes:
        return self._ll_tokenizer.decode_bytes([token_id])

    def is_special_token(self, token_id: int) -> bool:
        """Return whether a grammar must refer to the token by id, because its text does not match it."""
        return self._ll_tokenizer.is_special_token(token_id)

    def _compile_grammar(self, grammar: str) -> LLMatcher:
        try:
            processor = self._backend.get_cfg_logits_processor(grammar)
        except ValueError as error:
            raise GrammarError(f"The grammar failed: {str(error).splitlines()[0]}") from error
        return LLMatcher(processor.llg_tokenizer, processor.grammar, log_level=0, limits=_PARSER_LIMITS)
