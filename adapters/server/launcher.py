"""Binds the socket, loads the model and runs uvicorn until SIGTERM or SIGINT."""

import gc
import ipaddress
import logging
import signal
import socket
import sys
import threading

import uvicorn
from starlette.types import ASGIApp

from ..engines.options import Options
from ..errors import InvalidRequest
from .json_logging import configure_json_logging, log_event
from .settings import Settings

# Longer than a proxy's usual 60 s, so that the proxy closes an idle connection first.
_KEEP_ALIVE_TIMEOUT_SECONDS = 75


def run_server(options: Options, settings: Settings) -> None:
    # Bind first, so that an invalid host or port fails before the slow model load.
    with bind_socket(settings) as listener:
        configure_json_logging(settings.log_content)
        if threading.current_thread() is threading.main_thread():
            # uvicorn drains its requests and then re-raises SIGTERM. SystemExit lets the engine clean up.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        log_event("loading")
        from .app import create_app

        app = create_app(options, settings)
        # Otherwise each full collection traverses all torch and transformers objects, stalling requests.
        gc.freeze()
        listener.listen()
        host, port = listener.getsockname()[:2]
        origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log_event(
            "ready",
            url=f"{origin}/v1",
            playground=f"{origin}/",
            model=app.state.model,
            api_key_required=bool(settings.keys_by_name),
        )
        try:
            create_uvicorn_server(app).run([listener])
        finally:
            log_event("stopped")


def create_uvicorn_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        log_level=logging.WARNING,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def bind_socket(settings: Settings) -> socket.socket:
    """Return a socket that is bound to `settings.host` and `settings.port`, but not yet listening."""
    try:
        address_infos = socket.getaddrinfo(
            settings.host or None, settings.port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        # Prefer IPv4, the lower address family, so that `--host localhost` binds 127.0.0.1.
        family, socket_type, protocol, _, address = min(address_infos, key=lambda info: info[0])
        allows_any_address = settings.keys_by_name or settings.no_api_key
        if not allows_any_address and not ipaddress.ip_address(address[0]).is_loopback:
            raise InvalidRequest(
                f"Other machines can reach {address[0]}, so it requires an API key. Pass --api-key or set "
                "SURECALL_API_KEY, or pass --no-api-key to allow unauthenticated access."
            )
        # asyncio sets TCP_NODELAY, which avoids a 40 ms delay, only if `protocol` is IPPROTO_TCP and not 0.
        listener = socket.socket(family, socket_type, protocol)
        try:
            if sys.platform != "win32":  # on Windows, SO_REUSEADDR lets another process bind the same port
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
    except OSError as error:
        raise InvalidRequest(
            f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None
    return listener
