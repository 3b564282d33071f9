"""Scores the decision policy on held-out cases, beside llama-server. Only the calls of a reply are scored.

The outputs of both are cached, so a larger `--count` or another profile runs only what is new.
"""

import argparse
from pathlib import Path

from benchmarks.backends import BackendSettings
from benchmarks.peer_replies import collect_peer_calls
from benchmarks.peers import get_gguf_path
from benchmarks.workloads import ACCURACY_SETTINGS, MAX_CASE_CHARACTERS, OUTPUT_CACHE_DIRECTORY, select_cases
from surecall import OpenAI
from surecall.evals import read_cases, score
from surecall.evals.calibration import compute_auroc, compute_calibration_error
from surecall.evals.statistics import estimate_paired_difference
from surecall.generation.decision.profile import Thresholds, load_default_profile
from surecall.tuning.examples import generate_example
from surecall.tuning.fitting import apply_profile
from surecall.tuning.runner import cache_outputs


def print_accuracy(label, cases, results, baseline_results):
    cells = [label]
    for wants_call in (True, False):
        group = [result for case, result in zip(cases, results, strict=True) if case.wants_call == wants_call]
        cells.append(f"{sum(group)} of {len(group)}")
    pairs = list(zip(baseline_results, results, strict=True))
    fixed_count, broken_count = pairs.count((False, True)), pairs.count((True, False))
    change = estimate_paired_difference(fixed_count, broken_count, len(pairs))
    cells += [str(results.count(False)), f"+{fixed_count} -{broken_count}"]
    print(" | ".join([*cells, f"{change.value:+.1%} ({change.low:+.1%} to {change.high:+.1%})"]))


def print_calibration(label, outcomes):
    """A reply's confidence is that of its least confident call."""
    calls = [pair for outcome in outcomes for pair in zip(outcome.confidences, outcome.labels, strict=True)]
    replies = [(min(outcome.confidences), outcome.is_correct) for outcome in outcomes if outcome.confidences]
    for unit, pairs in (("calls", calls), ("replies", replies)):
        auroc, error = compute_auroc(pairs) or 0, compute_calibration_error(pairs) or 0
        print(f"{label}, {len(pairs)} {unit}: AUROC {auroc:.3f}, calibration error {error:.3f}")


def print_report(examples, profile, peer_calls=None):
    cases = [example.case for example in examples]
    profiles = {
        "policy off": profile.model_copy(update={"thresholds": Thresholds()}),
        "default profile": load_default_profile(),
        "model's profile": profile,
    }
    outcomes = {
        label: [apply_profile(example, item) for example in examples] for label, item in profiles.items()
    }
    results = {label: [outcome.is_correct for outcome in items] for label, items in outcomes.items()}
    if peer_calls:
        peer_results = [score(case, calls).right for case, calls in zip(cases, peer_calls, strict=True)]
        results = {"llama-server": peer_results, **results}
    print(
        "Setup | Call expected | No call expected | Wrong | Against the first row | Change, with its interval"
    )
    for label, items in results.items():
        print_accuracy(label, cases, items, next(iter(results.values())))
    print_calibration("Policy off", outcomes["policy off"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cases", type=Path, help="a case file; by default the odd-indexed BFCL cases")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--peer", type=Path, help="llama.cpp's directory; see docs/speed.md")
    parser.add_argument(
        "--peer-precision", default="16", help="16, or the name of a GGUF file such as Q4_K_M"
    )
    parser.add_argument("--use-peer-file", action="store_true", help="run surecall on the peer's GGUF file")
    args = parser.parse_args()
    cases = (
        read_cases(args.cases)[: args.count] if args.cases else select_cases(args.count, MAX_CASE_CHARACTERS)
    )
    model_name = (
        get_gguf_path(args.peer, args.model, args.peer_precision) if args.use_peer_file else args.model
    )
    registry = OpenAI(model=model_name, quantize=args.quantize).model_registry
    model = cache_outputs(registry.get_model(), registry.options, OUTPUT_CACHE_DIRECTORY)
    examples = [generate_example(case, model, ACCURACY_SETTINGS) for case in cases]
    peer_calls = None
    if args.peer:
        path = OUTPUT_CACHE_DIRECTORY / f"peer-{Path(args.model).name}-{args.peer_precision}.jsonl"
        settings = BackendSettings(args.model, args.peer.resolve(), concurrency=4)
        peer_calls = collect_peer_calls(cases, settings, args.peer_precision, path)
    print_report(examples, model.profile, peer_calls)


if __name__ == "__main__":
    main()
