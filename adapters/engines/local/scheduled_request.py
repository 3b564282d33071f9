"""The per-request state that a client thread shares with the scheduler thread."""

import threading
from dataclasses import dataclass, field
from enum import Enum, auto
from queue import SimpleQueue

from ...errors import SurecallError
from ..base import EngineOutput
from .sequence import SequenceState

# Preempt a request once its output queue holds this many unread outputs.
_MAX_UNREAD_OUTPUTS = 32


class RequestStatus(Enum):
    WAITING = auto()  # queued, and has not run yet
    RUNNING = auto()
    PREEMPTED = auto()  # queued again until the client reads from the output queue
    FINISHED = auto()  # completed, cancelled or failed
    ABORTED = auto()  # the client closed the output generator first


@dataclass(eq=False)
class ScheduledRequest:
    sequence: SequenceState
    cancel_event: threading.Event
    output_queue: SimpleQueue[EngineOutput | SurecallError] = field(default_factory=SimpleQueue)
    status: RequestStatus = RequestStatus.WAITING  # written only by `Scheduler._set_status`

    @property
    def is_aborted(self) -> bool:
        """Whether the client has closed the output generator or set `cancel_event`."""
        return self.status is RequestStatus.ABORTED or self.cancel_event.is_set()

    @property
    def is_output_queue_full(self) -> bool:
        return self.output_queue.qsize() >= _MAX_UNREAD_OUTPUTS
