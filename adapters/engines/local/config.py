"""The local engine's configuration: `engine_options`, device, dtype and memory budgets."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...errors import EngineError, InvalidRequest
from ..options import Options
from . import kernels
from .threads import get_spare_thread_count

_BYTES_PER_GB = 10**9
_QUANTIZED_BITS_PER_WEIGHT = {"int8": 8, "int4": 5}  # including the scales
# Required memory as a multiple of the weights' size. The excess is for activations and one KV cache.
_MEMORY_OVERHEAD_FACTOR = 1.1
# The default KV cache budget is at most this fraction of the memory left after loading the weights.
_MAX_CACHE_MEMORY_FRACTION = 0.6


class LocalEngineConfig(BaseModel):
    """The validated `engine_options`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    cache_gb: float | None = Field(default=None, ge=0)
    max_batch: int = Field(default=8, gt=0)
    max_waiting: int = Field(default=128, gt=0)
    check_memory: bool = True
    compile: bool | None = None  # None compiles the decoder layers on a CUDA GPU


@dataclass(frozen=True)
class DeviceConfig:
    """Where and in which precision a model runs."""

    device: torch.device
    is_multi_gpu: bool  # the layers are distributed over all GPUs with a device map
    activation_dtype: torch.dtype
    linear_kernel: kernels.LinearKernel
    cache_budget_bytes: int  # for all keys and values; the radix cache gets what running requests leave
    torch_thread_count: int | None = None  # for forward passes; None is torch's default
    compiles_layers: bool = False
    max_cache_budget_bytes: int = 0  # long requests may raise the default budget up to this


def parse_engine_options(options: Options) -> LocalEngineConfig:
    try:
        return LocalEngineConfig.model_validate(dict(options.engine_options))
    except ValidationError as error:
        first_error = error.errors()[0]
        raise InvalidRequest(
            f"engine_options has {first_error['loc'][0]}={first_error['input']!r}: {first_error['msg']}. "
            f"The local engine accepts {', '.join(LocalEngineConfig.model_fields)}.",
            param="engine_options",
        ) from None


def resolve_default_quantize(quantized_bits: float | None, meta_model: Any, options: Options) -> Options:
    """Return `options` with the fastest `quantize` that fits, if the weights are stored quantized."""
    if quantized_bits is None or options.quantize or options.dtype != "auto":
        return options
    device = _resolve_device(options.device)
    choices: list[str | None] = ["int8"] if device.type == "cpu" else [None, "int8"]
    if quantized_bits <= _QUANTIZED_BITS_PER_WEIGHT["int4"]:
        choices.append("int4")
    candidates = [
        replace(options, quantize=quantize)
        for quantize in choices
        if quantize is None or kernels.select_quantized_kernel(quantize, device)
    ]
    for candidate in candidates:
        if _estimate_weight_bytes(meta_model, candidate) * _MEMORY_OVERHEAD_FACTOR <= _get_free_bytes(device):
            return candidate
    return candidates[-1] if candidates else options


def resolve_device_config(
    model_name: str, meta_model: Any, options: Options, engine_config: LocalEngineConfig
) -> DeviceConfig:
    """Choose the device, dtype, linear kernel and KV cache budget.

    `meta_model` is the model on the meta device, so a model that does not fit in memory is rejected
    before its weights are downloaded.
    """
    device = _resolve_device(options.device)
    quantized_kernel = (
        _select_quantized_kernel(meta_model, options.quantize, device) if options.quantize else None
    )

    weight_bytes = _estimate_weight_bytes(meta_model, options)
    required_bytes = weight_bytes * _MEMORY_OVERHEAD_FACTOR
    free_bytes = _get_free_bytes(device)
    # Quantized kernels run on one device.
    is_multi_gpu = device == torch.device("cuda") and required_bytes > free_bytes and not options.quantize
    if is_multi_gpu:
        gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        free_bytes = sum(_get_free_bytes(gpu) for gpu in gpus)
    if engine_config.check_memory and required_bytes > free_bytes:
        raise EngineError(
            f"Not enough memory for {model_name}: it needs about {required_bytes / _BYTES_PER_GB:.1f} GB on "
            f"{device}, and {free_bytes / _BYTES_PER_GB:.1f} GB is free. "
            + _suggest_memory_remedy(device, options),
            code="out_of_memory",
        )

    if device.type == "cpu":
        dtype = torch.float32
        kernel = quantized_kernel or kernels.select_cpu_kernel(options.dtype)
    else:
        dtype = _resolve_accelerator_dtype(device, options.dtype)
        kernel = quantized_kernel or kernels.make_torch_kernel(dtype)

    if engine_config.cache_gb is None:
        max_budget_bytes = int(max(free_bytes - weight_bytes, 0) * _MAX_CACHE_MEMORY_FRACTION)
        budget_bytes = min(int(_compute_default_cache_bytes(device, options, weight_bytes)), max_budget_bytes)
    else:
        budget_bytes = max_budget_bytes = int(engine_config.cache_gb * _BYTES_PER_GB)
    torch_thread_count = get_spare_thread_count() if kernels.uses_onnx_runtime(kernel, device) else None
    if device.type == "cuda":  # the host's tensors are tiny, and waking other threads takes milliseconds
        torch_thread_count = 1
    can_compile = device.type == "cuda" and not is_multi_gpu
    if engine_config.compile and not can_compile:
        raise InvalidRequest(
            f"engine_options has compile=True, which requires a single CUDA GPU, but the device is {device}.",
            param="engine_options",
        )
    compiles_layers = can_compile and engine_config.compile is not False
    return DeviceConfig(
        device,
        is_multi_gpu,
        dtype,
        kernel,
        budget_bytes,
        torch_thread_count,
        compiles_layers,
        max_budget_bytes,
    )


def _resolve_device(requested: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if requested in (None, "auto"):
        return torch.device(accelerator.type if accelerator else "cpu")
    accelerator_type = accelerator.type if accelerator else None
    accelerator_count = torch.accelerator.device_count() if accelerator else 0
    with suppress(RuntimeError):  # raised for a malformed device string
        device = torch.device(str(requested))
        if device.type == "cpu":
            return device
        if device.type == accelerator_type and (device.index or 0) < accelerator_count:
            return device
    available = ["cpu", *(f"{accelerator_type}:{index}" for index in range(accelerator_count))]
    raise InvalidRequest(
        f"device={requested!r} is not available. Available devices: {', '.join(available)}.", param="device"
    )


def _resolve_accelerator_dtype(device: torch.device, requested: str) -> torch.dtype:
    if requested == "auto":
        lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        return torch.float16 if lacks_bfloat16 else torch.bfloat16
    dtype: torch.dtype = getattr(torch, requested)
    return dtype


def _is_prequantized(meta_model: Any) -> bool:
    return bool(getattr(meta_model.config, "quantization_config", None))


def _select_quantized_kernel(meta_model: Any, quantize: str, device: torch.device) -> kernels.LinearKernel:
    if _is_prequantized(meta_model):
        raise InvalidRequest(
            f'quantize="{quantize}" requires an unquantized checkpoint. Omit `quantize`.', param="quantize"
        )
    kernel = kernels.select_quantized_kernel(quantize, device)
    if kernel is None:
        raise InvalidRequest(
            f'quantize="{quantize}" has no kernel that runs on {device}. It requires device="cpu" or an '
            "NVIDIA GPU with compute capability 8.0 or higher.",
            param="quantize",
        )
    return kernel


def _estimate_weight_bytes(meta_model: Any, options: Options) -> int:
    num_parameters: int = sum(parameter.numel() for parameter in meta_model.parameters())
    if _is_prequantized(meta_model):
        return num_parameters // 2  # a lower bound: 4 bits per parameter
    if options.quantize:
        return num_parameters * _QUANTIZED_BITS_PER_WEIGHT[options.quantize] // 8
    return num_parameters * (4 if options.dtype == "float32" else 2)


def _compute_default_cache_bytes(device: torch.device, options: Options, weight_bytes: int) -> float:
    if device.type == "cpu":
        weight_fraction = 0.5 if options.quantize else 0.35
        return max(weight_bytes * weight_fraction, 0.3 * _BYTES_PER_GB)
    return max(weight_bytes, 4 * _BYTES_PER_GB)


def _suggest_memory_remedy(device: torch.device, options: Options) -> str:
    if device.type != "cpu":
        return 'Close other programs, choose a smaller model, or try device="cpu".'
    if options.quantize == "int4":
        return "Close other programs or choose a smaller model."
    smaller_precision = "int4" if options.quantize else "int8"
    return f'Close other programs, choose a smaller model, or try quantize="{smaller_precision}".'


def _get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused_reserved_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused_reserved_bytes
    free_bytes: int = psutil.virtual_memory().available
    # In a container psutil reports the host's memory. Without a limit the file is absent or contains "max".
    with suppress(OSError, ValueError):
        cgroup_limit_bytes = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free_bytes = min(free_bytes, cgroup_limit_bytes - psutil.Process().memory_info().rss)
    return free_bytes
