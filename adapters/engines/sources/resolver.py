"""Selects the model source for a model name."""

from ..options import LOADED_MODEL_NAME, Options
from .base import ModelSource
from .checkpoint import CheckpointSource
from .gguf.locator import is_gguf_name


def resolve_source(model_name: str, options: Options) -> ModelSource:
    # Import lazily, so that a checkpoint does not wait for the gguf and peft packages to load.
    if model_name == LOADED_MODEL_NAME and options.loaded_model is not None:
        from .in_memory import InMemorySource

        return InMemorySource(options.loaded_model, options)
    if is_gguf_name(model_name):
        from .gguf.source import GgufSource

        return GgufSource(model_name, options.revision)
    checkpoint = CheckpointSource(model_name, options)
    if _is_adapter(checkpoint):
        from .adapter import AdapterSource

        return AdapterSource(checkpoint, options)
    return checkpoint


def _is_adapter(checkpoint: CheckpointSource) -> bool:
    if not checkpoint.find_file("adapter_config.json"):
        return False
    # A merged model is often saved beside its adapter, and must not receive that adapter a second time.
    weight_files = ("model.safetensors.index.json", "model.safetensors", "pytorch_model.bin")
    return not any(map(checkpoint.find_file, weight_files))
