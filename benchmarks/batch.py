"""Time and memory of a batch on the scripted engine, at one size and at ten times that size.

    python -m benchmarks.batch [LINES]

Each size runs in a process of its own. Every line requests a call to one of 50 tools.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def build_input_line(index):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "maximum": 10 + index % 50}}}
    body = {
        "messages": [{"role": "user", "content": f"Ring for guest {index}."}],
        "tools": [{"type": "function", "function": {"name": "ring", "parameters": schema}}],
        "model": "gpt-4o",
    }
    return json.dumps({"custom_id": f"guest-{index}", "url": "/v1/chat/completions", "body": body}) + "\n"


def measure_batch(line_count):
    from surecall import run_batch
    from surecall.testing import ScriptedEngine, call

    engine = ScriptedEngine(lambda prompt: call("ring", {"n": 2}))
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "in.jsonl"), Path(directory, "out.jsonl")
        with input_path.open("w") as file:
            file.writelines(map(build_input_line, range(line_count)))
        start_time, cpu_seconds = time.perf_counter(), time.process_time()
        summary = run_batch(input_path, output_path, engine=engine)
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - cpu_seconds
        assert summary.answered == line_count, summary
        start_time = time.perf_counter()
        assert run_batch(input_path, output_path, engine=engine).resumed == line_count
        resume_seconds = time.perf_counter() - start_time
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )
    return seconds, cpu_seconds, peak_mib, resume_seconds


def main():
    base_line_count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    results = []
    for line_count in (base_line_count, 10 * base_line_count):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(measure_batch, line_count).result())
        row_format = (
            "{:>9,} lines: {:.1f} s ({:.1f} s of CPU), peak {:.0f} MiB; {:.1f} s to resume the finished batch"
        )
        print(row_format.format(line_count, *results[-1]), flush=True)
    ratios = (large / small for small, large in zip(*results, strict=True))
    print("Ten times the lines: {:.1f}x the time ({:.1f}x the CPU), {:.2f}x the memory".format(*ratios))


if __name__ == "__main__":
    main()
