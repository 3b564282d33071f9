"""Route table and dispatch, shared by the in-process transport, the server and batch."""

from collections.abc import Callable
from dataclasses import replace

from ..errors import NotFound, SurecallError
from ..strict_json import replace_escaped_lone_surrogates
from . import chat, completions, messages, models, responses
from .http import ModelResolver, Request, Response, encode_json, format_openai_error, report_error

Handler = Callable[[Request, ModelResolver], Response]

ROUTES: dict[tuple[str, str], Handler] = {
    ("POST", "/v1/chat/completions"): chat.create_chat_completion,
    ("POST", responses.PATH): responses.create_response,
    ("GET", responses.ITEM_PATH): responses.retrieve_response,
    ("DELETE", responses.ITEM_PATH): responses.delete_response,
    ("POST", "/v1/completions"): completions.create_completion,
    ("POST", messages.PATH): messages.create_message,
    ("POST", f"{messages.PATH}/count_tokens"): messages.count_tokens,
    ("GET", models.PATH): models.get_models,
}
_ROUTE_PATHS = {path for _, path in ROUTES}


def handle_request(request: Request, resolve_model: ModelResolver) -> Response:
    """Run the handler for `request`, and return any exception as an error response.

    Blocks until the body is complete or, for a stream, until the engine has admitted the request.
    """
    try:
        handler = _get_handler(request)
        # A client that truncates a surrogate pair resends it in every later request, which must not fail.
        body = replace_escaped_lone_surrogates(request.body)
        response = handler(replace(request, body=body), resolve_model)
    except Exception as exception:
        return build_error_response(request.path, report_error(exception, request))
    if isinstance(response.body, bytes):  # a stream calls `on_finish` itself, when it ends
        request.on_finish(response.usage, None)
    return response


def match_route(path: str) -> str | None:
    """Return the path in `ROUTES` that matches the request `path`, if any."""
    route = models.PATH if path.startswith(f"{models.PATH}/") else path.removesuffix("/")
    if route.rpartition("/")[0] == responses.PATH:
        return responses.ITEM_PATH
    return route if route in _ROUTE_PATHS else None


def build_error_response(path: str, error: SurecallError) -> Response:
    """Serialize `error` in the format of the protocol that `path` belongs to."""
    format_error = messages.format_anthropic_error if path.startswith(messages.PATH) else format_openai_error
    return Response(error.status, encode_json(format_error(error)))


def _get_handler(request: Request) -> Handler:
    route = match_route(request.path)
    if route and (request.method, route) in ROUTES:
        return ROUTES[request.method, route]
    endpoints = ", ".join(f"{method} {path}" for method, path in ROUTES)
    raise NotFound(
        f"surecall has no {request.method} {request.path:.200}. It serves {endpoints}.", code="unknown_url"
    )
