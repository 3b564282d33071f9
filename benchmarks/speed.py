"""Times the public client beside its peers, on the same weights, interleaved in one run.

Before each request, a backend prefills the tools with another question. "Cached" is the request's own
time, and "new" adds that prefill. A backend with no prefix cache has one time for both.
"""

import argparse
import json
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from rich.console import Console
from rich.table import Table

from benchmarks.backends import BackendProcess, BackendSettings
from benchmarks.chart import render_chart
from benchmarks.peers import HAS_BF16
from benchmarks.workloads import SMOLLM2, build_workloads, make_function
from surecall.evals import score

BFCL_WORKLOADS = ["one-call", "parallel"]
ALL_WORKLOADS = list(build_workloads(0))
# The backends do not all fit in memory, so they run in groups. Ratios are to the first of a group.
GROUPS = {
    "16": (["surecall", "llama.cpp-16", "llama.cpp-16-ngram"], ALL_WORKLOADS),
    "8": (["surecall-int8", "llama.cpp-q8_0", "llama.cpp-q8_0-ngram"], ALL_WORKLOADS),
    "4": (
        ["surecall-q4_0", "surecall-q4_0-int4", "llama.cpp-q4_0", "llama.cpp-q4_0-ngram"],
        [*BFCL_WORKLOADS, "plain"],
    ),
    "4k": (["surecall-Q4_K_M", "surecall-Q4_K_M-int4", "llama.cpp-Q4_K_M"], [*BFCL_WORKLOADS, "plain"]),
    "policy": (["surecall-off", "surecall"], BFCL_WORKLOADS),
    "draft": (["surecall-draft", "surecall", "llama.cpp-16", "llama.cpp-16-draft"], ["plain"]),
    "generate": (["surecall", "generate-16" if HAS_BF16 else "generate"], BFCL_WORKLOADS),
    "vllm": (["surecall", "vllm", "vllm-ngram"], BFCL_WORKLOADS),
}
BACKEND_NAMES = list(dict.fromkeys(name for names, _ in GROUPS.values() for name in names))
CHARTED_GROUPS = ("16", "8")
PREFILL_MESSAGES = [{"role": "user", "content": "Hi"}]
WARMUP_MESSAGES = [{"role": "user", "content": "Wait for 5 seconds."}]
WARMUP_TOOLS = [{"type": "function", "function": make_function("wait", "Wait a while.", seconds="integer")}]
SUMMED_KEYS = ("cached", "new", "completion_tokens", "forward_passes", "correct")


def measure_batch(backend, batch, previous_tools):
    """Send the requests of `batch` concurrently. Yield a row for each, with an equal share of the time."""
    prefill_requests = []
    for case in (request.case for request in batch):
        if backend.has_prefix_cache and case.tools and case.tools != previous_tools:
            system_messages = [message for message in case.messages[:1] if message["role"] == "system"]
            prefill_requests.append((system_messages + PREFILL_MESSAGES, case.tools, None, 1))
    prefill_seconds, _ = backend.time_requests(prefill_requests)
    seconds, replies = backend.time_requests(
        [
            (request.case.messages, request.case.tools, request.answer_schema, request.max_tokens)
            for request in batch
        ]
    )
    for request, reply in zip(batch, replies, strict=True):
        yield {
            "workload": request.workload,
            "case": request.case.id,
            "backend": backend.name,
            "cached": seconds / len(batch),
            "new": (seconds + prefill_seconds) / len(batch),
            "peak_gb": backend.get_peak_memory_gb(),
            "load_seconds": backend.load_seconds,
            "correct": score(request.case, reply["calls"], reply["text"]).right,
            **reply,
        }


def run_group(backend_names, requests, settings, output_file):
    with ExitStack() as stack:
        backends = []
        for name in backend_names:
            backend = stack.enter_context(closing(BackendProcess(name, settings)))
            backend.wait_until_ready((WARMUP_MESSAGES, WARMUP_TOOLS, None, 8))
            backends.append(backend)
        previous_tools = None
        for batch_index, start in enumerate(range(0, len(requests), settings.concurrency)):
            batch = requests[start : start + settings.concurrency]
            offset = batch_index % len(backends)  # rotate the order
            for backend in backends[offset:] + backends[:offset]:
                for row in measure_batch(backend, batch, previous_tools):
                    print(json.dumps(row, ensure_ascii=False), file=output_file, flush=True)
            previous_tools = batch[-1].case.tools
            print(f"{start + len(batch)} of {len(requests)} requests done", flush=True)


def sum_rows(rows):
    totals = {key: sum(row[key] or 0 for row in rows) for key in SUMMED_KEYS}
    return totals | {
        "count": len(rows),
        "peak_gb": max(row["peak_gb"] for row in rows),
        "load_seconds": rows[0]["load_seconds"],
    }


def aggregate_results(rows):
    """Return the totals by workload, then by backend."""
    grouped = defaultdict(lambda: defaultdict(list))
    for row in rows:
        grouped[row["workload"]][row["backend"]].append(row)
        if row["workload"].startswith("BFCL"):
            grouped["BFCL, all"][row["backend"]].append(row)
    return {
        workload: {name: sum_rows(backend_rows) for name, backend_rows in backends.items()}
        for workload, backends in grouped.items()
    }


def print_tables(results, baseline_name):
    for workload, backends in results.items():
        table = Table("Backend", "Cached, s", "New, s", "Ratio cached", "Ratio new", title=workload)
        for heading in ("Passes", "Tokens a pass", "Correct", "Peak GB", "Startup, s"):
            table.add_column(heading)
        baseline = backends[baseline_name]
        for name, totals in backends.items():
            seconds = [f"{totals[key]:.1f}" for key in ("cached", "new")]
            ratios = [f"{totals[key] / baseline[key]:.2f}x" for key in ("cached", "new")]
            pass_cells = ["", ""]
            if passes := totals["forward_passes"]:
                pass_cells = [str(passes), f"{totals['completion_tokens'] / passes:.2f}"]
            correct = f"{totals['correct']}/{totals['count']}"
            table.add_row(
                name,
                *seconds,
                *ratios,
                *pass_cells,
                correct,
                f"{totals['peak_gb']:.1f}",
                f"{totals['load_seconds']:.0f}",
            )
        Console(width=150).print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument(
        "--model", default=SMOLLM2, help="the draft, generate and vllm groups need the default"
    )
    parser.add_argument("--workloads", nargs="+", choices=ALL_WORKLOADS, help="overrides the group's")
    parser.add_argument("--backends", nargs="+", choices=BACKEND_NAMES, help="overrides the group's")
    parser.add_argument("--count", type=int, default=2, help="requests from each BFCL category")
    parser.add_argument("--concurrency", type=int, default=1, help="requests that are sent at once")
    parser.add_argument("--peer", type=Path, default=Path(".cache/llama.cpp"), help="see docs/speed.md")
    parser.add_argument("--chart", type=Path, help="the SVG file to write")
    parser.add_argument("--report-only", action="store_true", help="print the stored results of the last run")
    args = parser.parse_args()
    if unknown_groups := set(args.groups) - set(GROUPS):
        parser.error(f"unknown group: {', '.join(unknown_groups)}")
    settings = BackendSettings(args.model, args.peer.resolve(), args.concurrency)
    chart_data = {}
    for group in args.groups or GROUPS:
        backend_names, workload_names = GROUPS[group]
        backend_names = args.backends or backend_names
        results_path = Path(f".cache/speed-{args.model.rpartition('/')[2]}-{group}.jsonl")
        if not args.report_only:
            workloads = build_workloads(args.count)
            requests = [request for name in args.workloads or workload_names for request in workloads[name]]
            results_path.parent.mkdir(exist_ok=True)
            with results_path.open("w") as output_file:
                run_group(backend_names, requests, settings, output_file)
        results = aggregate_results(map(json.loads, results_path.read_text().splitlines()))
        print_tables(results, backend_names[0])
        if group in CHARTED_GROUPS:
            chart_data |= results.get("BFCL, all", {})
    if args.chart and chart_data:
        args.chart.write_text(render_chart(args.model.rpartition("/")[2], chart_data))


if __name__ == "__main__":
    main()
