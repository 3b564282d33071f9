"""The retry loop: prepare, generate, parse, validate, decide, retry."""

import secrets
from collections.abc import Generator, Iterator
from dataclasses import replace
from threading import Event

from ..messages import ToolCall
from .attempt import Attempt, AttemptResult
from .custom_input import enforce_input_grammars
from .decision.claim_gate import ClaimGate
from .decision.omitted_arguments import generate_with_arguments
from .decision.reviewer import CallReview, CallReviewer
from .events import ChoiceFinished, FinishReason, GenerationEvent, ToolCalls, Usage
from .limits import MAX_CALLS_PER_CHOICE
from .model import Model
from .preprocessing import PreparedRequest, offset_seed, prepare_request
from .repair import RepairPlanner, RetryDecision
from .request import GenerationRequest
from .retry_policy import RetryPolicy, build_refusal_error
from .stream_buffer import StreamBuffer


def start_generation(
    request: GenerationRequest, model: Model, cancel_event: Event
) -> Generator[GenerationEvent, None, None]:
    """Start generating the `request.n` choices, and return their event stream.

    An invalid request or a full engine queue raises here, before the first event.
    """
    events = _generate_choices(request, model, cancel_event)
    next(events)  # Wait for the KeepAlive that marks admission by the engine.
    return events


def _generate_choices(
    request: GenerationRequest, model: Model, cancel_event: Event
) -> Generator[GenerationEvent, None, None]:
    prepared = prepare_request(request, model)
    total_usage = Usage()
    for choice_index in range(request.n):
        seeded = replace(prepared, sampling_params=offset_seed(prepared.sampling_params, choice_index))
        usage_records = yield from _generate_choice(seeded, model, choice_index, request.stream, cancel_event)
        usage = sum(usage_records, Usage())
        if choice_index > 0:
            # All choices share the prompt of their first attempt, so it is counted once.
            shared_prompt_tokens = usage_records[0].prompt_tokens
            usage = replace(usage, prompt_tokens=usage.prompt_tokens - shared_prompt_tokens, cached_tokens=0)
        total_usage += usage
    yield total_usage


def _generate_choice(
    request: PreparedRequest, model: Model, choice_index: int, stream: bool, cancel_event: Event
) -> Generator[GenerationEvent, None, list[Usage]]:
    """Yield the events of one choice. Return its usage records, starting with the first attempt's."""
    choice = _ChoiceGenerator(request, model, choice_index, stream, cancel_event)
    result, decision = yield from choice.run_attempts()
    yield from choice.finish_choice(result, decision)
    return choice.usage_records


class _ChoiceGenerator:
    """The state that the attempts of one choice share."""

    def __init__(
        self, request: PreparedRequest, model: Model, choice_index: int, stream: bool, cancel_event: Event
    ) -> None:
        self._first_request = request
        self._model = model
        self._choice_index = choice_index
        self._cancel_event = cancel_event
        self._stream_buffer = StreamBuffer(choice_index, model, stream)
        self._planner = RepairPlanner(request, model, cancel_event)
        self._retry_policy = RetryPolicy(model.max_repairs)
        self._reviewer = CallReviewer(request, model)
        self._withheld_review: CallReview | None = None  # set once every call has been withheld
        self._claim_gate: ClaimGate | None = None
        self.usage_records: list[Usage] = []

    def run_attempts(self) -> Generator[GenerationEvent, None, tuple[AttemptResult, RetryDecision]]:
        """Run attempts until one is final, and return its result and the decision on it."""
        retry_policy, stream_buffer = self._retry_policy, self._stream_buffer
        prepared = self._first_request
        while True:
            # Prepare: render the prompt and build the grammar.
            with retry_policy.translate_prompt_errors():
                attempt = Attempt(prepared, self._model, self._choice_index, self._cancel_event)

            # Generate and parse.
            result = yield from stream_buffer.stream_attempt(attempt, self._claim_gate)
            self.usage_records.append(result.usage)
            if result.grammar_error:
                prepared = retry_policy.simplify_grammar(
                    prepared, result.grammar_error, stream_buffer.has_sent_text
                )
                continue
            if result.is_incoherent:
                prepared = retry_policy.restore_full_grammar(prepared, stream_buffer.has_sent_text)
                continue
            if result.has_declined:
                prepared = prepared.without_tools()
                continue

            # Validate, and decide.
            decision = self._planner.validate_output(prepared, result, retry_policy.remaining_repairs)
            attempt.report_trace(result, (*decision.errors, *decision.refusals))
            self._reviewer.record_logprobs(result)
            if not decision.refusals:
                decision = self._withhold_calls(decision)

            # Retry.
            if decision.retry_request is None:
                return result, decision
            prepared = retry_policy.approve_retry(decision, result.raw_output)

    def finish_choice(self, result: AttemptResult, decision: RetryDecision) -> Iterator[GenerationEvent]:
        """Yield the rest of the answer, the accepted calls and the finish reason."""
        self._finalize_answer(result, decision)
        valid_calls = [slot.call for slot in decision.call_slots if slot.call and slot.is_valid]
        if not result.truncated:
            valid_calls = yield from self._add_omitted_arguments(valid_calls, result.raw_output)
        review = self._withheld_review or self._reviewer.review_calls(valid_calls)
        calls = [scored.call for scored in review.scored_calls]
        enforced = yield from enforce_input_grammars(
            calls[:MAX_CALLS_PER_CHOICE],
            self._first_request,
            self._model,
            self._choice_index,
            self._cancel_event,
        )
        yield from self._stream_buffer.flush_answer()
        self.usage_records += [
            self._planner.usage,
            enforced.usage,
            Usage(repairs=self._retry_policy.repair_count),
        ]

        finish_reason: FinishReason = "stop"
        sent_calls = tuple(replace(call, id=f"call_{secrets.token_hex(12)}") for call in enforced.calls)
        if sent_calls:
            yield ToolCalls(self._choice_index, sent_calls)
            finish_reason = "tool_calls"
        if result.truncated or enforced.truncated or len(calls) > MAX_CALLS_PER_CHOICE:
            finish_reason = "length"
        pairs = zip(review.scored_calls, sent_calls, strict=False)
        scored_calls = tuple(replace(scored, call=call) for scored, call in pairs)
        yield ChoiceFinished(
            self._choice_index, finish_reason, result.stop_string, scored_calls, review.withheld_calls
        )

    def _add_omitted_arguments(
        self, calls: list[ToolCall], raw_output: str
    ) -> Generator[GenerationEvent, None, list[ToolCall]]:
        keys_by_tool = self._reviewer.find_omitted_arguments(calls)
        if not keys_by_tool:
            return calls
        result = yield from generate_with_arguments(
            self._first_request, keys_by_tool, raw_output, self._model, self._choice_index, self._cancel_event
        )
        self.usage_records.append(result.usage)
        return self._reviewer.add_arguments(calls, keys_by_tool, result)

    def _withhold_calls(self, decision: RetryDecision) -> RetryDecision:
        """Replace `decision` if the policy withholds all of its calls, which then need no repair."""
        review = self._reviewer.review_calls(decision.calls)
        if review.scored_calls or not review.withheld_calls:
            return decision
        self._withheld_review = review
        if question := self._reviewer.compose_question(review):
            self._stream_buffer.replace_answer(question)
            return RetryDecision()
        answer_request, self._claim_gate = self._reviewer.plan_answer(review)
        return RetryDecision(retry_request=answer_request)

    def _finalize_answer(self, result: AttemptResult, decision: RetryDecision) -> None:
        """Raise if no acceptable answer exists, and replace one that would mislead the user."""
        if decision.refusals and not _allows_text(self._first_request):
            raise build_refusal_error(decision.refusals, result.raw_output)
        is_json_answer = self._first_request.constraints.answer_schema is not None and not decision.call_slots
        if is_json_answer and not self._stream_buffer.continues_sent_text():
            raise self._retry_policy.build_stream_failure()
        if decision.refusals:
            refusal = self._model.prompts.render("value_not_allowed", problems=decision.refusals)
            self._stream_buffer.replace_answer(refusal)
        elif self._claim_gate and (text := self._claim_gate.get_text_before_claim()) is not None:
            self._stream_buffer.replace_answer(self._reviewer.compose_correction(text))


def _allows_text(prepared: PreparedRequest) -> bool:
    return not prepared.constraints.must_call and prepared.constraints.answer_schema is None
