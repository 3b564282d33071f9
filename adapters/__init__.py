"""OpenAI's tools interface for open models, with schema-valid calls."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batch.runner import BatchSummary, run_batch
    from .client import AsyncOpenAI, OpenAI
    from .toolbox import Injected, Toolbox, tool

__all__ = ["AsyncOpenAI", "BatchSummary", "Injected", "OpenAI", "Toolbox", "run_batch", "tool"]

# Exports are imported on first access, so that the CLI starts quickly.
_MODULE_BY_EXPORT = {
    "AsyncOpenAI": ".client",
    "BatchSummary": ".batch.runner",
    "Injected": ".toolbox",
    "OpenAI": ".client",
    "Toolbox": ".toolbox",
    "run_batch": ".batch.runner",
    "tool": ".toolbox",
}
_SDK_ALIASES = {"Client": "OpenAI", "AsyncClient": "AsyncOpenAI"}


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    name = _SDK_ALIASES.get(name, name)
    if name in _MODULE_BY_EXPORT:
        return getattr(import_module(_MODULE_BY_EXPORT[name], __name__), name)

    # Re-export the SDK's names, so that `from surecall import OpenAI, BadRequestError` works.
    # Exclude its other client classes, which would send prompts over the network.
    sdk = import_module("openai")
    value = getattr(sdk, name) if name in sdk.__all__ else None
    is_client_class = isinstance(value, type) and issubclass(value, sdk.OpenAI | sdk.AsyncOpenAI)
    if value is None or is_client_class:
        raise AttributeError(f"module 'surecall' has no attribute {name!r}")
    return value
