"""An engine that stores another engine's outputs in a file, so that a repeated request costs no inference."""

import hashlib
import json
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from threading import Event, Lock

from ..engines.base import Engine, EngineOutput, EngineRequest


class CachingEngine:
    """Wraps `engine`, and appends each output to the JSON Lines file at `path`.

    One file serves one model at one precision. Requests must be greedy or seeded.
    An output that its reader closed early is stored as far as it was read.
    """

    def __init__(self, engine: Engine, path: Path) -> None:
        self.model_config = engine.model_config
        self.miss_count = 0
        self._engine = engine
        self._path = path
        self._lock = Lock()
        self._outputs: dict[str, EngineOutput] = {}
        path.touch()
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # An interrupted run may leave a partial line.
                key, token_ids, logprobs, finish_reason = json.loads(line)
                self._outputs[key] = EngineOutput(
                    tuple(token_ids), finish_reason=finish_reason, token_logprobs=tuple(logprobs)
                )

    def generate(self, request: EngineRequest, cancel_event: Event) -> Generator[EngineOutput, None, None]:
        if request.sampling_params.logprobs is not None:  # Top logprobs are not stored.
            yield from self._engine.generate(request, cancel_event)
            return
        key = _compute_key(request)
        stored = _truncate_output(self._outputs.get(key, EngineOutput()), request.max_tokens)
        yield stored
        if stored.finish_reason:
            return

        self.miss_count += 1
        total = EngineOutput()
        reported_count = len(stored.token_ids)
        request = replace(request, return_token_logprobs=True)
        try:
            with closing(self._engine.generate(request, cancel_event)) as outputs:
                for output in outputs:
                    total = replace(
                        output,
                        token_ids=total.token_ids + output.token_ids,
                        token_logprobs=total.token_logprobs + output.token_logprobs,
                    )
                    yield replace(
                        output,
                        token_ids=total.token_ids[reported_count:],
                        token_logprobs=total.token_logprobs[reported_count:],
                    )
                    reported_count = max(reported_count, len(total.token_ids))
        finally:
            if len(total.token_ids) >= len(stored.token_ids):
                self._store_output(key, total)

    def _store_output(self, key: str, output: EngineOutput) -> None:
        line = json.dumps([key, output.token_ids, output.token_logprobs, output.finish_reason])
        with self._lock, self._path.open("a") as file:
            self._outputs[key] = replace(output, cached_tokens=0, forward_passes=0)
            file.write(f"\n{line}")  # The leading newline ends a partial line.


def _compute_key(request: EngineRequest) -> str:
    fields = [request.prompt_token_ids, request.grammar, vars(request.sampling_params)]
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def _truncate_output(output: EngineOutput, max_tokens: int) -> EngineOutput:
    """Adapt `output`, which was generated under another token limit, to `max_tokens`."""
    token_count = len(output.token_ids)
    if output.finish_reason == "stop" and token_count <= max_tokens:
        return output
    return EngineOutput(
        token_ids=output.token_ids[:max_tokens],
        token_logprobs=output.token_logprobs[:max_tokens],
        finish_reason="length" if token_count >= max_tokens else None,
    )
