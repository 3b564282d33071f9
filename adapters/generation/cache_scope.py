"""Finds the part of a prompt that tenants may share: the tokens before the first message content."""

from bisect import bisect_right
from hashlib import sha256
from itertools import accumulate, takewhile
from operator import eq
from threading import Lock
from weakref import ref

from cachetools import LRUCache, cached

from ..engines.base import CacheScope
from ..errors import InvalidRequest
from ..formats.renderer import PromptInput, RenderedPrompt
from ..messages import Message
from .model import Model
from .preprocessing import PreparedRequest

# Message content for the probe prompt. No chat template or tool definition is expected to contain it,
# and one that does only shortens the shared prefix.
_PLACEHOLDER = "\U0010fffd"
_MAX_CACHED_TOKENS = 200_000
_ENTRY_OVERHEAD_TOKENS = 16  # gives an empty prefix a nonzero size, which bounds the number of entries


def build_cache_scope(prepared: PreparedRequest, prompt: RenderedPrompt, model: Model) -> CacheScope:
    """Return the scope of `prompt`, which was rendered from `prepared`."""
    if not prepared.cache_salt or not prepared.prompt_input.tools:
        return CacheScope(prepared.cache_salt)
    try:
        static_token_ids = _render_static_prefix(prepared.prompt_input, model)
    except InvalidRequest:  # the chat template rejects the probe's messages
        return CacheScope(prepared.cache_salt)
    token_matches = map(eq, static_token_ids, prompt.token_ids)
    common_prefix_length = sum(takewhile(bool, token_matches))
    return CacheScope(prepared.cache_salt, common_prefix_length)


def _render_static_prefix(prompt_input: PromptInput, model: Model) -> tuple[int, ...]:
    """Render the tools with placeholder messages, and return the tokens before the first placeholder."""
    messages = [Message("user", _PLACEHOLDER)]
    if prompt_input.messages[0].role == "system":
        messages.insert(0, Message("system", _PLACEHOLDER))
    # Every field that is not listed here counts as private.
    probe_input = PromptInput(
        tuple(messages),
        tools=prompt_input.tools,
        must_call=prompt_input.must_call,
        enable_thinking=prompt_input.enable_thinking,
    )
    return _render_until_placeholder(probe_input, model)


def _compute_cache_key(probe_input: PromptInput, model: Model) -> tuple[ref[Model], bytes]:
    return ref(model), sha256(repr(probe_input).encode()).digest()


def _get_entry_size(token_ids: tuple[int, ...]) -> int:
    return len(token_ids) + _ENTRY_OVERHEAD_TOKENS


@cached(LRUCache(_MAX_CACHED_TOKENS, getsizeof=_get_entry_size), key=_compute_cache_key, lock=Lock())
def _render_until_placeholder(probe_input: PromptInput, model: Model) -> tuple[int, ...]:
    token_ids = model.renderer.render(probe_input).token_ids
    token_bytes = [model.tokenizer.get_token_bytes(token_id) for token_id in token_ids]
    # If the template drops the placeholder, `find` returns -1 and the prefix is empty.
    static_byte_count = b"".join(token_bytes).find(_PLACEHOLDER.encode())
    end_offsets = list(accumulate(map(len, token_bytes)))
    return token_ids[: bisect_right(end_offsets, static_byte_count)]
