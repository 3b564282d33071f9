"""The time of a call of about 40 tokens on a GPU, through the public client and through `generate()`.

    python -m benchmarks.gpu [BFCL_DIRECTORY]

The model has Qwen3-8B's shape and RANDOM weights, written to a temporary directory (16 GB). After each
forward pass the logit of the next token of BFCL's expected call is raised, so drafts are accepted as they
would be by a model that answers correctly.
The tools are in the prefix cache and the question is new.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from surecall import OpenAI
from surecall.engines.local.cuda_graph_runner import CudaGraphRunner
from surecall.engines.local.engine import LocalEngine
from surecall.evals.dataset import read_cases
from tests import tiny_models

CATEGORIES = ("simple_python", "multiple", "live_simple")
CALL_TOKEN_COUNTS = range(37, 46)
EXPECTED_LOGIT = 30.0
QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}


def select_first_answers(value):
    if isinstance(value, dict):
        return {
            key: select_first_answers(options[0])
            for key, options in value.items()
            if options and options[0] != ""
        }
    return [*map(select_first_answers, value)] if isinstance(value, list) else value


def load_expected_calls(bfcl_directory, category):
    file_name = f"BFCL_v4_{category}.json"
    answers = (bfcl_directory / "possible_answer" / file_name).read_text(encoding="utf-8").splitlines()
    calls = [
        [
            {"name": name, "arguments": select_first_answers(options)}
            for call in calls
            for name, options in call.items()
        ]
        for calls in (json.loads(answer)["ground_truth"] for answer in answers)
    ]
    return [*zip(read_cases(bfcl_directory / file_name), calls, strict=True)]


def iter_token_traces(bfcl_directory, tokenizer):
    """Yield each held-out case whose call has about 40 tokens, with those token ids."""
    for category in CATEGORIES:
        for case, (call,) in load_expected_calls(bfcl_directory, category)[1::2]:
            text = f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call><|im_end|>"
            if len(tokens := tokenizer.encode(text)) in CALL_TOKEN_COUNTS:
                yield case, tokens


def find_expected_logits(sequence_input, prompt_length, tokens):
    """Return (row, next token id) for each row of logits whose input tokens follow `tokens`."""
    output_indices = [position - prompt_length for position in sequence_input.compute_positions()]
    correct_indices = set(range(sequence_input.num_known_tokens))
    for index, parent in enumerate(sequence_input.draft_parents, sequence_input.num_known_tokens):
        expected_token = tokens[output_indices[index] :][:1]
        if parent in correct_indices and [sequence_input.token_ids[index]] == expected_token:
            correct_indices.add(index)
    return [
        (row, tokens[output_indices[index] + 1])
        for row, index in enumerate(sequence_input.logits_indices)
        if index in correct_indices and output_indices[index] + 1 < len(tokens)
    ]


def time_client(client, case, tokens):
    def create_completion(messages, **limits):
        return client.chat.completions.create(
            model="gpt-4o", messages=messages, tools=case.tools, temperature=0, **limits
        )

    prompt_lengths = []

    def record_prompt_length(engine, request, cancel_event, generate=LocalEngine.generate):
        prompt_lengths.append(len(request.prompt_token_ids))
        return generate(engine, request, cancel_event)

    def boost_expected_tokens(runner, inputs, is_aborted=None, forward=CudaGraphRunner.forward):
        cells = find_expected_logits(inputs[0], prompt_lengths[-1], tokens)
        rows, token_ids = torch.tensor(cells, device="cuda").view(-1, 2).T
        logits = forward(runner, inputs, is_aborted)
        return logits.index_put_((rows, token_ids), expected_logit) if cells else logits

    expected_logit = torch.tensor(EXPECTED_LOGIT, dtype=torch.bfloat16, device="cuda")
    create_completion([*case.messages[:-1], {"role": "user", "content": "Hello"}], max_tokens=1)
    with (
        mock.patch.object(LocalEngine, "generate", record_prompt_length),
        mock.patch.object(CudaGraphRunner, "forward", boost_expected_tokens),
    ):
        start_time = time.perf_counter()
        reply = create_completion(case.messages)
        seconds = time.perf_counter() - start_time
    assert reply.choices[0].message.tool_calls
    assert reply.usage.completion_tokens == len(tokens)
    return seconds, reply.surecall["forward_passes"]


def time_generate(model, tokenizer, case, tokens):
    inputs = tokenizer.apply_chat_template(
        case.messages, tools=case.tools, add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    start_time = time.perf_counter()
    model.generate(**inputs, min_new_tokens=len(tokens), max_new_tokens=len(tokens), do_sample=False).cpu()
    return time.perf_counter() - start_time, len(tokens)


def print_summary(label, results):
    times = sorted(seconds * 1000 for seconds, _ in results)
    passes = statistics.mean(passes for _, passes in results)
    print(
        f"{label:20} median {statistics.median(times):5.0f} ms, p90 {times[len(times) * 9 // 10]:5.0f}, "
        f"slowest {times[-1]:5.0f}; {passes:4.1f} passes; {len(times)} calls"
    )


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU with 60 GB of memory.")
    tokenizer = tiny_models.load_tokenizer("qwen3_instruct_2507")
    cases = [
        *iter_token_traces(
            Path(sys.argv[1]) if sys.argv[1:] else tiny_models.SHARED_DATA_DIRECTORY / "bfcl", tokenizer
        )
    ]
    with torch.device("cuda"):
        config = Qwen3Config(**QWEN3_8B, eos_token_id=tokenizer.eos_token_id)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    mean_length = statistics.mean(len(tokens) for _, tokens in cases)
    print(
        f"{torch.cuda.get_device_name()}, Qwen3-8B's shape, random weights, {mean_length:.0f} tokens replayed"
    )
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        for label, speculate, sample in (
            ("surecall", True, cases),
            ("surecall, no drafts", False, cases[::4]),
        ):
            client = OpenAI(model=directory, speculate=speculate)
            print_summary(label, [time_client(client, *case) for case in sample])
    print_summary("generate()", [time_generate(model, tokenizer, *case) for case in cases[:6]][1:])


if __name__ == "__main__":
    main()
