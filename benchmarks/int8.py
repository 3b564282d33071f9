"""How often 16 bits and int8 pick float32's top token, and the memory that each takes.

    python -m benchmarks.int8 [MODEL]

Every precision prefills the same texts in its own process, and every position is compared: rendered BFCL
prompts with their expected calls, and a page of prose that the model has never seen.
"""

import json
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.gpu import load_expected_calls
from surecall import OpenAI
from surecall.engines.local.config import LocalEngineConfig, resolve_device_config
from surecall.engines.local.model_loader import create_meta_model, load_model_runner
from surecall.engines.local.model_runner import SequenceInput
from surecall.engines.model_config import load_model_config
from surecall.engines.options import Options
from surecall.engines.sources.resolver import resolve_source
from surecall.testing import ScriptedEngine
from tests.tiny_models import SHARED_DATA_DIRECTORY

PRECISIONS = {"float32": {"dtype": "float32"}, "16 bits": {}, "int8": {"quantize": "int8"}}
CHUNK_SIZE = 120
PROSE_PATH = Path(__file__).parents[1] / "docs" / "local-engine.md"


def build_token_sets(model_name):
    tokenizer = load_model_config(model_name, Options()).tokenizer
    engine = ScriptedEngine(lambda prompt: "No.", tokenizer=tokenizer.hf_tokenizer)
    requests = []
    for category in ("simple_python", "parallel", "live_simple"):
        case, calls = load_expected_calls(SHARED_DATA_DIRECTORY / "bfcl", category)[1]
        OpenAI(engine=engine).chat.completions.create(
            model="gpt-4o", messages=case.messages, tools=case.tools
        )
        requests.append(tokenizer.encode(f"{engine.prompts[-1]}<tool_call>{json.dumps(calls)}</tool_call>"))
    return {"requests": requests, "prose": [tokenizer.encode(PROSE_PATH.read_text(encoding="utf-8"))[:400]]}


@torch.inference_mode()
def measure_precision(model_name, precision, token_sets):
    options, start_time = Options(device="cpu", **precision), time.perf_counter()
    load_model_config(model_name, options)
    source = resolve_source(model_name, options)
    meta_model = create_meta_model(source, options)
    runner = load_model_runner(
        source,
        meta_model,
        options,
        resolve_device_config(model_name, meta_model, options, LocalEngineConfig()),
    )
    load_seconds = time.perf_counter() - start_time

    def compute_top_tokens(tokens):
        kv_cache = runner.create_kv_cache()
        top_token_ids = []
        for offset in range(0, len(tokens), CHUNK_SIZE):
            chunk = tokens[offset : offset + CHUNK_SIZE]
            logits = runner.forward([SequenceInput(kv_cache, chunk, [*range(len(chunk))])])
            top_token_ids += logits.argmax(1).tolist()
            kv_cache.commit_tokens(chunk)
        return top_token_ids

    top_tokens = {
        label: [top for tokens in values for top in compute_top_tokens(tokens)]
        for label, values in token_sets.items()
    }
    return top_tokens, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, load_seconds


def main():
    model_name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    token_sets, peak_gb, reference = build_token_sets(model_name), {}, None
    for label, precision in PRECISIONS.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            top_tokens, peak_gb[label], load_seconds = pool.submit(
                measure_precision, model_name, precision, token_sets
            ).result()
        reference = reference or top_tokens
        matches = {
            text_kind: torch.tensor(top_tokens[text_kind]) == torch.tensor(reference[text_kind])
            for text_kind in top_tokens
        }
        agreement = ", ".join(
            f"{text_kind} {values.float().mean():.1%} of {len(values)}"
            for text_kind, values in matches.items()
        )
        print(
            f"{label:8} peak {peak_gb[label]:.2f} GB, loaded in {load_seconds:.0f} s; "
            f"same top token: {agreement}"
        )
    print(f"int8 takes {peak_gb['int8'] / peak_gb['16 bits']:.0%} of the memory of 16 bits")


if __name__ == "__main__":
    main()
