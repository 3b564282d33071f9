"""Keeps responses in memory for `previous_response_id`, `item_reference` and retrieval."""

import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from threading import Lock

from ..errors import NotFound

DEFAULT_STORE_MIB = 256
DEFAULT_STORE_SECONDS = 24 * 60 * 60
_OBJECT_OVERHEAD_BYTES = 512  # of one response or item: its Python objects and index entries


@dataclass(frozen=True)
class StoredResponse:
    """A response as JSON text. It holds its whole conversation, so it outlives its predecessors."""

    id: str
    body: bytes
    input_items: bytes  # an array, with earlier turns and references resolved
    output_items: Mapping[str, bytes]  # by item id, in order

    @property
    def byte_count(self) -> int:
        parts = [self.body, self.input_items, *self.output_items.values()]
        return sum(len(part) + _OBJECT_OVERHEAD_BYTES for part in parts)


@dataclass
class _Partition:
    """The responses of one caller."""

    # Each response and its last use time, by id, least recently used first.
    entries: OrderedDict[str, tuple[StoredResponse, float]] = field(default_factory=OrderedDict)
    response_ids_by_item_id: dict[str, str] = field(default_factory=dict)
    byte_count: int = 0

    def remove_response(self, response_id: str) -> None:
        response, _ = self.entries.pop(response_id)
        self.byte_count -= response.byte_count
        for item_id in response.output_items:
            del self.response_ids_by_item_id[item_id]

    def remove_oldest(self) -> None:
        self.remove_response(next(iter(self.entries)))


class ResponseStore:
    """A thread-safe store in which each caller sees only its own responses.

    A response expires `ttl_seconds` after its last use. Above `max_bytes`, the caller that holds the most
    bytes loses its least recently used response, so a busy caller does not evict the others' responses.
    """

    def __init__(
        self,
        max_bytes: int = DEFAULT_STORE_MIB * 2**20,
        ttl_seconds: float = DEFAULT_STORE_SECONDS,
        get_time: Callable[[], float] = time.monotonic,
    ) -> None:
        self._max_bytes = max_bytes
        self._ttl_seconds = ttl_seconds
        self._get_time = get_time
        self._partitions: defaultdict[str, _Partition] = defaultdict(_Partition)
        self._lock = Lock()

    def save_response(self, caller: str, response: StoredResponse) -> bool:
        """Store `response`. Return False if it does not fit the caller's share of the store."""
        if response.byte_count > self._max_bytes:
            return False
        with self._lock:
            self._remove_expired()
            partition = self._partitions[caller]
            partition.entries[response.id] = (response, self._get_time())
            partition.response_ids_by_item_id |= dict.fromkeys(response.output_items, response.id)
            partition.byte_count += response.byte_count
            partitions = self._partitions.values()
            while sum(other.byte_count for other in partitions) > self._max_bytes:
                max(partitions, key=lambda other: other.byte_count).remove_oldest()
            return response.id in partition.entries

    def get_response(self, caller: str, response_id: str, param: str | None = None) -> StoredResponse:
        """Return a response, or raise NotFound. `param` names the request field that holds the id."""
        with self._lock:
            response = self._touch_response(caller, response_id)
        if response is None:
            raise self._build_not_found_error("response", response_id, param)
        return response

    def get_item(self, caller: str, item_id: str) -> bytes:
        """Return an output item of any stored response, or raise NotFound."""
        with self._lock:
            response_id = self._partitions[caller].response_ids_by_item_id.get(item_id, "")
            response = self._touch_response(caller, response_id)
        if response is None:
            raise self._build_not_found_error("item", item_id, "input")
        return response.output_items[item_id]

    def delete_response(self, caller: str, response_id: str) -> None:
        with self._lock:
            if self._touch_response(caller, response_id) is None:
                raise self._build_not_found_error("response", response_id, None)
            self._partitions[caller].remove_response(response_id)

    def _touch_response(self, caller: str, response_id: str) -> StoredResponse | None:
        """Return the response if it is stored, and restart its lifetime."""
        self._remove_expired()
        entries = self._partitions[caller].entries
        if response_id not in entries:
            return None
        response, _ = entries.pop(response_id)
        entries[response_id] = (response, self._get_time())
        return response

    def _remove_expired(self) -> None:
        expiry_time = self._get_time() - self._ttl_seconds
        for partition in self._partitions.values():
            while partition.entries and next(iter(partition.entries.values()))[1] <= expiry_time:
                partition.remove_oldest()

    def _build_not_found_error(self, kind: str, object_id: str, param: str | None) -> NotFound:
        return NotFound(
            f"The {kind} {object_id!r:.100} was not found. It may have expired, after "
            f"{self._ttl_seconds:,.0f} seconds unused or when the store was full. It is also absent after "
            "`store=false`, a deletion or a restart, and for another API key or replica. "
            "Send the full conversation in `input`.",
            param=param,
            code=f"previous_{kind}_not_found" if param == "previous_response_id" else f"{kind}_not_found",
        )
