"""Loads a model's weights and builds the fastest model runner that reproduces its stock forward pass."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from ...errors import EngineError, InvalidRequest
from ..options import Options
from ..sources.base import ModelSource, Weight, get_auto_class
from ..sources.checkpoint import get_hub_kwargs
from ..sources.safetensors_weights import SafetensorsWeights
from .architecture_check import ArchitectureSupport, check_architecture
from .batched_runner import BatchedRunner
from .config import DeviceConfig
from .kv_cache import KVCacheSpec
from .layer_conversion import ConversionConfig, LayerConverter, resolve_source_names
from .layers import is_experts
from .model_runner import ModelRunner
from .model_structure import ModelStructure
from .transformers_runner import TransformersRunner

# CPU kernels take float32 activations, so the parameters that they do not take are upcast to float32.
_MAX_UPCAST_PARAMETER_FRACTION = 0.3


def create_meta_model(source: ModelSource, options: Options) -> Any:
    """Instantiate the model on the meta device, which gives its shapes without loading its weights."""
    with torch.device("meta"):
        return source.create_model(options.trust_remote_code)


def load_model_runner(
    source: ModelSource, meta_model: Any, options: Options, device_config: DeviceConfig
) -> ModelRunner:
    """Build a runner from the weights of `source`. `meta_model` becomes the runner's model."""
    weights = source.open_weights(meta_model)
    support = _check_support(meta_model, options, device_config)
    if weights is None:
        return _load_checkpoint_runner(source.name, meta_model, support, options, device_config)
    if device_config.is_multi_gpu:
        raise EngineError(
            f"Not enough memory for {source.name} on one GPU, and only a full checkpoint is split over "
            'several. Try quantize="int8" or quantize="int4".',
            code="out_of_memory",
        )
    return _convert_model(meta_model, weights, support, options, device_config)


def _load_checkpoint_runner(
    model_name: str,
    meta_model: Any,
    support: ArchitectureSupport,
    options: Options,
    device_config: DeviceConfig,
) -> ModelRunner:
    is_prequantized = bool(getattr(meta_model.config, "quantization_config", None))
    can_convert = _can_convert(meta_model, support) and not is_prequantized
    needs_kernel = device_config.device.type == "cpu" or options.quantize
    if not (can_convert and (needs_kernel or _can_batch(support, device_config))):
        model = _load_pretrained_model(model_name, options, device_config)
        return _create_runner(model, support, model.dtype, options, device_config)

    weights: Mapping[str, Tensor] = SafetensorsWeights(model_name, options.revision)
    if _needs_checkpoint_conversion(meta_model, weights, support):
        weights = _ReleasingWeights(_load_pretrained_model(model_name, options, device_config).state_dict())
    return _convert_model(meta_model, weights, support, options, device_config)


class _ReleasingWeights(dict[str, Tensor]):
    """Releases stacked expert weights once they are read. Unlike the others, they are not memory-mapped."""

    def __getitem__(self, name: str) -> Tensor:
        tensor = super().__getitem__(name)
        return self.pop(name) if tensor.dim() == 3 else tensor


def _check_support(meta_model: Any, options: Options, device_config: DeviceConfig) -> ArchitectureSupport:
    support = check_architecture(meta_model)
    class_name = type(meta_model).__name__
    if support.is_incorrect:
        raise EngineError(
            f"The local engine does not support {class_name}: decoding with a KV cache does not reproduce "
            'the logits of its own forward pass. Choose another model, or try engine="vllm".',
            param="model",
        )
    if options.quantize and not _can_convert(meta_model, support):
        raise InvalidRequest(
            f"quantize={options.quantize!r} cannot take effect, because {class_name} does not keep its "
            "weights in standard linear layers or experts. Omit `quantize`.",
            param="quantize",
        )
    is_compilable = support.is_batched and support.structure and not support.structure.mixers
    if options.engine_options.get("compile") and not is_compilable:
        raise InvalidRequest(
            f"engine_options has compile=True, which cannot take effect, because {class_name} has recurrent "
            "layers or needs the stock forward pass.",
            param="engine_options",
        )
    return support


def _can_batch(support: ArchitectureSupport, device_config: DeviceConfig) -> bool:
    is_single_device = device_config.device.type in ("cpu", "cuda") and not device_config.is_multi_gpu
    return support.is_batched and is_single_device


def _can_convert(meta_model: Any, support: ArchitectureSupport) -> bool:
    """Return whether the model's layers can run on the linear kernel."""
    structure = support.structure
    if structure is None:
        return False
    linear_names = {name for group in structure.linear_groups for name in group}
    num_packed_parameters = sum(
        parameter.numel()
        for name, module in meta_model.named_modules()
        if name in linear_names or name in structure.unused_modules or is_experts(module)
        for parameter in module.parameters()
    )
    num_parameters = structure.num_layer_parameters + structure.num_lm_head_parameters
    return num_packed_parameters >= (1 - _MAX_UPCAST_PARAMETER_FRACTION) * num_parameters


def _find_missing_names(
    meta_model: Any, weights: Mapping[str, Weight], support: ArchitectureSupport
) -> list[str]:
    unused_modules = support.structure.unused_modules if support.structure else ()
    unused_prefixes = tuple(f"{name}." for name in unused_modules)
    missing_names = meta_model.state_dict().keys() - resolve_source_names(meta_model, weights).keys()
    return [name for name in missing_names if not name.startswith(unused_prefixes)]


def _needs_checkpoint_conversion(
    meta_model: Any, weights: Mapping[str, Tensor], support: ArchitectureSupport
) -> bool:
    """Return whether transformers must read the checkpoint: it renames tensors and rearranges experts."""
    if any(map(is_experts, meta_model.modules())) or _find_missing_names(meta_model, weights, support):
        return True
    meta_tensors = meta_model.state_dict().items()
    return any(name in weights and weights[name].shape != tensor.shape for name, tensor in meta_tensors)


def _raise_if_missing(missing_names: list[str]) -> None:
    if missing_names:
        raise RuntimeError(
            f"the checkpoint is missing {len(missing_names)} of the model's tensors, "
            f"such as {min(missing_names)}"
        )


def _convert_model(
    meta_model: Any,
    weights: Mapping[str, Weight],
    support: ArchitectureSupport,
    options: Options,
    device_config: DeviceConfig,
) -> ModelRunner:
    _raise_if_missing(_find_missing_names(meta_model, weights, support))
    is_cpu = device_config.device.type == "cpu"
    structure = support.structure or ModelStructure()
    if not support.is_batched:  # such a model may cast activations to the dtype of its embedding
        structure = replace(structure, indexed_embeddings=frozenset())
    if not is_cpu:  # a GPU computes the extra rows faster than it selects the others
        structure = replace(structure, final_linears=frozenset())
    config = ConversionConfig(
        device=device_config.device,
        dtype=device_config.activation_dtype,
        kernel=device_config.linear_kernel,
        packs_experts=is_cpu or bool(options.quantize),
        is_quantized=bool(options.quantize),
    )
    LayerConverter(meta_model, weights, structure, config).convert_model()
    return _create_runner(meta_model, support, config.dtype, options, device_config)


def _load_pretrained_model(model_name: str, options: Options, device_config: DeviceConfig) -> Any:
    hub_kwargs = get_hub_kwargs(options)
    hf_config = transformers.AutoConfig.from_pretrained(model_name, **hub_kwargs)
    is_cpu = device_config.device.type == "cpu"
    model, loading_info = get_auto_class(hf_config).from_pretrained(
        model_name,
        output_loading_info=True,
        dtype=options.dtype if is_cpu else device_config.activation_dtype,
        device_map="auto" if device_config.is_multi_gpu else device_config.device,
        **hub_kwargs,
    )
    _raise_if_missing(list(loading_info["missing_keys"]))  # transformers has initialized them randomly
    return model.eval().requires_grad_(False)


def _create_runner(
    model: Any,
    support: ArchitectureSupport,
    activation_dtype: torch.dtype,
    options: Options,
    device_config: DeviceConfig,
) -> ModelRunner:
    structure = support.structure or ModelStructure()
    if not _can_batch(support, device_config):
        return TransformersRunner(model, structure.resumes_with_one_token)
    device = device_config.device
    storage_dtype = activation_dtype
    if device.type == "cpu" and activation_dtype == torch.float32 and options.dtype != "float32":
        storage_dtype = torch.float16
    budget_bytes = device_config.cache_budget_bytes
    kv_spec = KVCacheSpec(structure.attention_layers, device, activation_dtype, storage_dtype, budget_bytes)
    if device.type == "cuda":
        from .cuda_graph_runner import CudaGraphRunner  # imports torch's compiler, which takes a second

        return CudaGraphRunner(model, structure, kv_spec, device_config.compiles_layers)
    return BatchedRunner(model, structure, kv_spec)
