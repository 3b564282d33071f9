"""Options and process lifetime of the in-process vLLM engine. `test_contract.py` covers generation."""

import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import closing

import peft
import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from surecall.engines.base import EngineRequest, SamplingParams
from surecall.engines.options import Options
from surecall.engines.vllm import in_process
from surecall.errors import EngineError, InvalidRequest
from tests.engines.sources.tiny_adapters import train_model
from tests.engines.vllm.real_server import IN_PROCESS_OPTIONS, VLLM_ENVIRONMENT, kill_processes, requires_vllm
from tests.tiny_models import SMOLLM2_MODEL_ID, build_tiny_model, load_tokenizer

UNGUARDED_SCRIPT = """
import json, sys
from surecall import OpenAI

tool = {"type": "function", "function": {"name": "ring"}}
reply = OpenAI(**json.loads(sys.argv[1])).chat.completions.create(
    model="gpt-4o", messages=[{"role": "user", "content": "Ring."}], tools=[tool],
    tool_choice="required", parallel_tool_calls=False, reasoning_effort="none",
)
print(reply.choices[0].message.tool_calls[0].function.name, flush=True)
input()
"""


def test_missing_vllm_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(in_process, "find_spec", lambda name: None)
    with pytest.raises(EngineError, match="`vllm` extra"):
        in_process.InProcessVllmEngine("any", Options(engine="vllm"))


@pytest.mark.parametrize("option", [{"device": "cuda:1"}, {"quantize": "int8"}])
def test_unsupported_option_is_rejected(option):
    with pytest.raises(InvalidRequest, match=next(iter(option))):
        in_process.InProcessVllmEngine("any", Options(engine="vllm", **option))


@requires_vllm
def test_unknown_engine_option_error_names_the_key():
    with pytest.raises(InvalidRequest, match="tensor_paralel_size"):
        in_process.InProcessVllmEngine(
            "any", Options(engine="vllm", engine_options={"tensor_paralel_size": 2})
        )


@requires_vllm
def test_script_needs_no_main_guard_and_leaves_no_process_when_killed(tmp_path):
    """Use Qwen's tokenizer, in which the tool call markers are single tokens."""
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    model_directory = shutil.copytree(build_tiny_model("qwen3"), tmp_path / "model")
    # vLLM has no attention kernel for a smaller head_dim.
    config = AutoConfig.from_pretrained(model_directory, head_dim=64)
    AutoModelForCausalLM.from_config(config).save_pretrained(model_directory)
    options = IN_PROCESS_OPTIONS | {"model": str(model_directory)}
    command = [sys.executable, tmp_path / "script.py", json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen(command, env=VLLM_ENVIRONMENT | os.environ, **pipes) as script:
        first_line = script.stdout.readline()
        children = script.children(recursive=True)
        script.kill()
        _, surviving_children = psutil.wait_procs(children, timeout=10)
        surviving_children = [child for child in surviving_children if child.status() != psutil.STATUS_ZOMBIE]
        kill_processes(surviving_children)
    assert first_line == b"ring\n"
    assert children
    assert not surviving_children


@requires_vllm
def test_an_adapter_gives_the_greedy_output_of_its_peft_model(tmp_path, monkeypatch):
    for variable, value in VLLM_ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    tokenizer = load_tokenizer()
    prompt_ids = tokenizer.encode("The capital of France is")
    expected_ids = tokenizer.encode(" surely Tuesday, dear")
    base_model = AutoModelForCausalLM.from_pretrained(SMOLLM2_MODEL_ID, dtype="float32")
    model = peft.get_peft_model(base_model, peft.LoraConfig(r=4, target_modules="all-linear"))
    train_model(model, prompt_ids + expected_ids, learning_rate=0.005, step_count=10)
    model.save_pretrained(tmp_path)
    output = model.generate(input_ids=torch.tensor([prompt_ids]), max_new_tokens=len(expected_ids))
    assert output[0].tolist() == prompt_ids + expected_ids

    with closing(in_process.InProcessVllmEngine(str(tmp_path), Options(**IN_PROCESS_OPTIONS))) as engine:
        request = EngineRequest(tuple(prompt_ids), None, SamplingParams(temperature=0), len(expected_ids))
        outputs = list(engine.generate(request, threading.Event()))
    assert [token_id for output in outputs for token_id in output.token_ids] == expected_ids
