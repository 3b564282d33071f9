"""Request size limits, checked before the engine does any work."""

import re
from collections import Counter
from typing import TYPE_CHECKING

from ..engines.base import ModelConfig
from ..errors import InvalidRequest
from .request import GenerationRequest

if TYPE_CHECKING:
    from .model import Model

MAX_TOOLS = 512
MAX_CHOICES = 128
MAX_CALLS_PER_CHOICE = 32
MAX_CALLS_PER_HISTORY_MESSAGE = 1_000
MAX_STOP_STRINGS = 16
MAX_STOP_STRING_LENGTH = 1_000
# The longest tokens are runs of spaces; no real prompt averages this many characters per token.
_MAX_CHARACTERS_PER_TOKEN = 32
# A text above either size is first tokenized in chunks: bytes per token of the context length, and bytes.
_MAX_UNCOUNTED_BYTES_PER_TOKEN = 8
_MAX_UNCOUNTED_BYTES = 2**20
_COUNTING_CHUNK_LENGTH = 32_768  # characters
_TOOL_NAME_PATTERN = re.compile(r"[^\s\"'\\<>()\[\]{}\x00-\x1f\x7f]{1,128}")


def validate_request_limits(request: GenerationRequest) -> None:
    """Raise InvalidRequest if `request` exceeds a limit, or has an invalid or duplicate tool name."""
    max_call_count = max((len(message.calls) for message in request.messages), default=0)
    max_stop_length = max(map(len, request.stop), default=0)
    for param, count, limit, unit in (
        ("tools", len(request.tools), MAX_TOOLS, "tools"),
        ("messages", max_call_count, MAX_CALLS_PER_HISTORY_MESSAGE, "calls in one message"),
        ("n", request.n, MAX_CHOICES, "choices (n)"),
        ("stop", len(request.stop), MAX_STOP_STRINGS, "stop strings"),
        ("stop", max_stop_length, MAX_STOP_STRING_LENGTH, "characters in a stop string"),
    ):
        if count > limit:
            raise InvalidRequest(f"The request has {count:,} {unit}; the limit is {limit:,}.", param=param)
    for name, count in Counter(tool.name for tool in request.tools).items():
        if count > 1:
            raise InvalidRequest(
                f"{count} tools are named {name!r}. Tool names must be unique.", param="tools"
            )
        if not _TOOL_NAME_PATTERN.fullmatch(name):
            raise InvalidRequest(
                f"The tool name {name!r:.150} must have 1 to 128 characters, and no space, quote or bracket.",
                param="tools",
            )


def validate_text_length(model: "Model", character_count: int) -> None:
    """Reject a text that cannot fit the context, without the cost of tokenizing it."""
    min_token_count = character_count // _MAX_CHARACTERS_PER_TOKEN
    if min_token_count >= model.config.context_length:
        raise _build_context_length_error(model.config, min_token_count + 1, is_exact=False)


def validate_token_count(config: ModelConfig, text: str) -> None:
    """Reject `text` as soon as its chunks have more tokens than twice the context length.

    Tokenizing a whole text takes over 200 bytes of memory for each of its bytes. The factor of two covers the
    tokens that chunk boundaries split. A smaller overflow is reported later, with its exact token count.
    """
    max_uncounted_bytes = min(_MAX_UNCOUNTED_BYTES_PER_TOKEN * config.context_length, _MAX_UNCOUNTED_BYTES)
    if len(text.encode()) <= max(max_uncounted_bytes, config.context_length, _COUNTING_CHUNK_LENGTH):
        return
    token_count = 0
    for start in range(0, len(text), _COUNTING_CHUNK_LENGTH):
        token_count += len(config.tokenizer.encode(text[start : start + _COUNTING_CHUNK_LENGTH]))
        if token_count > 2 * config.context_length:
            raise _build_context_length_error(config, 2 * config.context_length, is_exact=False)


def resolve_max_tokens(model: "Model", prompt_length: int, max_tokens: int | None) -> int:
    """Return `max_tokens` or the model's default, capped by the context that the prompt leaves free."""
    remaining_tokens = model.config.context_length - prompt_length
    if remaining_tokens <= 0:
        raise _build_context_length_error(model.config, prompt_length)
    return min(remaining_tokens, max_tokens or model.default_max_tokens)


def _build_context_length_error(
    config: ModelConfig, token_count: int, is_exact: bool = True
) -> InvalidRequest:
    return InvalidRequest(
        f"This model's maximum context length is {config.context_length} tokens, but the prompt "
        f"has {'' if is_exact else 'at least '}{token_count} tokens. "
        "Shorten the messages or offer fewer tools.",
        param="messages",
        code="context_length_exceeded",
        details={"prompt_tokens": token_count, "context_length": config.context_length},
    )
