"""Selects the calls that require approval, and obtains it from the callback or from a resumed run's keys."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..errors import InvalidRequest
from .call_log import format_exception_location, logger
from .catalog import ToolCatalog
from .claims import ClaimFunction
from .executor import PendingCall
from .run_context import RunContext
from .run_state import RunState
from .runtime import Runtime
from .types import Call, copy_call


@dataclass
class ApprovalGate:
    """The approvals of one run."""

    state: RunState
    context: RunContext
    runtime: Runtime
    catalog: ToolCatalog
    claim: ClaimFunction
    confirm: Callable[[Call], Any] | None
    approved_keys: frozenset[str] | None  # of a resumed run; they apply to its first round only

    @property
    def can_decide(self) -> bool:
        """Whether approvals are available without pausing the run."""
        return self.confirm is not None or self.approved_keys is not None

    def requires_approval(self, pending: PendingCall) -> bool:
        if pending.tool is None or pending.kwargs is None:  # the call will be rejected
            return False
        if pending.tool.rules.confirm:
            return True
        # `read_more` and `find_tools` are not in the catalog, and have no side effects.
        is_application_tool = pending.tool is self.catalog.tools.get(pending.call.name)
        return is_application_tool and (pending.call.confidence or 0) < self.state.confirm_below

    async def claim_pause(self, pending_calls: Sequence[PendingCall]) -> None:
        """Validate the resumption of a paused round, and claim the pause so that it is resumed only once."""
        call_keys = {pending.call.key for pending in pending_calls}
        # Without a user, only the injected values in the keys identify who paused the run.
        if not self.context.user and not self.state.pending_keys <= call_keys:
            raise InvalidRequest(
                "This run was paused with other injected values. Nothing was run.", code="state_changed"
            )
        if self.approved_keys and not self.approved_keys <= call_keys:
            raise InvalidRequest(
                "approve contains a key that matches no pending call. Use the `key` of a call in `pending`, "
                "and resume with the same injected values. Nothing was run.",
                param="approve",
            )
        if not self.can_decide:
            raise InvalidRequest(
                "To resume, pass approve=[keys of the approved calls], or approve=[] to decline all calls."
            )
        if await self.runtime.call_function(partial(self.claim, self.state.pause_id)) is not True:
            raise InvalidRequest(
                "This paused run was already resumed. Nothing was run.", code="already_resumed"
            )

    async def resolve_approvals(
        self, calls_to_confirm: Sequence[PendingCall], decline_call: Callable[[PendingCall], None]
    ) -> None:
        """Approve or decline each call of a round, by `approved_keys` if set, else by the callback."""
        for pending in calls_to_confirm:
            if self.approved_keys is None:
                pending.approved = await self._request_approval(pending.call)
            else:
                pending.approved = pending.call.key in self.approved_keys
            if not pending.approved:
                decline_call(pending)
        self.approved_keys = None

    async def _request_approval(self, call: Call) -> bool:
        """Call `confirm`. Only `True` approves; any other value or an exception declines."""
        assert self.confirm
        try:
            decision = await self.runtime.call_function(partial(self.confirm, copy_call(call)))
        except Exception as error:
            location = format_exception_location(error)
            logger.warning("confirm raised %s, so %s is declined.", location, call.name)
            return False
        if not isinstance(decision, bool):
            logger.warning(
                "confirm returned a %s, not a bool, so %s is declined.", type(decision).__name__, call.name
            )
        return decision is True
