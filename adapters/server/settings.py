"""Server settings. The model and engine are configured by `Options`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ..errors import InvalidRequest
from ..protocols.responses_store import DEFAULT_STORE_MIB, DEFAULT_STORE_SECONDS

OPERATOR_KEY_NAME = "default"  # the name of `Settings.api_key`
KEY_NAME_PATTERN = r"[\w.@-]{1,64}"
_ORIGIN_PATTERN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 selects any free port
    api_key: str | None = field(default=None, repr=False)
    api_keys: Mapping[str, str] = field(default_factory=dict, repr=False)  # one key for each tenant's name
    no_api_key: bool = False  # allows a non-loopback `host` and clients without a key
    allowed_hosts: Sequence[str] = ()  # additional Host header values accepted without `api_key`
    allowed_origins: Sequence[str] = ()  # web pages that may send requests, besides the playground
    max_requests: int = 256  # in flight
    max_body_mib: int = 8
    store_mib: int = DEFAULT_STORE_MIB  # for stored responses; 0 stores none
    store_seconds: int = DEFAULT_STORE_SECONDS  # how long a response is kept after its last use
    log_content: bool = False  # log request bodies, response bodies and exception text

    def __post_init__(self) -> None:
        self._validate_api_keys()
        object.__setattr__(self, "allowed_origins", tuple(map(_normalize_origin, self.allowed_origins)))
        if "*" in self.allowed_origins and not self.keys_by_name:
            raise InvalidRequest(
                "--allow-origin '*' lets every web page use the model, so it requires an API key."
            )

    @cached_property
    def keys_by_name(self) -> dict[str, str]:
        """Every accepted API key. Empty if the server requires none."""
        operator_key = {} if self.api_key is None else {OPERATOR_KEY_NAME: self.api_key}
        # A key read from a file ends in a newline, which no client would send.
        return {name: key.strip() for name, key in {**operator_key, **self.api_keys}.items()}

    def _validate_api_keys(self) -> None:
        if OPERATOR_KEY_NAME in self.api_keys:
            raise InvalidRequest(
                f"The key name {OPERATOR_KEY_NAME!r} is reserved for --api-key.", param="api_keys"
            )
        if self.no_api_key and self.keys_by_name:
            raise InvalidRequest(
                "--no-api-key conflicts with the key in --api-key, --api-keys or the environment. "
                "Remove one of them."
            )
        names_by_key: dict[str, str] = {}
        for name, key in self.keys_by_name.items():
            # An invalid name is not quoted, because it may be a key in the wrong position.
            if not re.fullmatch(KEY_NAME_PATTERN, name):
                raise InvalidRequest("A key name must have 1 to 64 letters, digits or characters of `_.@-`.")
            if not key or not key.isascii() or not key.isprintable():
                raise InvalidRequest(
                    f"The API key {name!r} must be non-empty printable ASCII.", param="api_key"
                )
            if names_by_key.setdefault(key, name) != name:
                raise InvalidRequest(f"{names_by_key[key]!r} and {name!r} have the same API key.")


def _normalize_origin(origin: str) -> str:
    """Return `origin` as a browser writes it in the `Origin` header."""
    normalized = origin.strip().lower().removesuffix("/")
    if normalized != "*" and not _ORIGIN_PATTERN.fullmatch(normalized):
        raise InvalidRequest(
            f"--allow-origin {origin!r} is not a scheme and a host with an optional port, "
            "such as http://localhost:3000."
        )
    default_port = {"http": ":80", "https": ":443"}.get(normalized.partition(":")[0], "")
    return normalized.removesuffix(default_port)
