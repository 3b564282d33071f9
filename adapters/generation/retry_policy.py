"""Decides whether a choice may be retried, and reports the failure when it may not."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import GrammarError, InvalidRequest, RepairFailed
from .preprocessing import PreparedRequest
from .repair import RetryDecision

_logger = logging.getLogger("surecall")


class RetryPolicy:
    """Limits the retries of one choice.

    A retry for invalid output is a repair, and counts against `max_repairs`. Other retries are not
    counted: each narrows the request in a way that cannot recur. `has_sent_text` says that the client
    has already received text, which no retry can replace.
    """

    def __init__(self, max_repairs: int) -> None:
        self._max_repairs = max_repairs
        self._pending_failure: RepairFailed | None = None  # raised if the next retry cannot be prepared
        self.repair_count = 0
        self._retried_errors: tuple[str, ...] = ()

    @property
    def remaining_repairs(self) -> int:
        return self._max_repairs - self.repair_count

    def approve_retry(self, decision: RetryDecision, raw_output: str) -> PreparedRequest:
        """Return the request of the retry in `decision`, or raise RepairFailed if it is not allowed."""
        retry_request = decision.retry_request
        assert retry_request is not None
        failure = self._build_failure(decision.errors, raw_output)
        self._retried_errors += decision.errors
        if decision.is_repair:
            if not self.remaining_repairs:
                raise failure
            self.repair_count += 1
        self._pending_failure = failure
        return retry_request

    def simplify_grammar(
        self, prepared: PreparedRequest, error: GrammarError, has_sent_text: bool
    ) -> PreparedRequest:
        """Return `prepared` with a simplified grammar, or raise `error` if that cannot recover from it."""
        constraints = prepared.constraints
        has_sent_json_answer = has_sent_text and constraints.answer_schema is not None
        if constraints.simplified or has_sent_json_answer:
            raise error
        _logger.warning(
            "%s. Retrying with a simplified grammar; only the validator checks strings and numbers.",
            error.message,
        )
        return _exclude_sent_text(prepared, has_sent_text).with_constraints(simplified=True)

    def restore_full_grammar(self, prepared: PreparedRequest, has_sent_text: bool) -> PreparedRequest:
        """Return `prepared` with every value constraint in its grammar, for a model that generates noise."""
        return _exclude_sent_text(prepared, has_sent_text).with_constraints(relaxed=False)

    def build_stream_failure(self) -> RepairFailed:
        """Return the error for a retried JSON answer that contradicts the part which has been streamed."""
        errors = list(self._retried_errors) or ["the answer: the model generated noise"]
        return RepairFailed(
            f"The streamed answer became invalid, and its repair has another beginning: {'; '.join(errors)}. "
            "Repeat the request with stream=false.",
            details={"problems": errors},
        )

    @contextmanager
    def translate_prompt_errors(self) -> Iterator[None]:
        """Raise RepairFailed instead of InvalidRequest if the prompt of a retry does not fit the context."""
        failure = self._pending_failure
        self._pending_failure = None
        try:
            yield
        except InvalidRequest as error:
            if failure is None:
                raise
            raise failure from error

    def _build_failure(self, errors: tuple[str, ...], raw_output: str) -> RepairFailed:
        unit = "repair attempt" if self.repair_count == 1 else "repair attempts"
        return RepairFailed(
            f"The model's output was still invalid after {self.repair_count} {unit}: "
            f"{'; '.join(errors)}. Its last output was: {raw_output:.2000}",
            details={"raw_output": raw_output, "problems": list(errors)},
        )


def build_refusal_error(refusals: list[str], raw_output: str) -> RepairFailed:
    """Return the error for values that the schema forbids, where the request allows no text answer."""
    return RepairFailed(
        f"The request needs a value that the schema does not allow: {'; '.join(refusals)}.",
        details={"raw_output": raw_output, "problems": refusals},
    )


def _exclude_sent_text(prepared: PreparedRequest, has_sent_text: bool) -> PreparedRequest:
    """Require a call if the free text before it has been sent, so that a retry does not repeat that text."""
    constraints = prepared.constraints
    if has_sent_text and constraints.tools and constraints.answer_schema is None:
        return prepared.with_constraints(must_call=True)
    return prepared
