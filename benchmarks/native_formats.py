"""Accuracy through surecall against the model's own chat template with no grammar, on held-out BFCL cases.

Both setups decode greedily on one loaded engine. Results are appended as they finish, so a larger `--count`
only adds cases. Delete the results file after a change to the library.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from threading import Event

from benchmarks.peers import parse_json_calls
from benchmarks.workloads import select_cases
from surecall import OpenAI
from surecall.engines.base import EngineRequest, SamplingParams
from surecall.evals import score
from surecall.evals.model_client import request_reply
from surecall.generation.draft_hints import build_draft_hints
from surecall.generation.preprocessing import prepare_request
from surecall.protocols.chat_request import ChatRequest

SETUPS = ("own template", "surecall")


class Comparison:
    def __init__(self, args):
        self.client = OpenAI(model=args.model, quantize=args.quantize, timeout=None)
        self.model = self.client.model_registry.get_model()
        self.max_tokens = args.max_tokens
        self.template_kwargs = {"enable_thinking": args.thinking}

    def run_case(self, case):
        output = self.generate_unconstrained(case)
        settings = {
            "model": self.model.name,
            "temperature": 0,
            "max_tokens": self.max_tokens,
            "chat_template_kwargs": self.template_kwargs,
        }
        reply = request_reply(self.client, case, settings)
        calls_by_setup = dict(zip(SETUPS, (parse_json_calls(output), reply.calls), strict=True))
        causes = {setup: score(case, calls).cause for setup, calls in calls_by_setup.items()}
        if reply.error:  # a failed request is not a correct refusal
            causes["surecall"] = "error"
        return {
            "case": case.id,
            "causes": causes,
            "calls": calls_by_setup,
            "output": output,
            "error": reply.error,
        }

    def generate_unconstrained(self, case):
        tokenizer = self.model.tokenizer
        prompt = tokenizer.hf_tokenizer.apply_chat_template(
            case.messages,
            tools=case.tools,
            tokenize=False,
            add_generation_prompt=True,
            **self.template_kwargs,
        )
        request = ChatRequest(messages=case.messages, tools=case.tools).to_generation_request()
        prepared = prepare_request(request, self.model)
        constraints = replace(prepared.constraints, thinking="optional")
        prompt_input = prepared.prompt_input
        # Drafts change only the speed.
        draft_hints = build_draft_hints(
            prompt_input.messages, prompt_input.tools, constraints, self.model.syntax
        )
        engine_request = EngineRequest(
            tuple(tokenizer.encode(prompt)), None, SamplingParams(temperature=0), self.max_tokens, draft_hints
        )
        with closing(self.model.engine.generate(engine_request, Event())) as outputs:
            return tokenizer.decode(token_id for output in outputs for token_id in output.token_ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--count", type=int, default=64, help="cases in all")
    parser.add_argument("--size", type=int, default=10**6, help="skips cases of more characters")
    parser.add_argument("--max-tokens", type=int, default=320)
    parser.add_argument("--thinking", action="store_true")
    parser.add_argument("--quantize", choices=["int8"])
    args = parser.parse_args()
    run_name = f"{Path(args.model).name}-{args.quantize or 16}-{args.max_tokens}{'-thinking' * args.thinking}"
    results_path = Path(f".cache/native-formats-{run_name}.jsonl")
    results_path.parent.mkdir(exist_ok=True)
    results_path.touch()
    rows = {row["case"]: row for row in map(json.loads, results_path.read_text().splitlines())}
    cases = select_cases(args.count, args.size)
    if pending_cases := [case for case in cases if case.id not in rows]:
        with ThreadPoolExecutor(4) as pool, results_path.open("a") as file:
            for row in pool.map(Comparison(args).run_case, pending_cases):
                rows[row["case"]] = row
                print(json.dumps(row), file=file, flush=True)
    for setup in SETUPS:
        print(f"{setup}: {sum(not rows[case.id]['causes'][setup] for case in cases)} of {len(cases)} correct")


if __name__ == "__main__":
    main()
