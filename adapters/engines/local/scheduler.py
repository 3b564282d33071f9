"""Continuous batching: one thread serves a bounded FIFO queue of requests."""

import atexit
import threading
import time
import weakref
from collections import deque

import torch

from ...errors import Busy, EngineError, SurecallError
from .config import DeviceConfig, LocalEngineConfig
from .kv_cache_pool import KVCachePool
from .model_runner import ForwardAborted, ModelRunner, SequenceInput
from .scheduled_request import RequestStatus, ScheduledRequest
from .spec_decode.cost_model import ForwardCostModel
from .threads import limit_torch_threads
from .top_logits import TopLogits, fetch_top_logits

_BATCHED_PREFILL_CHUNK_DIVISOR = 8  # smaller prefill chunks bound the decode latency of the other requests
# A recurrent model recomputes the uncached tokens after a rejected draft, so it drafts only if they are few.
_MAX_RECOMPUTED_TOKENS = 12
# A draft must not cross the LongRoPE threshold, so none is made within this many tokens of it.
_LONG_ROPE_DRAFT_MARGIN = 256
_IDLE_TIMEOUT_SECONDS = 2.0


class Scheduler:
    """Each iteration admits at most one request, runs one forward pass and releases inactive requests."""

    def __init__(
        self,
        runner: ModelRunner,
        cost_model: ForwardCostModel | None,  # None disables speculative decoding
        engine_config: LocalEngineConfig,
        device_config: DeviceConfig,
        enable_prefix_caching: bool,
    ) -> None:
        self._runner = runner
        self._cost_model = cost_model
        self._engine_config = engine_config
        self._device_config = device_config

        # Shared with client threads. `_condition` guards these and every write of a request's status.
        self._condition = threading.Condition()
        self._waiting: deque[ScheduledRequest] = deque()
        self._thread: threading.Thread | None = None
        self._is_shutting_down = False

        # Accessed only by the scheduler thread.
        self._running: deque[ScheduledRequest] = deque()
        self._cache_pool = KVCachePool(runner, device_config, enable_prefix_caching)

        _SCHEDULERS.add(self)

    def add_request(self, request: ScheduledRequest) -> None:
        """Queue `request`. Raises `Busy` if `max_waiting` requests are already waiting."""
        with self._condition:
            num_waiting = sum(
                1 for other in self._waiting if other.status is RequestStatus.WAITING and not other.is_aborted
            )
            if num_waiting >= self._engine_config.max_waiting:
                raise Busy(f"{num_waiting} requests are already waiting for the model. Try again shortly.")
            self._waiting.append(request)
        self.wake_thread()

    def abort_request(self, request: ScheduledRequest) -> None:
        """Stop working on `request`. Does nothing if it has finished."""
        self._set_status(request, RequestStatus.ABORTED)

    def wake_thread(self) -> None:
        """Notify the scheduler thread, starting it if it is not running."""
        with self._condition:
            is_alive = self._thread is not None and self._thread.is_alive()
            if not is_alive and not self._is_shutting_down:
                self._thread = threading.Thread(target=self._run_loop, name="surecall-decode", daemon=True)
                self._thread.start()
            self._condition.notify()

    def stop_thread(self) -> None:
        """Join the scheduler thread. The interpreter aborts if it exits while a thread is inside torch."""
        with self._condition:
            self._is_shutting_down = True
            thread = self._thread
            self._condition.notify()
        if thread:
            thread.join()

    def _run_loop(self) -> None:
        with torch.inference_mode(), limit_torch_threads(self._device_config.torch_thread_count):
            while self._wait_for_work():
                try:
                    self._admit_next_request()
                    self._run_batch()
                    self._release_inactive_requests()
                except Exception as error:
                    self._fail_running_requests(error)

    def _wait_for_work(self) -> bool:
        """Return False if the thread must exit. It exits when idle, so that an unused model can be freed."""
        with self._condition:
            has_work = self._condition.wait_for(
                lambda: self._is_shutting_down or self._running or self._find_next_request(),
                _IDLE_TIMEOUT_SECONDS,
            )
            if self._is_shutting_down or not has_work:
                self._thread = None
            return self._thread is not None

    def _find_next_request(self) -> ScheduledRequest | None:
        """Drop aborted requests from the queue, and return the first request that can run."""
        with self._condition:
            self._waiting = deque(request for request in self._waiting if not request.is_aborted)
            return next((request for request in self._waiting if not request.is_output_queue_full), None)

    def _admit_next_request(self) -> None:
        request = self._find_next_request()
        if request is None or not self._can_admit_request(request):
            return
        with self._condition:
            self._waiting.remove(request)
            is_resumed = request.status is RequestStatus.PREEMPTED
            self._set_status(request, RequestStatus.RUNNING)

        self._running.append(request)
        sequence = request.sequence
        kv_cache = self._cache_pool.allocate_cache(sequence)
        if not is_resumed:
            sequence.record_cached_tokens(min(len(kv_cache.token_ids), sequence.num_prompt_tokens))

    def _can_admit_request(self, request: ScheduledRequest) -> bool:
        if not self._running:
            return True  # one request always runs, even if it exceeds the budget
        if len(self._running) >= self._engine_config.max_batch:
            return False
        # Wait for running prefills, so that the new request can reuse a prefix that it shares with them.
        sequences = [other.sequence for other in self._running]
        if any(sequence.is_prefilling(self._cache_pool.get_cache(sequence)) for sequence in sequences):
            return False
        return self._cache_pool.can_allocate(request.sequence)

    def _run_batch(self) -> None:
        """Run one forward pass. A `SurecallError` from one sequence fails only that request."""
        batch = self._select_batch()
        inputs: dict[ScheduledRequest, SequenceInput] = {}
        for request in batch:
            try:
                inputs[request] = self._prepare_input(request, len(batch))
            except SurecallError as error:
                self._fail_request(request, error)
        if not inputs:
            return

        def is_aborted() -> bool:
            return self._is_shutting_down or all(request.is_aborted for request in inputs)

        start_time = time.perf_counter()
        try:
            logits = self._runner.forward(list(inputs.values()), is_aborted)  # [num_logits, vocab_size]
        except ForwardAborted:
            return
        # A GPU runs asynchronously, so the elapsed time is meaningful only on a CPU.
        if self._cost_model and logits.is_cpu:
            num_tokens = sum(len(sequence_input.token_ids) for sequence_input in inputs.values())
            self._cost_model.record_latency(num_tokens, time.perf_counter() - start_time)

        logits = logits[:, : batch[0].sequence.vocab_size]  # any further logits are padding
        top_logits = [] if logits.is_cpu else fetch_top_logits(logits)
        start_row = 0
        for request, sequence_input in inputs.items():
            rows = slice(start_row, start_row + len(sequence_input.logits_indices))
            self._process_logits(request, sequence_input, logits[rows], top_logits[rows])
            start_row = rows.stop

    def _select_batch(self) -> list[ScheduledRequest]:
        requests = list(self._running)
        if self._runner.supports_tree_attention or not requests:
            return requests
        # Round-robin: run the first request and move it to the end.
        self._running.rotate(-1)
        return requests[:1]

    def _prepare_input(self, request: ScheduledRequest, batch_size: int) -> SequenceInput:
        sequence = request.sequence
        kv_cache = self._cache_pool.refresh_cache(sequence)
        chunk_size = self._runner.prefill_chunk_size
        if len(self._running) > 1:
            chunk_size //= _BATCHED_PREFILL_CHUNK_DIVISOR
        cost_model = self._cost_model.scale_to_batch(batch_size) if self._cost_model else None
        if self._runner.is_recurrent:
            num_cached = len(kv_cache.token_ids)
            num_uncached = len(sequence.token_ids) - num_cached
            if sequence.is_prefilling(kv_cache) or num_uncached > _MAX_RECOMPUTED_TOKENS:
                cost_model = None
            # End the chunk where this prompt diverges from a cached one, so that the recurrent state is
            # saved there. Later prompts are likely to diverge at the same position.
            divergence_position = self._cache_pool.match_prompt(sequence)
            if divergence_position > num_cached:
                chunk_size = min(chunk_size, divergence_position - num_cached)
        threshold = self._runner.long_rope_threshold
        if threshold and 0 <= threshold - len(sequence.token_ids) < _LONG_ROPE_DRAFT_MARGIN:
            cost_model = None
        sequence_input = sequence.prepare_input(kv_cache, chunk_size, cost_model)
        # An input with the short LongRoPE frequencies must end at the threshold.
        if threshold and not kv_cache.position_offset and not sequence_input.draft_parents:
            sequence_input.truncate_tokens(threshold - len(kv_cache.token_ids))
        return sequence_input

    def _process_logits(
        self,
        request: ScheduledRequest,
        sequence_input: SequenceInput,
        logits: torch.Tensor,
        top_logits: list[TopLogits],
    ) -> None:
        """Advance `request` with its logits [len(logits_indices), vocab_size], and queue its output."""
        was_prefilling = request.sequence.is_prefilling(sequence_input.kv_cache)
        try:
            request.sequence.verify_draft(sequence_input, logits, top_logits)
        except SurecallError as error:
            self._fail_request(request, error)
            return
        request.output_queue.put(request.sequence.take_output())
        if was_prefilling and self._runner.is_recurrent:
            self._cache_pool.save_prefix(sequence_input.kv_cache)  # with the state after each chunk

    def _release_inactive_requests(self) -> None:
        """Remove finished and aborted requests from the batch, and preempt those that are not being read."""
        for request in list(self._running):
            if request.sequence.finish_reason or request.is_aborted:
                self._set_status(request, RequestStatus.FINISHED)
            elif request.is_output_queue_full:
                with self._condition:
                    self._set_status(request, RequestStatus.PREEMPTED)
                    self._waiting.appendleft(request)
            else:
                continue
            self._running.remove(request)
            self._cache_pool.release_cache(request.sequence)

    def _set_status(self, request: ScheduledRequest, status: RequestStatus) -> None:
        """Set the status, unless it is already final: a client thread may abort a request at any time."""
        with self._condition:
            if request.status not in (RequestStatus.FINISHED, RequestStatus.ABORTED):
                request.status = status

    def _fail_request(self, request: ScheduledRequest, error: SurecallError) -> None:
        self._running.remove(request)
        self._cache_pool.discard_cache(request.sequence)
        self._set_status(request, RequestStatus.FINISHED)
        request.output_queue.put(error)

    def _fail_running_requests(self, cause: Exception) -> None:
        """Fail the whole batch, and discard the caches, which may be inconsistent."""
        self._cache_pool.clear_caches()
        for request in list(self._running):
            error = EngineError(f"Model execution failed: {type(cause).__name__}: {cause}")
            error.__cause__ = cause
            self._fail_request(request, error)


_SCHEDULERS: weakref.WeakSet[Scheduler] = weakref.WeakSet()


@atexit.register
def _stop_all_schedulers() -> None:
    for scheduler in list(_SCHEDULERS):
        scheduler.stop_thread()
