"""Converts generation events to a Responses object and to its stream events."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..generation.events import (
    ChoiceFinished,
    ContentDelta,
    GenerationEvent,
    KeepAlive,
    ReasoningDelta,
    TokenLogprob,
    ToolCalls,
    Usage,
)
from ..messages import ToolCall
from .chat import format_logprobs
from .confidence import format_confidence
from .conversion import Conversion, format_surecall_field
from .http import (
    JsonObject,
)
from .responses_items import format_call_item
from .responses_request import ResponsesRequest

# The field that streams as a delta, and the name of its events, by the type of a call item.
_STREAMED_FIELDS = {
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}
_ID_PREFIXES = {"function_call": "fc", "custom_tool_call": "ctc"}


class ResponseBuilder:
    """Builds the response object and its stream events in one pass, so that the two always agree.

    `save_response` receives the final response before the last event, and returns whether it stored it.
    """

    def __init__(
        self,
        body: ResponsesRequest,
        model_name: str,
        conversion: Conversion,
        save_response: Callable[[JsonObject], bool],
    ) -> None:
        self._conversion = conversion
        self._save_response = save_response
        self._output_items: list[JsonObject] = []
        self._open_item: _TextItemBuilder | None = None
        self.usage: Usage | None = None
        self.response: JsonObject = body.get_echoed_fields() | {
            "id": _generate_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output_items,
            "usage": None,
        }

    def build_status_event(self, status: str) -> JsonObject:
        return {"type": f"response.{status}", "response": self.response}

    def process_events(self, events: Iterable[GenerationEvent]) -> Iterator[JsonObject | KeepAlive]:
        """Update `response` from `events`, and yield the stream events. `KeepAlive` passes through."""
        yield self.build_status_event("created")
        yield self.build_status_event("in_progress")
        confidence_entries: JsonObject = {}
        for event in events:
            if isinstance(event, ChoiceFinished):
                confidence_entries = format_confidence([event], self._conversion.tool_set)
            match event:
                case KeepAlive():
                    yield event
                case ReasoningDelta():
                    yield from self._append_text(event.text, is_reasoning=True)
                case ContentDelta():
                    yield from self._append_text(event.text, event.logprobs)
                case ToolCalls():
                    yield from self._close_text_item("completed")
                    for call in event.calls:
                        yield from self._add_call(call)
                case ChoiceFinished(reason="length"):
                    yield from self._close_text_item("incomplete")
                    self.response |= {
                        "status": "incomplete",
                        "incomplete_details": {"reason": "max_output_tokens"},
                    }
                case ChoiceFinished():
                    if event.reason == "stop":  # empty output still needs a message item
                        yield from self._append_text("")
                    yield from self._close_text_item("completed")
                    self.response |= {"status": "completed", "completed_at": int(time.time())}
                case Usage():
                    self.usage = event
                    self.response |= _format_usage(event) | format_surecall_field(event, self._conversion)
                    self.response["surecall"] |= confidence_entries
                    if self.response["store"]:
                        self.response["store"] = self._save_response(self.response)
                    yield self.build_status_event(self.response["status"])

    def _append_text(
        self, text: str, logprobs: Iterable[TokenLogprob] = (), is_reasoning: bool = False
    ) -> Iterator[JsonObject]:
        if self._open_item is None or self._open_item.is_reasoning != is_reasoning:
            yield from self._close_text_item("completed")
            self._open_item = _TextItemBuilder(len(self._output_items), is_reasoning)
            yield from self._open_item.build_start_events()
        if text:
            yield self._open_item.append_delta(text, format_logprobs(logprobs)["content"])

    def _close_text_item(self, status: str) -> Iterator[JsonObject]:
        text_item = self._open_item
        if text_item is None:
            return
        self._open_item = None
        yield from text_item.build_done_events()
        yield self._finish_item(text_item.build_item(status, [text_item.build_content_part()]))

    def _add_call(self, call: ToolCall) -> Iterator[JsonObject]:
        output_index = len(self._output_items)
        item = format_call_item(call, self._conversion.tool_set.get_tool(call.name))
        item |= {"id": _generate_id(_ID_PREFIXES.get(item["type"], "tc")), "status": "in_progress"}
        if item["type"] in _STREAMED_FIELDS:
            field, event_name = _STREAMED_FIELDS[item["type"]]
            item_location = {"item_id": item["id"], "output_index": output_index}
            yield _build_item_added_event(output_index, item | {field: ""})
            yield {"type": f"{event_name}.delta", **item_location, "delta": item[field]}
            yield {"type": f"{event_name}.done", **item_location, "name": item["name"], field: item[field]}
        else:
            yield _build_item_added_event(output_index, item)
        yield self._finish_item(item | {"status": "completed"})

    def _finish_item(self, item: JsonObject) -> JsonObject:
        """Append `item` to the response's output, and return its `output_item.done` event."""
        output_index = len(self._output_items)
        self._output_items.append(item)
        return {"type": "response.output_item.done", "output_index": output_index, "item": item}


class _TextItemBuilder:
    """Accumulates deltas into one `message` or `reasoning` output item, which has one content part."""

    def __init__(self, output_index: int, is_reasoning: bool) -> None:
        self.is_reasoning = is_reasoning
        self._part_type = "reasoning_text" if is_reasoning else "output_text"
        self._item_id = _generate_id("rs" if is_reasoning else "msg")
        self._output_index = output_index
        self._deltas: list[str] = []
        self._logprobs: list[JsonObject] = []

    def build_item(self, status: str, content: list[JsonObject]) -> JsonObject:
        shared_fields = {"id": self._item_id, "status": status, "content": content}
        if self.is_reasoning:
            return {"type": "reasoning", "summary": [], **shared_fields}
        return {"type": "message", "role": "assistant", **shared_fields}

    def build_content_part(self) -> JsonObject:
        part: JsonObject = {"type": self._part_type, "text": "".join(self._deltas)}
        if not self.is_reasoning:
            part |= {"annotations": [], "logprobs": self._logprobs}
        return part

    def build_start_events(self) -> Iterator[JsonObject]:
        yield _build_item_added_event(self._output_index, self.build_item("in_progress", []))
        yield self._build_event("content_part.added", part=self.build_content_part())

    def append_delta(self, text: str, logprobs: list[JsonObject]) -> JsonObject:
        """Append `text` and `logprobs`, and return their delta event."""
        self._deltas.append(text)
        self._logprobs += logprobs
        return self._build_event(f"{self._part_type}.delta", delta=text, logprobs=logprobs)

    def build_done_events(self) -> Iterator[JsonObject]:
        part = self.build_content_part()
        yield self._build_event(f"{self._part_type}.done", text=part["text"], logprobs=self._logprobs)
        yield self._build_event("content_part.done", part=part)

    def _build_event(self, event_name: str, **fields: Any) -> JsonObject:
        part_location = {"item_id": self._item_id, "output_index": self._output_index, "content_index": 0}
        return {"type": f"response.{event_name}", **part_location, **fields}


def _build_item_added_event(output_index: int, item: JsonObject) -> JsonObject:
    return {"type": "response.output_item.added", "output_index": output_index, "item": item}


def _generate_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _format_usage(usage: Usage) -> JsonObject:
    return {
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
    }
