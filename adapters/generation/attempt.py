"""One attempt at a choice: sends the prompt and grammar to the engine and parses its output."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Literal

from ..engines.base import EngineOutput, EngineRequest
from ..errors import GrammarError
from ..formats.call_parser import ParsedCalls
from ..formats.stream_parser import ParserConfig, StreamParser
from ..messages import ToolCall
from .cache_scope import build_cache_scope
from .cancellation import Cancelled
from .detokenizer import Detokenizer, OutputDelta, iter_output_tokens
from .draft_hints import add_predicted_output, build_draft_hints
from .events import ContentDelta, GenerationEvent, KeepAlive, Usage
from .limits import resolve_max_tokens
from .model import Model
from .preprocessing import PreparedRequest
from .request import AttemptTrace
from .token_confidence import TokenConfidence

# Reasoning must leave this many tokens, or half of `max_tokens` if that is fewer, for the answer.
_RESERVED_ANSWER_TOKENS = 1024

_StopReason = Literal["stop", "length", "thinking_budget", "noise", "declined"]


@dataclass(frozen=True)
class AttemptResult:
    """The parsed output of one attempt, not yet validated."""

    usage: Usage
    raw_output: str = ""  # all generated text, including reasoning and call markup
    text: str = ""  # the answer text
    has_reasoning: bool = False
    reasoning_ends_with_call: bool = False
    parsed_calls: ParsedCalls | None = None  # None if the output began no call
    truncated: bool = False  # the output reached `max_tokens`
    stop_string: str | None = None
    grammar_error: GrammarError | None = None  # if set, the attempt failed and only `usage` is valid
    is_relaxed: bool = False  # the grammar left value constraints to the validator
    confidence: TokenConfidence = field(default_factory=TokenConfidence)
    is_incoherent: bool = False  # the attempt was stopped because the model generates noise
    has_declined: bool = False  # the attempt was stopped at text; see `ModelProfile.answers_without_tools`

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return self.parsed_calls.calls if self.parsed_calls else ()


class Attempt:
    """A rendered prompt and its grammar, to be run once with `generate_output`.

    The constructor raises InvalidRequest if the prompt cannot be rendered or exceeds the context length.
    """

    def __init__(
        self, prepared: PreparedRequest, model: Model, choice_index: int, cancel_event: Event
    ) -> None:
        self._prepared = prepared
        self._model = model
        self._choice_index = choice_index
        self._cancel_event = cancel_event
        self._prompt = model.renderer.render(prepared.prompt_input)
        self._max_tokens = resolve_max_tokens(model, len(self._prompt.token_ids), prepared.max_tokens)
        continues_text = prepared.prompt_input.assistant_prefix is not None
        self.constraints = replace(
            prepared.constraints, thinking=self._prompt.thinking, continues_text=continues_text
        )
        self.grammar = model.build_grammar(self.constraints)
        self._parser_config = ParserConfig(
            model.syntax,
            self._prompt.thinking,
            prepared.tool_schemas,
            prepared.get_argument_types,
            markup_is_text=self.constraints.markup_is_text,
            json_answer=self.constraints.answer_schema is not None,
            continues_text=continues_text,
        )
        self._parser = StreamParser(self._parser_config)
        self._detokenizer = Detokenizer(model.tokenizer, choice_index, prepared.stop, self._parser)
        self._text_parts: list[str] = []
        self._reasoning_parts: list[str] = []
        self._is_relaxed = bool(self.grammar.relaxed_keywords) and model.config.enforces_grammar
        may_call_or_answer = self.constraints.tools and not (self.constraints.must_call or continues_text)
        self._stops_at_text = bool(
            may_call_or_answer
            and model.renderer.profile.answers_without_tools
            and model.config.enforces_grammar
        )
        self._confidence = TokenConfidence()
        self._cached_tokens = 0
        self._forward_passes = 0

    def generate_output(self) -> Generator[GenerationEvent, None, AttemptResult]:
        """Yield deltas as they are generated, after a KeepAlive that marks admission. Return the result."""
        try:
            stop_reason = yield from self._run_engine(is_continuation=False)
            if stop_reason == "thinking_budget":
                stop_reason = yield from self._force_end_of_thinking()
        except GrammarError as error:
            return AttemptResult(self._get_usage(), grammar_error=error)

        parsed_calls = None
        if stop_reason not in ("noise", "declined"):
            final_deltas, parsed_calls = self._detokenizer.finish_output(truncated=stop_reason == "length")
            if self._stops_at_text and final_deltas and parsed_calls is None:
                stop_reason = "declined"
            else:
                yield from self._record_deltas(final_deltas)
        stop_string = self._detokenizer.stop_string
        return AttemptResult(
            usage=self._get_usage(),
            raw_output=self._model.tokenizer.decode(self._detokenizer.token_ids),
            text="".join(self._text_parts),
            has_reasoning=bool(self._reasoning_parts),
            reasoning_ends_with_call=self._reasoning_ends_with_call(),
            parsed_calls=parsed_calls,
            truncated=stop_reason == "length" and not stop_string,
            stop_string=stop_string,
            is_relaxed=self._is_relaxed,
            confidence=self._confidence,
            is_incoherent=stop_reason == "noise",
            has_declined=stop_reason == "declined",
        )

    def report_trace(self, result: AttemptResult, problems: tuple[str, ...]) -> None:
        """Pass the prompt, the output and its validation `problems` to the request's `on_attempt`."""
        if on_attempt := self._prepared.on_attempt:
            on_attempt(AttemptTrace(self._choice_index, self._prompt.text, result.raw_output, problems))

    def _run_engine(self, is_continuation: bool) -> Generator[GenerationEvent, None, _StopReason]:
        """Run one engine request. A continuation resumes after the reasoning was closed by force."""
        request = self._build_engine_request(is_continuation)
        with closing(self._model.engine.generate(request, self._cancel_event)) as outputs:
            for output_index, output in enumerate(outputs):
                self._forward_passes += output.forward_passes
                if not is_continuation:  # The prompt is counted once, so its cache hits are too.
                    self._cached_tokens += output.cached_tokens
                if output_index == 0:
                    yield KeepAlive(self._choice_index)
                for token_index, (token_id, logprobs) in enumerate(iter_output_tokens(output)):
                    self._record_confidence(output, token_index)
                    if self._is_relaxed and self._confidence.is_incoherent:
                        return "noise"
                    deltas = self._detokenizer.feed_token(token_id, logprobs)
                    if deltas and self._stops_at_text:
                        return "declined"
                    yield from self._record_deltas(deltas)
                    if self._detokenizer.stop_string:
                        return "stop"
                    if not is_continuation and self._is_thinking_budget_exhausted():
                        return "thinking_budget"
                if output.finish_reason:
                    return output.finish_reason
                if self._parser.state not in ("text", "reasoning"):  # The parser is buffering.
                    yield KeepAlive(self._choice_index)
        raise Cancelled()

    def _force_end_of_thinking(self) -> Generator[GenerationEvent, None, _StopReason]:
        """Append the tag that closes the reasoning, then generate the answer."""
        closing_token_ids = self._model.tokenizer.encode_output(self._model.syntax.think_close)
        if len(self._detokenizer.token_ids) + len(closing_token_ids) >= self._max_tokens:
            return "length"
        for token_id in closing_token_ids:
            yield from self._record_deltas(self._detokenizer.feed_token(token_id))
        return (yield from self._run_engine(is_continuation=True))

    def _record_confidence(self, output: EngineOutput, token_index: int) -> None:
        """Record the logprob of a token of `output`, unless the token is reasoning or free text."""
        is_free_text = self._parser.state == "text" and self.constraints.answer_schema is None
        is_constrained = self._parser.state != "reasoning" and not is_free_text
        if is_constrained and output.token_logprobs:
            token_bytes = self._model.tokenizer.get_token_bytes(output.token_ids[token_index])
            self._confidence.add_token(token_bytes, output.token_logprobs[token_index])

    def _is_thinking_budget_exhausted(self) -> bool:
        if self._parser.state != "reasoning":
            return False
        budget = self._max_tokens - min(self._max_tokens // 2, _RESERVED_ANSWER_TOKENS)
        if self._prepared.thinking_budget is not None:
            budget = min(budget, self._prepared.thinking_budget)
        return len(self._detokenizer.token_ids) >= budget

    def _build_engine_request(self, is_continuation: bool) -> EngineRequest:
        prepared = self._prepared
        grammar = self.grammar
        if is_continuation:
            grammar = self._model.build_grammar(replace(self.constraints, thinking="closed"))
        draft_hints = build_draft_hints(
            prepared.prompt_input.messages, prepared.prompt_input.tools, self.constraints, self._model.syntax
        )
        if prepared.predicted_output:
            draft_hints = add_predicted_output(draft_hints, prepared.predicted_output)
        output_token_ids = self._detokenizer.token_ids
        return EngineRequest(
            prompt_token_ids=(*self._prompt.token_ids, *output_token_ids),
            grammar=grammar.text,
            sampling_params=prepared.sampling_params,
            max_tokens=self._max_tokens - len(output_token_ids),
            draft_hints=draft_hints,
            return_token_logprobs=self._is_relaxed or bool(self.constraints.tools),
            cache_scope=build_cache_scope(prepared, self._prompt, self._model),
        )

    def _record_deltas(self, deltas: list[OutputDelta]) -> Iterator[OutputDelta]:
        """Yield `deltas`, recording what the result needs from them."""
        for delta in deltas:
            if isinstance(delta, ContentDelta):
                self._text_parts.append(delta.text)
            else:
                self._reasoning_parts.append(delta.text)
            yield delta

    def _reasoning_ends_with_call(self) -> bool:
        reasoning, marker = "".join(self._reasoning_parts), self._model.syntax.marker
        if not marker or marker not in reasoning:
            return False
        parser = StreamParser(replace(self._parser_config, thinking="closed"))
        parser.feed(reasoning[reasoning.rindex(marker) :])
        _, parsed_calls = parser.finish()
        return bool(parsed_calls and parsed_calls.calls and not parsed_calls.trailing_text.strip())

    def _get_usage(self) -> Usage:
        return replace(
            self._detokenizer.usage,
            prompt_tokens=len(self._prompt.token_ids),
            cached_tokens=self._cached_tokens,
            forward_passes=self._forward_passes,
        )
