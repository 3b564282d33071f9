"""Handler for OpenAI's Completions: continues raw text, with no chat template or tools."""

import secrets
import time
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, StrictInt

from ..errors import InvalidRequest
from ..generation.completion import start_completion
from ..generation.events import (
    ChoiceFinished,
    ContentDelta,
    GenerationEvent,
    TokenLogprob,
    Usage,
    collect_events,
)
from ..generation.request import GenerationRequest
from .base_models import PositiveInt, TokenLimit, build_unsupported_error, normalize_stop_strings
from .chat import format_logprobs, format_usage
from .chat_extensions import StructuredOutputsRequest
from .http import (
    SSE_DONE,
    SSE_KEEP_ALIVE,
    JsonObject,
    ModelResolver,
    Request,
    Response,
    encode_json,
    encode_sse_event,
    format_openai_error,
    parse_body,
    report_error,
    report_stream_usage,
)


class CompletionsRequest(StructuredOutputsRequest):
    no_op_values: ClassVar[Mapping[str, object]] = {"suffix": ""}

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: TokenLimit = Field(default=None, validation_alias=AliasChoices("max_tokens", "n_predict"))
    n: PositiveInt | None = None
    best_of: PositiveInt | None = None
    stop: str | list[str] | None = None
    echo: bool | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    stream_options: dict[str, Any] | None = None

    def get_prompts(self) -> list[Any]:
        """Return `prompt` as a list of prompts, each a string or a list of token ids."""
        if isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int):
            return self.prompt
        return [self.prompt]

    def to_generation_request(self, caller: str = "") -> GenerationRequest:
        self.reject_unknown_fields()
        choice_count = self.n or 1
        if self.best_of and self.best_of > choice_count:  # would require ranking the candidates
            raise build_unsupported_error("best_of", self.best_of)
        if self.echo and self.logprobs is not None:
            raise InvalidRequest(
                "surecall does not return prompt logprobs. Omit `echo` or `logprobs`.", param="echo"
            )
        if self.structured_outputs and self.structured_outputs.to_response_format():
            raise InvalidRequest(
                "For JSON, send `response_format` to /v1/chat/completions.", param="structured_outputs"
            )
        return GenerationRequest(
            messages=(),
            answer_grammar=self.structured_outputs.to_answer_grammar() if self.structured_outputs else None,
            sampling_overrides=self.get_sampling_overrides(self.logprobs),
            max_tokens=self.max_tokens,
            stop=normalize_stop_strings(self.stop),
            n=choice_count,
            cache_salt=self.compute_cache_salt(caller),
        )


def create_completion(request: Request, resolve_model: ModelResolver) -> Response:
    body = parse_body(CompletionsRequest, request.body)
    generation_request = body.to_generation_request(request.caller)
    prompts = body.get_prompts()
    model = resolve_model(body.model)
    events = start_completion(prompts, generation_request, model, request.cancel)
    choice_prompts: list[str] = []
    for prompt in prompts:
        prompt_text = prompt if isinstance(prompt, str) else model.tokenizer.decode(prompt)
        choice_prompts += [prompt_text] * generation_request.n
    formatter = _ChoiceFormatter(body, choice_prompts)
    envelope = {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": model.name,
    }
    if body.stream:
        return Response(200, _stream_chunks(events, formatter, body, envelope, request))
    completed_choices, usage = collect_events(events)
    choices = [
        formatter.format_choice(
            choice.finished.choice_index, choice.text, choice.logprobs, choice.finished.reason
        )
        for choice in completed_choices
    ]
    return Response(200, encode_json(envelope | {"choices": choices} | format_usage(usage)), usage)


class _ChoiceFormatter:
    """Formats complete choices or their deltas, and tracks `echo` and `text_offset` across deltas."""

    def __init__(self, body: CompletionsRequest, choice_prompts: list[str]) -> None:
        self._include_logprobs = body.logprobs is not None
        self._pending_echoes = dict(enumerate(choice_prompts)) if body.echo else {}
        self._text_offsets = [len(prompt) for prompt in choice_prompts]

    def format_choice(
        self,
        choice_index: int,
        text: str = "",
        logprobs: Iterable[TokenLogprob] = (),
        finish_reason: str | None = None,
    ) -> JsonObject:
        return {
            "index": choice_index,
            "text": self._pending_echoes.pop(choice_index, "") + text,
            "logprobs": self._format_logprobs(choice_index, logprobs) if self._include_logprobs else None,
            "finish_reason": finish_reason,
        }

    def _format_logprobs(self, choice_index: int, logprobs: Iterable[TokenLogprob]) -> JsonObject:
        entries = format_logprobs(logprobs)["content"]
        text_offsets = []
        for entry in entries:
            text_offsets.append(self._text_offsets[choice_index])
            self._text_offsets[choice_index] += _count_characters(entry["bytes"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {candidate["token"]: candidate["logprob"] for candidate in entry["top_logprobs"]}
                for entry in entries
            ],
            "text_offset": text_offsets,
        }


def _count_characters(utf8_bytes: Iterable[int]) -> int:
    """Count the characters that start in `utf8_bytes`: every byte but a continuation byte (10xxxxxx)."""
    return sum(1 for byte in utf8_bytes if byte & 0xC0 != 0x80)


def _stream_chunks(
    events: Generator[GenerationEvent, None, None],
    formatter: _ChoiceFormatter,
    body: CompletionsRequest,
    envelope: JsonObject,
    request: Request,
) -> Generator[bytes, None, None]:
    with closing(events):
        try:
            for event in report_stream_usage(events, request):
                match event:
                    case ContentDelta():
                        choice = formatter.format_choice(event.choice_index, event.text, event.logprobs)
                        yield encode_sse_event(envelope | {"choices": [choice]})
                    case ChoiceFinished():
                        choice = formatter.format_choice(event.choice_index, finish_reason=event.reason)
                        yield encode_sse_event(envelope | {"choices": [choice]})
                    case Usage():
                        if body.stream_options and body.stream_options.get("include_usage"):
                            yield encode_sse_event(envelope | {"choices": []} | format_usage(event))
                    case _:
                        yield SSE_KEEP_ALIVE
        except Exception as exception:
            yield encode_sse_event(format_openai_error(report_error(exception, request)))
    yield SSE_DONE
