"""Builds a transformers tokenizer from GGUF metadata.

transformers' own conversion differs between releases, and gives other token ids than the original
checkpoint: it omits Qwen's Unicode normalization and Llama 3's whole-word lookup.
"""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

from .reader import GgufError, GgufFile

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPERCASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWERCASE = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"{_WORD_PREFIX}{_UPPERCASE}*{_LOWERCASE}+%s|{_WORD_PREFIX}{_UPPERCASE}+{_LOWERCASE}*%s"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CL100K_PATTERN = "|".join(
    [_CONTRACTION, _WORD_PREFIX + r"\p{L}+", r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _WHITESPACE]
)
_QWEN2_PATTERN = _CL100K_PATTERN.replace("{1,3}", "")
_QWEN3_5_PATTERN = "|".join(
    [_CONTRACTION, _WORD_PREFIX + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _WHITESPACE]
)
_TEKKEN_PATTERN = "|".join([_CASED_WORD % ("", ""), r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITESPACE])
_O200K_PATTERN = "|".join(
    [_CASED_WORD % ((f"{_CONTRACTION}?",) * 2), r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITESPACE]
)

_SPACE_SYMBOL = "\u2581"
_ADDED_TOKEN_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_SPECIAL_TOKEN_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# GGUF has no list of stop tokens. Each of these is one if the chat template uses it.
_END_OF_TURN_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")


@dataclass(frozen=True)
class _VocabularyFamily:
    """The settings of a byte-level tokenizer that GGUF stores only as a name."""

    split_pattern: str
    ignore_merges: bool = False  # a word that is in the vocabulary becomes one token
    normalizes_to_nfc: bool = False
    adds_bos_token: bool = False  # unless the file states otherwise
    end_of_text_token: str | None = None  # a stop token in the family's generation configs


_LLAMA3_FAMILY = _VocabularyFamily(
    _CL100K_PATTERN, ignore_merges=True, adds_bos_token=True, end_of_text_token="<|end_of_text|>"
)
_FAMILIES_BY_NAMES = {
    # llama.cpp splits digits first for the last two, but transformers does not for their checkpoints.
    ("gpt-2", "phi-2", "refact", "smollm"): _VocabularyFamily(_GPT2_PATTERN),
    ("dbrx",): _VocabularyFamily(_CL100K_PATTERN),
    ("smaug-bpe",): _VocabularyFamily(_CL100K_PATTERN, ignore_merges=True),
    ("llama3", "llama-v3", "llama-bpe"): _LLAMA3_FAMILY,
    ("lfm2",): _VocabularyFamily(_CL100K_PATTERN, adds_bos_token=True),
    ("qwen2", "deepseek-r1-qwen"): _VocabularyFamily(
        _QWEN2_PATTERN, normalizes_to_nfc=True, end_of_text_token="<|endoftext|>"
    ),
    ("qwen35",): _VocabularyFamily(
        _QWEN3_5_PATTERN, normalizes_to_nfc=True, end_of_text_token="<|endoftext|>"
    ),
    ("tekken",): _VocabularyFamily(_TEKKEN_PATTERN, ignore_merges=True, adds_bos_token=True),
    ("gpt-4o",): _VocabularyFamily(_O200K_PATTERN, end_of_text_token="<|endoftext|>"),
}
_FAMILIES = {name: family for names, family in _FAMILIES_BY_NAMES.items() for name in names}


def build_hf_tokenizer(file: GgufFile) -> Any:
    tokens: list[str] = file.get_required("tokenizer.ggml.tokens")
    model_type = file.get_required("tokenizer.ggml.model")
    family = _FAMILIES.get(file.metadata.get("tokenizer.ggml.pre", ""))
    if model_type == "llama":
        backend = _build_sentencepiece_backend(file)
        adds_bos_token = True
    elif model_type == "gpt2" and family:
        backend = _build_byte_level_backend(file, family)
        adds_bos_token = family.adds_bos_token
    else:
        pre_tokenizer_name = file.metadata.get("tokenizer.ggml.pre")
        raise _build_tokenizer_error(
            file, f"its tokenizer ({model_type!r} with pre-tokenizer {pre_tokenizer_name!r}) is not supported"
        )

    token_ids = {
        name: file.metadata.get(f"tokenizer.ggml.{key}_token_id", -1)
        for name, key in _SPECIAL_TOKEN_KEYS.items()
    }
    special_tokens = {name: tokens[index] for name, index in token_ids.items() if 0 <= index < len(tokens)}
    if "eos_token" not in special_tokens:
        raise _build_tokenizer_error(file, "it has no EOS token")
    if "bos_token" in special_tokens and file.metadata.get("tokenizer.ggml.add_bos_token", adds_bos_token):
        backend.post_processor = processors.TemplateProcessing(
            single=[special_tokens["bos_token"], "$A"],
            special_tokens=[(special_tokens["bos_token"], token_ids["bos_token"])],
        )
    tokenizer_class: Any = PreTrainedTokenizerFast  # its constructor is untyped
    return tokenizer_class(tokenizer_object=backend, chat_template=_get_chat_template(file), **special_tokens)


def get_stop_token_ids(file: GgufFile) -> list[int]:
    keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
    stop_token_ids = {file.metadata[key] for key in keys if key in file.metadata}
    chat_template = file.metadata.get("tokenizer.chat_template", "")
    stop_tokens = {token for token in _END_OF_TURN_TOKENS if token in chat_template}
    family = _FAMILIES.get(file.metadata.get("tokenizer.ggml.pre", ""))
    if family and family.end_of_text_token:
        stop_tokens.add(family.end_of_text_token)
    tokens = file.metadata.get("tokenizer.ggml.tokens", ())
    stop_token_ids.update(token_id for token_id, token in enumerate(tokens) if token in stop_tokens)
    return sorted(stop_token_ids)


def _build_tokenizer_error(file: GgufFile, cause: str) -> GgufError:
    return GgufError(file.path, f"{cause}. Set `tokenizer` to the original model's hub id or directory.")


def _get_chat_template(file: GgufFile) -> str | dict[str, str] | None:
    default_template: str = file.metadata.get("tokenizer.chat_template", "")
    names = file.metadata.get("tokenizer.chat_templates", ())
    named_templates = {name: file.get_required(f"tokenizer.chat_template.{name}") for name in names}
    return named_templates | {"default": default_template} if named_templates else default_template or None


def _get_typed_tokens(file: GgufFile) -> list[tuple[str, int]]:
    """Return (text, type) for each token id, without the entries that only pad the embedding matrix."""
    tokens = file.get_required("tokenizer.ggml.tokens")
    typed_tokens = list(zip(tokens, file.get_required("tokenizer.ggml.token_type"), strict=True))
    while typed_tokens and typed_tokens[-1][1] == TokenType.UNUSED:
        typed_tokens.pop()
    return typed_tokens


def _build_byte_level_backend(file: GgufFile, family: _VocabularyFamily) -> Tokenizer:
    typed_tokens = _get_typed_tokens(file)
    vocabulary = {token: token_id for token_id, (token, _) in enumerate(typed_tokens)}
    merges = [tuple(merge.split(" ")) for merge in file.metadata.get("tokenizer.ggml.merges", ())]
    backend = Tokenizer(BPE(vocabulary, merges, ignore_merges=family.ignore_merges))
    if family.normalizes_to_nfc:
        backend.normalizer = normalizers.NFC()
    splitter = pre_tokenizers.Split(Regex(family.split_pattern), "isolated")
    byte_encoder = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([splitter, byte_encoder])
    backend.decoder = decoders.ByteLevel()
    _register_added_tokens(backend, typed_tokens)
    return backend


def _build_sentencepiece_backend(file: GgufFile) -> Tokenizer:
    # llama.cpp's converter writes the space symbols of user-defined tokens as spaces.
    typed_tokens = [(token.replace(" ", _SPACE_SYMBOL), kind) for token, kind in _get_typed_tokens(file)]
    vocabulary = {token: token_id for token_id, (token, _) in enumerate(typed_tokens)}
    if file.architecture.startswith("gemma"):  # its merge order is the token order, not the score order
        scores = {token: -float(token_id) for token, token_id in vocabulary.items()}
    else:
        token_scores = file.get_required("tokenizer.ggml.scores")
        scores = {token: token_scores[token_id] for token, token_id in vocabulary.items()}
    backend = Tokenizer(BPE(vocabulary, generate_merges(vocabulary, scores), byte_fallback=True))

    is_phi3 = file.architecture == "phi3"
    adds_space_prefix = file.metadata.get("tokenizer.ggml.add_space_prefix", True)
    replace_spaces = normalizers.Replace(" ", _SPACE_SYMBOL)
    if not adds_space_prefix:
        backend.normalizer = replace_spaces
    elif is_phi3:  # adds the prefix after every special token too
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE_SYMBOL), replace_spaces])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE_SYMBOL, "first", split=False)
    decoder_steps = [decoders.Replace(_SPACE_SYMBOL, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space_prefix:
        decoder_steps.append(decoders.Strip(" ", left=1))
    backend.decoder = decoders.Sequence(decoder_steps)
    _register_added_tokens(backend, typed_tokens, strips_following_whitespace=is_phi3)
    return backend


def _register_added_tokens(
    backend: Tokenizer, typed_tokens: list[tuple[str, int]], strips_following_whitespace: bool = False
) -> None:
    added_tokens = [
        AddedToken(
            token,
            special=kind != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=strips_following_whitespace,
        )
        for token, kind in typed_tokens
        if kind in _ADDED_TOKEN_TYPES
    ]
    backend.add_tokens(added_tokens)
