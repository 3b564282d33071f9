"""An engine that sends token ids and a grammar to the completions endpoint of a running vLLM server."""

import os
from collections.abc import AsyncIterator, Generator
from contextlib import aclosing
from dataclasses import dataclass, replace
from threading import Event
from typing import Any
from uuid import uuid4

from ...errors import EngineDown, EngineError, InvalidRequest, NotFound
from ..base import EngineOutput, EngineRequest, ModelConfig
from ..model_config import load_model_config
from ..options import Options
from .async_bridge import AsyncBridge
from .conversion import (
    build_sampling_kwargs,
    compute_stream_interval,
    convert_finish_reason,
    convert_logprobs,
    postprocess_outputs,
    reject_unsupported_options,
)
from .http_client import VllmHttpClient

_UNSUPPORTED_OPTION_HINTS = dict.fromkeys(
    ("device", "quantize", "dtype", "draft_model", "engine_options"),
    "Set it on the vLLM server's command line.",
)
_TOKENIZER_PROBE_TEXT = 'Größe 12345, 天气: {"tool_name": [true]}\n\n    indented'


@dataclass(frozen=True)
class _ServedModel:
    """A model that the server lists at /v1/models."""

    id: str  # the name to use in requests, which may be an alias
    base_model_name: str  # the hub id or directory that the server loaded
    weights_name: str  # the LoRA adapter's hub id or directory; without an adapter, `base_model_name`
    context_length: int | None


class RemoteVllmEngine:
    """An `Engine` backed by the vLLM server at `options.engine`.

    With `model_name=None`, it uses the first model that the server lists.
    """

    def __init__(self, model_name: str | None, options: Options) -> None:
        reject_unsupported_options(options, _UNSUPPORTED_OPTION_HINTS)
        self._client = VllmHttpClient(str(options.engine), options.engine_api_key)
        self._bridge = AsyncBridge()
        self._use_prefix_cache = options.prefix_cache
        self._server_was_down = False
        self._served_model = self._bridge.run_coroutine(self._find_served_model(model_name))
        self.model_config = self._load_model_config(model_name, options)
        self._bridge.run_coroutine(self._verify_tokenizer())

    @property
    def weights_name(self) -> str:
        """The hub id or directory of the served model or LoRA adapter, regardless of any alias."""
        return self._served_model.weights_name

    def generate(self, request: EngineRequest, cancel_event: Event) -> Generator[EngineOutput, None, None]:
        outputs = self._bridge.iterate_outputs(self._stream_outputs(request), cancel_event)
        return postprocess_outputs(outputs, request, self.model_config.tokenizer)

    async def _find_served_model(self, model_name: str | None) -> _ServedModel:
        """Look up `model_name` in the server's model cards: by `id` first, then by `root`."""
        try:
            model_list = await self._client.request_json("/v1/models")
            cards_by_id = {card["id"]: card for card in model_list["data"]}
        except (LookupError, TypeError):
            raise EngineError(f"{self._client.server_label} returned no model list. Check the URL.") from None

        cards = list(cards_by_id.values())
        if model_name is None:
            matching_cards = cards
        elif model_name in cards_by_id:
            matching_cards = [cards_by_id[model_name]]
        else:
            matching_cards = [card for card in cards if card.get("root") == model_name]
        if not matching_cards:
            raise NotFound(
                f"{self._client.server_label} does not serve {model_name!r}, "
                f"but {', '.join(cards_by_id) or 'nothing'}. Set model to one of those, or omit it.",
                param="model",
            )

        card = matching_cards[0]
        base_card = cards_by_id.get(card.get("parent"), card)  # a LoRA adapter uses its parent's tokenizer
        return _ServedModel(
            id=card["id"],
            base_model_name=base_card.get("root") or base_card["id"],
            weights_name=card.get("root") or card["id"],
            context_length=base_card.get("max_model_len"),
        )

    def _load_model_config(self, model_name: str | None, options: Options) -> ModelConfig:
        served = self._served_model
        id_is_hub_id = "/" in served.id
        is_server_only_path = os.path.isabs(served.base_model_name) and not os.path.isdir(
            served.base_model_name
        )
        if options.tokenizer:
            config_source = str(options.tokenizer)
        elif is_server_only_path and id_is_hub_id:
            config_source = served.id  # a directory on the server is often served under the model's hub id
        else:
            config_source = served.base_model_name
        try:
            model_config = load_model_config(config_source, options)
        except NotFound as error:
            raise NotFound(
                f"{self._client.server_label} runs {served.base_model_name!r}, whose tokenizer and config "
                "must be loaded locally. Set the tokenizer option to a hub id or a directory that has them. "
                f"{error}",
                param="tokenizer",
            ) from error

        # Do not report an alias such as "default", which does not identify the model.
        default_name = served.id if id_is_hub_id else served.base_model_name
        context_limits = [limit for limit in (served.context_length, options.context_length) if limit]
        return replace(
            model_config,
            name=model_name or default_name,
            context_length=min(context_limits, default=model_config.context_length),
        )

    async def _verify_tokenizer(self) -> None:
        """Raise if the server's tokenizer differs from the local one, which would silently corrupt text."""
        tokenizer = self.model_config.tokenizer
        text = _TOKENIZER_PROBE_TEXT + tokenizer.get_token_bytes(tokenizer.eos_token_id).decode()
        body = {"model": self._served_model.id, "prompt": text, "add_special_tokens": False}
        response = await self._client.request_json("/tokenize", body)  # None if a gateway exposes only /v1
        if response and response["tokens"] != tokenizer.encode(text):
            raise InvalidRequest(
                f"{self._client.server_label} tokenizes text differently from the local tokenizer. "
                f"Set the tokenizer option to that of {self._served_model.base_model_name!r}.",
                param="tokenizer",
            )

    async def _verify_model_unchanged(self) -> None:
        """Raise if the server restarted with a different base model or LoRA adapter."""
        original = self._served_model
        current = await self._find_served_model(original.id)
        for current_name, original_name in (
            (current.base_model_name, original.base_model_name),
            (current.weights_name, original.weights_name),
        ):
            if current_name != original_name:
                raise EngineError(
                    f"{self._client.server_label} restarted with {current_name!r} instead of "
                    f"{original_name!r}. Restart this program to use that model."
                )

    def _build_request_body(self, request: EngineRequest) -> dict[str, Any]:
        # A unique salt prevents all cache hits.
        cache_salt = request.cache_scope.cache_salt if self._use_prefix_cache else uuid4().hex
        return build_sampling_kwargs(request, self.model_config.tokenizer) | {
            "model": self._served_model.id,
            "prompt": request.prompt_token_ids,
            "structured_outputs": {"grammar": request.grammar} if request.grammar else None,
            "cache_salt": cache_salt or None,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": True,
            "stream_interval": compute_stream_interval(self._bridge.active_request_count),
            "stream_options": {"include_usage": True},
        }

    async def _stream_outputs(self, request: EngineRequest) -> AsyncIterator[EngineOutput]:
        body = self._build_request_body(request)
        final_output = None
        cached_tokens = 0
        try:
            if self._server_was_down:
                await self._verify_model_unchanged()
                self._server_was_down = False
            async with aclosing(self._client.stream_events("/v1/completions", body)) as events:
                async for event in events:
                    cached_tokens = _get_cached_tokens(event) or cached_tokens
                    output = self._convert_event(request, event)
                    if output.finish_reason:
                        final_output = output  # held back until the usage event, which follows it
                    elif final_output is None:
                        yield output
            if final_output is None:
                raise EngineDown(
                    f"{self._client.server_label} closed the stream without a finish_reason. Try again."
                )
        except EngineDown:
            self._server_was_down = True
            raise
        yield replace(final_output, cached_tokens=cached_tokens)

    def _convert_event(self, request: EngineRequest, event: dict[str, Any]) -> EngineOutput:
        if not event.get("choices"):
            return EngineOutput()
        choice = event["choices"][0]
        finish_reason = convert_finish_reason(choice.get("finish_reason"))
        token_ids = choice.get("token_ids")
        if token_ids is None:
            raise EngineError(
                f"{self._client.server_label} sent no token ids. It must be vLLM 0.32 or later."
            )
        top_logprobs = (choice.get("logprobs") or {}).get("top_logprobs") or ()
        logprobs = []
        for token_id, entries in zip(token_ids, top_logprobs, strict=False):
            logprob_by_token_id = {
                int(key.removeprefix("token_id:")): value for key, value in entries.items()
            }
            logprobs.append(convert_logprobs(request, token_id, logprob_by_token_id))
        return EngineOutput(token_ids=tuple(token_ids), logprobs=tuple(logprobs), finish_reason=finish_reason)


def _get_cached_tokens(event: dict[str, Any]) -> int:
    usage = event.get("usage") or {}
    details = usage.get("prompt_tokens_details") or {}
    return details.get("cached_tokens") or 0
