"""The evaluation loop: resume stored results, request the remaining cases, score and store each reply."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import openai

from ..errors import EngineError, InvalidRequest
from ..output_lock import lock_output_file
from ..schema.validation import Schema, get_cached_schema
from .dataset import read_cases
from .fingerprint import resolve_setup
from .model_client import Reply, request_reply
from .results import Result, Run, Setup, append_result, compute_digest, load_run, move_to_backup, save_run
from .scoring import Cause, PredictedCall, Verdict, parse_json_object, score
from .types import Case, Extraction

DEFAULT_SETTINGS = {"temperature": 0.0, "max_tokens": 1024}
_RESERVED_REQUEST_FIELDS = ("model", "messages", "tools", "stream", "n")


class Watcher:
    """Progress callbacks of `evaluate`. Subclass it and override the methods."""

    def started(self, run: Run, total: int, moved_to: Path | None) -> None:
        """Handle the start of a run of `total` cases.

        `run` contains the resumed results. `moved_to` is the backup of a file that could not be resumed.
        """

    def scored(self, result: Result) -> None:
        """Handle the result of a new request. Resumed results are not reported here."""


def evaluate(
    cases: str | os.PathLike[str] | Iterable[Case],
    client: openai.OpenAI,
    *,
    model: str | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = True,
    concurrency: int = 1,
    watcher: Watcher | None = None,
) -> Run:
    """Send each case to `client` and score the replies.

    `settings` are additional request fields; a value of None removes a default. `out` is the .jsonl
    results file, or a directory in which to create it. Without `out`, nothing is stored or resumed.
    """
    if not isinstance(client, openai.OpenAI):
        raise InvalidRequest(f"client must be a surecall.OpenAI or an openai.OpenAI, not {client!r}.")
    case_list = read_cases(Path(cases)) if isinstance(cases, str | os.PathLike) else list(cases)
    settings = settings or {}
    _validate_inputs(case_list, settings, concurrency)
    settings = {key: value for key, value in {**DEFAULT_SETTINGS, **settings}.items() if value is not None}
    setup = resolve_setup(client, model, settings)
    results_path = _resolve_results_path(Path(out), setup, case_list) if out else None
    if results_path:
        results_path.parent.mkdir(parents=True, exist_ok=True)
    with lock_output_file(results_path) if results_path else nullcontext():
        run, backup_path = _start_run(setup, case_list, results_path, resume)
        watcher = watcher or Watcher()
        watcher.started(run, len(case_list), backup_path)

        results_by_id = {result.id: result for result in run.results}
        pending_cases = [case for case in case_list if case.id not in results_by_id]
        request_fields = {**settings, "model": setup.model}
        for case, reply in _request_replies(client, pending_cases, request_fields, concurrency):
            result = _build_result(case, reply)
            results_by_id[case.id] = result
            if results_path:
                append_result(result, results_path)
            watcher.scored(result)

        run = replace(run, results=tuple(results_by_id[case.id] for case in case_list), finished=True)
        if results_path:
            save_run(run, results_path)
    if all(result.reply.error for result in run.results):
        raise EngineError(f"Every request failed. The first error: {run.results[0].detail}")
    return run


def select(cases: Iterable[Case], tags: Sequence[str] = (), limit: int | None = None) -> list[Case]:
    """Return the cases that have all of `tags`.

    With `limit`, return a deterministic sample of them, which is a subset of every larger sample.
    """
    cases = list(cases)
    tagged_cases = [case for case in cases if set(tags) <= set(case.tags)]
    if not tagged_cases:
        known_tags = ", ".join(sorted({tag for case in cases for tag in case.tags})) or "none"
        raise InvalidRequest(f"No case is tagged {' and '.join(tags)}. The tags are: {known_tags}.")
    shuffled_ids = sorted((case.id for case in tagged_cases), key=compute_digest)
    sampled_ids = set(shuffled_ids[:limit])
    return [case for case in tagged_cases if case.id in sampled_ids]


def _validate_inputs(cases: list[Case], settings: Mapping[str, Any], concurrency: int) -> None:
    """Raise InvalidRequest before the first request for anything that would abort the run later."""
    if not cases:
        raise InvalidRequest("There are no cases to run.")
    if concurrency < 1:
        raise InvalidRequest(f"concurrency must be 1 or more, not {concurrency}.")
    for field_name in _RESERVED_REQUEST_FIELDS:
        if field_name in settings:
            raise InvalidRequest(f"{field_name!r} cannot be set in `settings`: the evaluation controls it.")
    case_id, occurrence_count = Counter(case.id for case in cases).most_common(1)[0]
    if occurrence_count > 1:
        raise InvalidRequest(f"{occurrence_count} cases have the id {case_id!r}. Each id must be unique.")
    for case in cases:
        try:
            _compile_schemas(case)
            if case.extraction:
                _compile_extraction_schema(case.extraction)
        except InvalidRequest as error:
            raise InvalidRequest(f"Case {case.id}: {error}") from None


def _resolve_results_path(output_path: Path, setup: Setup, cases: list[Case]) -> Path:
    """Return `output_path` if it names a file, else a file in it named after the cases and the setup."""
    if output_path.suffix and not output_path.is_dir():
        return output_path
    sources = "-".join(dict.fromkeys(case.source for case in cases))
    stem = re.sub(r"[^\w-]+", "-", f"{sources[:30]}-{Path(setup.model).name[:40]}").strip("-")
    return output_path / f"{stem}-{setup.fingerprint[:6]}.jsonl"


def _start_run(
    setup: Setup, cases: list[Case], results_path: Path | None, resume: bool
) -> tuple[Run, Path | None]:
    """Rescore the reusable replies of `results_path`, and rewrite the file as an unfinished run.

    Returns that run and, if the stored results could not be resumed, the path of their backup.
    """
    reusable_by_digest: defaultdict[str, list[Result]] = defaultdict(list)
    backup_path = None
    if results_path and results_path.exists() and results_path.stat().st_size > 0:
        stored_run = load_run(results_path)
        stored_results = (*stored_run.results, *stored_run.spare)
        if resume and _is_resumable(stored_run, setup):
            for result in stored_results:
                if not result.reply.error:
                    reusable_by_digest[result.asked].append(result)
        elif stored_results:
            backup_path = move_to_backup(results_path)

    resumed_results = []
    for case in cases:
        matching_results = reusable_by_digest[_compute_request_digest(case)]
        if matching_results:
            resumed_results.append(_build_result(case, matching_results.pop(0).reply))
    unused_results = tuple(result for results in reusable_by_digest.values() for result in results)
    run = Run(setup, tuple(resumed_results), finished=False, path=results_path, spare=unused_results)
    if results_path:
        save_run(run, results_path)
    return run, backup_path


def _is_resumable(stored_run: Run, setup: Setup) -> bool:
    if stored_run.setup.fingerprint != setup.fingerprint:
        return False
    # Weights that cannot be fingerprinted may have been replaced, so only an interrupted run resumes on them.
    return setup.verifiable or not stored_run.finished


def _request_replies(
    client: openai.OpenAI, cases: list[Case], request_fields: Mapping[str, Any], concurrency: int
) -> Iterator[tuple[Case, Reply]]:
    """Yield each case with its reply, in order of completion."""
    if concurrency == 1:
        # On the calling thread, Ctrl-C also interrupts the request in flight.
        for case in cases:
            yield case, request_reply(client, case, request_fields)
        return
    pool = ThreadPoolExecutor(concurrency)
    try:
        cases_by_future = {pool.submit(request_reply, client, case, request_fields): case for case in cases}
        for future in as_completed(cases_by_future):
            yield cases_by_future[future], future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _compute_request_digest(case: Case) -> str:
    extraction_schemas = [case.extraction.schema] if case.extraction else []
    return compute_digest(case.messages, case.tools, *extraction_schemas)


def _compile_schemas(case: Case) -> dict[str, Schema]:
    return {name: get_cached_schema(schema, f"the tool {name}") for name, schema in case.schemas.items()}


def _compile_extraction_schema(extraction: Extraction) -> Schema:
    return get_cached_schema(extraction.schema, "the expected object")


def _find_object_errors(extraction: Extraction, text: str) -> tuple[str, ...]:
    value = parse_json_object(text)
    issues = () if value is None else _compile_extraction_schema(extraction).find_issues(value)
    return (f"The object violates its schema: {'; '.join(map(str, issues))}.",) if issues else ()


def _find_validation_error(call: PredictedCall, schemas: Mapping[str, Schema]) -> str | None:
    name, arguments = call
    if name not in schemas:
        return f"{name} is not one of the tools."
    if not isinstance(arguments, dict):
        return f"The arguments of {name} are not a JSON object."
    issues = schemas[name].find_issues(arguments)
    return f"{name} violates its schema: {'; '.join(map(str, issues))}." if issues else None


def _build_result(case: Case, reply: Reply) -> Result:
    schemas = _compile_schemas(case)
    validation_errors = tuple(filter(None, (_find_validation_error(call, schemas) for call in reply.calls)))
    if case.extraction:
        validation_errors += _find_object_errors(case.extraction, reply.text)
    verdict = score(case, reply.calls, reply.text)
    if reply.error:
        verdict = Verdict(Cause.NO_REPLY, reply.error)
    elif reply.cut_off and not reply.calls and not reply.text.strip():
        verdict = Verdict(Cause.NO_REPLY, "The reply reached the token limit before any text or call.")
    elif validation_errors and verdict.right and not case.bfcl:  # BFCL's rules do not validate calls
        verdict = Verdict(
            Cause.INVALID_OBJECT if case.extraction else Cause.INVALID_CALL, validation_errors[0]
        )
    return Result(
        id=case.id,
        asked=_compute_request_digest(case),
        tags=case.tags,
        messages=case.messages,
        tools=tuple(schemas),
        wants_call=case.wants_call,
        expected=[call.to_dict() for call in case.expected],
        says=case.says,
        reply=reply,
        cause=verdict.cause,
        detail=verdict.detail,
        problems=validation_errors,
        expected_object=case.extraction.expected if case.extraction else None,
    )
