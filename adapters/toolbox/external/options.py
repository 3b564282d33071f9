"""The options that `mcp_tools` and `openapi_tools` share, and the conversion of operations to tools."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from ...errors import InvalidRequest
from ..call_log import logger
from ..tools import Tool, ToolSet, iter_property_names, schema_tool, to_name_set

_MAX_NAME_LENGTH = 64  # OpenAI's limit
_NAME_SUFFIX_LENGTH = 6  # reserved for the "_2" that makes a name unique


@dataclass(frozen=True)
class ExternalOperation:
    """An MCP tool or an OpenAPI operation that has not yet been converted to a `Tool`."""

    name: str
    description: str
    # Returns the parameter schema and the function to call. Deferred, so one invalid operation is skippable.
    build_schema_and_function: Callable[[], tuple[dict[str, Any], Callable[..., Any]]]
    read_only: bool


class ExternalToolOptions(TypedDict, total=False):
    only: Collection[str] | None  # names of the tools to include
    confirm: bool | Mapping[str, bool] | None  # for all tools, or by tool name
    permission: str | Mapping[str, str] | None  # for all tools, or by tool name
    injected: Collection[str]  # parameters to hide from the model and fill from `inject`
    timeout: float | None  # seconds per call
    prefix: str  # prepended to each tool name


def build_external_tools(
    source_label: str,
    operations: Sequence[ExternalOperation],
    secrets: Collection[str],
    close_connection: Callable[[], None],
    *,
    only: Collection[str] | None = None,
    confirm: bool | Mapping[str, bool] | None = None,
    permission: str | Mapping[str, str] | None = None,
    injected: Collection[str] = (),
    timeout: float | None = None,
    prefix: str = "",
) -> ToolSet:
    """Convert `operations` to tools. On any error, close the connection before raising.

    An invalid operation is skipped with a warning, unless `only` selects it or no operation is valid.
    """

    def build_tool(operation: ExternalOperation, name: str) -> Tool:
        parameters, function = operation.build_schema_and_function()
        requires_confirmation = _get_option_value(confirm, operation.name)
        if requires_confirmation is None:
            requires_confirmation = not operation.read_only
        injected_names = to_name_set(injected)
        tool = schema_tool(
            {"name": name, "description": operation.description, "parameters": parameters},
            function,
            injected=injected_names.intersection(parameters.get("properties") or ()),
            confirm=requires_confirmation,
            permission=_get_option_value(permission, operation.name),
            timeout=timeout,
        )
        if exposed_names := injected_names.intersection(iter_property_names(tool.parameters)):
            raise InvalidRequest(
                f"The model would choose {min(exposed_names)!r}, because nested fields cannot be injected."
            )
        # An error message may contain only the token "abc" of the header value "Bearer abc".
        bare_tokens = [secret.rpartition(" ")[2] for secret in secrets]
        return replace(tool, takes_none=False, secrets=[*secrets, *bare_tokens])

    try:
        _validate_tool_names(source_label, operations, only, confirm, permission)
        tools: dict[str, Tool] = {}
        error_messages = []
        for operation in operations:
            if only is not None and operation.name not in to_name_set(only):
                continue
            try:
                name = _make_unique_name(prefix + operation.name, tools)
                tools[name] = build_tool(operation, name)
            except InvalidRequest as error:
                error_messages.append(f"{source_label}: {operation.name} cannot be used. {error}")
        if error_messages and (only is not None or not tools):
            raise InvalidRequest(error_messages[0])
        for message in error_messages:
            logger.warning("%s", message)
        unused_names = to_name_set(injected).difference(*(tool.injected for tool in tools.values()))
        if unused_names:
            raise InvalidRequest(
                f"{source_label} has no tool with a parameter {min(unused_names)!r} to inject."
            )
    except BaseException:
        close_connection()
        raise
    return ToolSet(tools.values(), close_connection)


def _get_option_value(option: Any, tool_name: str) -> Any:
    """Return one tool's value of an option that is either a single value or a mapping by tool name."""
    return option.get(tool_name) if isinstance(option, Mapping) else option


def _validate_tool_names(
    source_label: str,
    operations: Sequence[ExternalOperation],
    only: Collection[str] | None,
    confirm: bool | Mapping[str, bool] | None,
    permission: str | Mapping[str, str] | None,
) -> None:
    """Reject unknown tool names, because a typo would leave a tool without its `confirm` or `permission`."""
    known_names = [operation.name for operation in operations]
    referenced_names = list(to_name_set(only))
    for option in (confirm, permission):
        if isinstance(option, Mapping):
            referenced_names.extend(option)
    for name in referenced_names:
        if name not in known_names:
            raise InvalidRequest(f"{source_label} has no tool {name!r}. It has: {', '.join(known_names)}.")


def _make_unique_name(original_name: str, used_names: Collection[str]) -> str:
    """Return an unused name that OpenAI's API accepts: ASCII letters, digits, dashes and underscores."""
    base_name = re.sub(r"[^\w-]+", "_", original_name, flags=re.ASCII)[:_MAX_NAME_LENGTH] or "tool"
    name = base_name
    suffix = 1
    while name in used_names:
        suffix += 1
        name = f"{base_name[: _MAX_NAME_LENGTH - _NAME_SUFFIX_LENGTH]}_{suffix}"
    return name
