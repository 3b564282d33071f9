"""Builds a `Tool` from a Python function's signature and docstring."""

import functools
import inspect
import json
import re
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, NoReturn, TypeAlias, TypeVar

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from ..errors import InvalidRequest
from .exact_json import parse_number
from .tools import CONFIG_ATTRIBUTE, InvalidArgumentsError, Tool, get_tool_config, get_wrapper_chain
from .types import Call


class _InjectedMarker:
    """The `Annotated` metadata that marks a parameter as injected."""

    def __get_pydantic_json_schema__(self, *_: object) -> NoReturn:
        # Pydantic sees the marker only on a field of a parameter's type, whose value the model would choose.
        raise InvalidRequest("Injected works on a tool's own parameters, not on the fields of their types.")


_T = TypeVar("_T")
_INJECTED_MARKER = _InjectedMarker()
Injected: TypeAlias = Annotated[_T, _INJECTED_MARKER]
"""`user_id: Injected[str]` is hidden from the model and filled from the run's `inject`."""

_PYDANTIC_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False)
_MAX_REPORTED_ERRORS = 10


class _CompactSchemaGenerator(GenerateJsonSchema):
    """A schema generator that saves prompt tokens by omitting field titles and Decimal's string form."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        number_schema: JsonSchemaValue = super().decimal_schema(schema)["anyOf"][0]
        return number_schema


def build_function_tool(function: Callable[..., Any]) -> Tool:
    """Build a tool whose schema comes from the type hints and docstring of `function`."""
    config = get_tool_config(function)
    wrapper_chain = get_wrapper_chain(function)
    unwrapped = wrapper_chain[-1]
    name_source = _get_name_source(wrapper_chain)
    tool_name = config.name or name_source.__name__
    if tool_name == "<lambda>":
        raise InvalidRequest("A lambda has no name to show to the model. Use tool(function, name=...).")
    own_docstring = inspect.getdoc(unwrapped) if unwrapped.__doc__ else None
    docstring = docstring_parser.parse(own_docstring or inspect.getdoc(name_source) or "")
    descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
    # The model must not override the keyword arguments that a `partial` binds.
    partials = [wrapper for wrapper in wrapper_chain if isinstance(wrapper, functools.partial)]
    bound_names = {name for partial in partials for name in partial.keywords}

    signature = inspect.signature(function)
    _check_decorator_preserves_config(unwrapped, signature)
    parameter_by_field: dict[str, inspect.Parameter] = {}
    field_definitions: dict[str, Any] = {}
    injected: dict[str, bool] = {}
    call_parameter = None
    for name, parameter in signature.parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or name in bound_names:
            continue
        type_hint = _resolve_type_hint(parameter, unwrapped, tool_name)
        if type_hint is Call:
            call_parameter = name
        elif _is_injected(type_hint):
            injected[name] = parameter.default is parameter.empty
        else:
            # The parameter name becomes an alias, because pydantic reserves names such as `schema` and `_id`.
            field_name = f"field_{len(field_definitions)}"
            parameter_by_field[field_name] = parameter
            field_definitions[field_name] = _define_field(parameter, type_hint, descriptions.get(name))
    arguments_model, parameters_schema = _create_arguments_model(tool_name, field_definitions)

    return Tool(
        name=tool_name,
        description=config.description or (docstring.description or "").strip(),
        parameters=parameters_schema,
        read=_create_arguments_validator(arguments_model, parameter_by_field),
        function=_accept_positional_as_keywords(function, signature),
        rules=config,
        injected=injected,
        call_parameter=call_parameter,
    )


def _get_name_source(wrapper_chain: list[Any]) -> Any:
    """Return the object that names the tool: the unwrapped function, or the class of a callable instance."""
    unwrapped = wrapper_chain[-1]
    if getattr(unwrapped, "__name__", "") != "__call__":
        return unwrapped
    instance = next(wrapper for wrapper in wrapper_chain if type(wrapper).__call__ in wrapper_chain)
    return type(instance)


def _check_decorator_preserves_config(function: Any, signature: inspect.Signature) -> None:
    """Reject a `(*args, **kwargs)` wrapper without `functools.wraps`, which drops a tool's `confirm`."""
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    is_passthrough = inspect.Parameter.VAR_KEYWORD in kinds and len(kinds) <= 2
    if not (inspect.isfunction(function) and is_passthrough):
        return
    for captured in inspect.getclosurevars(function).nonlocals.values():
        if inspect.isroutine(captured) and hasattr(captured, CONFIG_ATTRIBUTE):
            raise InvalidRequest(
                f"{function.__qualname__} hides the @tool options of {captured.__name__!r}. "
                "Use functools.wraps in the decorator, or put @tool above it."
            )


def _resolve_type_hint(parameter: inspect.Parameter, function: Any, tool_name: str) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    # Resolve this annotation alone: another, such as the return type, may exist only under TYPE_CHECKING.
    single_annotation = SimpleNamespace(__annotations__={"hint": parameter.annotation})
    namespace = getattr(function, "__globals__", {})
    try:
        return typing.get_type_hints(single_annotation, namespace, include_extras=True)["hint"]
    except NameError as error:
        # The type of an injected value is never used, so it does not have to resolve.
        if re.search(r"\bInjected\b", str(parameter.annotation)) or _is_injected(parameter.annotation):
            return Injected
        raise InvalidRequest(
            f"Tool {tool_name!r}: the type of {parameter.name!r} cannot be resolved ({error}). "
            "Define or import it at the top of the function's module."
        ) from None


def _is_injected(type_hint: Any) -> bool:
    if type_hint is Injected or type_hint is _INJECTED_MARKER:
        return True
    return any(map(_is_injected, typing.get_args(type_hint)))


def _define_field(parameter: inspect.Parameter, type_hint: Any, description: str | None) -> tuple[Any, Any]:
    """Return the `(annotation, default)` pair that `pydantic.create_model` takes for one field."""
    if description:
        type_hint = Annotated[type_hint, Field(description=description)]
    default = ... if parameter.default is parameter.empty else parameter.default
    return Annotated[type_hint, Field(alias=parameter.name)], default


def _create_arguments_model(
    tool_name: str, field_definitions: dict[str, Any]
) -> tuple[type[BaseModel], dict[str, Any]]:
    """Return the pydantic model of a tool's arguments and its JSON Schema."""
    try:
        arguments_model = create_model(tool_name, __config__=_PYDANTIC_CONFIG, **field_definitions)
        schema = arguments_model.model_json_schema(schema_generator=_CompactSchemaGenerator)
    except PydanticUserError as error:
        raise InvalidRequest(
            f"Tool {tool_name!r} has a parameter whose type has no JSON Schema. If the program supplies it, "
            f"declare it as Injected[...]. ({error.message.split('. ')[0]})"
        ) from None
    del schema["title"]
    return arguments_model, schema


def _create_arguments_validator(
    arguments_model: type[BaseModel], parameter_by_field: dict[str, inspect.Parameter]
) -> Callable[[str], dict[str, Any]]:
    """Return a function that converts JSON text to keyword arguments of the declared types."""
    has_decimal_field = "'type': 'decimal'" in repr(arguments_model.__pydantic_core_schema__)
    parse_float = functools.partial(_parse_for_pydantic, has_decimal_field=has_decimal_field)

    def validate_arguments(arguments_text: str) -> dict[str, Any]:
        try:
            arguments = json.loads(arguments_text, parse_float=parse_float)
            validated = arguments_model.model_validate_json(json.dumps(arguments))
        except ValidationError as error:
            issues = error.errors()[:_MAX_REPORTED_ERRORS]
            messages = (f"{'.'.join(map(str, issue['loc']))}: {issue['msg']}" for issue in issues)
            raise InvalidArgumentsError("; ".join(messages)) from None
        # An omitted argument takes the function's own default, unless that default is a `Field(...)`.
        return {
            parameter.name: getattr(validated, field_name)
            for field_name, parameter in parameter_by_field.items()
            if field_name in validated.model_fields_set or isinstance(parameter.default, FieldInfo)
        }

    return validate_arguments


def _parse_for_pydantic(literal: str, has_decimal_field: bool) -> float | int | str:
    """Parse the JSON number `literal`, so that pydantic receives every digit for an `int` or a `Decimal`."""
    number = parse_number(literal)
    if isinstance(number, float):
        return number
    if number == number.to_integral_value():
        return int(number)
    return literal if has_decimal_field else float(number)


def _accept_positional_as_keywords(
    function: Callable[..., Any], signature: inspect.Signature
) -> Callable[..., Any]:
    """Wrap `function` so that its positional-only parameters can be passed by keyword."""
    positional_only = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind is parameter.POSITIONAL_ONLY
    ]
    if not positional_only:
        return function

    @functools.wraps(function)
    def wrapper(**kwargs: Any) -> Any:
        args = [kwargs.pop(parameter.name, parameter.default) for parameter in positional_only]
        return function(*args, **kwargs)

    return wrapper
