"""How a model writes the arguments of a call, and the values in them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..schema.variants import get_json_type
from .delimiters import fill_placeholders

Constants = tuple[str, str, str]  # the spellings of true, false and null
JSON_CONSTANTS: Constants = ("true", "false", "null")
PYTHON_CONSTANTS: Constants = ("True", "False", "None")
CONSTANT_VALUES = (True, False, None)
UNQUOTED_KEY_PATTERN = r"[\w.\-]{1,100}"


@dataclass(frozen=True)
class ValueNotation:
    """A notation with JSON's brackets. The defaults are JSON on one line."""

    item_separator: str = ", "
    key_separator: str = ": "
    indent: int = 0  # spaces per nesting level; 0 is a single line
    base_indent: int = 0  # spaces before the closing bracket of the outermost value
    quote: str = '"'  # `"` has JSON's escapes, `'` has Python's, and any other delimiter has none
    quotes_keys: bool = True
    constants: Constants = JSON_CONSTANTS

    @property
    def is_json(self) -> bool:
        return self.quote == '"' and self.quotes_keys and self.constants == JSON_CONSTANTS

    @property
    def has_raw_strings(self) -> bool:
        return self.quote not in ('"', "'")

    def format_key(self, key: str) -> str:
        if not self.quotes_keys and re.fullmatch(UNQUOTED_KEY_PATTERN, key):
            return key
        return self.format_value(key)

    def format_value(self, value: Any) -> str:
        """Format `value` on one line."""
        if isinstance(value, dict):
            members = (
                self.format_key(k) + self.key_separator + self.format_value(v) for k, v in value.items()
            )
            return "{" + self.item_separator.join(members) + "}"
        if isinstance(value, list):
            return "[" + self.item_separator.join(map(self.format_value, value)) + "]"
        if value is None or isinstance(value, bool):
            return self.constants[CONSTANT_VALUES.index(value)]
        if isinstance(value, str) and self.has_raw_strings:
            return self.quote + value + self.quote
        text = json.dumps(value, ensure_ascii=False)
        if isinstance(value, str) and self.quote == "'":
            return "'" + text[1:-1].replace('\\"', '"').replace("'", "\\'") + "'"
        return text


@dataclass(frozen=True)
class ArgumentStyle:
    """How a call's arguments are written.

    With `value_format` "json", they are one object in the `containers` notation. Otherwise they are named
    arguments, each `argument_open VALUE argument_close`, joined by `separator`. A string VALUE is unquoted
    ("bare") or quoted ("literal").
    """

    value_format: Literal["json", "bare", "literal"] = "json"
    argument_open: str = ""  # contains ${key}, and may contain ${type}
    argument_close: str = ""  # may contain ${key}
    separator: str = ""
    empty_arguments: str = ""  # written in place of an empty argument list
    type_labels: tuple[tuple[str, str], ...] = ()  # (JSON type, text of ${type})
    # Optional delimiters around a bare string, inside which `argument_close` is ordinary text.
    verbatim_open: str = ""
    verbatim_close: str = ""
    scalars: ValueNotation = ValueNotation()  # for a named argument that is not an array or an object
    containers: ValueNotation = ValueNotation()

    def get_type_label(self, json_type: str) -> str:
        return dict(self.type_labels).get(json_type, "")

    def format_argument_open(self, key: str, json_type: str) -> str:
        return fill_placeholders(self.argument_open, key=key, type=self.get_type_label(json_type))

    def format_argument_close(self, key: str) -> str:
        return fill_placeholders(self.argument_close, key=key)

    def format_value(self, value: Any) -> str:
        if self.value_format == "json" or isinstance(value, dict | list):
            return self.containers.format_value(value)
        if self.value_format == "bare" and isinstance(value, str):
            return value
        return self.scalars.format_value(value)

    def format_arguments(self, arguments_json: str) -> str:
        """Convert arguments from JSON text to this style."""
        if self.value_format == "json" and self.containers == ValueNotation():
            return arguments_json
        arguments: Mapping[str, Any] = json.loads(arguments_json)
        if self.value_format == "json":
            return self.format_value(arguments)
        formatted_arguments = [
            self.format_argument_open(key, get_json_type(value))
            + self.format_value(value)
            + self.format_argument_close(key)
            for key, value in arguments.items()
        ]
        return self.separator.join(formatted_arguments) or self.empty_arguments
