"""Converts the operations of an OpenAPI document to tools."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from ...errors import InvalidRequest
from ..tools import ToolSet, remove_properties, to_name_set
from .openapi_client import Endpoint, OpenApiClient
from .openapi_document import SchemaConverter, dereference_node, read_document
from .openapi_encoding import BodyEncoding, EndpointParameter
from .options import ExternalOperation, ExternalToolOptions, build_external_tools

_READ_ONLY_METHODS = ("get", "head", "options")
_HTTP_METHODS = (*_READ_ONLY_METHODS, "post", "put", "patch", "delete")
# Substrings of the supported request body media types, in order of preference.
_BODY_MEDIA_TYPES = ("json", "x-www-form-urlencoded", "multipart/form-data", "text/", "*/*")
# Headers that control authentication, routing or framing. The model cannot set them.
_RESERVED_HEADERS = re.compile(
    r"accept|authorization|connection|content-(length|type)|cookie|forwarded|host|proxy-.*|transfer-encoding"
    r"|upgrade|x-forwarded-.*|x-(http-)?method(-override)?|x-(original|rewrite)-url"
)


def openapi_tools(
    source: str | Path | Mapping[str, Any],
    *,
    base_url: str | None = None,
    headers: Mapping[str, str] | None = None,
    query: Mapping[str, str] | None = None,
    **options: Unpack[ExternalToolOptions],
) -> ToolSet:
    """Return one tool per operation. Methods other than GET, HEAD and OPTIONS require confirmation.

    Args:
        source: The path of a JSON or YAML file, or the parsed document.
        base_url: Overrides the document's first server URL.
        headers: Headers, such as credentials, that are sent with each request and hidden from the model.
        query: Query parameters that are sent with each request and hidden from the model.
    """
    source_label = "The OpenAPI document" if isinstance(source, Mapping) else str(source)
    document = read_document(source, source_label)
    injected_names = to_name_set(options.get("injected"))
    try:
        path_items = {
            path: dereference_node(document, path_item)
            for path, path_item in (document.get("paths") or {}).items()
            if not path.startswith("x-")
        }
        client = OpenApiClient(path_items, headers or {}, query or {})
        converter = _OperationConverter(document, client, base_url, injected_names)
        operations = [
            ExternalOperation(
                _get_operation_name(path_item[method], method, path),
                _get_operation_description(path_item[method]) or f"{method.upper()} {path}",
                partial(converter.build_schema_and_function, path, path_item, method),
                read_only=method in _READ_ONLY_METHODS,
            )
            for path, path_item in path_items.items()
            for method in _HTTP_METHODS
            if method in path_item
        ]
    except (AttributeError, TypeError) as error:
        raise InvalidRequest(f"{source_label} has malformed `paths`: {error}") from None
    if not operations:
        raise InvalidRequest(f"{source_label} has no operations under `paths`.")
    secrets = [*(headers or {}).values(), *(query or {}).values()]
    return build_external_tools(source_label, operations, secrets, client.close, **options)


@dataclass(frozen=True)
class _RequestBody:
    encoding: BodyEncoding
    schema: Any
    required: bool


@dataclass(frozen=True)
class _OperationConverter:
    """Builds the parameter schema and the HTTP call for each operation of one document."""

    document: Mapping[str, Any]
    client: OpenApiClient
    base_url: str | None
    injected_names: frozenset[str]

    def build_schema_and_function(
        self, path: str, path_item: Any, method: str
    ) -> tuple[dict[str, Any], Callable[..., Any]]:
        try:
            schema, endpoint = self._convert_operation(path, path_item, method)
        except (AttributeError, TypeError, LookupError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"Its definition is malformed: {error!r}") from None
        return schema, partial(self.client.call_endpoint, endpoint)

    def _convert_operation(self, path: str, path_item: Any, method: str) -> tuple[dict[str, Any], Endpoint]:
        operation = path_item[method]
        servers = operation.get("servers") or path_item.get("servers") or self.document.get("servers")
        base_url = self.base_url or _get_server_url(servers)
        body = self._select_request_body(operation)
        declarations = self._get_exposed_parameters(path_item, operation)
        name_counts = Counter(declaration["name"] for declaration in declarations)
        if body:
            name_counts["body"] += 1

        schema_converter = SchemaConverter(self.document)
        endpoint_parameters = []
        properties = {}
        required = []
        for declaration in declarations:
            argument_name = declaration["name"]
            # Same-named parameters get a location suffix, except that one injected value fills them all.
            if name_counts[argument_name] > 1 and argument_name not in self.injected_names:
                argument_name = f"{argument_name}_{declaration['in']}"
            parameter, parameter_schema = _parse_parameter(declaration)
            endpoint_parameters.append((argument_name, parameter))
            parameter_schema = dereference_node(self.document, parameter_schema)
            properties[argument_name] = schema_converter.convert_schema(parameter_schema)
            if declaration.get("description"):
                properties[argument_name]["description"] = declaration["description"]
            if declaration.get("required") or parameter.location == "path":
                required.append(argument_name)

        injected_body_fields: frozenset[str] = frozenset()
        if body:
            properties["body"] = schema_converter.convert_schema(body.schema)
            injected_body_fields = _remove_injected_fields(properties["body"], self.injected_names)
            # Only top-level parameters can be injected. `OpenApiClient` moves these back into the body.
            properties |= {name: {} for name in injected_body_fields}
            if body.required:
                required.append("body")

        schema = {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }
        if schema_converter.definitions:
            schema["$defs"] = schema_converter.definitions
        endpoint = Endpoint(
            method=method.upper(),
            base_url=base_url,
            path_template=path,
            parameters=endpoint_parameters,
            body_encoding=body.encoding if body else None,
            injected_body_fields=injected_body_fields,
        )
        return schema, endpoint

    def _select_request_body(self, operation: Any) -> _RequestBody | None:
        """Return the request body in the most preferred media type, or None if no body is sent."""
        request_body = dereference_node(self.document, operation.get("requestBody") or {})
        content = request_body.get("content") or {}
        is_required = bool(request_body.get("required"))
        for supported_type in _BODY_MEDIA_TYPES:
            for media_type in content:
                if supported_type in media_type:
                    media = content[media_type] or {}
                    schema = dereference_node(self.document, media.get("schema") or {})
                    encodings = {
                        name: dict(node or {}) for name, node in (media.get("encoding") or {}).items()
                    }
                    concrete_type = "application/json" if "*" in media_type else media_type
                    return _RequestBody(BodyEncoding(concrete_type, encodings), schema, is_required)
        if is_required:
            raise InvalidRequest(f"Its required body has no supported media type: {', '.join(content)}.")
        return None

    def _get_exposed_parameters(self, path_item: Any, operation: Any) -> list[Any]:
        """Return the parameter objects that the model may set. The operation's override the path item's."""
        declarations = {}
        for parent in (path_item, operation):
            for node in parent.get("parameters") or ():
                declaration = dereference_node(self.document, node)
                declarations[declaration["in"], declaration["name"]] = declaration

        hidden_parameters = set(self.client.fixed_parameters)
        security_schemes = (self.document.get("components") or {}).get("securitySchemes") or {}
        for node in security_schemes.values():
            scheme = dereference_node(self.document, node)
            if scheme.get("type") == "apiKey":
                hidden_parameters.add((scheme["in"], scheme["name"].lower()))

        return [
            declaration
            for (location, name), declaration in declarations.items()
            if (location, name.lower()) not in hidden_parameters
            and not (location == "header" and _RESERVED_HEADERS.fullmatch(name.lower()))
        ]


def _get_operation_name(operation: Any, method: str, path: str) -> str:
    operation_id = str(operation.get("operationId") or "")
    if operation_id and operation_id.isascii():
        return operation_id
    return re.sub(r"\W+", "_", method + path).strip("_")


def _get_operation_description(operation: Any) -> str:
    """Join the operation's `summary` and `description`, omitting an empty or duplicate one."""
    texts = (str(operation.get(key) or "").strip() for key in ("summary", "description"))
    return "\n".join(dict.fromkeys(filter(None, texts)))


def _get_server_url(servers: Any) -> str:
    """Return the first server's URL, with each `{variable}` replaced by its default."""
    if not servers:
        return ""
    server = servers[0]
    return re.sub(r"\{([^}]*)\}", lambda match: str(server["variables"][match[1]]["default"]), server["url"])


def _parse_parameter(declaration: Any) -> tuple[EndpointParameter, Any]:
    """Return the serialization settings and the schema of an OpenAPI parameter object."""
    # The schema is either under `content`, keyed by media type, or directly on the parameter.
    media_type, schema_parent = next(iter(declaration.get("content", {}).items()), ("", declaration))
    parameter = EndpointParameter.from_declaration(
        declaration["name"], declaration["in"], declaration, as_json="json" in media_type
    )
    return parameter, schema_parent.get("schema") or {}


def _remove_injected_fields(body_schema: Any, injected_names: frozenset[str]) -> frozenset[str]:
    """Remove the injected properties from `body_schema` in place, and return their names."""
    if not isinstance(body_schema, dict):
        return frozenset()
    removed_names = injected_names.intersection(body_schema.get("properties", ()))
    if removed_names:
        remove_properties(body_schema, removed_names)
    return removed_names
