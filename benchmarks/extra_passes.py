"""Measures four ways to spend more forward passes on a request, with the policy off. None is in the product.

Each row counts the cases that the method fixes and breaks, against the plain reply.
"""

import argparse
import json
import math
from collections import Counter
from contextlib import closing
from dataclasses import replace
from threading import Event

from benchmarks.peers import parse_json_calls
from benchmarks.workloads import ACCURACY_SETTINGS, MAX_CASE_CHARACTERS, OUTPUT_CACHE_DIRECTORY, select_cases
from surecall import OpenAI
from surecall.engines.base import DraftHints, EngineRequest, SamplingParams
from surecall.evals import score
from surecall.generation.attempt import Attempt
from surecall.generation.decision.argument_text import remove_arguments
from surecall.generation.preprocessing import prepare_request
from surecall.protocols.chat_request import ChatRequest
from surecall.stemming import extract_stems
from surecall.tuning.examples import generate_example
from surecall.tuning.runner import cache_outputs

REASONING_TOKENS = 32
REASONING_INSTRUCTION = (
    "First say in one sentence which function fits this request, if any, and with which values."
)
REASONING_PREFIX = "Function:"
MAX_UNCERTAIN_PROBABILITY = 0.75
MIN_RUNNER_UP_PROBABILITY = 0.1
MIN_OPENING_PROBABILITY = 0.05


class Experiment:
    def __init__(self, model):
        self.model = model
        self.example_pool = select_cases(400, MAX_CASE_CHARACTERS, is_held_out=False)

    def generate_calls(self, case):
        example = generate_example(case, self.model, ACCURACY_SETTINGS)
        calls = [
            remove_arguments(
                features.call, [key for key, item in features.arguments.items() if item.is_added]
            )
            for features in example.calls
        ]
        return [(call.name, json.loads(call.arguments)) for call in calls]

    def iter_runner_up_calls(self, case):
        """Yield the calls that follow from the runner-up at each of the two least probable tokens."""
        request = Attempt(self._prepare_request(case), self.model, 0, Event())._build_engine_request(False)
        token_ids, logprobs = self._run_engine(request)
        hints = (self.model.tokenizer.decode(token_ids), case.messages[-1]["content"])
        for index in sorted(range(1, len(token_ids)), key=logprobs.__getitem__)[:2]:
            if math.exp(logprobs[index]) >= MAX_UNCERTAIN_PROBABILITY:
                continue
            prefix = [*request.prompt_token_ids, *token_ids[:index]]
            runner_up, (logprob,) = self._continue_tokens(prefix, 1, logit_bias=((token_ids[index], -100.0),))
            if math.exp(logprob) > MIN_RUNNER_UP_PROBABILITY:
                rest = []
                if runner_up[0] not in self.model.tokenizer.stop_token_ids:
                    rest, _ = self._continue_tokens(prefix + runner_up, len(token_ids) - index + 70, hints)
                yield parse_json_calls(self.model.tokenizer.decode(token_ids[:index] + runner_up + rest))

    def iter_forced_calls(self, case):
        """Yield the calls in place of a text answer, if the model gave them some probability."""
        prepared = self._prepare_request(case)
        prompt = self.model.renderer.render(prepared.prompt_input).token_ids
        marker_token_id = self.model.tokenizer.encode_output(self.model.syntax.calls_prefix)[0]
        _, (logprob,) = self._continue_tokens(prompt, 1, logit_bias=((marker_token_id, 100.0),))
        if math.exp(logprob) >= MIN_OPENING_PROBABILITY:
            yield self._force_calls(prepared, prompt)

    def generate_calls_after_reasoning(self, case):
        """Reason in text, then open the calls in the same turn."""
        *history, last = case.messages
        last = {**last, "content": f"{last['content']}\n\n{REASONING_INSTRUCTION}"}
        prepared = self._prepare_request(replace(case, messages=[*history, last]))

        def render_prompt(prefix):
            return self.model.renderer.render(
                replace(prepared.prompt_input, assistant_prefix=prefix)
            ).token_ids

        tokenizer, syntax = self.model.tokenizer, self.model.syntax
        token_ids, _ = self._continue_tokens(render_prompt(REASONING_PREFIX), REASONING_TOKENS)
        text = tokenizer.decode(
            token_id for token_id in token_ids if token_id not in tokenizer.stop_token_ids
        )
        prompt = render_prompt(f"{REASONING_PREFIX}{text.split(syntax.marker)[0].rstrip()}\n")
        return self._force_calls(prepared, prompt)

    def generate_calls_with_examples(self, case):
        """Put the two most similar other cases before the request, as earlier turns."""

        def compute_distance(other):
            first, second = (extract_stems(item.messages[-1]["content"]) for item in (case, other))
            return -len(first & second) / len(first | second | {""})

        candidates = [
            other
            for other in self.example_pool
            if other.id != case.id and len(other.messages[-1]["content"]) < 300
        ]
        turns = []
        for other in sorted(candidates, key=compute_distance)[:2]:
            turns += _format_example(other, len(turns) + 1)
        *history, last = case.messages
        return self.generate_calls(replace(case, messages=[*history, *turns, last]))

    def _force_calls(self, prepared, prompt):
        attempt = Attempt(prepared.with_constraints(must_call=True), self.model, 0, Event())
        token_ids, _ = self._run_engine(
            replace(attempt._build_engine_request(False), prompt_token_ids=prompt)
        )
        return parse_json_calls(self.model.tokenizer.decode(token_ids))

    def _prepare_request(self, case):
        request = ChatRequest(messages=case.messages, tools=case.tools, **ACCURACY_SETTINGS)
        return prepare_request(request.to_generation_request(), self.model)

    def _continue_tokens(self, token_ids, max_tokens, hints=(), logit_bias=()):
        params = SamplingParams(temperature=0, logit_bias=logit_bias)
        return self._run_engine(
            EngineRequest(tuple(token_ids), None, params, max_tokens, DraftHints(source_texts=hints))
        )

    def _run_engine(self, request):
        token_ids, logprobs = [], []
        with closing(self.model.engine.generate(request, Event())) as outputs:
            for output in outputs:
                token_ids += output.token_ids
                logprobs += output.token_logprobs
        return token_ids, logprobs


def _format_example(case, first_index):
    question = {"role": "user", "content": case.messages[-1]["content"]}
    calls = []
    for index, expected in enumerate(case.expected):
        arguments = {
            key: _pick_value(item.spec) for key, item in expected.arguments.items() if not item.optional
        }
        function = {"name": expected.name, "arguments": json.dumps(arguments)}
        calls.append({"id": f"c{first_index}{index}", "type": "function", "function": function})
    if not calls:
        return [question, {"role": "assistant", "content": "None of the functions fits this request."}]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
    return [
        question,
        {"role": "assistant", "tool_calls": calls},
        *results,
        {"role": "assistant", "content": "Done."},
    ]


def _pick_value(spec):
    """Return the first value that a matcher's `spec` accepts."""
    if isinstance(spec, dict):
        if spec.get("$one_of"):
            return _pick_value(spec["$one_of"][0])
        return {key: _pick_value(child) for key, child in spec.items()}
    return list(map(_pick_value, spec)) if isinstance(spec, list) else spec


def compare_methods(model, cases):
    experiment = Experiment(model)
    counts = {
        "runner-up token": Counter(),
        "forced call": Counter(),
        "reasoning": Counter(),
        "few-shot": Counter(),
    }
    for case in cases:
        calls = experiment.generate_calls(case)
        variants = [("few-shot", experiment.generate_calls_with_examples(case))]
        if calls and case.wants_call:  # These two change a call, and not the decision to make one.
            variants.append(("reasoning", experiment.generate_calls_after_reasoning(case)))
            variants += [("runner-up token", other) for other in experiment.iter_runner_up_calls(case)]
        elif not calls:
            variants += [("forced call", other) for other in experiment.iter_forced_calls(case)]
        for method, other_calls in variants:
            counts[method][score(case, other_calls).right - score(case, calls).right] += 1
    for method, changes in counts.items():
        print(f"{method}: {changes.total()} replies, {changes[1]} fixed, {changes[-1]} broken")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--quantize", choices=["int8"])
    args = parser.parse_args()
    registry = OpenAI(model=args.model, quantize=args.quantize).model_registry
    model = cache_outputs(registry.get_model(), registry.options, OUTPUT_CACHE_DIRECTORY)
    compare_methods(model, select_cases(args.count, MAX_CASE_CHARACTERS, is_held_out=False))


if __name__ == "__main__":
    main()
