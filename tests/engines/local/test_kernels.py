import os
import platform
import subprocess
import sys

import psutil
import pytest
import torch
from torch.nn import functional

from surecall.engines.local import kernels
from surecall.engines.local.kernels import fbgemm_packing, onnx_runtime


def make_operands(in_features=256, num_tokens=7):
    """Return x [num_tokens, in_features], weight [96, in_features] and bias [96]."""
    torch.manual_seed(0)
    x = torch.randn(num_tokens, in_features)
    return x, torch.randn(96, in_features).bfloat16(), torch.randn(96).bfloat16()


def compute_relative_error(kernel, x, weight, bias):
    expected = functional.linear(x, weight.float(), None if bias is None else bias.float())
    return ((kernel(weight, bias)(x) - expected).norm() / expected.norm()).item()


def skip_if_unsupported(kernel):
    is_portable = kernels.uses_onnx_runtime(kernel, torch.device("cpu"))
    if not is_portable and not kernels.is_kernel_supported(kernel):
        pytest.skip("this CPU does not support the kernel")


@pytest.mark.parametrize("in_features", [256, 576, 50])
@pytest.mark.parametrize("num_tokens", [1, 7, 130])
@pytest.mark.parametrize(
    ("kernel", "tolerance"),
    [
        (kernels.build_float16_linear, 1e-5),
        (kernels.build_bfloat16_linear, 5e-3),
        (kernels.build_int8_linear, 0.02),
        (kernels.build_onnx_int8_linear, 0.02),
        (kernels.build_cuda_int8_linear, 0.02),  # `_int_mm` also runs on a CPU
        (kernels.build_int4_linear, 0.11),  # rounding normal weights to 16 levels gives about 0.095
    ],
)
def test_each_kernel_matches_torch_linear(kernel, tolerance, num_tokens, in_features):
    skip_if_unsupported(kernel)
    x, weight, bias = make_operands(in_features, num_tokens)
    assert compute_relative_error(kernel, x, weight, bias) < tolerance
    assert compute_relative_error(kernel, x, weight, None) < tolerance


def test_int8_is_accurate_with_an_outlier_feature_and_an_outlier_token():
    skip_if_unsupported(kernels.build_int8_linear)
    x, weight, _ = make_operands()
    x[:, 3] *= 50
    weight[:, 3] *= 20
    linear = kernels.build_int8_linear(weight, None)
    assert compute_relative_error(kernels.build_int8_linear, x, weight, None) < 0.02
    assert torch.allclose(linear(torch.cat([x, 1e4 * x, 0 * x]))[: len(x)], linear(x), rtol=0.01, atol=1)


def test_torch_linear_is_the_fallback_if_no_kernel_is_supported(monkeypatch):
    monkeypatch.setattr(kernels.floating_point, "is_kernel_supported", lambda kernel: False)
    assert compute_relative_error(kernels.select_cpu_kernel("auto"), *make_operands()) < 5e-3


def test_a_missing_or_incorrect_kernel_is_unsupported():
    assert not kernels.is_kernel_supported(lambda weight, bias: torch.ops.quantized.no_such_operator(weight))
    assert not kernels.is_kernel_supported(lambda weight, bias: lambda x: 2 * x @ weight.T)


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="torch packs the weights here"
)
@pytest.mark.parametrize("shape", [(1, 1), (17, 512), (96, 513), (1100, 1024), (50, 9000)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_vectorized_packing_equals_torch_packing(shape, dtype):
    # A torch release that changes FBGEMM's layout fails here, instead of only loading slowly.
    assert fbgemm_packing.is_vectorized_packing_supported()
    weight = torch.randn(shape[::-1]).half().to(dtype).T
    x = torch.randn(7, shape[1])
    torch_params = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
    expected = torch.ops.quantized.linear_dynamic_fp16(x, torch_params)
    assert torch.equal(kernels.build_float16_linear(weight, None)(x), expected)


@pytest.mark.parametrize("offsets", [(80, 0), (8, 0, 16), (0, 0, 0), (80, 0, 24)])
def test_an_unknown_memory_layout_disables_vectorized_packing(monkeypatch, offsets):
    skip_if_unsupported(kernels.build_float16_linear)
    monkeypatch.setattr(fbgemm_packing, "_POINTER_OFFSETS", offsets)
    is_supported = fbgemm_packing.is_vectorized_packing_supported.__wrapped__  # bypasses the cached result
    monkeypatch.setattr(fbgemm_packing, "is_vectorized_packing_supported", is_supported)
    assert not is_supported()
    assert compute_relative_error(kernels.build_float16_linear, *make_operands()) < 1e-5


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))],
)
@pytest.mark.parametrize("has_minimums", [False, True])
@pytest.mark.parametrize("shape", [(1, 256), (1, 7, 256), (130, 256), (0, 256)])
def test_int4_keeps_weights_that_were_dequantized_from_four_bits(device, has_minimums, shape):
    torch.manual_seed(0)
    values = torch.randint(0, 16, (90, 256), dtype=torch.uint8, device=device)
    values[:, ::32] = 0  # as in Q4_0
    values[1] //= 3  # groups that span fewer than 16 levels
    scales = torch.randn(90, 8, device=device).half()
    minimums = scales * (torch.rand_like(scales) * 4 - 10) if has_minimums else None
    weight = values.view(90, 8, 32) * scales[..., None].float()
    weight += (minimums if has_minimums else -8 * scales)[..., None]
    weight[2] = 0
    x, bias = torch.randn(shape, device=device), torch.randn(90, device=device)
    expected = functional.linear(x, weight.flatten(1), bias)
    output = kernels.build_int4_linear(weight.flatten(1), bias)(x)
    assert output.shape == expected.shape
    assert (output - expected).norm() <= 0.01 * expected.norm()  # from the rounding of `x` alone


def test_int4_keeps_a_zero_group_zero():
    assert not kernels.build_int4_linear(torch.zeros(16, 64), None)(torch.ones(2, 64)).any()


def test_int8_falls_back_to_onnx_runtime_without_fbgemm(monkeypatch):
    is_supported = kernels.is_kernel_supported
    monkeypatch.setattr(
        kernels.selection,
        "is_kernel_supported",
        lambda kernel, device: kernel is not kernels.build_int8_linear and is_supported(kernel, device),
    )
    assert kernels.select_quantized_kernel("int8", torch.device("cpu")) is kernels.build_onnx_int8_linear
    assert kernels.select_quantized_kernel("int8", torch.device("mps")) is None


def test_small_matrices_start_no_threads_once_there_are_many(monkeypatch):
    monkeypatch.setattr(onnx_runtime, "get_onnx_thread_count", lambda: 8)
    monkeypatch.setattr(onnx_runtime, "_sessions", set())
    monkeypatch.setattr(onnx_runtime, "_MAX_THREADED_SESSIONS", 2)
    _, weight, _ = make_operands()
    thread_counts = []
    for _ in range(3):
        kernels.build_int4_linear(weight, None)
        thread_counts.append(psutil.Process().num_threads())
    assert thread_counts[0] < thread_counts[1] >= thread_counts[2]


def test_onnx_runtime_stores_no_telemetry(tmp_path):
    program = "from surecall.engines.local.kernels import *; assert is_kernel_supported(build_int4_linear)"
    environment = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    assert not list(tmp_path.rglob("*onnxruntime*"))
