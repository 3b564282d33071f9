"""Configures vLLM to load an adapter's base model, and to apply the adapter to every request."""

from typing import Any, get_args

from ...errors import InvalidRequest
from ..options import Options


def build_lora_arguments(adapter: Any, options: Options) -> tuple[dict[str, Any], Any]:
    """Return the model's `AsyncEngineArgs` fields and the `LoRARequest` for an `AdapterSource`."""
    from vllm.config.lora import MaxLoRARanks
    from vllm.lora.request import LoRARequest

    peft_config = adapter.peft_config
    if peft_config.peft_type != "LORA":
        raise InvalidRequest(
            f'vLLM serves only LoRA adapters. Run {adapter.name!r} on engine="local".',
            param="engine",
        )
    max_rank = max([peft_config.r, *peft_config.rank_pattern.values()])
    supported_ranks = get_args(MaxLoRARanks)
    engine_kwargs = {
        "model": adapter.base.name,
        "revision": peft_config.revision,
        "tokenizer": str(options.tokenizer or _get_tokenizer_location(adapter)),
        "enable_lora": True,
        "max_lora_rank": min(
            (rank for rank in supported_ranks if rank >= max_rank), default=supported_ranks[-1]
        ),
    }
    return engine_kwargs, LoRARequest(adapter.name, 1, adapter.directory)


def _get_tokenizer_location(adapter: Any) -> str:
    location: str = adapter.base.name if adapter.tokenizer_source is adapter.base else adapter.directory
    return location
