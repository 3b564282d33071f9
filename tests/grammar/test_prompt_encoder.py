"""The cache of tokenized prompt segments."""

from unittest import mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from surecall.grammar import prompt_encoder
from surecall.grammar.prompt_encoder import PromptEncoder

ADDED_TOKENS = [
    tokenizers.AddedToken("<s>", special=True, normalized=False),
    tokenizers.AddedToken("<l>", special=True, normalized=False, lstrip=True),
    tokenizers.AddedToken("<r>", special=True, normalized=False, rstrip=True),
    tokenizers.AddedToken("b<s>", normalized=False),
]
FRAGMENTS = ["a", "b", " ", "\n", "<", *(token.content for token in ADDED_TOKENS)]


def build_backend():
    """Return a tokenizer that adds a prefix space only at the start of a text, as SentencePiece's do."""
    symbols = [*"▁ab\n<>slr", "▁a", "ab"]
    model = tokenizers.models.BPE(
        {symbol: index for index, symbol in enumerate(symbols)}, [("▁", "a"), ("a", "b")]
    )
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_tokens(ADDED_TOKENS)
    return backend


@pytest.fixture(autouse=True, scope="module")
def _cache_short_texts():
    with mock.patch.object(prompt_encoder, "_MIN_CACHED_TEXT_LENGTH", 0):
        yield


@settings(max_examples=300, deadline=None)
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), min_size=1, max_size=3))
def test_token_ids_equal_those_of_the_whole_text(texts):
    backend = build_backend()
    encoder = PromptEncoder(backend, backend.get_added_tokens_decoder())
    for text in texts * 2:
        assert encoder.encode_text(text, "") == backend.encode(text, add_special_tokens=False).ids


def test_only_new_segments_are_tokenized():
    backend = mock.Mock(wraps=build_backend())
    encoder = PromptEncoder(backend, backend.get_added_tokens_decoder())
    encoder.encode_text("<s>a<s>ba", "ann")
    encoder.encode_text("<s>a<s>ba<s>aa", "ann")
    assert backend.encode_batch_fast.call_args.args == (["<s>aa"],)
