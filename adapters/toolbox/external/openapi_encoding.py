"""Serializes parameters and request bodies by OpenAPI's `style`, `explode` and `encoding`."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import httpx2

from ..exact_json import dump_json
from ..tools import InvalidArgumentsError

_STYLE_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}
# With any of these, an Encoding Object serializes like a query parameter and ignores `contentType`.
_STYLE_KEYWORDS = ("style", "explode", "allowReserved")


@dataclass(frozen=True)
class EndpointParameter:
    """The serialization settings of one OpenAPI parameter."""

    name: str
    location: str  # OpenAPI's `in`
    style: str
    explode: bool
    as_json: bool = False

    @classmethod
    def from_declaration(
        cls, name: str, location: str, declaration: Mapping[str, Any], as_json: bool = False
    ) -> "EndpointParameter":
        """Read `style` and `explode` from a Parameter or an Encoding Object."""
        style = declaration.get("style", "simple" if location in ("path", "header") else "form")
        return cls(name, location, style, declaration.get("explode", style == "form"), as_json)

    def serialize_pairs(self, value: Any) -> list[tuple[str, str]]:
        """Return `value` as the (key, value) pairs of a query string, form or cookie."""
        if not self.as_json:
            if self.style == "deepObject":
                return list(_iter_deep_pairs(self.name, value))
            if isinstance(value, dict) and self.explode:
                return [(key, _serialize_value(item)) for key, item in value.items()]
            if isinstance(value, list) and self.explode:
                return [(self.name, _serialize_value(item)) for item in value]
        delimiter = _STYLE_DELIMITERS.get(self.style, ",")
        return [(self.name, delimiter.join(self.serialize_items(value)))]

    def serialize_items(self, value: Any) -> list[str]:
        """Return the items of `value` as strings, to be joined with a delimiter."""
        if self.as_json:
            return [dump_json(value)]
        if isinstance(value, dict):
            separator = "=" if self.explode else ","
            return [f"{key}{separator}{_serialize_value(item)}" for key, item in value.items()]
        items = value if isinstance(value, list) else [value]
        return [_serialize_value(item) for item in items]


@dataclass(frozen=True)
class BodyEncoding:
    """The serialization settings of a request body."""

    media_type: str
    field_encodings: Mapping[str, Mapping[str, Any]]  # the Encoding Objects of a form, by field name

    def encode(self, body: Any, headers: httpx2.Headers) -> dict[str, Any]:
        """Return the body keyword arguments for `build_request`, and set Content-Type in `headers`."""
        if "json" in self.media_type:
            content = dump_json(body)
        elif "form" not in self.media_type:
            content = _serialize_value(body)
        elif "multipart" in self.media_type:
            # httpx2 sets Content-Type itself, with the multipart boundary.
            fields = self._iter_form_fields(body)
            return {"files": [(key, (None, text, content_type)) for key, text, content_type in fields]}
        else:
            content = urlencode([(key, text) for key, text, _ in self._iter_form_fields(body)])
        headers["Content-Type"] = self.media_type
        return {"content": content.encode()}

    def _iter_form_fields(self, body: Any) -> Iterator[tuple[str, str, str | None]]:
        """Yield the (key, text, content type) of each field of a form."""
        if not isinstance(body, dict):
            raise InvalidArgumentsError("body: must be an object")
        field_names = {name.lower() for name in body}
        for name, value in body.items():
            if value is None:
                continue
            encoding = self.field_encodings.get(name, {})
            if encoding.keys().isdisjoint(_STYLE_KEYWORDS):
                yield from _iter_typed_fields(name, value, encoding.get("contentType"))
                continue
            pairs = EndpointParameter.from_declaration(name, "body", encoding).serialize_pairs(value)
            reject_overriding_keys(f"body.{name}", name, pairs, field_names)
            yield from ((key, text, None) for key, text in pairs)


def reject_overriding_keys(
    label: str, own_name: str, pairs: list[tuple[str, str]], reserved_names: Collection[str]
) -> None:
    """Reject an exploded object with a key among the lowercase `reserved_names`, which it would override."""
    if any(key != own_name and key.lower() in reserved_names for key, _ in pairs):
        raise InvalidArgumentsError(f"{label}: one of its keys is the name of another parameter")


def _iter_typed_fields(
    name: str, value: Any, content_types: str | None
) -> Iterator[tuple[str, str, str | None]]:
    """Serialize a form field by its `contentType`, which defaults to JSON for objects and text otherwise."""
    content_type = content_types.partition(",")[0].strip() if content_types else None
    if content_type and "json" in content_type:
        yield name, dump_json(value), content_type
        return
    for item in value if isinstance(value, list) else [value]:
        is_json = isinstance(item, dict | list)
        yield name, _serialize_value(item), "application/json" if is_json else content_type


def _iter_deep_pairs(key: str, value: Any) -> Iterator[tuple[str, str]]:
    """Flatten nested objects and arrays to keys such as `items[0][price]`."""
    if isinstance(value, dict | list):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        for member_key, member in members:
            yield from _iter_deep_pairs(f"{key}[{member_key}]", member)
    elif value is not None:
        yield key, _serialize_value(value)


def _serialize_value(value: Any) -> str:
    return value if isinstance(value, str) else dump_json(value)
