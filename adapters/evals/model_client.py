"""Sends one case as a chat completion request, through a surecall or an OpenAI SDK client."""

import hashlib
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import openai

from ..client import OpenAI
from ..confidence_report import WithheldCall, parse_confidence_report
from ..errors import EngineError, GrammarError
from .scoring import PredictedCall, parse_json_object
from .types import Case

# These statuses fail only their own case. Any other would recur on every case, so it aborts the run.
_CASE_ERROR_STATUSES = (400, 413, 422, 500)
_HINTS_BY_STATUS = {401: " Check the API key.", 404: " Check the model name and the /v1 in the URL."}
_MAX_ERROR_CHARACTERS = 2000
_MAX_TOOL_NAME_LENGTH = 64
_OPENAI_TOOL_NAME = re.compile(rf"[A-Za-z0-9_-]{{1,{_MAX_TOOL_NAME_LENGTH}}}")


@dataclass(frozen=True)
class Reply:
    """The response to one case. The field names are keys of the results file."""

    seconds: float
    """The request latency."""
    calls: tuple[PredictedCall, ...] = ()
    text: str = ""
    cut_off: bool = False
    """Whether the finish reason was "length"."""
    error: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    repairs: int | None = None
    forward_passes: int | None = None
    confidences: tuple[float, ...] = ()
    """The confidence of each call. Empty if the server reports none."""
    withheld_calls: tuple[WithheldCall, ...] = ()

    @property
    def confidence(self) -> float | None:
        """The lowest confidence of the calls."""
        return min(self.confidences, default=None)


def request_reply(client: openai.OpenAI, case: Case, settings: Mapping[str, Any]) -> Reply:
    """Send `case`, with `settings` as additional request fields.

    A failure specific to the case is returned in `Reply.error`. Any other raises EngineError.
    """
    if case.extraction:
        json_schema = {"name": "extraction", "schema": case.extraction.schema}
        settings = {**settings, "response_format": {"type": "json_schema", "json_schema": json_schema}}
    start_time = time.perf_counter()
    try:
        return _request_with_name_fallback(client, case, settings)
    except openai.APIStatusError as error:
        if error.status_code not in _CASE_ERROR_STATUSES and error.code != GrammarError.code:
            raise convert_api_error(client, error) from error
        return Reply(time.perf_counter() - start_time, error=_get_error_message(error))
    except openai.APITimeoutError as error:
        return Reply(time.perf_counter() - start_time, error=error.message)
    except openai.APIConnectionError as error:
        raise convert_api_error(client, error) from error


def get_redacted_url(client: openai.OpenAI) -> str:
    """Return the client's base URL without userinfo and query, which may contain secrets."""
    return str(client.base_url.copy_with(userinfo=b"", query=None)).rstrip("/")


def convert_api_error(client: openai.OpenAI, error: openai.APIError) -> EngineError:
    """Convert an SDK error to an EngineError, which names the URL if the client is remote."""
    if isinstance(client, OpenAI):
        return EngineError(_get_error_message(error))
    url = get_redacted_url(client)
    if isinstance(error, openai.APIStatusError):
        hint = _HINTS_BY_STATUS.get(error.status_code, "")
        return EngineError(f"{url} returned {error.status_code}: {_get_error_message(error)}{hint}")
    return EngineError(f"Cannot reach {url}: {error.__cause__ or error.message}")


def _get_error_message(error: openai.APIError) -> str:
    message = error.body.get("message") if isinstance(error.body, dict) else None
    return str(message or error.message)[:_MAX_ERROR_CHARACTERS].rstrip(".") + "."


def _request_with_name_fallback(client: openai.OpenAI, case: Case, settings: Mapping[str, Any]) -> Reply:
    """Send the case, and after a 400 retry it with tool names that OpenAI accepts (no dots, for example).

    The original names are tried first because they are part of the prompt.
    """
    try:
        return _request_completion(client, case.messages, case.tools, settings)
    except openai.BadRequestError:
        aliases = _build_tool_aliases(case.schemas)
        if not aliases:
            raise
    messages = [_rename_message_calls(message, aliases) for message in case.messages]
    reply = _request_completion(client, messages, _rename_functions(case.tools, aliases), settings)
    original_names = {alias: name for name, alias in aliases.items()}
    calls = tuple((original_names.get(name, name), arguments) for name, arguments in reply.calls)
    return replace(reply, calls=calls)


def _request_completion(
    client: openai.OpenAI, messages: list[Any], tools: list[Any], settings: Mapping[str, Any]
) -> Reply:
    body = {**settings, "messages": messages}
    if tools:
        body["tools"] = tools
    start_time = time.perf_counter()
    try:
        # Untyped JSON passes settings that the SDK does not know, and tolerates nonconforming responses.
        completion = client.post("/chat/completions", body=body, cast_to=object)
        return _parse_completion(completion, latency=time.perf_counter() - start_time)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        url = get_redacted_url(client)
        raise EngineError(f"{url} did not return a chat completion ({error!r}).") from error


def _parse_completion(completion: Any, latency: float) -> Reply:
    choice = completion["choices"][0]
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    usage = completion.get("usage") or {}
    surecall_usage = completion.get("surecall") or {}
    confidence_report = parse_confidence_report(surecall_usage)
    return Reply(
        seconds=latency,
        calls=tuple(
            (str(function["name"]), _parse_arguments(function.get("arguments"))) for function in functions
        ),
        text=_extract_text(message.get("content") or message.get("refusal") or ""),
        cut_off=choice.get("finish_reason") == "length",
        prompt_tokens=usage.get("prompt_tokens"),
        completion_tokens=usage.get("completion_tokens"),
        repairs=surecall_usage.get("repairs"),
        forward_passes=surecall_usage.get("forward_passes") or None,
        confidences=tuple(call.confidence for call in confidence_report.calls),
        withheld_calls=confidence_report.withheld_calls,
    )


def _extract_text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _parse_arguments(raw_arguments: Any) -> Any:
    """Parse the text of a JSON object. Other text is returned unchanged, and scores as an invalid call."""
    if not isinstance(raw_arguments, str):
        return raw_arguments
    arguments = parse_json_object(raw_arguments)
    return raw_arguments if arguments is None else arguments


def _build_tool_aliases(tool_names: Iterable[str]) -> dict[str, str]:
    """Map each tool name that OpenAI rejects to a unique name that it accepts."""
    sanitized_names = {
        name: re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_TOOL_NAME_LENGTH] for name in tool_names
    }
    aliases = {}
    for name, alias in sanitized_names.items():
        if _OPENAI_TOOL_NAME.fullmatch(name):
            continue
        if list(sanitized_names.values()).count(alias) > 1:
            suffix = "_" + hashlib.sha256(ascii(name).encode()).hexdigest()[:8]
            alias = alias[: _MAX_TOOL_NAME_LENGTH - len(suffix)] + suffix
        aliases[name] = alias
    return aliases


def _rename_message_calls(message: dict[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    if not message.get("tool_calls"):
        return message
    return {**message, "tool_calls": _rename_functions(message["tool_calls"], aliases)}


def _rename_functions(entries: list[Any], aliases: Mapping[str, str]) -> list[Any]:
    """Copy tool definitions or tool calls, replacing each `function.name` that has an alias."""
    renamed_entries = []
    for entry in entries:
        name = entry["function"]["name"]
        renamed_entries.append({**entry, "function": {**entry["function"], "name": aliases.get(name, name)}})
    return renamed_entries
