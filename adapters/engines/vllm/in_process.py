"""An engine that runs vLLM's `AsyncLLM` in this process."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import weakref
from collections.abc import AsyncIterator, Generator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import fields, replace
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from threading import Event, Lock
from typing import Any
from uuid import uuid4

from ...errors import Busy, EngineDown, EngineError, InvalidRequest, SurecallError
from ..base import EngineOutput, EngineRequest
from ..model_config import add_weights_digest, build_model_config
from ..options import Options
from ..sources.checkpoint import CheckpointSource, get_hub_kwargs
from ..sources.gguf.locator import is_gguf_name
from ..sources.resolver import resolve_source
from .async_bridge import AsyncBridge
from .conversion import (
    MASKED_LOGPROB,
    STRUCTURED_OUTPUTS_CONFIG,
    build_sampling_kwargs,
    compute_stream_interval,
    convert_finish_reason,
    convert_logprobs,
    convert_request_error,
    postprocess_outputs,
    reject_unsupported_options,
)
from .lora import build_lora_arguments
from .watchdog import start_watchdog

_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # leave stdout to the application
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # forking a multithreaded process can deadlock
}
_MULTI_NODE_ENGINE_OPTIONS = {
    "distributed_executor_backend",
    "nnodes",
    "data_parallel_address",
    "data_parallel_backend",
}
_UNSUPPORTED_OPTION_HINTS = {
    "device": "vLLM picks the device: choose GPUs with CUDA_VISIBLE_DEVICES.",
    "quantize": 'Load a quantized checkpoint, or set engine_options={"quantization": ...}.',
    "draft_model": 'Set engine_options={"speculative_config": {"model": ..., "num_speculative_tokens": 3}}.',
}


class InProcessVllmEngine:
    """An `Engine` that starts vLLM, and restarts it on the first request after a crash."""

    def __init__(self, model_name: str, options: Options) -> None:
        reject_unsupported_options(options, _UNSUPPORTED_OPTION_HINTS)
        if is_gguf_name(model_name):
            raise InvalidRequest(
                'A GGUF model needs engine="local". For vLLM, set `model` to the original checkpoint.',
                param="engine",
            )
        if find_spec("vllm") is None:
            raise EngineError(
                'engine="vllm" needs vLLM, which is not installed. Install surecall with its `vllm` extra, '
                "or pass the URL of a vLLM server as engine."
            )
        _set_default_environment(options)
        self._lora_request = None
        source = resolve_source(model_name, options)
        model_kwargs = {"model": model_name, "tokenizer": str(options.tokenizer or model_name)}
        if not isinstance(source, CheckpointSource):
            model_kwargs, self._lora_request = build_lora_arguments(source, options)
        self._engine_kwargs = _build_engine_kwargs(model_kwargs, options)
        model_config = build_model_config(source, options)
        self._bridge = AsyncBridge()
        self._restart_lock = Lock()
        self._async_llm = self._bridge.run_coroutine(self._start_vllm())
        model_config = add_weights_digest(model_config, source)
        self.model_config = replace(model_config, context_length=self._async_llm.model_config.max_model_len)

    def generate(self, request: EngineRequest, cancel_event: Event) -> Generator[EngineOutput, None, None]:
        with self._restart_lock:
            if self._async_llm.errored and not cancel_event.is_set():
                self.close()
                self._async_llm = self._bridge.run_coroutine(self._start_vllm())
        outputs = self._bridge.iterate_outputs(self._stream_outputs(self._async_llm, request), cancel_event)
        yield from postprocess_outputs(outputs, request, self.model_config.tokenizer)

    def close(self) -> None:
        """Shut down vLLM's processes."""
        self._finalizer()

    async def _start_vllm(self) -> Any:
        from vllm import AsyncEngineArgs
        from vllm.v1.engine.async_llm import AsyncLLM

        existing_children = set(multiprocessing.active_children())
        try:
            with _prevent_main_module_reimport():
                async_llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**self._engine_kwargs))
        except Exception as error:
            raise EngineDown(f"vLLM did not start: {error}") from error
        vllm_children = set(multiprocessing.active_children()) - existing_children
        watchdog = start_watchdog(child.pid for child in vllm_children)
        self._finalizer = weakref.finalize(self, _shut_down_vllm, async_llm, watchdog)
        atexit.register(self._finalizer)  # runs before multiprocessing's exit hook, which joins the children
        if self._lora_request is not None:
            await self._load_adapter(async_llm)
        return async_llm

    async def _load_adapter(self, async_llm: Any) -> None:
        """Load the adapter before any request does, because a failure during a request crashes vLLM."""
        try:
            await async_llm.add_lora(self._lora_request)
        except Exception as error:
            self.close()
            raise EngineError(f"vLLM cannot load the adapter: {error}", param="model") from error

    async def _stream_outputs(self, async_llm: Any, request: EngineRequest) -> AsyncIterator[EngineOutput]:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        try:
            structured_outputs = StructuredOutputsParams(grammar=request.grammar) if request.grammar else None
            sampling_params = SamplingParams(
                **build_sampling_kwargs(request, self.model_config.tokenizer),
                structured_outputs=structured_outputs,
                output_kind=RequestOutputKind.DELTA,
                stream_interval=compute_stream_interval(self._bridge.active_request_count),
                detokenize=False,
            )
            yield EngineOutput()  # signals that the request is admitted
            prompt = tokens_input(
                list(request.prompt_token_ids), cache_salt=request.cache_scope.cache_salt or None
            )
            stream = async_llm.generate(prompt, sampling_params, uuid4().hex, lora_request=self._lora_request)
            async with aclosing(stream) as request_outputs:
                async for request_output in request_outputs:
                    yield _convert_output(request, request_output)
        except SurecallError:
            raise
        except Exception as error:
            raise _convert_error(error, is_engine_dead=async_llm.errored) from error


def _set_default_environment(options: Options) -> None:
    for variable, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(variable, value)
    if _MULTI_NODE_ENGINE_OPTIONS.isdisjoint(options.engine_options):
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")


def _build_engine_kwargs(model_kwargs: Mapping[str, Any], options: Options) -> dict[str, Any]:
    """Return the keyword arguments for `vllm.AsyncEngineArgs`."""
    from vllm import AsyncEngineArgs

    engine_options = dict(options.engine_options)
    unknown_names = engine_options.keys() - {field.name for field in fields(AsyncEngineArgs)}
    if unknown_names:
        raise InvalidRequest(
            f"engine_options has unknown keys: {', '.join(sorted(unknown_names))}. "
            "Use the field names of vllm.AsyncEngineArgs, such as tensor_parallel_size.",
            param="engine_options",
        )
    # Speculative decoding stays off: with it, vLLM rejects every request that sets min_p or logit_bias.
    defaults = {
        "dtype": options.dtype,
        "max_model_len": options.context_length or -1,  # -1 selects the longest context that fits in memory
        "disable_log_stats": True,
        **get_hub_kwargs(options),
        **model_kwargs,
    }
    if not options.prefix_cache:
        defaults["enable_prefix_caching"] = False
    structured_outputs_config = (
        engine_options.get("structured_outputs_config", {}) | STRUCTURED_OUTPUTS_CONFIG
    )
    return defaults | engine_options | {"structured_outputs_config": structured_outputs_config}


def _shut_down_vllm(async_llm: Any, watchdog: subprocess.Popen[bytes]) -> None:
    async_llm.shutdown()
    watchdog.communicate()  # closes the watchdog's stdin, so it kills any remaining processes


@contextmanager
def _prevent_main_module_reimport() -> Iterator[None]:
    """Keep spawned processes from running the user's script again, so it needs no `__main__` guard.

    multiprocessing skips the import if the main module's `__spec__.name` is "__main__".
    """
    main_module = sys.modules["__main__"]
    original_spec = getattr(main_module, "__spec__", None)
    main_module.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main_module.__spec__ = original_spec


def _convert_output(request: EngineRequest, request_output: Any) -> EngineOutput:
    """Convert a `vllm.RequestOutput` delta."""
    completion = request_output.outputs[0]
    finish_reason = convert_finish_reason(completion.finish_reason)
    logprobs = []
    for token_id, entries in zip(completion.token_ids, completion.logprobs or (), strict=False):
        # Clamp -inf, as vLLM's server does.
        logprob_by_token_id = {
            top_id: max(entry.logprob, MASKED_LOGPROB) for top_id, entry in entries.items()
        }
        logprobs.append(convert_logprobs(request, token_id, logprob_by_token_id))
    # vLLM repeats the total in every delta, so report it only once.
    cached_tokens = request_output.num_cached_tokens if finish_reason else 0
    return EngineOutput(
        token_ids=tuple(completion.token_ids),
        logprobs=tuple(logprobs),
        finish_reason=finish_reason,
        cached_tokens=cached_tokens or 0,
    )


def _convert_error(error: Exception, is_engine_dead: bool) -> SurecallError:
    from vllm.exceptions import GracefulHTTPError, VLLMClientError

    if is_engine_dead:
        return EngineDown("vLLM crashed. Its log on stderr has the cause. The next request restarts it.")
    if isinstance(error, GracefulHTTPError):
        return Busy(f"vLLM's queue is full: {error}")
    if isinstance(error, VLLMClientError | ValueError):
        return convert_request_error(str(error))
    return EngineError(f"vLLM failed: {error.__cause__ or error}")
