"""Enforces the grammar of a custom tool's input.

The model calls a custom tool as a function with one string argument, so every call format can express it.
The call's grammar cannot constrain that string, because the format escapes it. An input that does not
parse is therefore generated again, as raw text under the tool's own grammar.
"""

import json
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from threading import Event

from ..engines.base import DraftHints, EngineRequest
from ..errors import InvalidRequest, RepairFailed
from ..grammar.user_grammar import UserGrammar
from ..messages import Message, ToolCall
from .cache_scope import build_cache_scope
from .cancellation import Cancelled
from .events import GenerationEvent, KeepAlive, Usage
from .limits import resolve_max_tokens
from .model import Model
from .preprocessing import PreparedRequest
from .request import AttemptTrace

INPUT_KEY = "input"


@dataclass(frozen=True)
class EnforcedCalls:
    calls: tuple[ToolCall, ...]
    usage: Usage
    truncated: bool  # a regenerated input reached `max_tokens`, so its call was dropped


def build_custom_call(name: str, input_text: str, call_id: str = "") -> ToolCall:
    """Return the function call that represents a custom tool call."""
    return ToolCall(name, json.dumps({INPUT_KEY: input_text}, ensure_ascii=False), call_id)


def get_custom_input(call: ToolCall) -> str:
    """Return the input of a validated call to a custom tool."""
    input_text: str = json.loads(call.arguments)[INPUT_KEY]
    return input_text


def enforce_input_grammars(
    calls: list[ToolCall], prepared: PreparedRequest, model: Model, choice_index: int, cancel_event: Event
) -> Generator[GenerationEvent, None, EnforcedCalls]:
    """Return `calls` with every custom input valid under its grammar. Yields only KeepAlive events."""
    grammars = {tool.name: tool.input_grammar for tool in prepared.prompt_input.tools}
    valid_calls: list[ToolCall] = []
    usage = Usage()
    for call in calls:
        grammar = grammars.get(call.name)
        if grammar and (error := grammar.find_error(get_custom_input(call))):
            regenerator = _InputRegenerator(grammar, prepared, model, choice_index, cancel_event)
            input_text = yield from regenerator.regenerate_input(call, error)
            usage += regenerator.usage
            if input_text is None:
                return EnforcedCalls(tuple(valid_calls), usage, truncated=True)
            call = build_custom_call(call.name, input_text)
        valid_calls.append(call)
    return EnforcedCalls(tuple(valid_calls), usage, truncated=False)


class _InputRegenerator:
    """Generates the input of one call again. Each attempt counts as a repair."""

    def __init__(
        self,
        grammar: UserGrammar,
        prepared: PreparedRequest,
        model: Model,
        choice_index: int,
        cancel_event: Event,
    ) -> None:
        self._grammar = grammar
        self._prepared = prepared
        self._model = model
        self._choice_index = choice_index
        self._cancel_event = cancel_event
        self.usage = Usage()

    def regenerate_input(self, call: ToolCall, error: str) -> Generator[GenerationEvent, None, str | None]:
        """Return an input that parses, or None if it reached `max_tokens`. Raise RepairFailed otherwise."""
        input_text = get_custom_input(call)
        # The first attempt only applies the grammar, so it runs even with `max_repairs=0`.
        for _ in range(max(self._model.max_repairs, 1)):
            try:
                request, prompt_text = self._build_engine_request(call.name, input_text, error)
            except InvalidRequest:  # the prompt no longer fits the context
                break
            input_text, truncated = yield from self._generate_text(request)
            new_error = self._grammar.find_error(input_text)
            if on_attempt := self._prepared.on_attempt:
                problems = (f"{call.name}: {new_error}",) if new_error else ()
                on_attempt(AttemptTrace(self._choice_index, prompt_text, input_text, problems))
            if truncated:
                return None
            if new_error is None:
                return input_text
            error = new_error
        raise RepairFailed(
            f"The input for {call.name} does not match the tool's grammar: {error}. "
            f"The model's last output was: {input_text:.2000}",
            details={"raw_output": input_text, "problems": [f"{call.name}: {error}"]},
        )

    def _build_engine_request(self, name: str, input_text: str, error: str) -> tuple[EngineRequest, str]:
        """Return the request that shows the model its invalid `input_text`, and the text of its prompt."""
        prepared, model = self._prepared, self._model
        call = build_custom_call(name, input_text, "repair/input")
        feedback = model.prompts.render("repair_custom_input", name=name, error=error)
        messages = (
            *prepared.prompt_input.messages,
            Message("assistant", calls=(call,)),
            Message("tool", feedback, call_id=call.id, name=name),
        )
        # The empty prefix skips the model's reasoning.
        prompt_input = replace(prepared.prompt_input, messages=messages, assistant_prefix="", purpose="turn")
        prompt = model.renderer.render(prompt_input)
        request = EngineRequest(
            prompt_token_ids=prompt.token_ids,
            grammar=self._grammar.render_grammar(model.tokenizer),
            sampling_params=replace(prepared.sampling_params, logprobs=None),
            max_tokens=resolve_max_tokens(model, len(prompt.token_ids), prepared.max_tokens),
            draft_hints=DraftHints(source_texts=(input_text,)),
            cache_scope=build_cache_scope(prepared, prompt, model),
        )
        return request, prompt.text

    def _generate_text(self, request: EngineRequest) -> Generator[GenerationEvent, None, tuple[str, bool]]:
        """Return the generated text, and whether it reached `max_tokens`."""
        tokenizer = self._model.tokenizer
        token_ids: list[int] = []
        self.usage += Usage(prompt_tokens=len(request.prompt_token_ids), repairs=1)
        with closing(self._model.engine.generate(request, self._cancel_event)) as outputs:
            for output in outputs:
                self.usage += Usage(
                    completion_tokens=len(output.token_ids),
                    cached_tokens=output.cached_tokens,
                    forward_passes=output.forward_passes,
                )
                token_ids += (token for token in output.token_ids if token not in tokenizer.stop_token_ids)
                if output.finish_reason:
                    return tokenizer.decode(token_ids), output.finish_reason == "length"
                yield KeepAlive(self._choice_index)
        raise Cancelled()
