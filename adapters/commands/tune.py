"""The `surecall tune` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..engines.options import Options
from .options import parse_json_object, with_model_options

if TYPE_CHECKING:
    from ..tuning import TuningResult

_CONCLUSIONS = {
    "policy": "Tuning helps on these cases.",
    "confidence": "No other decisions help on these cases, so only the confidence was fitted.",
    "nothing": "Nothing helps on these cases, so the profile keeps the default parameters.",
}


@with_model_options
def tune_command(
    cases: Annotated[list[Path], typer.Argument(help="Case files or directories, as for `surecall eval`.")],
    options: Options,
    output: Annotated[Path, typer.Option("--output", "-o", help="The profile to write.")] = Path(
        "profile.json"
    ),
    cache: Annotated[
        Path | None,
        typer.Option(help="The directory for the model's outputs. By default next to the profile."),
    ] = None,
    settings: Annotated[str, typer.Option(help="Additional request fields, as a JSON object.")] = "{}",
) -> None:
    """Fit the confidence and the decision policy to your own cases."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from ..client import OpenAI
    from ..evals import read_cases
    from ..tuning import tune_profile

    all_cases = [case for path in cases for case in read_cases(path)]
    request_settings = parse_json_object(settings, "--settings")
    client = OpenAI(**vars(options))
    console = Console(stderr=True, soft_wrap=True)
    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True
    ) as bar:
        task_id = bar.add_task("Running the cases", total=None)

        def show_progress(finished_count: int, total: int) -> None:
            bar.update(task_id, completed=finished_count, total=total)
            if not console.is_terminal and (finished_count % 10 == 0 or finished_count == total):
                console.print(f"{finished_count} of {total} cases")

        try:
            result = tune_profile(
                all_cases,
                client,
                output,
                settings=request_settings,
                cache_directory=cache,
                on_progress=show_progress,
            )
        except KeyboardInterrupt:
            console.print("Interrupted. Repeat the command to resume.")
            raise
    _print_result(result)
    print(f"Profile: {output}")


def _print_result(result: "TuningResult") -> None:
    print(f"{'':24}{'Accuracy':>10}{'AUROC':>8}{'Calibration error':>19}")
    for label, scores in (("Before", result.baseline), ("Tuned, cross-validated", result.tuned)):
        auroc, error = (
            "n/a" if value is None else f"{value:.3f}" for value in (scores.auroc, scores.calibration_error)
        )
        print(f"{label:24}{scores.accuracy.value:>10.1%}{auroc:>8}{error:>19}")
    gain = result.gain
    value, low, high = (f"{number * 100:+.1f}" for number in (gain.value, gain.low, gain.high))
    print(
        f"Gain: {value} points (95% interval {low} to {high}); "
        f"{len(result.fixed_ids)} of {gain.count} cases fixed, {len(result.broken_ids)} broken."
    )
    print(_CONCLUSIONS[result.changes])
