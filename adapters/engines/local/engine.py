"""The local engine's entry point: loads a model into this process and submits requests to the scheduler."""

from collections.abc import Generator
from queue import Empty
from threading import Event

from ...errors import SurecallError
from ..base import EngineOutput, EngineRequest
from ..options import Options
from .config import parse_engine_options
from .loaded_model import load_models
from .scheduled_request import RequestStatus, ScheduledRequest
from .scheduler import Scheduler
from .sequence import SequenceState
from .spec_decode.output_history import OutputHistory
from .threads import release_openmp_workers

_HEARTBEAT_SECONDS = 0.25  # the interval between empty outputs while a request waits


class LocalEngine:
    """An `Engine` that runs the model on a scheduler thread in this process."""

    def __init__(self, name: str, options: Options) -> None:
        engine_config = parse_engine_options(options)
        model, self._draft_model = load_models(name, options, engine_config)
        release_openmp_workers()  # forward passes run on the scheduler thread
        self.model_config = model.model_config
        self._speculate = options.speculate
        # With `prefix_cache=False`, a request reuses nothing of an earlier one.
        self._output_history = OutputHistory() if options.speculate and options.prefix_cache else None
        self._scheduler = Scheduler(
            model.runner, model.cost_model, engine_config, model.device_config, options.prefix_cache
        )

    def generate(self, request: EngineRequest, cancel_event: Event) -> Generator[EngineOutput, None, None]:
        tokenizer = self.model_config.tokenizer
        cache_salt = request.cache_scope.cache_salt
        earlier_outputs = self._output_history.get_text(cache_salt) if self._output_history else b""
        sequence = SequenceState(request, tokenizer, self._speculate, earlier_outputs, self._draft_model)
        scheduled_request = ScheduledRequest(sequence, cancel_event)
        # The grammar may force a prefix of the output, or all of it, before any forward pass.
        output = sequence.take_output()
        try:
            if not output.finish_reason:
                self._scheduler.add_request(scheduled_request)
            yield output
            while not (output.finish_reason or cancel_event.is_set()):
                output = self._receive_output(scheduled_request)
                yield output
        finally:
            self._scheduler.abort_request(scheduled_request)
            if self._output_history:
                output_token_ids = sequence.token_ids[sequence.num_prompt_tokens :]
                self._output_history.add_output(cache_salt, tokenizer.decode(output_token_ids).encode())

    def _receive_output(self, request: ScheduledRequest) -> EngineOutput:
        if request.status is RequestStatus.PREEMPTED:
            self._scheduler.wake_thread()  # the client is reading again, so the request can resume
        try:
            output = request.output_queue.get(timeout=_HEARTBEAT_SECONDS)
        except Empty:
            return EngineOutput()
        if isinstance(output, SurecallError):
            raise output
        return output
