"""Compares our scorer with bfcl-eval's on correct and perturbed replies to BFCL's cases.

    pip download --no-deps bfcl-eval -d /tmp/bfcl
    python -m benchmarks.scorer_agreement /tmp/bfcl/bfcl_eval-*.whl ../shared/data/bfcl

The reference checker is imported straight from the wheel. Exits with 1 if any verdict differs.
"""

import argparse
import copy
import random
import sys
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

from surecall.evals.dataset import read_cases, read_records
from surecall.evals.scoring import score

UNRELATED_VALUES = [
    "",
    "x",
    "5",
    0,
    1,
    5,
    1.0,
    2.5,
    True,
    False,
    None,
    [],
    [1],
    [1.0],
    ["x"],
    [[]],
    {},
    {"x": 1},
    [{}],
]


def load_reference_checker(wheel):
    sys.path.insert(0, str(wheel))
    # The real table imports every vendor's SDK. The checker only asks it whether dots were renamed.
    table = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=table)
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    def check_calls(functions, calls, answer, category):
        reply = [{name: arguments} for name, arguments in calls]
        return ast_checker(functions, reply, answer, Language.PYTHON, category, "any")["valid"]

    return check_calls


def sample_answer(answer, rng):
    """Return one of the values that `answer` allows."""
    if isinstance(answer, dict):
        selected = {key: rng.choice(item) for key, item in answer.items() if item}
        return {key: sample_answer(item, rng) for key, item in selected.items() if item != ""}
    return [sample_answer(item, rng) for item in answer] if isinstance(answer, list) else answer


def perturb_value(value, rng):
    """Return a variant of `value`, which may or may not still be correct."""
    if rng.random() < 0.15 or value is None:
        return copy.deepcopy(rng.choice(UNRELATED_VALUES))
    if isinstance(value, bool):
        return rng.choice([not value, int(value), str(value)])
    if isinstance(value, int | float):
        return rng.choice([value + 1, -value, float(value), int(value), str(value), value + 1e-9, [value]])
    if isinstance(value, str):
        with_punctuation = value + rng.choice(" ,./-_*^'\"!\t")
        respellings = [value.upper(), value.title(), value.replace(" ", "_"), value.replace("'", '"')]
        return rng.choice([with_punctuation, *respellings, value[:-1], [value]])
    if isinstance(value, list):
        floats = [float(item) if type(item) is int else item for item in value]
        integers = [int(item) if type(item) is float else item for item in value]
        if not value or rng.random() < 0.4:
            return rng.choice([value[::-1], value[1:], value + value[:1], floats, integers])
        index = rng.randrange(len(value))
        return [*value[:index], perturb_value(value[index], rng), *value[index + 1 :]]
    key = rng.choice([*value, "stray"])
    rest = {other: item for other, item in value.items() if other != key}
    return rest if rng.random() < 0.2 else {**value, key: perturb_value(value.get(key), rng)}


def generate_reply(answer, functions, rng):
    calls = [(name, sample_answer(arguments, rng)) for item in answer for name, arguments in item.items()]
    rng.shuffle(calls)
    kind = rng.choice(["right", "right", *["value"] * 5, "declared", "tool", "drop", "repeat", "swap"])
    index, other = rng.randrange(len(calls)), rng.randrange(len(calls))
    name, arguments = calls[index]
    if kind == "value" and arguments:
        key = rng.choice(list(arguments))
        arguments[key] = perturb_value(arguments[key], rng)
    elif kind == "declared":
        declared = next(item for item in functions if item["name"] == name)["parameters"]["properties"]
        key = rng.choice([*declared, "stray"])
        if key in arguments:
            del arguments[key]
        else:
            arguments[key] = declared.get(key, {}).get("default", rng.choice(UNRELATED_VALUES))
    elif kind == "tool":
        calls[index] = (rng.choice([*(item["name"] for item in functions), name.upper()]), arguments)
    elif kind == "drop":
        del calls[index]
    elif kind == "repeat":
        calls.append(calls[index])
    elif kind == "swap":
        calls[index] = calls[other]
    return kind, calls


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--replies", type=int, default=200, help="for each case")
    arguments = parser.parse_args()
    check_calls, rng = load_reference_checker(arguments.wheel), random.Random(0)
    counts, mismatch_count = defaultdict(Counter), 0
    for answers_path in sorted((arguments.directory / "possible_answer").glob("*.json")):
        path = arguments.directory / answers_path.name
        functions = {record["id"]: record["function"] for _, record in read_records(path)}
        answers = {record["id"]: record["ground_truth"] for _, record in read_records(answers_path)}
        for case in read_cases(path):
            for _ in range(arguments.replies):
                kind, calls = generate_reply(answers[case.id], functions[case.id], rng)
                our_verdict = score(case, calls).right
                try:
                    reference_verdict = check_calls(functions[case.id], calls, answers[case.id], case.tags[0])
                except (TypeError, AttributeError, KeyError):
                    counts[kind]["reference crashed"] += 1
                    continue
                agreement = "both right" if our_verdict else "both wrong"
                counts[kind][agreement if our_verdict == reference_verdict else "differ"] += 1
                if our_verdict == reference_verdict:
                    continue
                mismatch_count += 1
                if mismatch_count <= 10:
                    print(f"{case.id}: ours {our_verdict}, theirs {reference_verdict}: {calls}")
    counts["all"] = sum(counts.values(), Counter())
    columns = ("both right", "both wrong", "differ", "reference crashed")
    print(f"{'reply':10}", *(f"{column:>18}" for column in columns))
    for kind, row in counts.items():
        print(f"{kind:10}", *(f"{row[column]:18}" for column in columns))
    sys.exit(1 if mismatch_count or not counts["all"] else 0)


if __name__ == "__main__":
    main()
