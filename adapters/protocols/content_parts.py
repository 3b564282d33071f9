"""The elements of a `content` list in Chat Completions and Responses."""

from collections.abc import Sequence
from typing import Any, Self

from pydantic import BaseModel, model_validator

from .conversion import Conversion
from .misplaced_fields import reject_misplaced_content

_TEXT_TYPES = ("text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text")


class _FileFields(BaseModel):
    filename: str | None = None
    file_data: str | None = None


class ContentPart(_FileFields):
    """Text, a file, or other content that is omitted. Chat Completions nests a file's fields in `file`."""

    type: str
    text: str | None = None
    refusal: str | None = None
    file: _FileFields | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_text_key(cls, part: Any) -> Any:
        if isinstance(part, dict) and part.get("type") in _TEXT_TYPES:
            reject_misplaced_content(part, "text")
        return part

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        if self.type in _TEXT_TYPES and self.text is None and self.refusal is None:
            raise ValueError(f"content of type {self.type} requires `text`")
        return self

    def to_text(self, conversion: Conversion) -> str:
        if self.type in _TEXT_TYPES:
            return self.text or self.refusal or ""
        if self.type in ("file", "input_file"):
            file = self.file or self
            return conversion.read_file(file.file_data, file.filename)
        return conversion.omit_content(self.type)


def join_content_parts(content: str | Sequence[ContentPart] | None, conversion: Conversion) -> str:
    """Return `content` as one string, with a newline between parts."""
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(part.to_text(conversion) for part in content)
