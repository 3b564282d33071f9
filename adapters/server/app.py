"""The ASGI application."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from threading import Event

from prometheus_client import CONTENT_TYPE_LATEST
from starlette import requests, responses
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from ..engines.options import DEFAULT_MODEL, Options
from ..errors import Busy, SurecallError
from ..generation.events import Usage
from ..protocols.http import ModelResolver, Request, Response
from ..protocols.responses_store import ResponseStore
from ..protocols.routes import build_error_response, handle_request, match_route
from ..registry import ModelRegistry
from .auth import AccessControl, Caller
from .json_logging import log_event
from .limits import check_json_structure, receive_body
from .metrics import MeteredEngine, ServerMetrics, UsageMeter, current_usage_meter
from .playground import get_playground
from .settings import Settings
from .streaming import build_body_message, build_start_message, run_handler

_CLIENT_CLOSED_STATUS = 499  # nginx's "client closed request"; only logged, never sent
_REQUEST_ID_HEADERS = (b"x-request-id", b"request-id")  # read by OpenAI's and Anthropic's SDKs


def create_app(options: Options, settings: Settings = Settings()) -> Starlette:  # noqa: B008 (frozen)
    """Load the model that `options` configures, and return an ASGI application that serves only it."""
    if not options.is_remote and not options.configured_model:  # any request could load another model
        options = replace(options, model=DEFAULT_MODEL)
    metrics = ServerMetrics(settings.keys_by_name or [""])
    model_registry = ModelRegistry(options, wrap_engine=lambda engine: MeteredEngine(engine, metrics))
    model = model_registry.get_model()
    api_endpoint = _ApiEndpoint(model_registry.get_model, settings, metrics)
    routes = [Route("/", get_playground), Route("/health", _get_health), Route("/{path:path}", api_endpoint)]
    app = Starlette(routes=routes, middleware=_build_cors_middleware(settings))
    app.state.model = model.name
    return app


def _build_cors_middleware(settings: Settings) -> list[Middleware]:
    if not settings.allowed_origins:
        return []
    cors_middleware = Middleware(
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["retry-after", *map(bytes.decode, _REQUEST_ID_HEADERS)],
    )
    return [cors_middleware]


async def _get_health(request: requests.Request) -> responses.Response:
    return responses.JSONResponse({"status": "ok"})


@dataclass
class _RequestContext:
    """One HTTP request, and its outcome for the metrics and the log."""

    http_request: requests.Request
    asgi_send: Send
    log_content: bool
    request_id: str = field(default_factory=lambda: f"req_{secrets.token_hex(12)}")
    start_time: float = field(default_factory=time.perf_counter)
    cancel_event: Event = field(default_factory=Event)
    caller: Caller = field(default_factory=Caller)
    status: int = _CLIENT_CLOSED_STATUS  # until the response starts
    error_code: str | None = None
    usage: Usage | None = None
    usage_meter: UsageMeter = field(default_factory=UsageMeter)
    request_body: bytes = b""
    response_body: bytearray = field(default_factory=bytearray)  # filled only if `log_content`

    def record_outcome(self, usage: Usage | None, error: SurecallError | None) -> None:
        """Store the outcome. This is the request's `on_finish` callback."""
        if usage:
            self.usage = usage
        # After a disconnect, generation raises Cancelled. That is logged as status 499, not as an error.
        if error and not self.cancel_event.is_set():
            self.error_code = error.code

    async def send_message(self, message: Message) -> None:
        """Send the ASGI `message`, adding the request id headers and recording the status and body."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] += [(name, self.request_id.encode()) for name in _REQUEST_ID_HEADERS]
        elif self.log_content:
            self.response_body += message["body"]
        await self.asgi_send(message)

    def get_final_status(self) -> int:
        # Clients also disconnect on a stream's last event. That request has finished, so it is not a 499.
        finished = self.usage is not None or self.error_code is not None
        if self.cancel_event.is_set() and not finished:
            return _CLIENT_CLOSED_STATUS
        return self.status


class _ApiEndpoint:
    """The ASGI endpoint for every path except `/health` and the playground."""

    def __init__(self, resolve_model: ModelResolver, settings: Settings, metrics: ServerMetrics) -> None:
        self._resolve_model = resolve_model
        self._settings = settings
        self._access_control = AccessControl(settings)
        self._response_store = ResponseStore(settings.store_mib * 2**20, settings.store_seconds)
        self._metrics = metrics
        self._executor = ThreadPoolExecutor(settings.max_requests, thread_name_prefix="surecall-request")
        self._in_flight_count = 0
        metrics.requests_in_flight.set_function(lambda: self._in_flight_count)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = _RequestContext(requests.Request(scope, receive), send, self._settings.log_content)
        path = f"/{scope['path_params']['path']}"  # excludes the prefix under which the app is mounted
        try:
            context.caller = self._access_control.authenticate_request(context.http_request)
            if path == "/metrics":
                metrics_text = self._metrics.render_metrics(context.caller.name)
                await responses.Response(metrics_text, media_type=CONTENT_TYPE_LATEST)(scope, receive, send)
                return
            await self._serve_request(context, path)
        except SurecallError as error:
            # The server's own checks failed, so `handle_request` has not run and `on_finish` was not called.
            context.error_code = error.code
            response = build_error_response(path, error)
            await context.send_message(build_start_message(response))
            await context.send_message(build_body_message(response.body, more_body=False))
        except requests.ClientDisconnect:
            context.cancel_event.set()
        self._record_request(context, match_route(path) or "other")

    async def _serve_request(self, context: _RequestContext, path: str) -> None:
        if self._in_flight_count >= self._settings.max_requests:
            raise Busy(
                f"The server is at its limit of {self._in_flight_count} requests in flight "
                "(--max-requests). Retry shortly."
            )
        self._in_flight_count += 1
        try:
            context.request_body = await receive_body(context.http_request, self._settings.max_body_mib)
            request = Request(
                method=context.http_request.method,
                path=path,
                body=context.request_body,
                cancel=context.cancel_event,
                on_finish=context.record_outcome,
                caller=context.caller.id,
                response_store=self._response_store,
            )
            await run_handler(
                partial(self._check_and_handle, request, context.usage_meter),
                context.cancel_event,
                self._executor,
                context.http_request.receive,
                context.send_message,
            )
        finally:
            self._in_flight_count -= 1

    def _check_and_handle(self, request: Request, usage_meter: UsageMeter) -> Response:
        """Run on a worker thread, because scanning a large body would block the event loop."""
        current_usage_meter.set(usage_meter)  # this thread also consumes the response's stream
        check_json_structure(request.body)
        return handle_request(request, self._resolve_model)

    def _record_request(self, context: _RequestContext, route: str) -> None:
        """Update the metrics and write the request's log line."""
        duration_seconds = time.perf_counter() - context.start_time
        status = context.get_final_status()
        self._metrics.requests.labels(route, status, context.error_code or "", context.caller.name).inc()
        self._metrics.request_duration.labels(route).observe(duration_seconds)
        client = context.http_request.client
        # The path and the error message are not logged, because both can contain user data.
        log_fields: dict[str, object] = {
            "id": context.request_id,
            "client": client.host if client else None,
            "api_key": context.caller.name or None,
            "route": route,
            "status": status,
            "error": context.error_code,
            "milliseconds": round(duration_seconds * 1000, 1),
        }
        usage = context.usage or context.usage_meter.usage
        if usage != Usage():
            self._metrics.record_usage(usage, context.caller.name)
            log_fields |= asdict(usage)
        if context.log_content:
            log_fields["body"] = context.request_body.decode(errors="replace")
            log_fields["reply"] = context.response_body.decode()
        log_event("request", **log_fields)
