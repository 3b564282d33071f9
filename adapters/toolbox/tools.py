"""The `Tool` type, its configuration, and the `tool` and `schema_tool` constructors."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

from ..errors import InvalidRequest
from ..schema.validation import Schema
from .exact_json import parse_exact_json

TargetT = TypeVar("TargetT")
ToolExample = tuple[str, Mapping[str, Any]]  # (question, arguments)
# The attribute in which `tool` stores a function's `ToolConfig`.
CONFIG_ATTRIBUTE = "__surecall_tool_config__"


class ToolError(Exception):
    """An error that a tool raises to report a failure to the model. The call is not retried."""


class InvalidArgumentsError(Exception):
    """The arguments failed validation before the tool had any side effect."""


class UnknownOutcomeError(Exception):
    """The connection closed after the call was sent, so the call may or may not have run."""


@dataclass(frozen=True)
class ToolConfig:
    """Per-tool settings. `tool` documents each field."""

    name: str | None = None
    description: str | None = None
    confirm: bool = False
    permission: str | None = None
    timeout: float | None = None
    cache_ttl: float | None = None
    cache_shared: bool = False
    retries: int = 0
    redact: Collection[str] = ()
    examples: Sequence[ToolExample] = ()

    def __post_init__(self) -> None:
        if isinstance(self.redact, str):
            object.__setattr__(self, "redact", (self.redact,))
        examples_are_pairs = all(
            isinstance(example, tuple | list) and len(example) == 2 for example in self.examples
        )
        permission_is_name = isinstance(self.permission, str) and self.permission != ""
        for field_name, is_valid, expected in (
            ("confirm", isinstance(self.confirm, bool), "True or False"),
            ("permission", self.permission is None or permission_is_name, "the name of one permission"),
            ("timeout", self.timeout is None or self.timeout > 0, "above 0 seconds"),
            ("cache_ttl", self.cache_ttl is None or self.cache_ttl >= 0, "0 or more seconds"),
            ("cache_shared", isinstance(self.cache_shared, bool), "True or False"),
            ("retries", self.retries >= 0, "0 or more"),
            ("examples", examples_are_pairs, "a list of (question, arguments) pairs"),
        ):
            if not is_valid:
                value = getattr(self, field_name)
                raise InvalidRequest(f"A tool's {field_name} must be {expected}, not {value!r}.")


class ToolConfigOptions(TypedDict, total=False):
    """The fields of `ToolConfig` as keyword arguments."""

    name: str | None
    description: str | None
    confirm: bool
    permission: str | None
    timeout: float | None
    cache_ttl: float | None
    cache_shared: bool
    retries: int
    redact: Collection[str]
    examples: Sequence[ToolExample]


@dataclass(frozen=True)
class Tool:
    """An executable tool, built from a function, a JSON Schema, an MCP server or an OpenAPI operation.

    Attributes:
        parameters: The JSON Schema that is sent to the model.
        read: Converts the JSON text of a call's arguments to validated keyword arguments, or raises
            `InvalidArgumentsError`.
        function: Called with those keyword arguments and the injected values.
        rules: The tool's configuration.
        injected: Maps the name of each injected parameter to whether it is required.
        call_parameter: The name of the parameter that receives the `Call` object, if any.
        takes_none: Whether None is a valid injected value. False for external tools, because a service
            may treat a missing user id as "all users".
        secrets: Credentials to redact from error messages.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    read: Callable[[str], dict[str, Any]]
    function: Callable[..., Any]
    rules: ToolConfig = ToolConfig()
    injected: Mapping[str, bool] = field(default_factory=dict)
    call_parameter: str | None = None
    takes_none: bool = True
    secrets: Collection[str] = field(default=(), repr=False)


class ToolSet(list[Tool]):
    """The tools of one server. `close` closes the connection that they share."""

    def __init__(self, tools: Iterable[Tool], close: Callable[[], None]) -> None:
        super().__init__(tools)
        self.close = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@overload
def tool(target: TargetT, /, **options: Unpack[ToolConfigOptions]) -> TargetT: ...
@overload
def tool(**options: Unpack[ToolConfigOptions]) -> Callable[[TargetT], TargetT]: ...
def tool(target: Any = None, /, **options: Unpack[ToolConfigOptions]) -> Any:
    """Return a configured copy of a `Tool`, or a configured wrapper of a function. Usable as a decorator.

    Args:
        confirm: Run only after the user approves the call.
        permission: Offer and run the tool only if the run's `permissions` include this name.
        timeout: Timeout in seconds. Overrides the toolbox's timeout.
        cache_ttl: Seconds for which the result is reused for the same user's identical call.
            A call that requires confirmation is never cached.
        cache_shared: The result is the same for every user, so all runs share the cache entries.
        retries: Maximum retries after an exception or a timeout. Set it only on an idempotent tool.
        redact: Names of arguments, at any depth, to redact from error text and logs.
        examples: (question, arguments) pairs to show to the model.
        name: Overrides the function's name.
        description: Overrides the description in the docstring.
    """
    if target is None:
        return lambda decorated: tool(decorated, **options)
    if isinstance(target, Tool):
        config = replace(target.rules, **options)
        return replace(
            target,
            name=config.name or target.name,
            description=config.description or target.description,
            rules=config,
        )
    if isinstance(target, staticmethod | classmethod):
        return type(target)(tool(target.__func__, **options))
    if not callable(target):
        raise InvalidRequest(f"tool() takes a function, not {target!r}. Pass options as keyword arguments.")

    # Wrap `target` instead of mutating it, so that another toolbox can configure it differently.
    def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await target(*args, **kwargs)

    is_async = inspect.iscoroutinefunction(target)
    wrapper = functools.wraps(target)(async_wrapper if is_async else sync_wrapper)
    setattr(wrapper, CONFIG_ATTRIBUTE, replace(get_tool_config(target), **options))
    return wrapper


def get_wrapper_chain(function: Any) -> list[Any]:
    """Return `function` and every callable that it wraps, outermost first."""
    wrapped = getattr(function, "__wrapped__", None)
    if isinstance(function, functools.partial):
        wrapped = function.func
    elif wrapped is None and not inspect.isroutine(function) and not inspect.isclass(function):
        wrapped = type(function).__call__
    if wrapped is None:
        return [function]
    return [function, *get_wrapper_chain(wrapped)]


def get_tool_config(function: Any) -> ToolConfig:
    """Return the outermost config in the wrapper chain, with the guards of the methods that it overrides."""
    config = ToolConfig()
    inner_config = None
    inner_wrapper = None
    for wrapper in reversed(get_wrapper_chain(function)):
        own_config: Any = getattr(wrapper, CONFIG_ATTRIBUTE, inner_config)
        if own_config is not inner_config:  # otherwise `functools.wraps` copied it
            config = inner_config = own_config
        if inspect.ismethod(wrapper):
            config = _inherit_guards(config, wrapper.__self__, wrapper.__func__)
        elif inner_wrapper is type(wrapper).__call__:  # a callable instance
            config = _inherit_guards(config, wrapper, inner_wrapper)
        inner_wrapper = wrapper
    return config


def _inherit_guards(config: ToolConfig, owner: Any, method: Any) -> ToolConfig:
    """Add `confirm`, `permission` and `redact` from the methods that `method` overrides and can call."""
    owner_class = owner if inspect.isclass(owner) else type(owner)
    names: set[str] = set()
    for base_class in owner_class.__mro__:
        for name, attribute in vars(base_class).items():
            function = attribute.__func__ if isinstance(attribute, staticmethod | classmethod) else attribute
            if function is method:
                names.add(name)
            elif name in names and callable(function):
                base_config = get_tool_config(function)
                config = replace(
                    config,
                    confirm=config.confirm or base_config.confirm,
                    permission=config.permission or base_config.permission,
                    redact=tuple(dict.fromkeys([*config.redact, *base_config.redact])),
                )
    return config


def schema_tool(
    definition: Mapping[str, Any],
    function: Callable[..., Any],
    *,
    injected: Collection[str] = (),
    **options: Unpack[ToolConfigOptions],
) -> Tool:
    """Build a tool from an OpenAI tool definition.

    Args:
        function: Called with the validated arguments as keyword arguments.
        injected: Parameters to hide from the model and fill from the run's `inject`.
        options: As for `tool`.
    """
    definition = definition.get("function", definition)
    name = definition["name"]
    parameters = {"type": "object", "properties": {}, **(definition.get("parameters") or {})}
    injected_names = sorted(to_name_set(injected))
    if injected_names:
        remove_properties(parameters, injected_names)
    schema = Schema(parameters, f"Tool {name!r}")

    def validate_arguments(arguments_text: str) -> dict[str, Any]:
        arguments: dict[str, Any] = parse_exact_json(arguments_text)
        issues = [str(issue) for issue in schema.find_issues(arguments)]
        issues += [f"{key}: no such argument" for key in injected_names if key in arguments]
        if issues:
            raise InvalidArgumentsError("; ".join(issues))
        return arguments

    base_tool = Tool(
        name=name,
        description=definition.get("description") or "",
        parameters=parameters,
        read=validate_arguments,
        function=function,
        injected=dict.fromkeys(injected_names, True),
    )
    return tool(base_tool, **options)


def remove_properties(schema: dict[str, Any], names: Collection[str]) -> None:
    """Remove `names` from the `properties` and `required` of an object schema, in place."""
    schema["properties"] = {name: value for name, value in schema["properties"].items() if name not in names}
    schema["required"] = [name for name in schema.get("required", ()) if name not in names]


def iter_property_names(schema: Any) -> Iterator[str]:
    """Yield the name of each property that `schema` declares, at any depth."""
    if isinstance(schema, list):
        for subschema in schema:
            yield from iter_property_names(subschema)
    elif isinstance(schema, Mapping):
        for keyword, value in schema.items():
            if keyword == "properties" and isinstance(value, Mapping):
                yield from value
                yield from iter_property_names(list(value.values()))
            else:
                yield from iter_property_names(value)


def to_name_set(names: str | Iterable[str] | None) -> frozenset[str]:
    """Convert `names` to a set without granting unintended permissions or approvals.

    A string is one name, not a set of characters. A mapping contributes only keys whose value is True.
    """
    if isinstance(names, str):
        return frozenset([names])
    if isinstance(names, Mapping):
        return frozenset(name for name, is_granted in names.items() if is_granted is True)
    return frozenset(names or ())
