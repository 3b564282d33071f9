"""Subclasses of the OpenAI SDK's clients that run the model in this process."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import httpx2
import openai
from openai._base_client import BaseClient
from openai._models import FinalRequestOptions

from .engines.base import Engine
from .engines.options import Options
from .errors import InvalidRequest
from .registry import ModelRegistry
from .strict_json import replace_lone_surrogates
from .transport import InProcessTransport

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedTokenizerBase

# The scheme is not HTTP, so a client that another library builds from this URL cannot open a socket.
BASE_URL = "inproc://local/v1"


class ClientOptions(TypedDict, total=False):
    """The clients' keyword arguments: the fields of `Options`, then the SDK's options."""

    model: "str | Path | Module | None"
    engine: str | Engine
    device: str | None
    quantize: str | None
    max_repairs: int
    speculate: bool
    draft_model: str | Path | None
    prefix_cache: bool
    context_length: int | None
    dtype: str
    revision: str | None
    tokenizer: "str | Path | PreTrainedTokenizerBase | None"
    prompts: str | Path | None
    chat_template: str | Path | None
    tool_format: str | Path | None
    profile: str | Path | None
    trust_remote_code: bool
    engine_options: Mapping[str, Any]
    engine_api_key: str | None
    # SDK options that are not listed here are forwarded too.
    api_key: Any
    organization: str | None
    project: str | None
    timeout: float | httpx2.Timeout | None
    max_retries: int
    default_headers: Mapping[str, str] | None


def _build_sdk_kwargs(
    client_options: Mapping[str, Any], http_client_class: type[httpx2.Client | httpx2.AsyncClient]
) -> tuple[dict[str, Any], ModelRegistry]:
    """Return the keyword arguments for the SDK's constructor, and the registry that serves its requests."""
    sdk_kwargs = dict(client_options)
    model_options = {
        field.name: sdk_kwargs.pop(field.name) for field in fields(Options) if field.name in sdk_kwargs
    }
    if str(sdk_kwargs.get("base_url") or BASE_URL).rstrip("/") != BASE_URL:
        raise InvalidRequest(
            "surecall runs the model in this process, so it takes no base_url. "
            "For a vLLM server, pass its URL as engine=; for a surecall server, use openai.OpenAI.",
            param="base_url",
        )

    http_client = sdk_kwargs.get("http_client")
    if http_client:
        # Only `with_options` may pass `http_client`: it reuses that of the client it copies.
        transport = http_client._transport
        if model_options or not isinstance(transport, InProcessTransport):
            raise InvalidRequest(
                "surecall opens no connection, so it takes no http_client.", param="http_client"
            )
    else:
        transport = InProcessTransport(ModelRegistry(Options(**model_options)))
        http_client = http_client_class(transport=transport, trust_env=False, timeout=None)

    defaults = {"timeout": None, "max_retries": 0}
    overrides = {
        "base_url": BASE_URL,
        "websocket_base_url": BASE_URL,
        "api_key": "unused",
        "http_client": http_client,
    }
    return defaults | sdk_kwargs | overrides, transport.model_registry


def _replace_nested_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return replace_lone_surrogates(value)
    if isinstance(value, Mapping):
        return {key: _replace_nested_surrogates(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nested_surrogates(child) for child in value]
    return value


class _SurrogateTolerantClient(BaseClient[Any, Any]):
    """Sends a lone surrogate as U+FFFD. The SDK itself fails to encode such a request as UTF-8."""

    def _build_request(self, options: FinalRequestOptions, **kwargs: Any) -> httpx2.Request:
        try:
            return super()._build_request(options, **kwargs)
        except UnicodeEncodeError:
            options.json_data = _replace_nested_surrogates(options.json_data)
            return super()._build_request(options, **kwargs)


class OpenAI(openai.OpenAI, _SurrogateTolerantClient):
    """An `openai.OpenAI` client backed by an open model, which loads on the first request."""

    def __init__(self, **options: Unpack[ClientOptions]) -> None:
        sdk_kwargs, model_registry = _build_sdk_kwargs(options, httpx2.Client)
        self.model_registry: ModelRegistry = model_registry
        self.http_client: httpx2.Client = sdk_kwargs["http_client"]
        super().__init__(**sdk_kwargs)


class AsyncOpenAI(openai.AsyncOpenAI, _SurrogateTolerantClient):
    """An `openai.AsyncOpenAI` client backed by an open model, which loads on the first request."""

    def __init__(self, **options: Unpack[ClientOptions]) -> None:
        sdk_kwargs, model_registry = _build_sdk_kwargs(options, httpx2.AsyncClient)
        self.model_registry: ModelRegistry = model_registry
        self.http_client: httpx2.AsyncClient = sdk_kwargs["http_client"]
        super().__init__(**sdk_kwargs)
