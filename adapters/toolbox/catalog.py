"""A toolbox's tools and their definitions, and the selection of tools for a request."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from ..errors import InvalidRequest
from ..prompt_loader import PromptLoader
from .functions import build_function_tool
from .history import estimate_tokens, get_message_text
from .pagination import READ_MORE_TOOL_NAME
from .run_context import RunContext
from .tools import InvalidArgumentsError, Tool
from .types import Message

if TYPE_CHECKING:
    from .retrieval import ToolIndex

# Defaults when `max_tools` is None: with more than the threshold, only the top-ranked tools are offered.
_DEFAULT_RETRIEVAL_THRESHOLD = 20
_DEFAULT_RETRIEVAL_COUNT = 10
_MAX_QUERY_QUESTIONS = 3
# Limits for offering every tool when retrieval has no evidence. OpenAI accepts 128, and one is `read_more`.
_MAX_FALLBACK_TOOLS = 127
_ASSUMED_CONTEXT_LENGTH = 8192
_MAX_FALLBACK_TOKENS = 16_000


def flatten_tools(sources: Iterable[Any]) -> Iterator[Tool]:
    """Yield a `Tool` for each tool or function in `sources`, including those in nested lists."""
    for source in sources:
        if isinstance(source, Tool):
            yield source
        elif callable(source):
            yield build_function_tool(source)
        elif isinstance(source, list | tuple):
            yield from flatten_tools(source)
        else:
            raise InvalidRequest(
                f"A {type(source).__name__} is not a tool. Pass a function, or the return value of "
                "schema_tool, mcp_tools or openapi_tools."
            )


class ToolCatalog:
    """The tools of a toolbox and their OpenAI definitions, both keyed by tool name."""

    def __init__(self, tools: Iterable[Tool], prompts: PromptLoader, max_tools: int | None) -> None:
        self.tools: dict[str, Tool] = {}
        self.definitions: dict[str, dict[str, Any]] = {}
        self._max_tools = max_tools
        for tool in tools:
            if tool.name in self.tools or tool.name == READ_MORE_TOOL_NAME:
                raise InvalidRequest(
                    f"The tool name {tool.name!r} is already in use. Rename a tool with tool(name=...), "
                    "or pass prefix=... to mcp_tools or openapi_tools."
                )
            self.tools[tool.name] = tool
            self.definitions[tool.name] = build_tool_definition(tool, prompts)

    @cached_property
    def retrieval_index(self) -> "ToolIndex":
        from .retrieval import ToolIndex

        return ToolIndex(list(self.tools.values()))

    def get_permitted_names(self, context: RunContext) -> list[str]:
        return [name for name, tool in self.tools.items() if context.is_permitted(tool)]

    def needs_retrieval(self, context: RunContext) -> bool:
        return len(self.get_permitted_names(context)) > (self._max_tools or _DEFAULT_RETRIEVAL_THRESHOLD)

    def validate_tool_choice(self, forced_names: Sequence[str], context: RunContext) -> None:
        for name in forced_names:
            if name not in self.tools or not context.is_permitted(self.tools[name]):
                raise InvalidRequest(
                    f"tool_choice names {name!r}, which is not a tool that this user is permitted to use."
                )

    def validate_injected_values(self, context: RunContext) -> None:
        """Raise if `context.inject` lacks a required value, or names a parameter that the model chooses."""
        for tool in filter(context.is_permitted, self.tools.values()):
            for name, is_required in tool.injected.items():
                has_value = name in context.inject and (tool.takes_none or context.inject[name] is not None)
                if is_required and not has_value:
                    raise InvalidRequest(
                        f"Tool {tool.name!r} needs inject={{{name!r}: ...}}.", param="inject"
                    )
            for name in context.inject:
                if name in tool.parameters.get("properties", ()):
                    raise InvalidRequest(
                        f"inject has {name!r}, but tool {tool.name!r} lets the model choose it. "
                        f"Declare it as `{name}: Injected[...]`, or list it in `injected`. "
                        "If the model should choose it, rename the parameter or the inject key.",
                        param="inject",
                    )

    def select_tools(
        self,
        messages: Sequence[Message],
        context: RunContext,
        forced_names: Sequence[str],
        context_length: int | None,
    ) -> list[str]:
        """Return the names of the tools to offer, always including `forced_names` from `tool_choice`.

        The names are in catalog order, not rank order, so that prompts share a prefix for the prefix cache.
        """
        permitted_names = self.get_permitted_names(context)
        if not self.needs_retrieval(context):
            return permitted_names

        tool_count = self._max_tools or _DEFAULT_RETRIEVAL_COUNT
        user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
        questions = [get_message_text(messages[index]) for index in user_indices[-_MAX_QUERY_QUESTIONS:]]
        # Without a matching term the ranking is arbitrary, and a small model rarely searches for a tool.
        has_match = not questions or self.retrieval_index.has_match(questions[-1])
        if not has_match and self._can_offer_all(permitted_names, context_length):
            return permitted_names
        # A follow-up such as "And tomorrow?" needs the tools that answered the previous question.
        previous_turn = messages[user_indices[-2] : user_indices[-1]] if len(user_indices) > 1 else ()
        recent_names = _get_called_tool_names(previous_turn)[: tool_count // 3]
        ranked_names = self.retrieval_index.rank_tools(questions)

        permitted_set = set(permitted_names)
        names_by_priority = dict.fromkeys([*forced_names, *recent_names, *ranked_names])
        candidates = [name for name in names_by_priority if name in permitted_set]
        selected_names = {*forced_names, *candidates[:tool_count]}
        return [name for name in permitted_names if name in selected_names]

    def _can_offer_all(self, names: Sequence[str], context_length: int | None) -> bool:
        if self._max_tools or len(names) > _MAX_FALLBACK_TOOLS:
            return False
        max_tokens = min((context_length or _ASSUMED_CONTEXT_LENGTH) // 2, _MAX_FALLBACK_TOKENS)
        return estimate_tokens([self.definitions[name] for name in names]) <= max_tokens


def _get_called_tool_names(messages: Sequence[Message]) -> list[str]:
    """Return the distinct names of the tools called in `messages`, in call order."""
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    return list(dict.fromkeys(call["function"]["name"] for call in calls))


def build_tool_definition(tool: Tool, prompts: PromptLoader) -> dict[str, Any]:
    """Return the OpenAI definition of `tool`, with its validated examples appended to the description."""
    examples = []
    for question, arguments in tool.rules.examples:
        arguments_text = to_json(arguments).decode()
        try:
            tool.read(arguments_text)
        except InvalidArgumentsError as error:
            raise InvalidRequest(
                f"Tool {tool.name!r}: the example {question!r} is invalid: {error}"
            ) from None
        examples.append((question, json.loads(arguments_text)))
    description = tool.description
    if examples:
        description = prompts.render("toolbox_examples", description=description, examples=examples)
    return {
        "type": "function",
        "function": {"name": tool.name, "description": description, "parameters": tool.parameters},
    }
