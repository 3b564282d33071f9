"""Sends OpenAPI requests, encoding arguments so that they cannot alter the route, query or headers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.parse import quote, unquote, urlencode

import httpx2
from pydantic_core import to_json

from ...errors import InvalidRequest
from ..exact_json import parse_exact_json, quote_numbers, unquote_numbers
from ..tools import InvalidArgumentsError, ToolError, UnknownOutcomeError
from .http_logs import suppress_http_logs
from .openapi_encoding import BodyEncoding, EndpointParameter, reject_overriding_keys

_MAX_RESPONSE_BYTES = 32 * 2**20
_MAX_REDIRECTS = 5
_PATH_PLACEHOLDER = re.compile(r"\{([^}]*)\}")


@dataclass(frozen=True)
class Endpoint:
    """Everything needed to build the HTTP request of one operation."""

    method: str
    base_url: str
    path_template: str
    parameters: Sequence[tuple[str, EndpointParameter]]  # (tool argument name, parameter)
    body_encoding: BodyEncoding | None
    injected_body_fields: frozenset[str]

    def __post_init__(self) -> None:
        if not self.base_url.startswith(("http://", "https://")):
            raise InvalidRequest("It has no http(s) server URL. Pass the URL as base_url (--base-url).")
        for _, parameter in self.parameters:
            if parameter.location not in ("path", "query", "header", "cookie"):
                raise InvalidRequest(
                    f"`in` of {parameter.name!r} must be path, query, header or cookie, "
                    f"not {parameter.location!r}."
                )
        path_parameters = [parameter for _, parameter in self.parameters if parameter.location == "path"]
        declared_names = {parameter.name for parameter in path_parameters}
        placeholder_names = set(_PATH_PLACEHOLDER.findall(self.path_template))
        if not self.path_template.startswith("/") or placeholder_names != declared_names:
            raise InvalidRequest(
                f"Its path {self.path_template!r} must start with / and match its path parameters."
            )
        if any(parameter.style != "simple" for parameter in path_parameters):
            raise InvalidRequest("Path parameters support only `style: simple`.")


class OpenApiClient:
    """The HTTP client that the operations of one OpenAPI document share."""

    def __init__(
        self, path_templates: Iterable[str], headers: Mapping[str, str], query: Mapping[str, str]
    ) -> None:
        self._routes = [_split_path(template) for template in path_templates]
        self._fixed_headers = headers
        self._fixed_query = query
        # The (location, lowercase name) of each parameter that the program sets on every request.
        self.fixed_parameters = {
            *(("header", name.lower()) for name in headers),
            *(("query", name.lower()) for name in query),
        }
        # The jar rejects every cookie, so that one user's cookies are never sent for another user.
        cookie_jar = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
        self._http_client = httpx2.Client(
            cookies=cookie_jar, timeout=httpx2.Timeout(10, read=600, write=600), limits=httpx2.Limits()
        )

    def close(self) -> None:
        self._http_client.close()

    def call_endpoint(self, endpoint: Endpoint, /, **arguments: Any) -> Any:
        """Send the request and return the parsed response."""
        # Convert to JSON types: an injected value may be a UUID, for example.
        json_arguments = parse_exact_json(unquote_numbers(to_json(quote_numbers(arguments)).decode()))
        request = self._build_request(endpoint, _merge_injected_body_fields(endpoint, json_arguments))
        suppress_http_logs()
        try:
            for _ in range(1 + _MAX_REDIRECTS):
                with closing(self._http_client.send(request, stream=True)) as response:
                    redirect = response.next_request
                    # Following a cross-origin redirect could leak credentials.
                    if redirect is None or _get_origin(redirect.url) != _get_origin(request.url):
                        return _parse_response(response)
                request = redirect
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise ConnectionError(f"{request.url.host}: {error}") from None
        except httpx2.TransportError as error:
            raise UnknownOutcomeError from error
        raise ToolError(f"HTTP: more than {_MAX_REDIRECTS} redirects")

    def _build_request(self, endpoint: Endpoint, arguments: dict[str, Any]) -> httpx2.Request:
        path_values: dict[str, str] = {}
        query: list[tuple[str, str]] = []
        cookies = [value for name, value in self._fixed_headers.items() if name.lower() == "cookie"]
        headers = httpx2.Headers({"Accept": "application/json, */*;q=0.5"}, encoding="utf-8")
        reserved_names = {parameter.name.lower() for _, parameter in endpoint.parameters}
        reserved_names |= {name for _, name in self.fixed_parameters}

        for argument_name, parameter in endpoint.parameters:
            value = arguments.get(argument_name)
            if parameter.location == "path":
                items = [] if value is None else parameter.serialize_items(value)
                path_values[parameter.name] = ",".join(quote(item, safe="") for item in items)
            elif value is None:
                continue
            elif parameter.location == "header":
                header_value = ",".join(parameter.serialize_items(value)).strip(" ")
                if re.search(r"[\x00-\x1f\x7f]", header_value):
                    raise InvalidArgumentsError(
                        f"{argument_name}: a header cannot hold line breaks or control characters"
                    )
                headers[parameter.name] = header_value
            else:
                pairs = parameter.serialize_pairs(value)
                reject_overriding_keys(argument_name, parameter.name, pairs, reserved_names)
                if parameter.location == "query":
                    query += pairs
                else:
                    cookies += [f"{quote(key, safe='')}={quote(text, safe='')}" for key, text in pairs]

        headers.update(self._fixed_headers)
        if cookies:
            headers["Cookie"] = "; ".join(cookies)
        url = endpoint.base_url.rstrip("/") + self._build_path(endpoint.path_template, path_values)
        query += self._fixed_query.items()
        if query:
            url += "?" + urlencode(query, quote_via=quote)
        body_kwargs = {}
        if endpoint.body_encoding and "body" in arguments:
            body_kwargs = endpoint.body_encoding.encode(arguments["body"], headers)
        return self._http_client.build_request(endpoint.method, url, headers=headers, **body_kwargs)

    def _build_path(self, template: str, path_values: Mapping[str, str]) -> str:
        """Fill `template` with the percent-encoded `path_values`, rejecting any that change the route."""
        # Encoding is not enough: many servers and proxies decode %2F and resolve dot segments before routing.
        for name, value in path_values.items():
            value_segments = re.split(r"[/\\;]", unquote(unquote(value)))
            if not value or "." in value_segments or ".." in value_segments:
                raise InvalidArgumentsError(
                    f"{name}: a value in a path cannot be empty, '.' or '..', or lead out of it"
                )
        path = _PATH_PLACEHOLDER.sub(lambda match: path_values[match[1]], template)
        own_route = _split_path(template)
        path_segments = _split_path(unquote(path))
        for route in self._routes:
            if _is_competing_route(route, own_route) and _matches_route(path_segments, route):
                raise InvalidArgumentsError(
                    f"{', '.join(path_values)}: this value would make the path another operation's"
                )
        return path


def _split_path(path: str) -> list[str]:
    return path.rstrip("/").split("/")


def _is_competing_route(route: list[str], own_route: list[str]) -> bool:
    """Return whether a server could choose `route` instead of `own_route` for a path that matches it.

    A literal segment takes precedence over a placeholder, so /users/me competes with /users/{id}.
    """
    if len(route) != len(own_route):
        return True
    return any(
        "{" not in segment and segment != own_segment
        for segment, own_segment in zip(route, own_route, strict=True)
    )


def _matches_route(path_segments: list[str], route: list[str]) -> bool:
    if len(path_segments) != len(route):
        return False
    return all(
        "{" in route_segment or route_segment == path_segment
        for route_segment, path_segment in zip(route, path_segments, strict=True)
    )


def _merge_injected_body_fields(endpoint: Endpoint, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments` with the injected body fields copied into its `body`."""
    if not endpoint.injected_body_fields:
        return arguments
    body = arguments.get("body") or {}
    # Some servers match keys case-insensitively, so the model's "User" could override an injected "user".
    injected_keys = {name.casefold() for name in endpoint.injected_body_fields}
    if any(key.casefold() in injected_keys for key in body):
        raise InvalidArgumentsError("body: it has a field that is not in its schema")
    injected_values = {name: arguments[name] for name in endpoint.injected_body_fields}
    return {**arguments, "body": {**body, **injected_values}}


def _get_origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _parse_response(response: httpx2.Response) -> Any:
    """Return the body as parsed JSON or text, or a summary if it is empty or binary."""
    status_code = response.status_code
    content = bytearray()
    for chunk in response.iter_bytes():
        content += chunk
        if len(content) > _MAX_RESPONSE_BYTES:
            raise ToolError(f"HTTP {status_code}: the reply is over {_MAX_RESPONSE_BYTES >> 20} MB")
    content_type = response.headers.get("Content-Type", "text/plain")
    text = content.decode(response.encoding or "utf-8", errors="replace")

    if status_code == 504:  # the gateway timed out, but the service may still complete the request
        raise TimeoutError
    if not response.is_success:
        # The executor retries a ConnectionError, but never a ToolError.
        error_type = ConnectionError if status_code >= 500 else ToolError
        raise error_type(f"HTTP {status_code} {response.reason_phrase}: {text}".rstrip(": "))
    if not content:
        return {"status": status_code}
    if not re.search("json|text|xml|yaml", content_type):
        return {"status": status_code, "type": content_type, "bytes": len(content)}
    if "json" in content_type:
        with suppress(ValueError, RecursionError):
            return parse_exact_json(text)
    return text
