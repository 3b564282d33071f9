"""The agent loop: request a reply, validate its calls, obtain approvals, execute the calls, repeat."""

import datetime
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..prompt_loader import PromptLoader
from . import history
from .approval import ApprovalGate
from .arguments import apply_conversions, compute_call_identity, get_arguments_text, parse_arguments
from .catalog import ToolCatalog, build_tool_definition
from .claims import ClaimFunction
from .executor import PendingCall, ToolExecutor
from .model_client import ModelClient
from .pagination import (
    MIN_RESULT_BUDGET,
    READ_MORE_TOOL_NAME,
    ResultBudget,
    ResultPaginator,
    truncate_error,
)
from .run_context import RunContext
from .run_state import RunState, compute_digest, save_state
from .runtime import Runtime
from .selection import ToolSelection
from .tool_choice import allows_tool, get_tool_choice_names, relax_tool_choice
from .tools import Tool
from .types import (
    Call,
    CallFinished,
    CallStarted,
    Event,
    Finished,
    Message,
    Result,
    Status,
    TextDelta,
    copy_call,
)

_MAX_CALLS_PER_ROUND = 128


@dataclass(frozen=True)
class ToolboxComponents:
    """The objects and settings that all runs of one toolbox share."""

    catalog: ToolCatalog
    executor: ToolExecutor
    paginator: ResultPaginator
    read_more_tool: Tool
    search_tool: Tool
    prompts: PromptLoader
    max_result_chars: int
    secret: bytes
    claim: ClaimFunction


@dataclass
class AgentLoop:
    """One run of a toolbox. A round is one model request and the execution of the calls in its reply."""

    components: ToolboxComponents
    state: RunState
    context: RunContext
    model_client: ModelClient
    runtime: Runtime
    approval_gate: ApprovalGate
    today: datetime.date
    selection: ToolSelection = field(init=False)

    async def generate_events(self, is_resume: bool) -> AsyncGenerator[Event, None]:
        """Run rounds until the run ends or pauses."""
        state = self.state
        executor = self.components.executor
        self.components.catalog.validate_injected_values(self.context)
        self.selection = await self._select_tools(is_resume)
        # The calls of the current round that are not in the transcript yet.
        pending_calls = self._parse_calls() if is_resume else []
        if is_resume:
            await self.approval_gate.claim_pause(pending_calls)
        is_truncated = False
        try:
            while True:
                if not pending_calls:
                    if state.rounds >= state.max_rounds:
                        result = self._build_result("max_rounds")
                        break
                    messages, request_options = self._build_request()
                    async with aclosing(self.model_client.generate_reply(messages, request_options)) as items:
                        async for item in items:
                            if isinstance(item, TextDelta):
                                yield item
                            else:
                                reply = item
                    state.rounds += 1
                    state.messages.append(reply.message)
                    state.call_confidences = reply.confidence_report.calls
                    state.withheld_calls += reply.confidence_report.withheld_calls
                    pending_calls = self._parse_calls()
                    is_truncated = reply.finish_reason == "length"
                    if not pending_calls:
                        result = self._build_result("length" if is_truncated else "done")
                        break

                # A truncated reply has only some of the calls that the model intended, so none is executed.
                stop_status: Status | None = "length" if is_truncated else None
                if not stop_status and state.rounds >= 3 and history.has_repeated_call(state.messages):
                    stop_status = "repeated"
                calls_to_confirm = [] if stop_status else self._select_calls_to_confirm(pending_calls)
                if calls_to_confirm and not self.approval_gate.can_decide:
                    result = self._pause_run(calls_to_confirm)
                    break

                for pending in pending_calls:
                    yield CallStarted(copy_call(pending.call))
                self._validate_calls(pending_calls, stop_status)
                decline_call = partial(executor.fail_call, outcome="declined")
                await self.approval_gate.resolve_approvals(calls_to_confirm, decline_call)
                await executor.execute_calls(pending_calls, self.context, state.id, self.runtime)
                self._append_results(pending_calls, await self._compute_result_budget(pending_calls))

                # Cleared before the yields, or closing the stream there would append the results twice.
                finished_calls = pending_calls
                pending_calls = []
                for finished in finished_calls:
                    yield CallFinished(finished.call)
                if stop_status:
                    result = self._build_result(stop_status)
                    break
        except BaseException as error:
            # Tools may have had side effects, so the application needs a transcript that it can continue.
            self._abort_calls(pending_calls)
            vars(error)["toolbox_result"] = self._build_result("failed")
            raise
        yield Finished(result)

    async def _select_tools(self, is_resume: bool) -> ToolSelection:
        components = self.components
        catalog = components.catalog
        tool_choice = self.state.request_options.get("tool_choice")
        if not is_resume:
            catalog.validate_tool_choice(get_tool_choice_names(tool_choice), self.context)
        context_length = None
        if catalog.needs_retrieval(self.context):
            context_length = await self.model_client.get_context_length()
        return ToolSelection(
            catalog,
            components.search_tool,
            components.prompts,
            self.state.messages,
            self.context,
            tool_choice,
            context_length,
        )

    def _build_request(self) -> tuple[list[Message], dict[str, Any]]:
        """Return the messages and the other parameters of the next chat completion request."""
        request_options = dict(self.state.request_options)
        definitions = self.selection.build_definitions(self.state.calls)
        if history.has_truncated_result(self.state.messages):
            definitions.append(build_tool_definition(self.components.read_more_tool, self.components.prompts))
        if definitions:
            request_options["tools"] = definitions
        else:
            request_options.pop("tool_choice", None)
            request_options.pop("parallel_tool_calls", None)
        # A search for tools does not satisfy `tool_choice="required"`.
        if not all(self.selection.is_search(call.name) for call in self.state.calls):
            tool_choice = relax_tool_choice(request_options.pop("tool_choice", None))
            if tool_choice is not None:
                request_options["tool_choice"] = tool_choice
        return history.build_request_messages(
            self.state.messages, self.components.prompts, self.today
        ), request_options

    def _is_tool_allowed(self, tool: Tool) -> bool:
        """Check the user's permissions, and also `tool_choice`, which not every server enforces."""
        tool_choice = self.state.request_options.get("tool_choice")
        return self.context.is_permitted(tool) and allows_tool(tool_choice, tool.name)

    def _parse_calls(self) -> list[PendingCall]:
        """Parse the tool calls of the last message."""
        tool_calls = self.state.messages[-1].get("tool_calls") or ()
        return [self._parse_call(tool_call, index) for index, tool_call in enumerate(tool_calls)]

    def _parse_call(self, tool_call: dict[str, Any], index: int) -> PendingCall:
        function = tool_call.get("function") or {}
        name = function.get("name") or ""
        arguments_text = get_arguments_text(function)
        tool = self._find_tool(name)
        identity = compute_call_identity(name, arguments_text)
        injected_values = self.context.get_immutable_values(tool) if tool else ()
        # Saved states hold these keys, so the digest's input must stay the same across releases.
        key = compute_digest([self.state.id, self.state.rounds, index, identity, injected_values])[:32]
        call = Call(tool_call["id"], name, arguments={}, key=key, round=self.state.rounds)
        if scored := next((entry for entry in self.state.call_confidences if entry.id == call.id), None):
            call = replace(call, confidence=scored.confidence, argument_confidence=scored.argument_confidence)
        pending = PendingCall(call, identity, tool)
        try:
            pending.call = replace(call, arguments=parse_arguments(arguments_text))
            if tool and self._is_tool_allowed(tool):
                kwargs = tool.read(arguments_text)
                pending.call = replace(call, arguments=apply_conversions(pending.call.arguments, kwargs))
                pending.kwargs = kwargs
        except Exception as error:  # a tool's own validators can raise any exception
            pending.validation_error = error
        return pending

    def _find_tool(self, name: str) -> Tool | None:
        if name == READ_MORE_TOOL_NAME:
            return self.components.read_more_tool
        if self.selection.is_search(name):
            return self.selection.search_tool
        return self.components.catalog.tools.get(name)

    def _validate_calls(self, pending_calls: Sequence[PendingCall], stop_status: Status | None) -> None:
        """Fail each call that must not be executed, and bind `read_more` calls to the run's user."""
        executor = self.components.executor
        offered_tools = self.selection.get_offered_names(self.state.calls)
        for index, pending in enumerate(pending_calls):
            if stop_status:
                executor.fail_call(pending, "not_run", stop_status)
            elif index >= _MAX_CALLS_PER_ROUND:
                executor.fail_call(pending, "not_run", "too_many")
            elif pending.tool is None:
                executor.fail_call(pending, "unknown_tool", offered_tools)
            elif not self._is_tool_allowed(pending.tool):
                executor.fail_call(pending, "forbidden", offered_tools)
            elif pending.validation_error:
                executor.fail_with_exception(pending, pending.validation_error, self.context)
            elif pending.tool is self.components.read_more_tool:
                pending.kwargs = {**(pending.kwargs or {}), "owner": self.context.user}

    def _select_calls_to_confirm(self, pending_calls: Sequence[PendingCall]) -> list[PendingCall]:
        return list(filter(self.approval_gate.requires_approval, pending_calls[:_MAX_CALLS_PER_ROUND]))

    def _pause_run(self, calls_to_confirm: Sequence[PendingCall]) -> Result:
        calls = [pending.call for pending in calls_to_confirm]
        saved_state = save_state(self.state, calls, self.context.user, self.components.secret)
        return replace(self._build_result("paused"), state=saved_state, pending=calls)

    async def _compute_result_budget(self, pending_calls: Sequence[PendingCall]) -> ResultBudget:
        """Return the size limit for each result of this round."""
        max_chars = self.components.max_result_chars
        byte_counts = [len((pending.result_text or "").encode()) for pending in pending_calls]
        if max(byte_counts) <= MIN_RESULT_BUDGET:
            return ResultBudget(max_chars)
        context_length = await self.model_client.get_context_length()
        if context_length is None:
            return ResultBudget(max_chars)
        return ResultBudget.for_round(max_chars, byte_counts, context_length)

    def _append_results(self, finished_calls: Sequence[PendingCall], budget: ResultBudget) -> None:
        """Append one tool message per call to the transcript, truncated to `budget`."""
        for finished in finished_calls:
            call = finished.call
            content = finished.result_text or ""
            if call.error is not None:
                content = truncate_error(call.error, budget)
            elif finished.tool is not self.components.read_more_tool:
                content = self.components.paginator.truncate_result(content, budget, self.context.user)
            self.state.messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
            self.state.calls.append(call)

    def _abort_calls(self, pending_calls: Sequence[PendingCall]) -> None:
        """Fail the unfinished calls of an interrupted round, and append all of its results."""
        for pending in pending_calls:
            if not pending.is_finished:
                self.components.executor.fail_call(pending, "interrupted" if pending.started else "not_run")
        self._append_results(pending_calls, ResultBudget(self.components.max_result_chars))

    def _build_result(self, status: Status) -> Result:
        state = self.state
        last_message = state.messages[-1]
        if status == "length":  # the results of its unexecuted calls may follow the reply
            last_message = next(message for message in reversed(state.messages) if message["role"] != "tool")
        text = ""
        if last_message["role"] == "assistant":
            text = last_message.get("content") or last_message.get("refusal") or ""
        return Result(
            status,
            text,
            state.messages,
            state.calls,
            state.rounds,
            summary=self.model_client.summary,
            withheld_calls=state.withheld_calls,
        )
