"""Wall time of a new process, with the model's files already on disk.

    python -m benchmarks.cold_start
    python -m benchmarks.cold_start --commands call --baseline OTHER_VENV/bin/python --repeats 3

With `--baseline`, each command alternates between this interpreter and the given one, which has another
version of surecall installed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import SMOLLM2

CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER_TOOL = {"name": "get_weather", "description": "Current weather in a city.", "parameters": CITY_SCHEMA}


def build_commands(tools_path):
    """Map each command's name to its arguments and to text that its output must contain."""
    call_arguments = ["call", "What is the weather in Oslo?", "--tools", tools_path, "--model", SMOLLM2]
    return {
        "help": (["--help"], "serve"),
        "check": (["check", SMOLLM2, "--tools", tools_path], "get_weather"),
        "call": (call_arguments, '"city"'),
        "call-int8": ([*call_arguments, "--quantize", "int8"], '"city"'),
    }


def time_command(interpreter, arguments, expected_text):
    start_time = time.perf_counter()
    output = subprocess.check_output([interpreter, "-m", "surecall", *arguments], text=True)
    seconds = time.perf_counter() - start_time
    assert expected_text in output, output
    return seconds


def main():
    with tempfile.TemporaryDirectory() as directory:
        tools_path = Path(directory) / "tools.json"
        tools_path.write_text(json.dumps(WEATHER_TOOL))
        commands = build_commands(tools_path)
        parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
        parser.add_argument("--commands", nargs="+", choices=commands, default=list(commands))
        parser.add_argument("--baseline", help="another Python interpreter to time")
        parser.add_argument("--repeats", type=int, default=1)
        arguments = parser.parse_args()
        interpreters = [sys.executable, *filter(None, [arguments.baseline])]
        for name in arguments.commands:
            trials = []
            for _ in range(arguments.repeats):
                trials.append([time_command(interpreter, *commands[name]) for interpreter in interpreters])
                print(
                    f"{name:10}", " against ".join(f"{seconds:.1f} s" for seconds in trials[-1]), flush=True
                )
            if arguments.baseline:
                ratio = statistics.median(seconds / baseline_seconds for seconds, baseline_seconds in trials)
                print(f"{name:10} {ratio:.0%} of the baseline's time")


if __name__ == "__main__":
    main()
