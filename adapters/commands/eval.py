"""The `surecall eval` command."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..engines.options import Options
from ..errors import InvalidRequest
from .options import parse_json_object, with_model_options

if TYPE_CHECKING:
    import openai

    from ..evals import Run

_HTML_SUFFIXES = (".html", ".htm")
_THRESHOLD_TOLERANCE = 1e-12  # absorbs the rounding error of converting a percentage


@with_model_options
def eval_command(
    cases: Annotated[
        list[Path], typer.Argument(help="Case files or directories, or one results file to report on.")
    ],
    options: Options,
    url: Annotated[str | None, typer.Option(help="Evaluate this OpenAI-compatible server.")] = None,
    api_key: Annotated[
        str | None, typer.Option(help="The API key for --url.", envvar="SURECALL_EVAL_API_KEY")
    ] = None,
    out: Annotated[Path, typer.Option(help="The results file, or its directory.")] = Path("eval-results"),
    report: Annotated[
        Path | None, typer.Option(help="The HTML report. By default next to the results.")
    ] = None,
    compare: Annotated[Path | None, typer.Option(help="The results file of a run to compare with.")] = None,
    fail_under: Annotated[
        str | None,
        typer.Option(help="Exit with 1 if the accuracy is lower: 90% or 0.9.", metavar="ACCURACY"),
    ] = None,
    resume: Annotated[bool, typer.Option(help="Reuse stored replies of the same setup.")] = True,
    tag: Annotated[list[str] | None, typer.Option(help="Only cases with this tag.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only a fixed sample of this many cases.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Concurrent requests.")] = 1,
    temperature: Annotated[float | None, typer.Option(help="0 by default.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Per reply. 1024 by default.")] = None,
    settings: Annotated[str, typer.Option(help="Additional request fields, as a JSON object.")] = "{}",
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
) -> None:
    """Measure a model's tool-calling accuracy on your own cases or BFCL's."""
    from rich.console import Console

    from .. import evals
    from ..evals.results import is_results_file
    from ..evals.terminal import ProgressWatcher, escape_text, print_run

    stderr_console = Console(stderr=True, soft_wrap=True)
    threshold = None if fail_under is None else _parse_threshold(fail_under)
    if report and report.suffix.lower() not in _HTML_SUFFIXES:
        raise InvalidRequest(f"--report must name an .html file, not {report}.")
    if out.suffix.lower() in _HTML_SUFFIXES:
        raise InvalidRequest(f"--out is for the results. For the HTML report, use --report {out}.")
    baseline = evals.load_run(compare) if compare else None
    if len(cases) == 1 and is_results_file(cases[0]):
        if tag or limit:
            raise InvalidRequest("--tag and --limit select the cases to run, so they require a case file.")
        run = evals.load_run(cases[0])
    else:
        all_cases = [case for path in cases for case in evals.read_cases(path)]
        selected_cases = evals.select(all_cases, tag or (), limit)
        selected_ids = {case.id for case in selected_cases}
        if baseline and selected_ids.isdisjoint(result.id for result in baseline.results):
            raise InvalidRequest(f"{compare} contains none of these cases, so there is nothing to compare.")
        sampling_flags = {"temperature": temperature, "max_tokens": max_tokens}
        flag_settings = {key: value for key, value in sampling_flags.items() if value is not None}
        watcher = ProgressWatcher(stderr_console)
        try:
            run = evals.evaluate(
                selected_cases,
                _create_client(options, url, api_key),
                model=str(options.model) if url and options.model else None,
                settings=flag_settings | parse_json_object(settings, "--settings"),
                out=out,
                resume=resume,
                concurrency=concurrency,
                watcher=watcher,
            )
        except KeyboardInterrupt:
            stderr_console.print("Interrupted. Repeat the command to resume.")
            raise
        finally:
            watcher.close()

    assert run.path is not None
    report = report or run.path.with_suffix(".html")
    stderr_console.print(escape_text(f"Results: {run.path}"))
    evals.write_report(run, report, baseline=baseline)
    stderr_console.print(escape_text(f"Report: {report}"))
    if as_json:
        print(json.dumps(_build_json_summary(run, baseline), indent=2))
    else:
        print_run(Console(), run, baseline)
    if not run.finished:
        stderr_console.print("This run was interrupted before its last case.")
    if threshold is not None and (run.accuracy < threshold - _THRESHOLD_TOLERANCE or not run.finished):
        stderr_console.print(
            f"Failed: the accuracy is {run.accuracy:.2%}, "
            f"and --fail-under requires {threshold:.2%} on a complete run."
        )
        raise typer.Exit(1)


def _create_client(options: Options, url: str | None, api_key: str | None) -> "openai.OpenAI":
    from ..client import OpenAI
    from ..evals import connect

    option_values = vars(options)
    if url is None:
        return OpenAI(**option_values)
    for name, value in option_values.items():
        if name not in ("model", "engine_api_key") and value != getattr(Options(), name):
            raise InvalidRequest(f"--{name.replace('_', '-')} has no effect on the server behind --url.")
    return connect(url, api_key)


def _parse_threshold(text: str) -> float:
    """Parse an accuracy as a fraction. A number above 1 is a percentage, with or without "%"."""
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100:
        raise InvalidRequest(f"--fail-under must be an accuracy such as 90% or 0.9, not {text!r}.")
    is_percentage = "%" in text or number > 1
    return number / 100 if is_percentage else number


def _build_json_summary(run: "Run", baseline: "Run | None") -> dict[str, Any]:
    from ..evals import by_tag, compare, summarize, summarize_confidence

    summary: dict[str, Any] = {
        "model": run.setup.model,
        "results": str(run.path),
        "measures": {name: estimate.as_json() for name, estimate in summarize(run).items()},
        "tags": {tag: estimate.as_json() for tag, estimate in by_tag(run).items()},
        "misses": {result.id: result.cause for result in run.misses},
    }
    if confidence := summarize_confidence(run):
        summary["confidence"] = asdict(confidence)
    if baseline:
        comparison = compare(baseline, run)
        summary["comparison"] = {
            "change": comparison.change.as_json(),
            "p_value": comparison.p_value,
            "fixed": [result.id for result in comparison.fixed],
            "broken": [result.id for result in comparison.broken],
        }
    return summary
