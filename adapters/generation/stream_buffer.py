"""Decides which events of an attempt are sent immediately and which wait for validation."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from ..grammar.builder import OutputConstraints
from .answer_gate import AnswerGate
from .attempt import Attempt, AttemptResult
from .decision.claim_gate import ClaimGate
from .events import ContentDelta, GenerationEvent, KeepAlive, ReasoningDelta
from .model import Model

_KEEP_ALIVE_INTERVAL_SECONDS = 0.5
# A model repairs a violation of these keywords by composing another answer, with another beginning.
_LENGTH_KEYWORDS = frozenset({"minLength", "maxLength", "minItems", "maxItems"})


class StreamBuffer:
    """Keeps the output that a retry could replace out of one choice's stream.

    - Free text is sent immediately, and dropped if a tool call is required.
    - A JSON answer is buffered until it is validated. With `stream`, its valid beginning is sent
      immediately if the full grammar can check the whole schema.
    - Text after a withheld call is sent sentence by sentence, up to any claim that the call was made.
    - Once text has been sent, the text of a retry is buffered, and only what it adds is sent.
    - Reasoning is sent for the first attempt only.

    KeepAlive events replace whatever is not sent.
    """

    def __init__(self, choice_index: int, model: Model, stream: bool) -> None:
        self._choice_index = choice_index
        self._model = model
        self._can_stream_json = stream and model.config.enforces_grammar
        self._is_first_attempt = True
        self._sent_parts: list[str] = []
        # The state of the latest attempt.
        self._answer_deltas: list[ContentDelta] = []
        self._is_buffering = False
        self._gate: AnswerGate | None = None
        self._claim_gate: ClaimGate | None = None

    @property
    def has_sent_text(self) -> bool:
        return bool(self._sent_parts)

    def stream_attempt(
        self, attempt: Attempt, claim_gate: ClaimGate | None
    ) -> Generator[GenerationEvent, None, AttemptResult]:
        """Run `attempt`, yield the events that can be sent now, and return its result."""
        self._start_attempt(attempt)
        self._claim_gate = claim_gate
        last_send_time = 0.0
        with closing(attempt.generate_output()) as events:
            try:
                yield next(events)  # the KeepAlive that marks admission
                while True:
                    if sendable_events := self._accept_event(next(events), attempt):
                        yield from sendable_events
                        last_send_time = time.monotonic()
                    elif time.monotonic() - last_send_time > _KEEP_ALIVE_INTERVAL_SECONDS:
                        yield KeepAlive(self._choice_index)
                        last_send_time = time.monotonic()
            except StopIteration as stop:
                result: AttemptResult = stop.value
        self._is_first_attempt = False
        if result.parsed_calls is not None:
            self._answer_deltas = []  # Text next to a call is not the answer.
        return result

    def continues_sent_text(self) -> bool:
        """Return True if the answer of the latest attempt starts with all text that has been sent."""
        return self._get_answer_text().startswith("".join(self._sent_parts))

    def replace_answer(self, text: str) -> None:
        self._answer_deltas = [ContentDelta(self._choice_index, text)]

    def flush_answer(self) -> Iterator[ContentDelta]:
        """Yield what the answer of the latest attempt adds to the text that has been sent."""
        sent_text = "".join(self._sent_parts)
        if self.continues_sent_text():
            skip_length = len(sent_text)
            for delta in self._answer_deltas:
                if skip_length < len(delta.text):
                    yield replace(delta, text=delta.text[max(skip_length, 0) :])
                skip_length -= len(delta.text)
        elif self._get_answer_text().strip() not in sent_text:
            yield ContentDelta(self._choice_index, "\n")
            yield from self._answer_deltas

    def _get_answer_text(self) -> str:
        return "".join(delta.text for delta in self._answer_deltas)

    def _start_attempt(self, attempt: Attempt) -> None:
        self._answer_deltas = []
        self._gate = None
        self._is_buffering = self.has_sent_text
        answer_schema = attempt.constraints.answer_schema
        if answer_schema is None or self._is_buffering:
            return
        self._is_buffering = not (self._can_stream_json and attempt.grammar.answer_is_exact)
        relaxed_keywords = attempt.grammar.relaxed_keywords
        if self._can_stream_json and relaxed_keywords and relaxed_keywords.isdisjoint(_LENGTH_KEYWORDS):
            full_grammar = self._model.build_grammar(OutputConstraints(answer_schema=answer_schema))
            if full_grammar.answer_is_exact and not attempt.constraints.simplified:
                self._gate = AnswerGate(full_grammar, self._model.tokenizer)

    def _accept_event(self, event: GenerationEvent, attempt: Attempt) -> Sequence[GenerationEvent]:
        """Record `event`, and return the events to send now."""
        if isinstance(event, ReasoningDelta):
            return [event] if self._is_first_attempt else []
        if not isinstance(event, ContentDelta) or attempt.constraints.must_call:
            return []
        self._answer_deltas.append(event)
        deltas = self._claim_gate.release_deltas(event) if self._claim_gate else [event]
        if self._is_buffering:
            deltas = []
        if self._gate:
            deltas = self._gate.release_deltas(event)
        self._sent_parts += (delta.text for delta in deltas)
        return deltas
