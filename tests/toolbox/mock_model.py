"""The SDK's own clients with scripted replies. Unlike with surecall's client, calls arrive unvalidated."""

import asyncio
import json

import httpx2
import openai


def make_call(name, arguments=None, /, **kwargs):
    """Return a scripted call. The arguments are raw JSON text, a dict, or keywords."""
    return name, arguments if isinstance(arguments, str) else json.dumps(arguments or kwargs)


class MockModel:
    """Returns `replies` in order, and "Done." after the last one.

    A reply is text, a call, a list of calls, an HTTP response, or a function of the request body that
    returns one of those.
    """

    def __init__(self, *replies, model_names=()):
        self.replies = list(replies)
        self.requests = []
        self._model_names = model_names
        transport = httpx2.MockTransport(self._handle_request)
        options = {"api_key": "unused", "base_url": "http://model.test/v1", "max_retries": 0}
        self.client = openai.OpenAI(http_client=httpx2.Client(transport=transport), **options)
        self.async_client = openai.AsyncOpenAI(http_client=httpx2.AsyncClient(transport=transport), **options)

    def get_offered_tools(self, request_index=-1):
        return [tool["function"]["name"] for tool in self.requests[request_index].get("tools", ())]

    def _handle_request(self, request):
        if self._model_names and request.url.path == "/v1/models":
            return httpx2.Response(200, json={"data": [{"id": name} for name in self._model_names]})
        assert request.url.path == "/v1/chat/completions"
        body = json.loads(request.content)
        self.requests.append(body)
        reply = self.replies.pop(0) if self.replies else "Done."
        if callable(reply):
            reply = reply(body)
        if isinstance(reply, httpx2.Response):
            return reply

        if isinstance(reply, str):
            message = {"role": "assistant", "content": reply, "tool_calls": None}
            finish_reason = "stop"
        else:
            calls = [reply] if isinstance(reply, tuple) else reply
            message = {"role": "assistant", "content": None, "tool_calls": self._build_tool_calls(calls)}
            finish_reason = "tool_calls"
        if body.get("stream"):
            return _build_stream_response(message, finish_reason)
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        return httpx2.Response(200, json={"choices": [choice]})

    def _build_tool_calls(self, calls):
        return [
            {
                "id": f"c{len(self.requests)}_{index}",
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for index, (name, arguments) in enumerate(calls)
        ]


def _build_stream_response(message, finish_reason):
    """Stream text one character per chunk, and each call's arguments in two chunks."""
    deltas = [{"content": character} for character in message["content"] or ""]
    for index, tool_call in enumerate(message["tool_calls"] or ()):
        function = tool_call["function"]
        arguments = function["arguments"]
        first_delta = {**tool_call, "index": index, "function": {**function, "arguments": arguments[:3]}}
        second_delta = {"index": index, "function": {"arguments": arguments[3:]}}
        deltas += [{"tool_calls": [first_delta]}, {"tool_calls": [second_delta]}]
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": finish_reason})
    events = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    return httpx2.Response(200, text=events, headers={"content-type": "text/event-stream"})


def get_tool_results(result):
    return [message["content"] for message in result.messages if message["role"] == "tool"]


def get_outcomes(result):
    return [call.outcome for call in result.calls]


def _call_run(toolbox, model, /, *args, **options):
    return toolbox.run(model.client, *args, **options)


def _call_arun(toolbox, model, /, *args, **options):
    return asyncio.run(toolbox.arun(model.async_client, *args, **options))


def _call_stream(toolbox, model, /, *args, **options):
    return list(toolbox.stream(model.client, *args, **options))[-1].result


def _call_astream(toolbox, model, /, *args, **options):
    async def collect_events():
        return [event async for event in toolbox.astream(model.async_client, *args, **options)]

    return asyncio.run(collect_events())[-1].result


RUN_METHODS = {"run": _call_run, "arun": _call_arun, "stream": _call_stream, "astream": _call_astream}
