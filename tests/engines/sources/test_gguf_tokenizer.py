import gguf
import pytest

from surecall.engines.model_config import load_model_config
from surecall.engines.options import Options
from surecall.errors import EngineError, InvalidRequest
from tests.engines.local.tiny_engines import TOKENIZER, save_model
from tests.engines.sources.tiny_gguf import build_tokenizer_metadata, create_client, write_gguf
from tests.tiny_models import load_tokenizer

TEXTS = [
    "It's   1234567 km,\n\n\t 89² m",
    "今天北京下雪了。 nhiều việc 😀",
    '<|im_start|>user\n<tool_call>{"a":  1}</tool_call><|im_end|>  <|eot_id|>',
]


def load_gguf_config(tmp_path, metadata, **options):
    return load_model_config(str(write_gguf(tmp_path / "model.gguf", metadata=metadata)), Options(**options))


@pytest.mark.parametrize(
    ("template", "pre_tokenizer_name", "expected_stop_tokens"),
    [
        ("smollm2", "smollm", {"<|im_end|>"}),
        ("llama3_1", "llama-bpe", {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"}),
    ],
)
def test_token_ids_equal_those_of_the_original_tokenizer(
    tmp_path, template, pre_tokenizer_name, expected_stop_tokens
):
    original = load_tokenizer(template)
    metadata = build_tokenizer_metadata(original, len(original) + 5, pre_tokenizer_name)
    tokenizer = load_gguf_config(tmp_path, metadata).tokenizer
    for text in TEXTS:
        assert tokenizer.encode(text) == original.encode(text, add_special_tokens=False)
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.vocab_size == len(original)
    assert tokenizer.hf_tokenizer.chat_template == original.chat_template
    assert {tokenizer.decode([token_id]) for token_id in tokenizer.stop_token_ids} == expected_stop_tokens


@pytest.mark.parametrize("adds_space_prefix", [False, True])
def test_a_sentencepiece_vocabulary_merges_by_score(tmp_path, adds_space_prefix):
    control_tokens = ["<s>", "</s>", "<end_of_turn>"]
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    scores = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    token_types = [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256 + [gguf.TokenType.NORMAL] * 7
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [*control_tokens, *byte_tokens, *scores],
        "tokenizer.ggml.scores": [0.0] * 259 + list(scores.values()),
        "tokenizer.ggml.token_type": list(map(int, token_types)),
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.ggml.add_space_prefix": adds_space_prefix,
        "tokenizer.chat_template": "{{ messages[0].content }}<end_of_turn>",
    }
    tokenizer = load_gguf_config(tmp_path, metadata).tokenizer
    tokens = tokenizer.hf_tokenizer.convert_ids_to_tokens(tokenizer.hf_tokenizer.encode("abc é"))
    assert tokens == ["<s>", "▁a" if adds_space_prefix else "a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokenizer.encode_bytes("abc é".encode())) == "abc é"
    assert tokenizer.stop_token_ids == {1, 2}


def test_the_tokenizer_option_replaces_an_unknown_pre_tokenizer(tmp_path):
    metadata = {"tokenizer.ggml.pre": "other"}
    with pytest.raises(EngineError, match=r"pre-tokenizer 'other'.* is not supported. Set `tokenizer`"):
        load_gguf_config(tmp_path, metadata)
    tokenizer = load_gguf_config(tmp_path, metadata, tokenizer=save_model("llama")).tokenizer
    assert tokenizer.encode(TEXTS[0]) == TOKENIZER.encode(TEXTS[0])


def test_a_file_without_a_chat_template_needs_the_chat_template_option(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", metadata={"tokenizer.chat_template": None})
    with pytest.raises(InvalidRequest, match=r"no chat template.*set `chat_template`"):
        create_client(path).model_registry.get_model()
    template_path = tmp_path / "template.jinja"
    template_path.write_text(TOKENIZER.hf_tokenizer.chat_template)
    client = create_client(path, chat_template=template_path)
    assert client.responses.create(model="gpt-4o", input="Hi", max_output_tokens=16).usage.output_tokens > 0
