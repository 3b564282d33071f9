"""Runs each backend of the speed benchmark in its own process, suspended while another is timed."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import peers


@dataclass(frozen=True)
class BackendSettings:
    """The settings that all backends of a run share."""

    model: str
    peer_directory: Path
    concurrency: int


class SurecallBackend:
    has_prefix_cache = True

    def __init__(self, **options):
        from surecall import OpenAI

        self.client = OpenAI(device="cpu", **options)

    def send_request(self, messages, tools, answer_schema, max_tokens):
        response_format = None
        if answer_schema:
            response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": answer_schema}}
        completion = self.client.chat.completions.create(
            model="gpt-4o",
            messages=messages,
            tools=tools,
            response_format=response_format,
            max_tokens=max_tokens,
            temperature=0,
            reasoning_effort="none",
        )
        calls, text = peers.parse_chat_message(completion.choices[0].message.model_dump())
        forward_passes = completion.surecall["forward_passes"]
        return peers.BenchmarkReply(calls, text, completion.usage.completion_tokens, forward_passes)


def _create_backend(name, settings):
    """Create the backend that `name` describes: a family, then its variants, joined by hyphens."""
    family, *variants = name.split("-")
    if family == "surecall":
        return _create_surecall_backend(variants, settings)
    if family == "generate":
        return peers.GeneratePeer("bfloat16" if variants else "float32")
    if family == "vllm":
        return peers.start_vllm(Path(__file__).parents[1] / ".venv-vllm/bin/python", "ngram" in variants)
    return peers.start_llama_cpp(settings, variants)


def _create_surecall_backend(variants, settings):
    options = {"model": settings.model}
    for variant in variants:
        if variant == "draft":
            options["draft_model"] = peers.DRAFT_MODEL
        elif variant == "off":
            options["profile"] = "off"
        elif variant.startswith("int"):
            options["quantize"] = variant
        else:
            options["model"] = peers.get_gguf_path(settings.peer_directory, settings.model, variant)
    return SurecallBackend(**options)


def _serve_requests(name, settings, connection):
    backend = _create_backend(name, settings)
    connection.send(backend.has_prefix_cache)
    with ThreadPoolExecutor(settings.concurrency) as pool:
        while True:
            requests = connection.recv()
            start_time = time.perf_counter()
            replies = list(pool.map(lambda request: vars(backend.send_request(*request)), requests))
            connection.send((time.perf_counter() - start_time, replies))


class BackendProcess:
    def __init__(self, name, settings):
        self.name = name
        self._connection, child_connection = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(
            target=_serve_requests, args=(name, settings, child_connection)
        )
        process.start()
        child_connection.close()
        self._process = psutil.Process(process.pid)

    def wait_until_ready(self, warmup_request):
        """Wait for the backend to load and to answer `warmup_request`."""
        self.has_prefix_cache = self._connection.recv()
        self.time_requests([warmup_request])
        self.load_seconds = time.time() - self._process.create_time()

    def time_requests(self, requests):
        """Send `requests` concurrently. Return the elapsed seconds and each reply's fields."""
        for process in self._list_processes():
            process.resume()
        self._connection.send(requests)
        result = self._connection.recv()
        for process in self._list_processes():
            process.suspend()  # an idle server may busy-wait on a core
        return result

    def get_peak_memory_gb(self):
        """Return the peak resident memory of the largest process. Linux only."""
        peak_kib = max(
            int(line.split()[1])
            for process in self._list_processes()
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
            if line.startswith("VmHWM")
        )
        return peak_kib * 1024 / 1e9

    def close(self):
        for process in self._list_processes():
            process.kill()

    def _list_processes(self):
        return [*self._process.children(recursive=True), self._process]
