"""A YAML loader that yields the same values as the equivalent JSON."""

import re
from typing import Any

import yaml

_MERGE_TAG = "tag:yaml.org,2002:merge"


class Yaml12Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """A safe loader with YAML 1.2 scalars and string keys, which rejects conflicting duplicate keys.

    PyYAML implements YAML 1.1, in which `NO` is false, `12:30` is 750 and dates become objects.
    """

    yaml_implicit_resolvers: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._checked_nodes: set[Any] = set()

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[str, Any]:
        self.flatten_mapping(node)
        return {str(key.value): self.construct_object(value, deep) for key, value in node.value}

    def flatten_mapping(self, node: Any) -> None:
        # Checked once, before `<<` is expanded: a mapping may override the keys that it merges.
        if node not in self._checked_nodes:
            self._checked_nodes.add(node)
            self._reject_conflicting_keys(node)
        super().flatten_mapping(node)

    def _reject_conflicting_keys(self, node: Any) -> None:
        first_values: dict[str, Any] = {}
        for key, value in node.value:
            first_value = first_values.setdefault(str(key.value), value)
            if first_value is value or key.tag == _MERGE_TAG:
                continue
            if self.construct_object(first_value, deep=True) != self.construct_object(value, deep=True):
                raise ValueError(f"the key {key.value!r} appears again at line {key.start_mark.line + 1}")


for _tag, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    Yaml12Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


def parse_yaml_documents(content: bytes) -> list[Any]:
    """Return the non-empty documents in UTF-8 or UTF-16 `content`, or raise ValueError."""
    try:
        return [document for document in yaml.load_all(content, Yaml12Loader) if document is not None]
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<byte string>",', "at").split())) from None
