"""Reasoning and structured output fields that clients of other servers send, converted to surecall's."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from llguidance.gbnf_to_lark import any_to_lark
from pydantic import BaseModel, Field, Json, model_validator

from ..errors import InvalidRequest
from ..generation.request import ResponseFormat
from ..grammar.lark import join_alternatives, quote_literal
from ..grammar.user_grammar import MAX_GRAMMAR_LENGTH, UserGrammar, compile_user_grammar
from .base_models import BaseRequest, ReasoningEffort

_JsonSchema = dict[str, Any] | Json[dict[str, Any]]
_GrammarText = Annotated[str, Field(min_length=1, max_length=MAX_GRAMMAR_LENGTH)]
# Top-level fields of llama.cpp, Ollama and earlier vLLM releases, and their `structured_outputs` keys.
_CONSTRAINT_KEYS_BY_FIELD = {
    **dict.fromkeys(("format", "guided_json", "json_schema"), "json"),
    **dict.fromkeys(("grammar", "guided_grammar"), "grammar"),
    "guided_choice": "choice",
    "guided_regex": "regex",
}


class StructuredOutputs(BaseModel, extra="forbid"):
    """vLLM's `structured_outputs`: one constraint on the answer."""

    json_schema: _JsonSchema | None = Field(default=None, alias="json")
    json_object: bool | None = None
    choice: Annotated[list[_GrammarText], Field(min_length=1)] | None = None
    regex: _GrammarText | None = None
    grammar: _GrammarText | None = None  # in GBNF or Lark

    @model_validator(mode="after")
    def _check_one_constraint(self) -> Self:
        constraints = (self.json_schema, self.json_object or None, self.choice, self.regex, self.grammar)
        if sum(constraint is not None for constraint in constraints) != 1:
            raise ValueError("set exactly one of `json`, `json_object`, `choice`, `regex` and `grammar`")
        return self

    def to_response_format(self) -> ResponseFormat | None:
        if self.json_object:
            return ResponseFormat({"type": "object"})
        return None if self.json_schema is None else ResponseFormat(self.json_schema)

    def to_answer_grammar(self) -> UserGrammar | None:
        if self.choice:
            lark = f"start: {join_alternatives(map(quote_literal, self.choice))}"
            return compile_user_grammar("lark", lark, "structured_outputs.choice")
        if self.regex:
            return compile_user_grammar("regex", self.regex, "structured_outputs.regex")
        if self.grammar:
            return compile_user_grammar("lark", _convert_to_lark(self.grammar), "structured_outputs.grammar")
        return None


def _convert_to_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises plain `Exception`
        raise InvalidRequest(
            f"The grammar is neither Lark with a `start` rule nor GBNF with a `root` rule: {error!s:.200}",
            param="structured_outputs.grammar",
        ) from None


class StructuredOutputsRequest(BaseRequest):
    """A request that accepts `structured_outputs`, and each other server's name for one of its keys."""

    structured_outputs: StructuredOutputs | None = None

    @model_validator(mode="before")
    @classmethod
    def _collect_constraints(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        body = dict(body)
        constraints = [body.get("structured_outputs")]
        for name, key in _CONSTRAINT_KEYS_BY_FIELD.items():
            value = body.pop(name, None)
            if value == "json" and name == "format":
                constraints.append({"json_object": True})
            elif value not in (None, ""):
                constraints.append({key: value})
        constraints = list(filter(None, constraints))
        if len(constraints) > 1:
            raise ValueError("it constrains the answer in several fields; keep only `structured_outputs`")
        return body | {"structured_outputs": constraints[0] if constraints else None}


class ReasoningConfig(BaseModel, extra="forbid"):
    """The `reasoning` object of OpenRouter and Ollama."""

    effort: ReasoningEffort | None = None
    enabled: bool | None = None
    exclude: bool | None = None  # the model reasons, but the response omits the reasoning
    summary: str | None = None  # ignored: the response has the whole reasoning

    @model_validator(mode="before")
    @classmethod
    def _reject_token_budget(cls, config: Any) -> Any:
        if isinstance(config, dict) and "max_tokens" in config:
            raise ValueError("`max_tokens` is not supported; use `effort`, which sets a token budget")
        return config


class ThinkingSwitch(BaseModel, extra="forbid"):
    """The `thinking` object of DeepSeek."""

    type: Literal["enabled", "disabled"]


def resolve_reasoning_effort(settings: Iterable[ReasoningEffort | bool | None]) -> ReasoningEffort | None:
    """Combine efforts and on/off switches. The first effort wins, but on and off must not both occur."""
    given_settings = [setting for setting in settings if setting is not None]
    switches = {setting not in (False, "none", "minimal") for setting in given_settings}
    if len(switches) > 1:
        raise InvalidRequest(
            "The request both enables and disables reasoning. Send only `reasoning_effort`.",
            param="reasoning_effort",
        )
    if not switches:
        return None
    default_effort: ReasoningEffort = "high" if switches.pop() else "none"
    return next((setting for setting in given_settings if isinstance(setting, str)), default_effort)
