"""Suppresses httpx2's INFO log for tool traffic: it has full URLs, which contain arguments and API keys."""

import logging
from contextvars import ContextVar

_is_suppressed: ContextVar[bool] = ContextVar("suppress_http_logs", default=False)
logging.getLogger("httpx2").addFilter(lambda _: not _is_suppressed.get())


def suppress_http_logs() -> None:
    """Suppress the log for the rest of the current context, which is one tool call or one task."""
    _is_suppressed.set(True)
