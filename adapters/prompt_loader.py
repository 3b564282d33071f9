"""Loads and renders the Jinja templates in `prompts/`, and the user's overrides of them."""

import json
from collections.abc import Mapping
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import FileSystemLoader, StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment

from .errors import InvalidRequest

_BUILT_IN_DIRECTORY = Path(str(files("surecall.prompts")))
# Schema entries that a list of parameters already implies.
_IMPLIED_SCHEMA_ENTRIES = [("type", "object"), ("additionalProperties", False)]


class PromptLoader:
    """Renders the built-in prompts. A file of the same name in `override_directory` takes precedence."""

    def __init__(self, override_directory: str | Path | None = None) -> None:
        search_path = [_BUILT_IN_DIRECTORY]
        if override_directory:
            search_path.insert(0, Path(override_directory))
        self._environment = SandboxedEnvironment(
            loader=FileSystemLoader(search_path, encoding="utf-8-sig"),
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        # Jinja's own `tojson` sorts keys and escapes for HTML.
        self._environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        self._environment.filters["members"] = _split_object_schema
        self._environment.tests["list"] = lambda value: isinstance(value, list)
        if override_directory:
            self._validate_overrides(Path(override_directory))

    def render(self, prompt_name: str, /, **variables: object) -> str:
        """Render the template `<prompt_name>.jinja`, and strip surrounding whitespace."""
        try:
            return self._environment.get_template(f"{prompt_name}.jinja").render(variables).strip()
        except TemplateError as error:
            message = f"The prompt {prompt_name}.jinja failed to render: {error}."
            raise InvalidRequest(message, param="prompts") from error

    def _validate_overrides(self, directory: Path) -> None:
        """Reject a file that does not compile, or that is misnamed and would be silently ignored."""
        built_in_names = sorted(path.name for path in _BUILT_IN_DIRECTORY.glob("*.jinja"))
        for path in directory.glob("[!.]*"):
            if path.name in built_in_names:
                try:
                    self._environment.get_template(path.name)
                except (TemplateError, UnicodeDecodeError) as error:
                    message = f"{path} is not a Jinja template in UTF-8: {error}."
                    raise InvalidRequest(message, param="prompts") from error
            elif not path.name.startswith("_"):  # The prefix marks a file that other templates include.
                base_name = path.name.lower().partition(".")[0]
                if path.suffix.lower() == ".jinja" or f"{base_name}.jinja" in built_in_names:
                    message = f"{path} overrides no prompt. The prompts are {', '.join(built_in_names)}."
                    raise InvalidRequest(message, param="prompts")


def _split_object_schema(
    schema: Mapping[str, Any] | None,
) -> tuple[Mapping[str, Any], set[str], dict[str, Any]]:
    """Return an object schema's properties, its required keys, and the keywords that these do not convey."""
    other_keywords = {
        keyword: value
        for keyword, value in (schema or {}).items()
        if (keyword, value) not in _IMPLIED_SCHEMA_ENTRIES and keyword not in ("title", "$schema")
    }
    properties = other_keywords.pop("properties", None) or {}
    required = other_keywords.get("required")
    required_keys = set(required) if isinstance(required, list) else set()
    if required_keys <= set(properties):
        other_keywords.pop("required", None)
    return properties, required_keys, other_keywords
