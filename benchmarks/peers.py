"""The peers of the speed benchmark: llama.cpp, vLLM, and transformers' `generate()` with outlines."""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import torch
from huggingface_hub import hf_hub_download
from jinja2 import Template
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import SMOLLM2
from tests.engines.vllm.real_server import VLLM_ENVIRONMENT

HAS_BF16 = torch.cpu._is_avx512_bf16_supported()
CONTEXT_LENGTH = 6144
MIN_SLOT_CONTEXT_LENGTH = 2048
DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class BenchmarkReply:
    calls: list
    text: str
    completion_tokens: int
    forward_passes: int | None = None


def parse_json_calls(output):
    """Return every JSON object in the answer that has a name and arguments, whatever surrounds it."""
    answer = output.rpartition("</think>")[2]
    calls = []
    position = answer.find("{")
    while position >= 0:
        end = position + 1
        with suppress(ValueError):
            value, value_end = json.JSONDecoder().raw_decode(answer, position)
            if {"name", "arguments"} <= value.keys():
                arguments = value["arguments"]
                calls.append(
                    (value["name"], json.loads(arguments) if isinstance(arguments, str) else arguments)
                )
                end = value_end
        position = answer.find("{", end)
    return calls


class ModelCardPrompt:
    """SmolLM2's tool prompt. It is on the model card, and not in the chat template."""

    def __init__(self):
        model_card = Path(hf_hub_download(SMOLLM2, "README.md")).read_text()
        source = re.search(r'system_prompt = Template\("""(.*?)"""\)', model_card, re.DOTALL)[1]
        self.system_template = Template(source)
        self.tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)

    def render(self, messages, tools):
        converted = []
        if tools:
            system_prompt = self.system_template.render(tools=json.dumps(tools))
            converted.append({"role": "system", "content": system_prompt})
        for message in messages:
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [{"name": item["name"], "arguments": json.loads(item["arguments"])} for item in functions]
            content = f"<tool_call>{json.dumps(calls)}</tool_call>" if calls else message["content"]
            converted.append({"role": message["role"].replace("tool", "user"), "content": content})
        return self.tokenizer.apply_chat_template(converted, tokenize=False, add_generation_prompt=True)


class GeneratePeer:
    """transformers' `generate()` on SmolLM2, constrained by outlines to text or valid calls."""

    has_prefix_cache = False

    def __init__(self, dtype):
        import outlines

        self.prompt = ModelCardPrompt()
        hf_model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)
        self.forward_passes = 0
        hf_model.register_forward_hook(self._count_forward_pass)
        self.model = outlines.from_transformers(hf_model, self.prompt.tokenizer)

    def _count_forward_pass(self, *_):
        self.forward_passes += 1

    def send_request(self, messages, tools, answer_schema, max_tokens):
        from outlines.types import CFG

        grammar = CFG(build_lark_grammar(tools, answer_schema)) if tools or answer_schema else None
        self.forward_passes = 0
        prompt = self.prompt.render(messages, tools)
        text = self.model(prompt, grammar, backend="llguidance", max_new_tokens=max_tokens, do_sample=False)
        return BenchmarkReply(parse_json_calls(text), text, self.forward_passes, self.forward_passes)


def build_lark_grammar(tools, answer_schema):
    def build_call_schema(function):
        properties = {"name": {"const": function["name"]}, "arguments": function["parameters"]}
        return {"type": "object", "properties": properties, "required": list(properties)}

    spacing = {"x-guidance": {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}}
    if answer_schema:
        return f"%llguidance {{}}\nstart: %json {json.dumps(answer_schema | spacing)}"
    calls = {"type": "array", "items": {"anyOf": [build_call_schema(tool["function"]) for tool in tools]}}
    return (
        '%llguidance {}\nstart: /[^<](?s:.*)/ | "<tool_call>" body "</tool_call>"\n'
        f"body: %json {json.dumps(calls | spacing)}"
    )


class ServerPeer:
    """An OpenAI-compatible server on loopback.

    SmolLM2 gets its model card's prompt through /v1/completions, and other models get their own chat
    template through /v1/chat/completions.
    """

    has_prefix_cache = True

    def __init__(self, model, command):
        self.model = model
        self.prompt = ModelCardPrompt() if model == SMOLLM2 else None
        with socket.create_server(("127.0.0.1", 0)) as unused_socket:
            port = unused_socket.getsockname()[1]
        command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        # vLLM: fit the whole context in the KV cache, and reserve no core for the mostly idle front end.
        vllm_cpu_settings = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
        environment = VLLM_ENVIRONMENT | vllm_cpu_settings | os.environ
        process = subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.close = process.kill
        self.http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=None)
        while process.poll() is None:
            with suppress(httpx2.TransportError):
                if self.http.get("/health").is_success:
                    return
            time.sleep(0.5)
        raise RuntimeError(f"The server exited with status {process.returncode}: {' '.join(command)}")

    def send_request(self, messages, tools, answer_schema, max_tokens):
        body = {"model": self.model, "max_tokens": max_tokens, "temperature": 0}
        if answer_schema:  # llama.cpp reads the first field and vLLM the second
            body |= {"json_schema": answer_schema, "structured_outputs": {"json": answer_schema}}
        if self.prompt:
            response = self._post_json(
                "/v1/completions", body | {"prompt": self.prompt.render(messages, tools)}
            )
            text = response["choices"][0]["text"]
            calls = parse_json_calls(text)
        else:
            body |= {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
            response = self._post_json("/v1/chat/completions", body | ({"tools": tools} if tools else {}))
            calls, text = parse_chat_message(response["choices"][0]["message"])
            calls = calls or parse_json_calls(text)  # llama.cpp returns some models' calls as text
        completion_tokens = response["usage"]["completion_tokens"]
        forward_passes = None
        if "timings" in response:
            forward_passes = completion_tokens - response["timings"].get("draft_n_accepted", 0)
        return BenchmarkReply(calls, text, completion_tokens, forward_passes)

    def _post_json(self, path, body):
        return self.http.post(path, json=body).raise_for_status().json()


def parse_chat_message(message):
    """Return the calls, as (name, arguments), and the text of a Chat Completions message."""
    calls = []
    for call in message.get("tool_calls") or ():
        with suppress(ValueError):  # a peer may return truncated arguments
            calls.append((call["function"]["name"], json.loads(call["function"]["arguments"])))
    return calls, message.get("content") or ""


def get_gguf_path(peer_directory, model, precision):
    if precision == "16":
        precision = "bf16" if HAS_BF16 else "f16"
    return peer_directory / model.rpartition("/")[2] / f"{precision}.gguf"


def start_llama_cpp(settings, variants):
    """Start llama-server. `variants` holds the precision, optionally followed by "ngram" or "draft"."""
    directory = settings.peer_directory
    precision = variants[0]
    context_length = max(CONTEXT_LENGTH, MIN_SLOT_CONTEXT_LENGTH * settings.concurrency)
    command = [directory / "llama-server", "-m", get_gguf_path(directory, settings.model, precision)]
    command += [
        "--jinja",
        "-t",
        len(os.sched_getaffinity(0)),
        "-c",
        context_length,
        "-np",
        settings.concurrency,
    ]
    command += ["--load-mode", "none", "--cache-ram", 0]
    if "ngram" in variants:
        command += ["--spec-type", "ngram-simple"]
        command += ["--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 8]
    if "draft" in variants:
        command += ["--spec-type", "draft-simple"]
        command += ["--spec-draft-model", get_gguf_path(directory, DRAFT_MODEL, "q8_0")]
    return ServerPeer(settings.model, command)


def start_vllm(python_path, use_ngram_drafts):
    command = [python_path, "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", SMOLLM2]
    command += ["--enforce-eager", "--max-model-len", CONTEXT_LENGTH]
    command += ["--dtype", "bfloat16" if HAS_BF16 else "float16"]
    if use_ngram_drafts:
        config = {
            "method": "ngram",
            "num_speculative_tokens": 4,
            "prompt_lookup_min": 2,
            "prompt_lookup_max": 4,
        }
        command += ["--speculative-config", json.dumps(config)]
    return ServerPeer(SMOLLM2, command)
