"""An HTTP client for a vLLM server. It converts every failure to a `SurecallError`."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from ipaddress import ip_address
from typing import Any

import httpx2

from ...errors import Busy, EngineDown, EngineError, InvalidRequest, SurecallError
from .conversion import REQUIRED_SERVER_FLAG, convert_request_error

# Long, because a request can wait in vLLM's queue for minutes before its first token.
_STREAM_TIMEOUT = httpx2.Timeout(600, connect=10)
_METADATA_TIMEOUT = httpx2.Timeout(20, connect=10)
# No connection limit, because vLLM queues requests itself. `keepalive_expiry` must be below vLLM's
# idle timeout of 5 seconds.
_CONNECTION_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2)


class VllmHttpClient:
    """Sends requests to the vLLM server at `url`, which may end in /v1."""

    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parsed_url = httpx2.URL(url)
            base_url = parsed_url.copy_with(path=parsed_url.path.rstrip("/").removesuffix("/v1") or "/")
        except httpx2.InvalidURL as error:
            raise InvalidRequest(f"engine is not a valid URL: {error}.", param="engine") from None
        api_key = (api_key or "").strip()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InvalidRequest("engine_api_key must be printable ASCII.", param="engine_api_key")
        redacted_url = str(base_url.copy_with(username=None, password=None, query=None)).rstrip("/")
        self.server_label = f"The vLLM server at {redacted_url}"  # the subject of error messages
        # An explicit transport makes httpx ignore the proxy environment variables.
        transport = (
            httpx2.AsyncHTTPTransport(limits=_CONNECTION_LIMITS) if _is_local_host(base_url.host) else None
        )
        self._client = httpx2.AsyncClient(
            base_url=base_url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            limits=_CONNECTION_LIMITS,
            transport=transport,
        )

    async def request_json(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Return the parsed response, or None for a 404. Use POST if there is a `body`, otherwise GET."""
        async with self._send_request(path, body, _METADATA_TIMEOUT) as response:
            if response.status_code == 404:
                return None
            await self._raise_for_status(response)
            return json.loads(await response.aread())

    async def stream_events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """Yield an empty dict when the server accepts the request, then each parsed server-sent event."""
        async with self._send_request(path, body, _STREAM_TIMEOUT) as response:
            await self._raise_for_status(response)
            yield {}
            # No size limit: the first event echoes the prompt's token ids, which can exceed the default.
            async for event in httpx2.EventSource(response, max_event_size=None):
                if event.data in ("", "[DONE]"):
                    continue
                payload = json.loads(event.data)
                if "error" in payload:
                    raise self._convert_error(payload["error"]["code"], payload["error"]["message"])
                yield payload

    @asynccontextmanager
    async def _send_request(
        self, path: str, body: dict[str, Any] | None, timeout: httpx2.Timeout
    ) -> AsyncIterator[httpx2.Response]:
        """Yield the streaming response. Network and JSON errors, also in the `with` body, are converted."""
        method = "GET" if body is None else "POST"
        try:
            async with self._client.stream(method, path, json=body, timeout=timeout) as response:
                yield response
        except httpx2.RequestError as error:
            is_connect_error = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            problem = "cannot be reached" if is_connect_error else "stopped responding"
            cause = str(error) or type(error).__name__
            raise EngineDown(
                f"{self.server_label} {problem} ({cause}). Check that it is running, then try again."
            ) from error
        except json.JSONDecodeError as error:
            raise EngineError(
                f"{self.server_label} returned invalid JSON for {path}. Check the URL."
            ) from error

    async def _raise_for_status(self, response: httpx2.Response) -> None:
        if response.is_success:
            return
        try:
            message = json.loads(await response.aread())["error"]["message"]
        except (ValueError, LookupError, TypeError):
            message = response.reason_phrase
        raise self._convert_error(response.status_code, message)

    def _convert_error(self, status: int, message: str) -> SurecallError:
        summary = f"{self.server_label} returned status {status} ({message.rstrip('.')})."
        if status in (400, 413, 422):
            return convert_request_error(message)
        if status in (401, 403):
            return EngineError(f"{summary} Pass its API key as engine_api_key.")
        if status == 429:
            return Busy(summary)
        if status in (502, 503, 504) or message.startswith("EngineCore"):
            return EngineDown(f"{summary} Try again after it restarts.")
        if status == 500:
            return EngineError(
                f"{summary} Check that it was started with {REQUIRED_SERVER_FLAG}, and see its log."
            )
        return EngineError(summary)


def _is_local_host(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        top_level_domain = host.rstrip(".").rpartition(".")[2]
        return top_level_domain == "localhost"
    return address.is_loopback or address.is_unspecified
