"""Request fields that several protocols share, and the checks that reject unsupported fields."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from ..errors import InvalidRequest
from . import foreign_fields

PositiveInt = Annotated[int, Field(ge=1)]
# llama.cpp and Ollama write -1 for no limit.
TokenLimit = Annotated[PositiveInt | None, BeforeValidator(lambda limit: None if limit == -1 else limit)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Probability = Annotated[float, Field(ge=0, le=1)]


class _SamplingFields(BaseModel):
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Probability | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: _Probability | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(gt=0, le=10)] | None = Field(
        default=None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None


class BaseRequest(_SamplingFields):
    """Base class of every protocol's request body."""

    model_config = ConfigDict(extra="allow")

    # Undeclared fields that are accepted with any value, because they do not affect the output.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    # Undeclared fields that are accepted only with the value that leaves their feature disabled.
    no_op_values: ClassVar[Mapping[str, object]] = {}

    model: str | None = None
    stream: bool | None = None
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def template_thinking_switch(self) -> bool | None:
        """The `enable_thinking` of `chat_template_kwargs`, with which clients of vLLM toggle reasoning."""
        switch = (self.chat_template_kwargs or {}).get("enable_thinking")
        return switch if isinstance(switch, bool) else None

    def get_tenant_fields(self) -> list[str | None]:
        """Return the values that identify the end user on whose behalf the caller sends the request."""
        return [self.user, self.safety_identifier, self.cache_salt]

    def compute_cache_salt(self, caller: str) -> str:
        """Return a digest of `caller` and the tenant fields, or an empty string if all of them are unset."""
        identity = [value or "" for value in (caller, *self.get_tenant_fields())]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest() if any(identity) else ""

    def reject_unknown_fields(self) -> None:
        no_op_values = {**foreign_fields.NO_OP_VALUES, **self.no_op_values}
        for name, value in (self.model_extra or {}).items():
            if name in self.ignored_fields or name in foreign_fields.IGNORED_FIELDS or value is None:
                continue
            if value != no_op_values.get(name):
                advice = foreign_fields.suggest_replacement(name, type(self).model_fields)
                raise build_unsupported_error(name, value, advice)

    def get_sampling_overrides(self, logprobs: int | None = None) -> dict[str, Any]:
        """Return the `SamplingParams` fields that the request sets."""
        overrides = {name: getattr(self, name) for name in _SamplingFields.model_fields}
        if self.top_k == -1:  # -1 and 0 both disable top-k; engines receive 0
            overrides["top_k"] = 0
        overrides["logit_bias"] = tuple(self.logit_bias.items()) if self.logit_bias else None
        overrides["logprobs"] = logprobs
        return {name: value for name, value in overrides.items() if value is not None}


@dataclass(frozen=True)
class ParsedToolChoice:
    """The `tool_choice` of a Chat Completions or Responses request."""

    mode: Literal["none", "auto", "required"]
    allowed_tools: tuple[str, ...] | None = None  # None allows every tool
    single_call: bool = False  # a named function requires exactly one call


def accept_names(*names: str) -> Any:
    """Declare an optional field that other servers spell differently. `names` starts with OpenAI's."""
    return Field(default=None, validation_alias=AliasChoices(*names))


def serialize_arguments(arguments: Any) -> str:
    """Return the `arguments` of a call in the history as JSON text. Some clients send a parsed object."""
    if not arguments:
        return ""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def normalize_stop_strings(stop: str | list[str] | None) -> tuple[str, ...]:
    return (stop,) if isinstance(stop, str) else tuple(stop or ())


def build_unsupported_error(name: str, value: object, advice: str = "Omit the field.") -> InvalidRequest:
    return InvalidRequest(
        f"surecall does not support {name:.80}={value!r:.80}. {advice}",
        param=name,
        code="unsupported_parameter",
    )
