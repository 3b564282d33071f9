"""Summarizes the messages that are omitted from a request to fit the context length."""

import threading
from bisect import bisect_right
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence

from cachetools import LRUCache

from ..prompt_loader import PromptLoader
from .history import estimate_tokens, get_message_text
from .run_state import compute_digest
from .types import Message

# Sends (prompt, max_tokens) to the model, and returns the text of its reply.
TextGenerator = Callable[[str, int], Awaitable[str]]

_MAX_CACHED_SUMMARIES = 4096
_MIN_SUMMARY_TOKENS = 128
_MAX_SUMMARY_TOKENS = 2048
_TOKENS_PER_WORD = 2


def get_summary_budget(max_prompt_tokens: int) -> int:
    """Return the number of prompt tokens to reserve for the summary."""
    budget = min(max(max_prompt_tokens // 4, _MIN_SUMMARY_TOKENS), _MAX_SUMMARY_TOKENS)
    # A power of two, so that cached summaries stay valid when the size of the offered tools changes.
    return 1 << (budget.bit_length() - 1)


class HistorySummarizer:
    """Folds omitted messages into a summary, one chunk at a time. Thread-safe.

    Every step is cached, so later runs of a conversation summarize only the newly omitted messages.
    """

    def __init__(self, prompts: PromptLoader) -> None:
        self._prompts = prompts
        self._lock = threading.Lock()
        self._summaries: LRUCache[Hashable, str] = LRUCache(_MAX_CACHED_SUMMARIES)

    async def summarize_messages(
        self,
        messages: Sequence[Message],
        budget: int,
        chunk_tokens: int,
        generate_text: TextGenerator,
        scope: Hashable,
    ) -> str:
        """Return up to `budget` tokens that replace `messages`. Steps are reused only within one `scope`."""
        notes_budget = budget // 2
        notes = ""
        for chunk in _split_transcript(messages, chunk_tokens):
            prompt = self._prompts.render(
                "toolbox_summarize", notes=notes, transcript=chunk, max_words=notes_budget // _TOKENS_PER_WORD
            )
            cache_key = (scope, compute_digest(prompt))
            with self._lock:
                new_notes = self._summaries.get(cache_key)
            if new_notes is None:
                # Longer than `notes_budget`, because a reasoning model spends tokens before it answers.
                new_notes = await generate_text(prompt, 2 * budget)
                new_notes = _truncate_text(new_notes.strip() or f"{notes}\n{chunk}".strip(), notes_budget)
                with self._lock:
                    self._summaries[cache_key] = new_notes
            notes = new_notes
        # A small model drops facts from a summary, so the user's own words are kept too where they fit.
        empty_summary = self._prompts.render("toolbox_summary", notes=notes, quotes=[""])
        quotes = _select_quotes(messages, budget - estimate_tokens(empty_summary))
        return self._prompts.render("toolbox_summary", notes=notes, quotes=quotes)


def _select_quotes(messages: Sequence[Message], max_tokens: int) -> list[str]:
    """Return the distinct user messages that fit, earliest first: standing instructions come early."""
    quotes = []
    for text in dict.fromkeys(get_message_text(message) for message in messages if message["role"] == "user"):
        token_count = estimate_tokens(text) + 1
        if token_count <= max_tokens:
            quotes.append(text)
            max_tokens -= token_count
    return quotes


def _split_transcript(messages: Sequence[Message], max_tokens: int) -> Iterator[str]:
    """Yield consecutive chunks of the transcript. Appending messages changes only the last chunk."""
    text = "\n".join(map(_format_message, messages))
    while text:
        chunk = _truncate_text(text, max_tokens)
        last_line_start = chunk.rfind("\n") + 1
        if len(chunk) < len(text) and last_line_start > len(chunk) // 2:
            chunk = chunk[:last_line_start]
        yield chunk
        text = text[len(chunk) :]


def _format_message(message: Message) -> str:
    functions = [tool_call.get("function") or {} for tool_call in message.get("tool_calls") or ()]
    calls = [f"{function.get('name')}({function.get('arguments')})" for function in functions]
    return " ".join(filter(None, [f"{message['role']}:", get_message_text(message), *calls]))


def _truncate_text(text: str, max_tokens: int) -> str:
    """Return the longest prefix of `text` within `max_tokens`, and at least one character."""
    max_length = min(len(text), 4 * max_tokens)  # `estimate_tokens` counts at most 4 characters per token
    length = bisect_right(range(1, max_length + 1), max_tokens, key=lambda end: estimate_tokens(text[:end]))
    return text[: max(length, 1)]
