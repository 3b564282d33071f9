"""Serves the playground: one static page, which holds no data and so needs no API key."""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse


async def get_playground(request: Request) -> HTMLResponse:
    page = _read_page()
    # The page may run only its own script and style, contact only this server, and not be framed.
    policy = (
        f"default-src 'none'; script-src {_hash_element(page, 'script')}; "
        f"style-src {_hash_element(page, 'style')}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(page, headers={"content-security-policy": policy, "cache-control": "no-cache"})


@cache
def _read_page() -> str:
    return files(__package__).joinpath("playground.html").read_text(encoding="utf-8")


def _hash_element(page: str, tag: str) -> str:
    """Return the Content-Security-Policy source that allows the only `tag` element of `page`."""
    (content,) = re.findall(f"<{tag}>(.*?)</{tag}>", page, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"
