"""A scripted engine, for testing a program without a model."""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import cache
from threading import Event, Lock
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from .engines.base import EngineOutput, EngineRequest, ModelConfig, SamplingParams, TokenLogprobs
from .errors import EngineError
from .formats.renderer import PromptRenderer
from .grammar.tokenizer import Tokenizer
from .messages import ToolCall
from .prompt_loader import PromptLoader

ScriptedReply = str | ToolCall | Sequence[str | ToolCall] | Exception
_MAX_RECORDED_PROMPTS = 100
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{# Replies may open with <think> and </think>. #}"
)


def call(name: str, arguments: Mapping[str, Any] | str | None = None) -> ToolCall:
    """Return a tool call for a script. A string `arguments` is used verbatim, even if it is invalid JSON."""
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    return ToolCall(name, arguments)


class ScriptedEngine:
    """An engine that generates the next item of `replies` for each request, including each retry.

    A reply is raw model output, a `call(...)`, a list of text and calls, or an exception for the engine
    to raise. `replies` may also be a function from the prompt text to a reply. The grammar is not
    enforced, so a reply can be invalid; validation and retries run as they do with a real model.

    The default tokenizer has one token per byte and needs no download. With a transformers `tokenizer`,
    prompts and calls use that model's format. `delay` is the time per token, in seconds.
    """

    def __init__(
        self,
        replies: Iterable[ScriptedReply] | ToolCall | Callable[[str], ScriptedReply],
        *,
        tokenizer: Any = None,
        context_length: int = 10_000_000,
        delay: float = 0.0,
    ) -> None:
        self._reply_function: Callable[[str], ScriptedReply] | None = None
        self._remaining_replies: Iterator[ScriptedReply] = iter(())
        if callable(replies):
            self._reply_function = replies
        elif isinstance(replies, str | ToolCall):
            self._remaining_replies = iter([replies])
        else:
            self._remaining_replies = iter(replies)
        self._delay = delay
        self._lock = Lock()
        self._request_count = 0
        self._used_reply_count = 0
        self._prompts: deque[str] = deque(maxlen=_MAX_RECORDED_PROMPTS)
        self.model_config = ModelConfig(
            name="scripted",
            tokenizer=_get_tokenizer(tokenizer),
            context_length=context_length,
            default_sampling_params=SamplingParams(),
            enforces_grammar=False,
            default_max_tokens=context_length,  # scripted replies are finite, so they need no lower limit
        )
        renderer = PromptRenderer(self.model_config.name, self.model_config.tokenizer, PromptLoader())
        self._call_syntax = renderer.profile.syntax

    @property
    def prompts(self) -> list[str]:
        """The text of the 100 most recent prompts, oldest first."""
        with self._lock:
            return list(self._prompts)

    def generate(self, request: EngineRequest, cancel_event: Event) -> Generator[EngineOutput, None, None]:
        tokenizer = self.model_config.tokenizer
        reply = self._get_next_reply(tokenizer.decode(request.prompt_token_ids))
        if isinstance(reply, Exception):
            if hasattr(reply, "status"):  # already has an HTTP status, as `SurecallError` does
                raise reply
            raise EngineError(f"The engine failed: {reply}")
        yield EngineOutput()

        token_ids = [*tokenizer.encode(self._format_reply(reply)), tokenizer.eos_token_id]
        for token_id in token_ids[: request.max_tokens]:
            if self._delay:
                cancel_event.wait(self._delay)
            if cancel_event.is_set():
                return
            yield _build_token_output(token_id, request.sampling_params.logprobs)
        yield EngineOutput(finish_reason="length" if len(token_ids) > request.max_tokens else "stop")

    def _get_next_reply(self, prompt: str) -> ScriptedReply:
        with self._lock:
            self._prompts.append(prompt)
            self._request_count += 1
            if self._reply_function is None:
                return self._pop_reply()
        return self._reply_function(prompt)  # outside the lock, because it may block

    def _pop_reply(self) -> ScriptedReply:
        try:
            reply = next(self._remaining_replies)
        except StopIteration:
            raise EngineError(
                f"ScriptedEngine received request {self._request_count}, "
                f"but `replies` has only {self._used_reply_count} items."
            ) from None
        self._used_reply_count += 1
        return reply

    def _format_reply(self, reply: str | ToolCall | Sequence[str | ToolCall]) -> str:
        """Return the raw model output for `reply`: its text, then its calls in the model's syntax."""
        parts = [reply] if isinstance(reply, str | ToolCall) else reply
        text = "".join(part for part in parts if isinstance(part, str))
        calls = [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]
        if calls:
            syntax = self._call_syntax
            text = (syntax.format_preamble(text) if text else "") + syntax.format_calls(calls)
        return text


def _build_token_output(token_id: int, num_top_logprobs: int | None) -> EngineOutput:
    """Return the output for one token. Every scripted token has probability 1."""
    if num_top_logprobs is None:
        return EngineOutput(token_ids=(token_id,))
    top_logprobs = ((token_id, 0.0),) if num_top_logprobs > 0 else ()
    return EngineOutput(token_ids=(token_id,), logprobs=(TokenLogprobs(0.0, top_logprobs),))


@cache
def _get_tokenizer(hf_tokenizer: Any) -> Tokenizer:
    if hf_tokenizer is None:
        hf_tokenizer = _build_byte_level_tokenizer()
    return Tokenizer(hf_tokenizer)


def _build_byte_level_tokenizer() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    # `use_regex` splits text into words. Without it, the BPE word cache would retain whole replies.
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=True)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer_class: Any = PreTrainedTokenizerFast  # its constructor is untyped
    return tokenizer_class(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_CHAT_TEMPLATE)
