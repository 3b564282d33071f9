"""The `surecall batch` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..engines.options import Options
from .options import with_model_options

if TYPE_CHECKING:
    from ..batch.runner import BatchSummary

# When stderr is not a terminal, progress is logged this many times instead of shown as a bar.
_PROGRESS_LOG_COUNT = 20
_MIN_LINES_PER_PROGRESS_LOG = 100


@with_model_options
def batch_command(
    input: Annotated[Path, typer.Argument(help="Requests in OpenAI's Batch format, one per line.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The JSONL file for the responses.")],
    options: Options,
    concurrency: Annotated[
        int | None, typer.Option(help="Concurrent requests. By default 256 on vLLM, else 1.")
    ] = None,
    wait: Annotated[float, typer.Option(help="Seconds to retry while the engine is busy or down.")] = 120,
) -> None:
    """Run a file of requests. Repeat the command to resume an interrupted run."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from ..batch.runner import run_batch

    console = Console(stderr=True)
    progress_bar = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        disable=not console.is_terminal,
    )
    task_id = progress_bar.add_task("Running", start=False)

    def show_progress(summary: "BatchSummary") -> None:
        log_interval = max(summary.total // _PROGRESS_LOG_COUNT, _MIN_LINES_PER_PROGRESS_LOG)
        if summary.done == summary.resumed:
            # Start on the first callback, because model loading shows its own progress bar before it.
            progress_bar.reset(task_id, total=summary.total, completed=summary.done)
            progress_bar.start()
        elif progress_bar.disable and summary.done % log_interval == 0:
            typer.echo(f"{summary.done:,} of {summary.total:,} lines", err=True)
        description = f"Running, {summary.failed:,} failed" if summary.failed else "Running"
        progress_bar.update(task_id, completed=summary.done, description=description)

    try:
        summary = run_batch(
            input, output, concurrency=concurrency, wait=wait, progress=show_progress, **vars(options)
        )
    finally:
        if not progress_bar.disable:
            progress_bar.stop()
    typer.echo(_format_summary(summary, output))
    if summary.engine_failures or summary.failed == summary.total:
        raise typer.Exit(1)


def _format_summary(summary: "BatchSummary", output_path: Path) -> str:
    lines = [
        f"{summary.answered:,} answered, {summary.failed:,} failed, {summary.resumed:,} resumed, "
        f"in {summary.seconds:,.1f} s. Results: {output_path}",
        f"Tokens: {summary.prompt_tokens:,} prompt ({summary.cached_tokens:,} cached), "
        f"{summary.completion_tokens:,} completion. Repairs: {summary.repairs:,}.",
    ]
    if summary.cut_off:
        lines.append(
            f"{summary.cut_off:,} cut off at the token limit. Raise the limit in those lines, "
            "and repeat the command to run them again."
        )
    if summary.failed:
        lines += [f"First failure. {summary.first_failure}", "Repeat the command to retry the failed lines."]
    return "\n".join(lines)
