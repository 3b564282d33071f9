"""Produces the built-in profiles from the tuning cases: the even-indexed BFCL cases and everyday requests.

The default profile is fitted to the outputs of all models together. `tune_profile`, which is what
`surecall tune` runs, then fits each model's own. Outputs are cached, so a second run needs no inference.
"""

import argparse
from pathlib import Path

from benchmarks.workloads import ACCURACY_SETTINGS, MAX_CASE_CHARACTERS, OUTPUT_CACHE_DIRECTORY, select_cases
from surecall import OpenAI
from surecall.evals import read_cases
from surecall.generation.decision.profile import Profile, Thresholds
from surecall.tuning import tune_profile
from surecall.tuning.examples import generate_example
from surecall.tuning.fitting import THRESHOLD_GRID, apply_profile, fit_confidence, fit_decision_classifiers
from surecall.tuning.runner import cache_outputs

PROFILE_DIRECTORY = Path(__file__).parents[1] / "adapters/generation/decision/profiles"
# The precision and the number of BFCL cases.
TUNING_SETS = {
    "ibm-granite/granite-4.0-350m": (None, 260),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ("int8", 96),
}


def load_tuning_cases(bfcl_count):
    directory = Path(__file__).parent
    return [
        *read_cases(directory / "composed_values.jsonl"),
        *read_cases(directory / "everyday.jsonl"),
        *read_cases(directory / "conversations.jsonl"),
        *select_cases(bfcl_count, MAX_CASE_CHARACTERS, is_held_out=False),
    ]


def fit_default_profile(examples):
    """Only ask for missing values, at the highest threshold that withholds no correct reply in `examples`."""
    profile = Profile(format_version=1)
    profile = profile.model_copy(
        update={"classifiers": fit_decision_classifiers(examples, profile.classifiers)}
    )
    correct_examples = [example for example in examples if apply_profile(example, profile).is_correct]
    for min_provided in THRESHOLD_GRID:
        candidate = profile.model_copy(update={"thresholds": Thresholds(min_provided=min_provided)})
        if not all(apply_profile(example, candidate).is_correct for example in correct_examples):
            break
        profile = candidate
    return fit_confidence(examples, profile)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    default_path = PROFILE_DIRECTORY / "default.json"
    examples, clients = [], []
    for name, (quantize, bfcl_count) in TUNING_SETS.items():
        clients.append(OpenAI(model=name, quantize=quantize))  # keeps the weights loaded
        registry = clients[-1].model_registry
        model = cache_outputs(registry.get_model(), registry.options, OUTPUT_CACHE_DIRECTORY)
        examples += [
            generate_example(case, model, ACCURACY_SETTINGS) for case in load_tuning_cases(bfcl_count)
        ]
    fit_default_profile(examples).save_file(default_path)

    for name, (quantize, bfcl_count) in TUNING_SETS.items():
        result = tune_profile(
            load_tuning_cases(bfcl_count),
            OpenAI(model=name, quantize=quantize, profile=default_path),
            PROFILE_DIRECTORY / f"{Path(name).name.lower()}.json",
            settings=ACCURACY_SETTINGS,
            cache_directory=OUTPUT_CACHE_DIRECTORY,
        )
        print(name, result.changes, result.baseline, result.tuned, result.gain, sep="\n  ")


if __name__ == "__main__":
    main()
