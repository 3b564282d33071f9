"""Runs a batch: index the input, keep the successful rows of an earlier run, execute the remaining lines."""

import json
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engines.options import Options
from ..errors import Busy, EngineDown, InvalidRequest, SurecallError
from ..protocols.http import ModelResolver
from ..registry import ModelRegistry
from .executor import LineResult, execute_lines, is_truncated
from .fingerprint import add_hub_weights_digest, compute_model_fingerprint
from .index import BatchIndex
from .input_file import read_input_lines
from .output_file import compact_output, format_row, lock_output

if TYPE_CHECKING:
    from ..generation.model import Model

MAX_CONCURRENCY = 4096
_DEFAULT_VLLM_CONCURRENCY = 256


@dataclass(frozen=True)
class BatchSummary:
    """The line and token counts of a batch."""

    total: int  # non-blank input lines
    resumed: int  # lines that succeeded in an earlier run
    answered: int = 0  # lines that got a complete reply in this run
    failed: int = 0
    engine_failures: int = 0  # failed lines with status 429 or 5xx
    first_failure: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    repairs: int = 0
    seconds: float = 0.0
    cut_off: int = 0  # lines whose reply reached the token limit in this run

    @property
    def done(self) -> int:
        """The number of lines that have an output row."""
        return self.resumed + self.answered + self.cut_off + self.failed


def run_batch(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    concurrency: int | None = None,
    wait: float = 120,
    progress: Callable[[BatchSummary], None] = lambda summary: None,
    **options: Any,
) -> BatchSummary:
    """Execute each line of `input` that has no successful row in `output`. `options` are client options.

    `wait` is the timeout in seconds for retrying a line while the engine is busy or down. If the engine
    is still down after that, `EngineDown` is raised. `progress` is called with the current summary
    at the start and after each line.
    """
    client_options = Options(**options)
    input_path = Path(input)
    output_path = Path(output)
    if concurrency is None:
        uses_vllm = client_options.is_remote or client_options.engine == "vllm"
        concurrency = _DEFAULT_VLLM_CONCURRENCY if uses_vllm else 1
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise InvalidRequest(f"concurrency must be from 1 to {MAX_CONCURRENCY}, not {concurrency}.")
    if not input_path.exists() or input_path.is_dir():
        raise InvalidRequest(f"The input {input_path} is not a file.")
    try:
        with lock_output(output_path, input_path), closing(BatchIndex()) as index:
            index.add_lines(read_input_lines(input_path))
            if index.line_count == 0:
                raise InvalidRequest(f"{input_path} contains no requests.")
            return _run_pending_lines(index, output_path, client_options, concurrency, wait, progress)
    except sqlite3.OperationalError as error:
        raise SurecallError(
            f"Cannot store a temporary copy of {input_path} ({error}). "
            "Set TMPDIR to a directory with enough free space."
        ) from error


def _run_pending_lines(
    index: BatchIndex,
    output_path: Path,
    options: Options,
    concurrency: int,
    retry_timeout: float,
    on_progress: Callable[[BatchSummary], None],
) -> BatchSummary:
    resolve_model = _cache_load_errors(ModelRegistry(options).get_model)
    model_name = _get_fixed_model_name(options, resolve_model)
    model_fingerprint = compute_model_fingerprint(model_name, options)
    resumed_count = compact_output(output_path, index, model_fingerprint, keep_failed_rows=False)
    summary = BatchSummary(total=index.line_count, resumed=resumed_count)
    if model_name and summary.done < summary.total:
        resolve_model(None)  # load now, so that a load error is raised once instead of failing every line
        # Only now are the weights known, because loading downloads the newest commit of a branch.
        model_fingerprint = add_hub_weights_digest(model_fingerprint, model_name, options)
        compact_output(output_path, index, model_fingerprint, keep_failed_rows=False)
    start_time = time.monotonic()
    on_progress(summary)
    results = execute_lines(index.iter_pending_lines(), resolve_model, concurrency, retry_timeout)
    with output_path.open("ab") as file, closing(results):
        for result in results:
            if result.error and result.error.code == EngineDown.code:
                raise EngineDown(
                    f"Stopped at {summary.done:,} of {summary.total:,} lines. {result.error.message} "
                    "Run the same batch again to resume."
                )
            file.write(format_row(result, model_fingerprint))
            file.flush()
            summary = _update_summary(summary, result, time.monotonic() - start_time)
            on_progress(summary)
    compact_output(output_path, index, model_fingerprint, keep_failed_rows=True)
    return summary


def _get_fixed_model_name(options: Options, resolve_model: ModelResolver) -> str | None:
    """Return the model that serves every line, or None if each line may select its own."""
    if options.is_remote:
        # Only the remote engine has this attribute. Unlike the served name, it identifies the weights.
        return str(getattr(resolve_model(None).engine, "weights_name"))  # noqa: B009
    if not isinstance(options.engine, str):
        return options.engine.model_config.name
    if options.loaded_model is not None:
        return resolve_model(None).name  # contains a checksum of the weights
    return options.configured_model


def _cache_load_errors(resolve_model: ModelResolver) -> ModelResolver:
    """Wrap `resolve_model` so that a model that fails to load is not loaded again for every line."""

    @lru_cache(256)
    def get_model_or_error(model_name: str | None) -> "Model | SurecallError":
        try:
            return resolve_model(model_name)
        except SurecallError as error:
            return error

    def resolve_cached_model(model_name: str | None) -> "Model":
        outcome = get_model_or_error(model_name)
        if isinstance(outcome, SurecallError):
            # Raise a copy, because the traceback of a cached exception would grow with each raise.
            raise type(outcome)(outcome.message, param=outcome.param, code=outcome.code)
        return outcome

    return resolve_cached_model


def _update_summary(summary: BatchSummary, result: LineResult, elapsed_seconds: float) -> BatchSummary:
    summary = replace(
        summary,
        prompt_tokens=summary.prompt_tokens + result.usage.prompt_tokens,
        cached_tokens=summary.cached_tokens + result.usage.cached_tokens,
        completion_tokens=summary.completion_tokens + result.usage.completion_tokens,
        repairs=summary.repairs + result.usage.repairs,
        seconds=elapsed_seconds,
    )
    if result.error is None:
        if result.body and is_truncated(json.loads(result.body)):
            return replace(summary, cut_off=summary.cut_off + 1)
        return replace(summary, answered=summary.answered + 1)
    if result.status == Busy.status or result.status >= 500:
        summary = replace(summary, engine_failures=summary.engine_failures + 1)
    first_failure = summary.first_failure or result.error.message
    return replace(summary, failed=summary.failed + 1, first_failure=first_failure)
