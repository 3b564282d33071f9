"""Converts the result of an MCP tool call to the value that the model receives."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..exact_json import dump_json, parse_exact_json
from ..pagination import serialize_result
from ..tools import ToolError
from .mcp_wire import EXACT_CONTENT_KEY

if TYPE_CHECKING:
    from mcp import types


def convert_result(result: "types.CallToolResult") -> Any:
    """Return the structured content, the content blocks, or both if they differ; or raise `ToolError`."""
    parts = list(map(_convert_block, result.content))
    structured_content = result.structured_content
    if result.meta and EXACT_CONTENT_KEY in result.meta:
        structured_content = parse_exact_json(result.meta[EXACT_CONTENT_KEY])

    if structured_content is not None:
        value = structured_content
        # Servers wrap a value that is not an object as {"result": value}.
        if isinstance(value, dict) and value.keys() == {"result"}:
            value = value["result"]
        parts = _remove_copies(parts, [structured_content, *_iter_list_items(value)])
        if not result.is_error:
            return {"content": _unwrap_single(parts), "structuredContent": value} if parts else value
        parts.append(value)
    if result.is_error:
        raise ToolError("\n".join(map(serialize_result, parts)))
    return _unwrap_single(parts)


def _convert_block(content: Any) -> Any:
    block = content.resource if content.type == "resource" else content
    # Base64 data would fill the context, so a binary block is reduced to its metadata.
    metadata = block.model_dump(mode="json", include={"type", "uri", "name", "mime_type"}, exclude_none=True)
    return getattr(block, "text", metadata)


def _unwrap_single(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else parts


def _iter_list_items(value: Any) -> Iterator[Any]:
    """Yield `value` and the items of nested lists, which servers send as one text block each."""
    yield value
    if isinstance(value, list):
        for item in value:
            yield from _iter_list_items(item)


def _remove_copies(parts: list[Any], values: list[Any]) -> list[Any]:
    """Remove the text parts that are empty, or that hold one of `values` as plain text or as JSON."""
    known_texts = {"", *map(serialize_result, values)}

    def is_copy(text: str) -> bool:
        if text in known_texts:
            return True
        with suppress(ValueError, RecursionError):
            parsed = parse_exact_json(text)
            return dump_json(parsed) in known_texts or parsed in values
        return False

    return [part for part in parts if not (isinstance(part, str) and is_copy(part))]
