"""Access checks: require an API key or, if none is set, reject requests that another web page could send."""

import hashlib
import ipaddress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import Request

from ..errors import SurecallError
from .settings import Settings


class Unauthorized(SurecallError):
    status = 401
    code = "invalid_api_key"


class Forbidden(SurecallError):
    status = 403
    code = "forbidden"


@dataclass(frozen=True)
class Caller:
    """The holder of an API key. Both fields are empty on a server without keys."""

    name: str = ""  # for logs and metrics
    id: str = ""  # a digest of the key, so that servers in front of one vLLM agree on who shares its cache


class AccessControl:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Looking up a digest takes a time that says nothing about the key.
        self._names_by_digest = {_compute_digest(key): name for name, key in settings.keys_by_name.items()}

    def authenticate_request(self, request: Request) -> Caller:
        """Return who sent `request`, or raise Unauthorized or Forbidden."""
        headers = request.headers
        if self._names_by_digest:
            return self._find_caller(headers)
        if request.client and not self._settings.no_api_key:
            _reject_remote_client(request.client.host)
        _reject_cross_origin_request(headers, self._settings)
        _check_host_header(headers.get("host", ""), self._settings)
        return Caller()

    def _find_caller(self, headers: Headers) -> Caller:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        bearer_token = credentials.strip() if scheme.lower() == "bearer" else ""
        for digest in map(_compute_digest, (bearer_token, headers.get("x-api-key", ""))):
            if digest in self._names_by_digest:
                return Caller(self._names_by_digest[digest], digest)
        raise Unauthorized(
            "The API key is missing or invalid. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )


def _compute_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _reject_remote_client(client_host: str) -> None:
    """Protect an application that another ASGI server or a reverse proxy exposes to the network."""
    try:
        address = ipaddress.ip_address(client_host.removeprefix("::ffff:"))
    except ValueError:  # a Unix socket or a test client
        return
    if not address.is_loopback:
        raise Forbidden(
            "A server with no API key rejects other machines. Start it with --api-key or --no-api-key."
        )


def _is_allowed_origin(headers: Headers, settings: Settings) -> bool:
    """Return whether the request comes from no page, the playground, or one of `allowed_origins`."""
    origin = headers.get("origin")
    if origin in settings.allowed_origins:
        return True
    # `none` marks a URL that the user entered in the address bar.
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return False
    return origin is None or origin.partition("://")[2] == headers.get("host")


def _reject_cross_origin_request(headers: Headers, settings: Settings) -> None:
    if not _is_allowed_origin(headers, settings):
        raise Forbidden(
            "A server with no API key rejects requests from other web pages. "
            "Start it with --allow-origin ORIGIN or --api-key."
        )
    # An HTML form can post JSON only as text/plain. This covers browsers that send no origin.
    if headers.get("content-type", "").lower().startswith("text/plain"):
        raise Forbidden(
            "A server with no API key rejects text/plain bodies. Send `Content-Type: application/json`."
        )


def _check_host_header(host_header: str, settings: Settings) -> None:
    """Prevent DNS rebinding: a page can resolve its own domain to this server, but `Host` then names it."""
    hostname = _parse_hostname(host_header)
    allowed_hostnames = {name.lower() for name in ("localhost", settings.host, *settings.allowed_hosts)}
    if hostname.lower() in allowed_hostnames:
        return
    try:
        ipaddress.ip_address(hostname)
    except ValueError:
        raise Forbidden(
            f"A server with no API key rejects the Host header {hostname!r}. "
            "Use its IP address, or start it with --api-key or --allow-host NAME."
        ) from None


def _parse_hostname(host_header: str) -> str:
    """Remove the port, and the brackets around an IPv6 address."""
    if host_header.startswith("["):
        return host_header[1:].partition("]")[0]
    return host_header.partition(":")[0]
