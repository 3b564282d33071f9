"""`tune_profile`: runs the cases once, fits a profile to the outputs, and writes it."""

from collections.abc import Callable, Iterable, Mapping
from copy import copy
from pathlib import Path
from typing import Any

from ..client import OpenAI
from ..engines.options import Options
from ..errors import InvalidRequest
from ..evals import Case, read_cases
from ..evals.results import compute_digest
from ..generation.decision.profile import load_profile
from ..generation.model import Model
from ..output_lock import lock_output_file
from .examples import Example, generate_example
from .output_cache import CachingEngine
from .validation import FOLD_COUNT, TuningResult, select_best_profile

MIN_CASE_COUNT = 4 * FOLD_COUNT
_DEFAULT_SETTINGS = {"temperature": 0, "max_tokens": 1024}


def tune_profile(
    cases: str | Path | Iterable[Case],
    client: OpenAI,
    output_path: str | Path,
    *,
    settings: Mapping[str, Any] | None = None,
    cache_directory: str | Path | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> TuningResult:
    """Fit the profile of `client`'s model to `cases`, and write it to `output_path`.

    `settings` are additional request fields. The model's outputs are stored in `cache_directory`, by default
    `<output_path stem>-cache`, so a repeated call resumes. `on_progress` receives the number of finished
    cases, and the total.
    """
    if not isinstance(client, OpenAI):
        raise InvalidRequest("client must be a surecall.OpenAI, because tuning reads the model's logprobs.")
    tool_cases = _select_tool_cases(read_cases(cases) if isinstance(cases, str | Path) else cases)
    output_path = Path(output_path).expanduser()
    _validate_output_path(output_path)
    cache_directory = Path(cache_directory or output_path.with_name(f"{output_path.stem}-cache"))

    with lock_output_file(output_path):
        model = cache_outputs(
            client.model_registry.get_model(), client.model_registry.options, cache_directory
        )
        examples = []
        for case in tool_cases:
            examples.append(_run_case(case, model, _DEFAULT_SETTINGS | dict(settings or {})))
            if on_progress:
                on_progress(len(examples), len(tool_cases))
        identity = {"model": model.name, "weights_digest": model.config.weights_digest}
        result = select_best_profile(examples, model.profile.model_copy(update=identity))
        result.profile.save_file(output_path)
    return result


def _select_tool_cases(cases: Iterable[Case]) -> list[Case]:
    tool_cases = [case for case in cases if case.tools]
    if len(tool_cases) < MIN_CASE_COUNT:
        raise InvalidRequest(
            f"Tuning needs at least {MIN_CASE_COUNT} cases with tools, and there are {len(tool_cases)}."
        )
    return tool_cases


def _validate_output_path(path: Path) -> None:
    """Refuse to overwrite anything but a profile, such as the case file."""
    if path.exists():
        try:
            load_profile(path)
        except InvalidRequest:
            raise InvalidRequest(f"{path} exists and is not a profile. Choose another output file.") from None
    path.parent.mkdir(parents=True, exist_ok=True)


def cache_outputs(model: Model, options: Options, cache_directory: Path) -> Model:
    """Return a copy of `model`, which was loaded with `options`, that stores its outputs."""
    engine_name = options.engine if isinstance(options.engine, str) else type(options.engine).__name__
    digest = compute_digest(
        model.name, repr(model.config.weights_digest), engine_name, options.quantize, options.dtype
    )
    cache_directory.mkdir(parents=True, exist_ok=True)
    cached_model = copy(model)
    cached_model.engine = CachingEngine(model.engine, cache_directory / f"{digest[:16]}.jsonl")
    return cached_model


def _run_case(case: Case, model: Model, settings: Mapping[str, Any]) -> Example:
    try:
        return generate_example(case, model, settings)
    except InvalidRequest as error:
        raise InvalidRequest(f"The case {case.id!r} cannot run: {error.message}") from None
