"""Chat Completions' `response_format` and Responses' `text.format`, with the schema in any known position."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from ..generation.request import ResponseFormat
from .misplaced_fields import reject_misplaced_schema

_WRAPPER_KEYS = {"name", "description", "strict", "schema"}
_SCHEMA_ROOT_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


class _JsonSchemaWrapper(BaseModel):
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _wrap_bare_schema(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("schema") is not None or data.keys() <= _WRAPPER_KEYS:
            return data
        schema = {key: value for key, value in data.items() if key not in ("name", "strict", "schema")}
        if schema.keys().isdisjoint(_SCHEMA_ROOT_KEYWORDS):
            raise ValueError(
                f"`{min(data.keys() - _WRAPPER_KEYS):.80}` is unknown; the schema goes in `schema`"
            )
        return {"schema": schema}


class ResponseFormatConfig(BaseModel):
    """Chat Completions has the schema in `json_schema.schema`; Responses and llama.cpp, in `schema`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchemaWrapper | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _check_schema_key(cls, data: Any) -> Any:
        if isinstance(data, dict) and not data.get("schema"):
            reject_misplaced_schema(data, "json_schema", "value")
        return data

    @model_validator(mode="after")
    def _check_schema_count(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise ValueError('type "json_schema" requires `schema` or `json_schema`')
        if self.type == "text" and (self.json_schema or self.definition):
            raise ValueError('a schema requires the type "json_schema", not "text"')
        if (
            self.definition
            and self.json_schema
            and self.json_schema.definition not in (None, self.definition)
        ):
            raise ValueError("`schema` and `json_schema.schema` differ; send one of them")
        return self

    def to_response_format(self) -> ResponseFormat | None:
        if self.type == "text":
            return None
        wrapper = self.json_schema or _JsonSchemaWrapper()
        schemas = [schema for schema in (wrapper.definition, self.definition) if schema is not None]
        return ResponseFormat(
            schemas[0] if schemas else {"type": "object"}, wrapper.description or self.description
        )
