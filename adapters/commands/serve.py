"""`surecall serve`: runs the HTTP server."""

from pathlib import Path
from typing import Annotated

import typer

from ..engines.options import Options
from ..server.keys_file import read_api_keys
from ..server.settings import Settings
from .options import with_model_options


@with_model_options
def serve_command(
    options: Options,
    host: Annotated[
        str, typer.Option(help="Bind address. Any but loopback requires --api-key.")
    ] = Settings.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = Settings.port,
    api_key: Annotated[
        str | None, typer.Option(envvar="SURECALL_API_KEY", help="The API key that clients must send.")
    ] = None,
    api_keys: Annotated[
        Path | None,
        typer.Option(envvar="SURECALL_API_KEYS", help="A file of NAME=KEY lines, one for each tenant."),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Allow a non-loopback --host without an API key.")
    ] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A Host header to accept when there is no API key. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="The origin of a web page that may call the API. Repeatable.")
    ] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, help="Maximum concurrent requests; above it, HTTP 429.")
    ] = Settings.max_requests,
    max_body_mib: Annotated[
        int, typer.Option(min=1, help="Maximum request body size; above it, HTTP 413.")
    ] = Settings.max_body_mib,
    store_mib: Annotated[
        int, typer.Option(min=0, help="Memory for stored Responses; 0 stores none.")
    ] = Settings.store_mib,
    store_seconds: Annotated[
        int, typer.Option(min=1, help="Lifetime of a stored response after its last use.")
    ] = Settings.store_seconds,
    log_content: Annotated[
        bool, typer.Option("--log-content", help="Log request and response bodies, including prompts.")
    ] = False,
) -> None:
    """Serve a model over HTTP: Chat Completions, Responses, Completions and Anthropic Messages."""
    from ..server.launcher import run_server

    settings = Settings(
        host=host,
        port=port,
        api_key=api_key,
        api_keys=read_api_keys(api_keys) if api_keys else {},
        allowed_origins=allow_origin or (),
        no_api_key=no_api_key,
        allowed_hosts=allow_host or (),
        max_requests=max_requests,
        max_body_mib=max_body_mib,
        store_mib=store_mib,
        store_seconds=store_seconds,
        log_content=log_content,
    )
    run_server(options, settings)
