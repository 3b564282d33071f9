"""The public `Toolbox` class."""

import datetime
import uuid
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Self

from ..errors import InvalidRequest
from ..prompt_loader import PromptLoader
from .agent_loop import AgentLoop, ToolboxComponents
from .approval import ApprovalGate
from .call_log import CallLog
from .catalog import ToolCatalog, flatten_tools
from .claims import ClaimFunction, claim_on_host
from .executor import ToolExecutor
from .functions import Injected, build_function_tool
from .history import copy_messages
from .model_client import ModelClient
from .pagination import MIN_RESULT_BUDGET, READ_MORE_TOOL_NAME, ResultPaginator
from .run_context import RunContext
from .run_state import RunState, load_state, parse_state
from .runtime import AsyncRuntime, Runtime, SyncRuntime, iterate_sync, run_sync
from .selection import build_search_tool
from .summary import HistorySummarizer
from .tools import Tool, ToolError, ToolSet, to_name_set
from .types import Call, Event, Finished, Result

RunInput = str | Iterable[Any] | Mapping[str, Any]  # a user message, a message list, or a paused state
SavedState = Mapping[str, Any] | str | bytes  # a paused state, or its JSON text

_DEFAULT_MAX_ROUNDS = 8
_load_default_prompts = cache(PromptLoader)


class Toolbox:
    """A set of tools and the agent loop that runs them. Users and threads can share one toolbox.

    Args:
        tools: Functions, and the return values of `schema_tool`, `mcp_tools` and `openapi_tools`.
        inject: Values for `Injected` parameters, shared by all runs.
        confirm_below: Require approval for any call whose confidence is lower, or was not reported.
        timeout: Default tool timeout in seconds. None disables it.
        max_tools: Maximum number of tools per request. By default, a toolbox of up to 20 tools offers
            all of them, and a larger one offers the 10 most relevant and a tool that loads the others.
        max_result_chars: A tool result is truncated to fewer characters than this.
        context_length: The model's context length in tokens. surecall's client and server report it.
        secret: HMAC key that signs the state of a paused run. Set it if the state leaves your server.
        claim: Atomically records the id of a pause that is being resumed, and returns True only the first
            time. The default uses a SQLite file on this host. Supply your own for several hosts.
        log_arguments: Log the arguments of each call, with recognized secrets redacted.
        prompts: A directory of prompt overrides.
    """

    def __init__(
        self,
        tools: Iterable[Callable[..., Any] | Tool | Iterable[Tool]] = (),
        *,
        inject: Mapping[str, Any] | None = None,
        confirm_below: float | None = None,
        timeout: float | None = 60,
        max_tools: int | None = None,
        max_result_chars: int = 20_000,
        context_length: int | None = None,
        secret: str | bytes = b"",
        claim: ClaimFunction = claim_on_host,
        log_arguments: bool = False,
        prompts: str | Path | None = None,
    ) -> None:
        _check_minimum("timeout", timeout, 0.001)
        _check_minimum("max_tools", max_tools, 1)
        _check_minimum("max_result_chars", max_result_chars, MIN_RESULT_BUDGET)
        _check_minimum("context_length", context_length, 1)
        if not callable(claim):
            raise InvalidRequest("claim must be a function of a pause id that returns a bool.", param="claim")
        self.inject = dict(inject or {})
        self._confirm_below = _parse_confirm_below(confirm_below, default=0)
        self._context_length = context_length

        tool_sources = [tools] if isinstance(tools, ToolSet | Tool) or callable(tools) else list(tools)
        self._tool_sets = [source for source in tool_sources if isinstance(source, ToolSet)]
        prompt_loader = PromptLoader(prompts) if prompts else _load_default_prompts()
        catalog = ToolCatalog(flatten_tools(tool_sources), prompt_loader, max_tools)
        paginator = ResultPaginator(prompt_loader)
        read_more_tool = _build_read_more_tool(paginator, prompt_loader)
        search_tool = build_search_tool(catalog)
        self._summarizer = HistorySummarizer(prompt_loader)
        self._call_log = CallLog([*catalog.tools.values(), read_more_tool, search_tool], log_arguments)
        self._components = ToolboxComponents(
            catalog=catalog,
            executor=ToolExecutor(prompt_loader, self._call_log, timeout),
            paginator=paginator,
            read_more_tool=read_more_tool,
            search_tool=search_tool,
            prompts=prompt_loader,
            max_result_chars=max_result_chars,
            secret=secret.encode() if isinstance(secret, str) else secret,
            claim=claim,
        )

    @property
    def tools(self) -> list[Tool]:
        return list(self._components.catalog.tools.values())

    def definitions(
        self, question: str | Iterable[Any] | None = None, permissions: Iterable[str] = ()
    ) -> list[dict[str, Any]]:
        """Return a request's `tools`: all that `permissions` allow, or those selected for `question`."""
        catalog = self._components.catalog
        context = RunContext(user=None, permissions=to_name_set(permissions), inject={})
        if question is None:
            tool_names = catalog.get_permitted_names(context)
        else:
            tool_names = catalog.select_tools(copy_messages(question), context, (), self._context_length)
        return [catalog.definitions[name] for name in tool_names]

    def run(self, client: Any, messages: RunInput, **options: Any) -> Result:
        """Alternate model requests and tool calls until the model answers or the run stops.

        Keywords other than those below are passed to every request. One of them, `user`, also isolates
        cached results and paused runs by user.

        Keyword Args:
            confirm: Receives each `Call` that requires confirmation, and returns True to approve it.
                Without it, the run pauses at such a call, which requires `user`.
            confirm_below: Overrides the toolbox's `confirm_below`.
            permissions: The user's permission names.
            inject: Values for `Injected` parameters.
            max_rounds: Maximum number of model requests; 8 by default.
            today: The user's date; by default, this machine's.
        """
        return run_sync(_collect_result(self._start_run(SyncRuntime(), client, messages, False, **options)))

    async def arun(self, client: Any, messages: RunInput, **options: Any) -> Result:
        """The async version of `run`."""
        return await _collect_result(self._start_run(AsyncRuntime(), client, messages, False, **options))

    def stream(self, client: Any, messages: RunInput, **options: Any) -> Generator[Event, None, None]:
        """Run like `run`, and yield events. The last event holds the result."""
        return iterate_sync(self._start_run(SyncRuntime(), client, messages, True, **options))

    def astream(self, client: Any, messages: RunInput, **options: Any) -> AsyncGenerator[Event, None]:
        """The async version of `stream`."""
        return self._start_run(AsyncRuntime(), client, messages, True, **options)

    def resume(self, client: Any, state: SavedState, **options: Any) -> Result:
        """Resume a paused run from `result.state` or its JSON. `approve` lists the approved calls' keys.

        Pass `permissions`, `inject` and `user` again: they are never stored.
        """
        return self.run(client, parse_state(state), **options)

    async def aresume(self, client: Any, state: SavedState, **options: Any) -> Result:
        """The async version of `resume`."""
        return await self.arun(client, parse_state(state), **options)

    def stats(self) -> dict[str, dict[str, Any]]:
        """Return each tool's call count, success rate, cache hits, latency and error counts."""
        return self._call_log.get_stats()

    def close(self) -> None:
        """Close the connections of MCP and OpenAPI tools."""
        for tool_set in self._tool_sets:
            tool_set.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_run(
        self,
        runtime: Runtime,
        client: Any,
        run_input: RunInput,
        streaming: bool,
        /,
        *,
        confirm: Callable[[Call], Any] | None = None,
        confirm_below: float | None = None,
        permissions: Iterable[str] | None = None,
        inject: Mapping[str, Any] | None = None,
        max_rounds: int | None = None,
        approve: Iterable[Any] | None = None,
        today: datetime.date | None = None,
        **request_options: Any,
    ) -> AsyncGenerator[Event, None]:
        """Validate the options of a run, and return its event generator."""
        is_resume = isinstance(run_input, Mapping)
        if "tools" in request_options:
            raise InvalidRequest("Pass `tools` to Toolbox(...), not to a run.")
        if request_options.pop("stream", False):
            raise InvalidRequest("A run does not accept stream=True. Call toolbox.stream(...) instead.")
        if confirm is not None and not callable(confirm):
            raise InvalidRequest("confirm must be a function that returns a bool.")
        if max_rounds is not None and max_rounds < 1:
            raise InvalidRequest(f"max_rounds must be 1 or more, not {max_rounds!r}.")
        if approve is not None and not is_resume:
            raise InvalidRequest("approve is valid only with the `state` of a paused run.")
        approved_keys = _parse_approved_keys(approve)

        request_options = {name: value for name, value in request_options.items() if value is not None}
        if "user" in request_options:
            request_options["user"] = str(request_options["user"])
        context = RunContext(
            user=request_options.get("user"),
            permissions=to_name_set(permissions),
            inject={**self.inject, **(inject or {})},
        )

        if isinstance(run_input, Mapping):
            state = load_state(run_input, context, self._components.secret)
        else:
            state = RunState(uuid.uuid4().hex, copy_messages(run_input), {}, _DEFAULT_MAX_ROUNDS)
        state.request_options |= request_options
        state.max_rounds = max_rounds or state.max_rounds
        # Resuming cannot lower the threshold, or a pending call would be executed without approval.
        confirm_below = _parse_confirm_below(confirm_below, default=self._confirm_below)
        state.confirm_below = max(state.confirm_below, confirm_below)

        model_name = state.request_options.get("model")
        model_client = ModelClient(
            client, runtime, self._summarizer, model_name, self._context_length, streaming
        )
        # `today` may be a datetime, whose time of day must not reach the prompt.
        today = datetime.date.fromordinal((today or datetime.date.today()).toordinal())
        components = self._components
        approval_gate = ApprovalGate(
            state, context, runtime, components.catalog, components.claim, confirm, approved_keys
        )
        agent_loop = AgentLoop(components, state, context, model_client, runtime, approval_gate, today)
        return agent_loop.generate_events(is_resume)


def _check_minimum(name: str, value: float | None, minimum: float) -> None:
    if value is not None and not value >= minimum:  # `not >=` also rejects NaN
        raise InvalidRequest(f"{name} must be {minimum} or more, not {value!r}.", param=name)


def _parse_confirm_below(value: object, default: float) -> float:
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise InvalidRequest(
            f"confirm_below must be a number from 0 to 1, not {value!r}.", param="confirm_below"
        )
    return value


def _parse_approved_keys(approve: Iterable[Any] | None) -> frozenset[str] | None:
    if approve is None:
        return None
    if isinstance(approve, bool):
        raise InvalidRequest("approve takes the keys of the approved calls, not a bool.")
    if isinstance(approve, list | tuple):
        # An item is a key, or a `Call` from `result.pending`.
        approve = [getattr(item, "key", item) for item in approve]
    return to_name_set(approve)


async def _collect_result(events: AsyncGenerator[Event, None]) -> Result:
    async with aclosing(events):
        (result,) = [event.result async for event in events if isinstance(event, Finished)]
    return result


def _build_read_more_tool(paginator: ResultPaginator, prompts: PromptLoader) -> Tool:
    """Build the tool with which the model reads further pages of a truncated result."""

    def read_more(result_id: str, offset: int, owner: Injected[str | None] = None) -> str:
        page = paginator.read_page(result_id, offset, owner)
        if page is None:
            raise ToolError(prompts.render("toolbox_read_more", missing=True))
        return page

    description = prompts.render("toolbox_read_more", missing=False)
    # `injected` is cleared because the agent loop sets `owner` to the run's user; `inject` must not.
    return replace(
        build_function_tool(read_more), name=READ_MORE_TOOL_NAME, description=description, injected={}
    )
