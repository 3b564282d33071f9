"""Validates the output of an attempt and builds the request that repairs it."""

from dataclasses import dataclass, field, replace
from threading import Event
from typing import Literal

from ..formats.call_parser import ParsedCalls
from ..messages import Message, ToolCall
from ..schema.validation import Schema
from .attempt import AttemptResult
from .call_slots import CallSlot, CallSlots, assign_calls
from .events import Usage
from .model import Model
from .output_validation import find_call_issues, find_json_issues, parse_document
from .preprocessing import PreparedRequest
from .value_guard.classifier import SynonymClassifier
from .value_guard.guard import ValueGuard, ValueReview
from .value_guard.mentions import Mentions

# The values of the variable `wanted` in repair_turn.jinja.
_ExpectedOutput = Literal["call", "words", "anything"]


@dataclass(frozen=True)
class RetryDecision:
    """The outcome of validating an attempt."""

    call_slots: CallSlots = ()
    retry_request: PreparedRequest | None = None  # None if the attempt is final
    errors: tuple[str, ...] = ()  # reported to the client if no retry succeeds
    is_repair: bool = False  # the retry shows `errors` to the model, and counts against `max_repairs`
    answer_review: ValueReview = field(default_factory=ValueReview)  # of the JSON answer

    @property
    def calls(self) -> list[ToolCall]:
        """The calls so far, valid or not."""
        return [slot.call for slot in self.call_slots if slot.call]

    @property
    def refusals(self) -> list[str]:
        """A description of each value that the schema forbids and that no retry may replace."""
        named_reviews = [(slot.call.name, slot.review) for slot in self.call_slots if slot.call]
        descriptions = (
            f"{name}: {issue} (rule: {issue.rule})"
            for name, review in [*named_reviews, ("the answer", self.answer_review)]
            for issue in review.refusals
        )
        return list(dict.fromkeys(descriptions))


class RepairPlanner:
    """Validates the attempts of one choice, whose first attempt ran `first_request`.

    Re-prompts extend a copy of the messages, which the client never sees.
    """

    def __init__(self, first_request: PreparedRequest, model: Model, cancel_event: Event) -> None:
        self._prompts = model.prompts
        self._mentions = Mentions(first_request.prompt_input.messages)
        self._classifier = SynonymClassifier(model, cancel_event, first_request.cache_salt)
        self._is_real_model = model.config.enforces_grammar  # A scripted engine cannot answer questions.
        self._previous = RetryDecision()
        # The state of the attempt that is being validated.
        self._prepared = first_request
        self._constraints = first_request.constraints
        self._remaining_repairs = 0

    @property
    def usage(self) -> Usage:
        """The usage of the questions that validation has put to the model."""
        return self._classifier.usage

    def validate_output(
        self, prepared: PreparedRequest, result: AttemptResult, remaining_repairs: int
    ) -> RetryDecision:
        """Return the calls so far and, if the `result` of `prepared` is not acceptable, a retry request."""
        self._prepared = prepared
        self._constraints = prepared.constraints
        self._remaining_repairs = remaining_repairs
        if result.parsed_calls and (result.parsed_calls.calls or result.parsed_calls.malformed):
            decision = self._validate_calls(result, result.parsed_calls)
        elif self._constraints.must_call:
            decision = self._validate_missing_calls(result)
        else:
            decision = self._validate_answer(result)
        if result.truncated and self._previous.call_slots and not self._previous.is_repair:
            # The full grammar kept the model from ending a forbidden value, until it reached `max_tokens`.
            return RetryDecision(_refuse_requested_values(decision.call_slots))
        if result.truncated or result.stop_string:
            # The request's own limits ended the output, so it is final, with only its valid calls.
            return RetryDecision(tuple(slot for slot in decision.call_slots if slot.is_valid))
        self._previous = decision
        return decision

    def _validate_calls(self, result: AttemptResult, parsed_calls: ParsedCalls) -> RetryDecision:
        if not self._constraints.tools:
            return self._plan_regeneration(result, "words", "the model wrote a call where none is allowed")

        slots = self._update_slots(result, parsed_calls)
        reviews = [slot.review for slot in slots if slot.needs_repair]
        masked_request = self._build_masked_request(result, reviews)
        if masked_request is None:
            slots = tuple(replace(slot, review=self._finalize_review(slot.review)) for slot in slots)
        pending_slots = [slot for slot in slots if slot.needs_repair]
        if not pending_slots:
            return RetryDecision(slots)

        if masked_request:
            decision = RetryDecision(retry_request=masked_request, errors=_format_call_errors(slots))
        elif all(slot.call for slot in pending_slots):
            decision = self._plan_call_repair(slots)
        else:
            decision = self._plan_regeneration(result, "call", "a call is missing or cannot be read")
        assert decision.retry_request is not None
        retry_request = decision.retry_request.with_constraints(must_call=True)
        return replace(decision, call_slots=slots, retry_request=retry_request)

    def _update_slots(self, result: AttemptResult, parsed_calls: ParsedCalls) -> CallSlots:
        """Validate each of `parsed_calls`, and store it in the slot of the call that it repairs."""
        max_calls = self._constraints.max_calls
        calls = parsed_calls.calls[:max_calls]
        guard = self._create_guard([call.arguments for call in calls], result)
        previous_slots = self._previous.call_slots or (CallSlot(),)
        slots = []
        for slot, call in assign_calls(previous_slots, calls):
            if call is None:
                slots.append(slot)
                continue
            issues = tuple(find_call_issues(call, self._constraints))
            review = slot.review
            if not any(issue.rule in ("name", "json") for issue in issues):
                schema = self._prepared.tool_schemas[call.name]
                review = guard.review_document(parse_document(call.arguments), schema, not issues, review)
            slots.append(CallSlot(call, issues, review))
        had_unparsed_slot = any(slot.call is None for slot in previous_slots)
        if parsed_calls.malformed and had_unparsed_slot and all(slot.call for slot in slots):
            slots.append(CallSlot())
        return tuple(slots[:max_calls])

    def _validate_missing_calls(self, result: AttemptResult) -> RetryDecision:
        # A model that answers a re-prompt with text has no other spelling of the requested value.
        slots = _refuse_requested_values(self._previous.call_slots)
        if slots and not any(slot.needs_repair for slot in slots):
            return RetryDecision(slots)
        return replace(self._plan_regeneration(result, "call", "the model wrote no call"), call_slots=slots)

    def _validate_answer(self, result: AttemptResult) -> RetryDecision:
        is_empty_call_list = result.parsed_calls is not None and not result.text
        if is_empty_call_list:
            if not self._constraints.tools:
                return self._plan_regeneration(result, "words", "the model wrote no answer")
            # Declining to call is valid, but the client still needs an answer.
            return RetryDecision(retry_request=self._prepared.without_tools())
        # The grammar lets no turn end inside reasoning, so it forces an answer after a call made there.
        has_forced_answer = self._is_real_model and result.reasoning_ends_with_call
        can_repair_call = bool(self._constraints.tools and self._remaining_repairs)
        if (result.has_reasoning and not result.text) or (has_forced_answer and can_repair_call):
            return self._plan_regeneration(result, "anything", "the model only thought, and wrote no reply")
        if self._constraints.answer_schema is not None:
            return self._validate_json_answer(result, self._constraints.answer_schema)
        return RetryDecision()

    def _validate_json_answer(self, result: AttemptResult, schema: Schema) -> RetryDecision:
        issues = find_json_issues(result.text, schema)
        review = self._previous.answer_review
        if not any(issue.rule == "json" for issue in issues):
            guard = self._create_guard([result.text], result)
            review = guard.review_document(parse_document(result.text), schema, not issues, review)
        masked_request = self._build_masked_request(result, [review])
        if masked_request is None:
            review = self._finalize_review(review)
        if review.refusals or not issues:
            return RetryDecision(answer_review=review)

        retry_request = masked_request
        if retry_request is None:
            feedback = self._prompts.render("repair_answer", problems=issues)
            messages = [Message("assistant", result.text), Message("user", feedback)]
            retry_request = self._build_repair_request(messages, [review])
        return RetryDecision(
            retry_request=retry_request.with_constraints(tools=()),
            errors=tuple(f"the answer: {issue}" for issue in issues),
            is_repair=masked_request is None,
            answer_review=review,
        )

    def _create_guard(self, json_texts: list[str], result: AttemptResult) -> ValueGuard:
        classifier = self._classifier if self._is_real_model else None
        return ValueGuard(
            list(map(parse_document, json_texts)), self._mentions, result.confidence, classifier
        )

    def _finalize_review(self, review: ValueReview) -> ValueReview:
        """Refuse the values in `review` if no repair is left: the model insists on them."""
        if self._remaining_repairs:
            return review
        return review.refuse_values(only_requested=not self._is_real_model)

    def _build_masked_request(
        self, result: AttemptResult, reviews: list[ValueReview]
    ) -> PreparedRequest | None:
        """Return the same prompt under the full grammar, if that may correct the values in `reviews`.

        This is cheaper than a re-prompt: the prompt is cached, and `result` is the draft.
        """
        rejected_values = [rejected for review in reviews for rejected in review.rejected_values]
        if (
            result.is_relaxed
            and rejected_values
            and all(rejected.allows_masking for rejected in rejected_values)
        ):
            return replace(self._prepared.with_constraints(relaxed=False), predicted_output=result.raw_output)
        return None

    def _plan_call_repair(self, slots: CallSlots) -> RetryDecision:
        """Report each call's issues to the model as that call's tool result."""
        calls = []
        results = []
        for index, slot in enumerate(slots):
            if slot.call and not slot.review.refusals:
                call = replace(slot.call, id=f"repair/{index}")
                feedback = self._prompts.render("repair_call", name=call.name, problems=slot.issues)
                calls.append(call)
                results.append(Message("tool", feedback, call_id=call.id, name=call.name))
        messages = [Message("assistant", calls=tuple(calls)), *results]
        retry_request = self._build_repair_request(messages, [slot.review for slot in slots])
        return RetryDecision(retry_request=retry_request, errors=_format_call_errors(slots), is_repair=True)

    def _plan_regeneration(
        self, result: AttemptResult, expected: _ExpectedOutput, error: str
    ) -> RetryDecision:
        """Ask the model to replace its whole output with the `expected` kind of output."""
        tool_names = [name for name, _ in self._constraints.tools]
        feedback = self._prompts.render("repair_turn", wanted=expected, tools=tool_names)
        messages = [Message("assistant", result.raw_output), Message("user", feedback)]
        retry_request = self._build_repair_request(messages, [])
        if expected == "words":  # A model that insists on calling would imitate the forbidden marker.
            retry_request = retry_request.with_constraints(starts_with_prose=True)
        return RetryDecision(retry_request=retry_request, errors=(error,), is_repair=True)

    def _build_repair_request(self, messages: list[Message], reviews: list[ValueReview]) -> PreparedRequest:
        """Append `messages` to the prompt. The last repair of invented values gets the full grammar."""
        prompt_input = self._prepared.prompt_input
        prompt_input = replace(prompt_input, messages=(*prompt_input.messages, *messages), purpose="repair")
        prompt_input = replace(prompt_input, assistant_prefix=None)  # a repair starts a new message
        request = replace(self._prepared, prompt_input=prompt_input)
        rules = {rejected.issue.rule for review in reviews for rejected in review.rejected_values}
        # The full grammar would end a text that is too long in the middle of a word.
        if self._remaining_repairs == 1 and rules and "maxLength" not in rules:
            return request.with_constraints(relaxed=False)
        return request


def _refuse_requested_values(slots: CallSlots) -> CallSlots:
    return tuple(replace(slot, review=slot.review.refuse_values(only_requested=True)) for slot in slots)


def _format_call_errors(slots: CallSlots) -> tuple[str, ...]:
    return tuple(f"{slot.call.name}: {issue}" for slot in slots if slot.call for issue in slot.issues)
