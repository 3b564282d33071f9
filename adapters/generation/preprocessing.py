"""Validates a request and derives its prompt input, output constraints and sampling parameters."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..caching import cache_by_size
from ..engines.base import SamplingParams
from ..errors import InvalidRequest
from ..formats.renderer import PromptInput
from ..grammar.builder import OutputConstraints
from ..schema.validation import SCHEMA_CACHE_BYTES, Schema, get_cached_schema
from ..schema.variants import get_property_types
from .history import get_message_texts, normalize_messages
from .limits import MAX_CALLS_PER_CHOICE, validate_request_limits, validate_text_length
from .model import Model
from .request import AttemptTrace, FeatureObserver, GenerationRequest

# Maximum reasoning tokens by `reasoning_effort`. Higher efforts are limited only by `max_tokens`.
_THINKING_BUDGETS = {"none": 0, "minimal": 0, "low": 1024, "medium": 4096}
_get_cached_property_types = cache_by_size(
    SCHEMA_CACHE_BYTES, lambda _, schema, key: schema.nbytes + len(key)
)(get_property_types)


@dataclass(frozen=True)
class PreparedRequest:
    """The input of one attempt. A retry is a modified copy."""

    prompt_input: PromptInput
    constraints: OutputConstraints
    tool_schemas: dict[str, Schema]  # as declared in the request, also for tools that may not be called
    sampling_params: SamplingParams
    thinking_budget: int | None
    max_tokens: int | None
    stop: tuple[str, ...]
    predicted_output: str = ""  # text that the output will mostly repeat; only a draft hint
    cache_salt: str = ""
    on_attempt: Callable[[AttemptTrace], None] | None = None
    on_features: FeatureObserver | None = None

    def get_argument_types(self, tool_name: str, key: str) -> set[str]:
        """Return the JSON types that the tool accepts for the argument `key`."""
        if tool_name not in self.tool_schemas:
            return {"string"}
        return _get_cached_property_types(self.tool_schemas[tool_name], key)

    def with_constraints(self, **changes: Any) -> "PreparedRequest":
        """Return a copy with the given `OutputConstraints` fields replaced."""
        return replace(self, constraints=replace(self.constraints, **changes))

    def without_tools(self) -> "PreparedRequest":
        """Return a copy that hides the tools."""
        prompt_input = replace(self.prompt_input, tools=(), purpose="declined")
        return replace(self, prompt_input=prompt_input).with_constraints(tools=())


def prepare_request(request: GenerationRequest, model: Model) -> PreparedRequest:
    """Return the input of the first attempt. Raises InvalidRequest if `request` is invalid."""
    validate_request_limits(request)
    if not request.messages:
        raise InvalidRequest("There must be at least one message.", param="messages")
    validate_text_length(model, _count_prompt_characters(request))

    tool_schemas = {}
    for tool in request.tools:
        parameters = {} if tool.parameters is None else tool.parameters
        tool_schemas[tool.name] = get_cached_schema(parameters, f"the tool {tool.name!r}")
    callable_schemas = _select_callable_tools(request, tool_schemas)
    must_call = request.tool_choice == "required"
    response_format = None if must_call else request.response_format
    if response_format and request.assistant_prefix is not None:
        raise InvalidRequest(
            "An answer with a response format cannot continue an assistant message. Send only one of them.",
            param="messages",
        )
    thinking_budget = _THINKING_BUDGETS.get(request.reasoning_effort or "")
    messages = normalize_messages(request.messages, model.prompts.render("no_result"))
    history_has_calls = any(message.calls for message in messages)

    prompt_input = PromptInput(
        messages,
        # When calling is optional, hide the disallowed tools: the model would try to call them.
        tools=tuple(tool for tool in request.tools if must_call or tool.name in callable_schemas),
        must_call=must_call,
        answer_schema=response_format.schema if response_format else None,
        answer_description=response_format.description if response_format else None,
        template_kwargs=request.template_kwargs,
        cache_salt=request.cache_salt,
        enable_thinking=None if request.reasoning_effort is None else thinking_budget != 0,
        assistant_prefix=request.assistant_prefix,
    )
    constraints = OutputConstraints(
        tools=tuple(callable_schemas.items()),
        must_call=must_call,
        # One call above the limit shows that the model had more to make.
        max_calls=MAX_CALLS_PER_CHOICE + 1 if request.parallel_tool_calls else 1,
        relaxed=True,
        answer_schema=(
            get_cached_schema(response_format.schema, "the response format") if response_format else None
        ),
        markup_is_text=not request.tools and request.tool_choice != "none" and not history_has_calls,
    )
    return PreparedRequest(
        prompt_input=prompt_input,
        constraints=constraints,
        tool_schemas=tool_schemas,
        sampling_params=resolve_sampling_params(request, model),
        thinking_budget=thinking_budget,
        max_tokens=request.max_tokens,
        stop=() if response_format else request.stop,  # a stop string would truncate a JSON answer
        cache_salt=request.cache_salt,
        on_attempt=request.on_attempt,
        on_features=request.on_features,
    )


def resolve_sampling_params(request: GenerationRequest, model: Model) -> SamplingParams:
    """Apply the request's sampling overrides to the model's defaults."""
    overrides = request.sampling_overrides
    sampling_params = replace(model.config.default_sampling_params, **overrides)
    is_greedy_by_default = not sampling_params.temperature and "temperature" not in overrides
    if is_greedy_by_default and overrides.keys() & {"top_p", "top_k", "min_p"}:
        # Greedy decoding would ignore these parameters.
        sampling_params = replace(sampling_params, temperature=1.0)
    vocab_size = model.tokenizer.vocab_size
    for token_id, _ in sampling_params.logit_bias:
        if not 0 <= token_id < vocab_size:
            raise InvalidRequest(
                f"logit_bias names token {token_id}, but token ids range from 0 to {vocab_size - 1}.",
                param="logit_bias",
            )
    return sampling_params


def offset_seed(sampling_params: SamplingParams, offset: int) -> SamplingParams:
    """Add `offset` to the seed, if there is one, so that the choices of a seeded request differ."""
    if sampling_params.seed is None:
        return sampling_params
    return replace(sampling_params, seed=sampling_params.seed + offset)


def _count_prompt_characters(request: GenerationRequest) -> int:
    """Return a lower bound on the length of the rendered prompt."""
    texts = [text for message in request.messages for text in get_message_texts(message)]
    if request.tool_choice != "none" and request.allowed_tools is None:
        texts += [f"{tool.description}{tool.parameters}" for tool in request.tools]
    return sum(map(len, texts))


def _select_callable_tools(request: GenerationRequest, tool_schemas: dict[str, Schema]) -> dict[str, Schema]:
    """Return the schemas of the tools that `tool_choice` and `allowed_tools` permit."""
    names = tuple(tool_schemas) if request.allowed_tools is None else request.allowed_tools
    for name in names:
        if name not in tool_schemas:
            declared_names = json.dumps(list(tool_schemas), ensure_ascii=False)
            raise InvalidRequest(
                f"tool_choice names {name!r}, which is not among the tools {declared_names:.300}.",
                param="tool_choice",
            )
    if request.tool_choice == "required" and not names:
        raise InvalidRequest(
            "tool_choice requires a call, but there are no tools to call.", param="tool_choice"
        )
    if request.tool_choice == "none":
        return {}
    return {name: tool_schemas[name] for name in names}
