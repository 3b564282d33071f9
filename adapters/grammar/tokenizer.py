"""A thread-safe wrapper around a Hugging Face tokenizer."""

import re
from collections.abc import Iterable
from typing import Any

import tokenizers

from .matcher import GrammarCompiler, GrammarMatcher
from .prompt_encoder import PromptEncoder


class Tokenizer:
    """Encodes and decodes text, and creates grammar matchers, for one vocabulary."""

    def __init__(self, hf_tokenizer: Any, stop_token_ids: Iterable[int] = ()) -> None:
        self.hf_tokenizer = hf_tokenizer
        self.vocab_size: int = len(hf_tokenizer)
        self.eos_token_id: int = hf_tokenizer.eos_token_id
        self.stop_token_ids = frozenset(
            token_id for token_id in (self.eos_token_id, *stop_token_ids) if token_id < self.vocab_size
        )
        self._compiler = GrammarCompiler(hf_tokenizer)
        # Use the Rust backend directly: transformers' wrapper mutates its settings on every call.
        self._backend = hf_tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        # The same model without added tokens.
        self._plain_backend = tokenizers.Tokenizer(self._backend.model)
        self._plain_backend.normalizer = self._backend.normalizer
        self._plain_backend.pre_tokenizer = self._backend.pre_tokenizer
        self._prompt_encoder = PromptEncoder(self._backend, hf_tokenizer.added_tokens_decoder)
        self._plain_encoder = PromptEncoder(self._plain_backend, added_tokens={})
        self.special_tokens: dict[str, int] = {
            added_token.content: token_id
            for token_id, added_token in hf_tokenizer.added_tokens_decoder.items()
            if added_token.special or self._compiler.is_special_token(token_id)
        }
        self._token_bytes = [self._compiler.get_token_bytes(token_id) for token_id in range(self.vocab_size)]
        for text, token_id in self.special_tokens.items():
            self._token_bytes[token_id] = text.encode()
        longest_first = sorted(self.special_tokens, key=len, reverse=True)
        # The capturing group makes `split` return the special tokens too.
        self.special_token_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def encode(self, text: str, cache_salt: str | None = None) -> list[int]:
        """Encode `text`, mapping the text of a special token to its id. No BOS token is added."""
        return self._prompt_encoder.encode_text(text, cache_salt)

    def encode_plain(self, text: str, cache_salt: str | None = None) -> list[int]:
        """Encode `text`, treating the text of a special token as ordinary characters."""
        return self._plain_encoder.encode_text(text, cache_salt)

    def encode_bytes(self, data: bytes) -> list[int]:
        """Encode bytes from the middle of a sequence, adding no prefix space. Partial UTF-8 is allowed."""
        return self._compiler.encode_bytes(data)

    def encode_output(self, text: str) -> list[int]:
        """Encode `text` as a model would generate it: with special tokens, and without a prefix space."""
        token_ids = []
        for segment in filter(None, self.special_token_pattern.split(text)):
            is_special = segment in self.special_tokens
            token_ids += [self.special_tokens[segment]] if is_special else self.encode_bytes(segment.encode())
        return token_ids

    def get_token_bytes(self, token_id: int) -> bytes:
        """Return the token's bytes, which may be partial UTF-8. A special token returns its text."""
        return self._token_bytes[token_id] if token_id < self.vocab_size else b""

    def decode(self, token_ids: Iterable[int]) -> str:
        token_bytes, vocab_size = self._token_bytes, self.vocab_size
        parts = [token_bytes[token_id] for token_id in token_ids if token_id < vocab_size]
        return b"".join(parts).decode(errors="replace")

    def create_matcher(self, grammar: str) -> GrammarMatcher:
        return self._compiler.create_matcher(grammar)

    def must_stop(self, matcher: GrammarMatcher) -> bool:
        """Return whether `matcher` allows only stop tokens next."""
        if matcher.is_stopped:
            return True
        if len(self.stop_token_ids) == 1 or not matcher.is_accepting:
            return False
        # Stop tokens other than EOS are part of the grammar, so `is_stopped` is false before them.
        allowed_bits = int.from_bytes(matcher.compute_bitmask(), "little")
        stop_bits = sum(1 << token_id for token_id in self.stop_token_ids)
        return allowed_bits & ~stop_bits == 0
