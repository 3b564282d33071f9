"""Converts a stream of token ids into text deltas, for chat and raw completions alike."""

import codecs
from collections.abc import Iterable, Iterator

from ..engines.base import EngineOutput, TokenLogprobs
from ..formats.call_parser import ParsedCalls
from ..formats.stream_parser import ParsedSegment, StreamParser
from ..grammar.tokenizer import Tokenizer
from .events import ContentDelta, ReasoningDelta, TokenLogprob, Usage

OutputDelta = ReasoningDelta | ContentDelta


class Detokenizer:
    """Decodes one output incrementally, attaches logprobs to its text and applies stop strings.

    With a `parser`, reasoning and tool calls are split off first: only the answer text has logprobs
    and is matched against `stop_strings`. Without one, the whole output is answer text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        choice_index: int,
        stop_strings: Iterable[str],
        parser: StreamParser | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._choice_index = choice_index
        self._parser = parser
        self._utf8_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stop_matcher = _StopStringMatcher(stop_strings)
        self._pending_logprobs: list[TokenLogprob] = []  # of the tokens since the last ContentDelta
        self._completion_tokens = 0
        self._reasoning_tokens = 0
        self.token_ids: list[int] = []  # without stop tokens

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the text, if any."""
        return self._stop_matcher.matched_string

    @property
    def usage(self) -> Usage:
        return Usage(completion_tokens=self._completion_tokens, reasoning_tokens=self._reasoning_tokens)

    def feed_token(self, token_id: int, logprobs: TokenLogprobs | None = None) -> list[OutputDelta]:
        """Add one token and return the deltas that it completes."""
        self._completion_tokens += 1
        if token_id in self._tokenizer.stop_token_ids:
            return []
        self.token_ids.append(token_id)
        text = self._utf8_decoder.decode(self._tokenizer.get_token_bytes(token_id))
        if self._parser is None:
            self._record_logprobs(token_id, logprobs)
            return self._emit_text(self._stop_matcher.feed_text(text))

        previous_state = self._parser.state
        segments = self._parser.feed(text)
        if "reasoning" in (previous_state, self._parser.state):
            self._reasoning_tokens += 1
        elif self._parser.state == "calls":
            self._pending_logprobs.clear()
        else:
            self._record_logprobs(token_id, logprobs)
        return self._emit_segments(segments)

    def finish_output(self, truncated: bool) -> tuple[list[OutputDelta], ParsedCalls | None]:
        """Return the deltas of all buffered text, and the parsed calls if the output began any."""
        deltas: list[OutputDelta] = []
        parsed_calls = None
        if self._parser is not None:
            segments, parsed_calls = self._parser.finish(truncated)
            deltas += self._emit_segments(segments)
        if self.stop_string:
            return deltas, None
        deltas += self._emit_text(self._stop_matcher.flush_text())
        return deltas, parsed_calls

    def _record_logprobs(self, token_id: int, logprobs: TokenLogprobs | None) -> None:
        if logprobs is None:
            return
        get_token_bytes = self._tokenizer.get_token_bytes
        top = tuple((get_token_bytes(top_id), logprob) for top_id, logprob in logprobs.top_logprobs)
        self._pending_logprobs.append(TokenLogprob(get_token_bytes(token_id), logprobs.logprob, top))

    def _emit_segments(self, segments: list[ParsedSegment]) -> list[OutputDelta]:
        deltas: list[OutputDelta] = []
        for segment in segments:
            if segment.kind == "reasoning":
                deltas.append(ReasoningDelta(self._choice_index, segment.text))
            else:
                deltas += self._emit_text(self._stop_matcher.feed_text(segment.text))
        return deltas

    def _emit_text(self, text: str) -> list[OutputDelta]:
        if not text:
            return []
        delta = ContentDelta(self._choice_index, text, tuple(self._pending_logprobs))
        self._pending_logprobs.clear()
        return [delta]


def iter_output_tokens(output: EngineOutput) -> Iterator[tuple[int, TokenLogprobs | None]]:
    """Yield each token id of `output` with its logprobs, or with None if they were not requested."""
    for index, token_id in enumerate(output.token_ids):
        yield token_id, output.logprobs[index] if output.logprobs else None


class _StopStringMatcher:
    """Ends a text stream at the first stop string, buffering any suffix that may begin one."""

    def __init__(self, stop_strings: Iterable[str]) -> None:
        self._stop_strings = [stop_string for stop_string in stop_strings if stop_string]
        self._max_length = max(map(len, self._stop_strings), default=0)
        self._buffer = ""
        self.matched_string: str | None = None

    def feed_text(self, new_text: str) -> str:
        """Add `new_text` and return the text that can no longer be part of a stop string."""
        if self.matched_string:
            return ""
        if not self._stop_strings:
            return new_text
        text = self.flush_text() + new_text
        matches = []
        for stop_string in self._stop_strings:
            start = text.find(stop_string)
            if start >= 0:
                matches.append((start + len(stop_string), start, stop_string))
        if matches:
            # Take the match that ends first, so that the result does not depend on token boundaries.
            _, start, self.matched_string = min(matches)
            return text[:start]
        for start in range(max(len(text) - self._max_length, 0), len(text)):
            if any(stop_string.startswith(text[start:]) for stop_string in self._stop_strings):
                self._buffer = text[start:]
                return text[:start]
        return text

    def flush_text(self) -> str:
        """Return and clear the buffered text."""
        text = self._buffer
        self._buffer = ""
        return text
