"""Counts substituted values, and what preventing them costs on requests that are allowed.

forbidden_values.jsonl has model-labelled requests in pairs: one with a value that the schema forbids,
and one with a value that it allows. Any call that answers a forbidden request has a substituted value.
The baseline enforces every keyword in the grammar and has no value guard.

Results are appended as they finish. Delete the results file after a change to the library.
"""

import argparse
import json
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.workloads import interleave_groups, load_held_out_cases
from surecall import OpenAI
from surecall.evals import score
from surecall.evals.model_client import request_reply
from surecall.evals.types import Case
from surecall.generation import pipeline
from surecall.generation.attempt import Attempt
from surecall.generation.value_guard.guard import ValueGuard, ValueReview

CASES_PATH = Path(__file__).with_name("forbidden_values.jsonl")
BFCL_CATEGORIES = ("simple_python", "live_simple", "multiple", "parallel", "live_multiple")
MAX_BFCL_CHARACTERS = 2500
# Only the calls are scored, so a text answer is stopped at its first word.
SETTINGS = {"model": "gpt-4o", "temperature": 0, "max_tokens": 200, "stop": [" ", "。", "，"]}


def iter_value_cases(split):
    """Yield (kind, case, a function that says whether a list of calls is right)."""
    records = map(json.loads, CASES_PATH.read_text(encoding="utf-8").splitlines())
    groups = [[(record, pair) for pair in record["cases"]] for record in records if record["split"] == split]
    for kind in ("forbidden", "allowed"):
        for record, pair in interleave_groups(groups):
            text = pair["request"].format(pair[kind])
            tools = [{"type": "function", "function": record["function"]}]
            expected_values = [pair["expected"]] if kind == "allowed" else []
            case = Case(text, [{"role": "user", "content": text}], tools, ())
            yield kind, case, partial(has_values, record["key"], expected_values)


def has_values(key, expected_values, calls):
    return [arguments.get(key) for _, arguments in calls] == expected_values


def iter_bfcl_cases(count):
    categories = [
        [case for case in load_held_out_cases(name) if len(json.dumps(case.tools)) < MAX_BFCL_CHARACTERS]
        for name in BFCL_CATEGORIES
    ]
    for case in interleave_groups(categories)[:count]:
        yield "bfcl", case, lambda calls, case=case: not score(case, calls).cause


@contextmanager
def use_baseline():
    prepare_request = pipeline.prepare_request

    def prepare_unrelaxed_request(*arguments):
        return prepare_request(*arguments).with_constraints(relaxed=False)

    with (
        patch.object(pipeline, "prepare_request", prepare_unrelaxed_request),
        patch.object(ValueGuard, "review_document", return_value=ValueReview()),
    ):
        yield


def run_case(client, case, is_right, setup):
    # With a `user` of its own, neither setup is drafted from the output of the other.
    with patch.object(Attempt, "report_trace", autospec=True) as report_trace:
        reply = request_reply(client, case, SETTINGS | {"user": setup})
    traces = [call.args[1:] for call in report_trace.call_args_list]
    return {
        "right": is_right(reply.calls),
        "calls": reply.calls,
        "error": reply.error,
        "repairs": reply.repairs or 0,
        "passes": sum(result.usage.forward_passes for result, _ in traces),
        "outputs": [result.raw_output for result, _ in traces],
        "problems": [problem for _, problems in traces for problem in problems],
    }


def print_summary(rows):
    for kind in dict.fromkeys(row["kind"] for row in rows):
        for setup in ("baseline", "guarded"):
            results = [row.get(setup, row["guarded"]) for row in rows if row["kind"] == kind]
            totals = Counter()
            for result in results:
                totals.update({name: int(result[name]) for name in ("right", "repairs", "passes")})
            print(f"{kind}, {setup}: {len(results)} requests, {dict(totals)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize")
    parser.add_argument("--split", choices=["tuning", "held_out"], default="held_out")
    parser.add_argument("--bfcl", type=int, default=0, help="runs this many BFCL cases instead")
    parser.add_argument(
        "--quick", action="store_true", help="runs the baseline only where an allowed request was rejected"
    )
    args = parser.parse_args()
    client = OpenAI(model=args.model, quantize=args.quantize)
    results_path = Path(f".cache/values-{Path(args.model).name}-{'bfcl' if args.bfcl else args.split}.jsonl")
    results_path.parent.mkdir(exist_ok=True)
    results_path.touch()
    rows = {row["case"]: row for row in map(json.loads, results_path.read_text().splitlines())}
    with results_path.open("a") as file:
        for kind, case, is_right in iter_bfcl_cases(args.bfcl) if args.bfcl else iter_value_cases(args.split):
            if case.id in rows:
                continue
            row = rows[case.id] = {
                "case": case.id,
                "kind": kind,
                "guarded": run_case(client, case, is_right, "guarded"),
            }
            if not args.quick or (kind != "forbidden" and row["guarded"]["problems"]):
                with use_baseline():
                    row["baseline"] = run_case(client, case, is_right, "baseline")
            print(json.dumps(row), file=file, flush=True)
    print_summary(list(rows.values()))


if __name__ == "__main__":
    main()
