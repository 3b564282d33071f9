"""Each tenant's recent outputs. Agents repeat themselves, so prompt lookup searches these too."""

from threading import RLock

from cachetools import LRUCache

from .prompt_lookup import SOURCE_SEPARATOR

_MAX_TENANT_BYTES = 2**18  # scanning this much takes about 0.1 ms
_MAX_TENANTS = 128


class OutputHistory:
    """Keyed by cache salt, so that a request's drafts and timing reveal nothing of other tenants."""

    def __init__(self) -> None:
        self._text_by_salt: LRUCache[str, bytes] = LRUCache(_MAX_TENANTS)
        self._lock = RLock()  # garbage collection can close a request, which adds its output, at any time

    def get_text(self, cache_salt: str) -> bytes:
        """Return the tenant's outputs, oldest first, each followed by `SOURCE_SEPARATOR`."""
        with self._lock:
            return self._text_by_salt.get(cache_salt, b"")

    def add_output(self, cache_salt: str, output: bytes) -> None:
        with self._lock:
            text = self._text_by_salt.get(cache_salt, b"") + output + SOURCE_SEPARATOR
            self._text_by_salt[cache_salt] = text[-_MAX_TENANT_BYTES:]
