"""Static shapes, compiled layers and their fallbacks. On a CPU, a replay calls the captured function."""

import functools

import pytest
import torch

from surecall.engines.local import cuda_graph_runner, layer_conversion, model_loader
from surecall.engines.local.cuda_graph_runner import CudaGraphRunner
from tests.engines.local.tiny_engines import (
    DEVICES,
    create_engine,
    matches_reference,
    run_concurrently,
    run_request,
)

pytestmark = pytest.mark.parametrize("device", DEVICES)
PROMPT = "A prompt that is longer than a sliding window. "


class CpuCapturer:
    def __init__(self, device):
        pass

    def capture_function(self, function):
        return function


@pytest.fixture
def create_graph_engine(device, monkeypatch):
    """Return a function that creates an engine on `CudaGraphRunner`, and returns it with its runner."""

    def create_engine_and_runner(architecture, compiles_layers=False):
        if device == "cpu":
            monkeypatch.setattr(cuda_graph_runner, "GraphCapturer", CpuCapturer)
            runner_class = functools.partial(CudaGraphRunner, compiles_layers=compiles_layers)
            monkeypatch.setattr(model_loader, "BatchedRunner", runner_class)
            monkeypatch.setattr(cuda_graph_runner, "_MIN_SEQ_LEN", 128)
            # Neither is applied on a GPU.
            monkeypatch.setattr(layer_conversion, "restrict_to_output_rows", lambda function: function)
            monkeypatch.setattr(layer_conversion, "reduce_layer_overhead", lambda model: None)
        engine_options = {"compile": compiles_layers and device == "cuda"}
        engine = create_engine(architecture, device=device, engine_options=engine_options)
        return engine, engine._scheduler._runner

    return create_engine_and_runner


@pytest.mark.parametrize("architecture", ["qwen3", "half-sliding", "soft-capping"])
def test_static_shapes_do_not_change_greedy_output(architecture, create_graph_engine, caplog):
    engine, runner = create_graph_engine(architecture)
    # The sequences end at different times and cross bucket boundaries, so they change slots.
    prompts = [f"{PROMPT * (1 + index % 3)}Request {index}." for index in range(5)]
    start_rules = [f"/[a-z]{{{12 + 9 * index}}}/" for index in range(5)]
    for prompt, output in zip(prompts, run_concurrently(engine, prompts, start_rules), strict=True):
        assert matches_reference(architecture, prompt, output.text)
    assert any(shape.batch_size > 1 for shape in runner._graphs)

    baseline = run_request(engine, PROMPT)
    drafted = run_request(engine, PROMPT, draft_texts=["zz" + baseline.text[2:], baseline.text[:-1] + "z"])
    assert drafted.text == baseline.text
    assert drafted.forward_passes <= 3
    assert matches_reference(architecture, PROMPT, drafted.text)
    assert "failed" not in caplog.text


def test_a_failed_capture_falls_back_to_the_eager_pass(create_graph_engine, device, monkeypatch, caplog):
    engine, runner = create_graph_engine("llama")
    if device == "cuda":  # reading a tensor on the host is not allowed during a capture
        runner._model.model.norm.register_forward_pre_hook(lambda module, args: args[0].sum().item() and None)
    else:
        monkeypatch.setattr(CpuCapturer, "capture_function", lambda *args: torch.ones(2).view(3))
    assert matches_reference("llama", PROMPT, run_request(engine, PROMPT).text)
    assert caplog.text.count("CUDA graph capture failed") == 1


def test_all_layers_and_token_counts_share_one_compilation(create_graph_engine, device, monkeypatch, caplog):
    torch.compiler.reset()
    compiled_graphs = []

    def record_graph(graph, example_inputs):
        compiled_graphs.append(graph)
        backend = torch._dynamo.lookup_backend("inductor" if device == "cuda" else "aot_eager")
        return backend(graph, example_inputs)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=record_graph))
    engine, _ = create_graph_engine("qwen3", compiles_layers=True)
    for prompt in (PROMPT, PROMPT.upper() * 6):
        assert matches_reference("qwen3", prompt, run_request(engine, prompt).text)
    assert len(compiled_graphs) == 1
    assert "failed" not in caplog.text


def test_a_failed_compilation_falls_back_to_uncompiled_layers(create_graph_engine, monkeypatch, caplog):
    def raise_error(graph, example_inputs):
        raise OSError("no C compiler")

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=raise_error))
    engine, runner = create_graph_engine("llama", compiles_layers=True)
    assert matches_reference("llama", PROMPT, run_request(engine, PROMPT).text)
    assert caplog.text.count("Compilation failed") == 1
    assert runner._graphs
