"""The tools that one run offers, and the search tool with which the model loads any of the others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..prompt_loader import PromptLoader
from .catalog import ToolCatalog, build_tool_definition
from .functions import build_function_tool
from .run_context import RunContext
from .tool_choice import allows_tool, get_tool_choice_names
from .tools import Tool
from .types import Call, Message

_SEARCH_RESULT_COUNT = 3
# Bounds the names in the search tool's description. Its result lists all of them.
_MAX_LISTED_CHARS = 1500


def build_search_tool(catalog: ToolCatalog) -> Tool:
    """Build the name and schema of the search tool. `ToolSelection` supplies the rest for each run."""

    def find_tools(query: str) -> None: ...

    tool = build_function_tool(find_tools)
    while tool.name in catalog.tools:
        tool = replace(tool, name=f"{tool.name}_")
    return tool


class ToolSelection:
    """The retrieved tools of a run, plus those that its searches have found.

    A search depends only on its query and the initial selection, so a resumed run recomputes both.
    """

    def __init__(
        self,
        catalog: ToolCatalog,
        search_tool: Tool,
        prompts: PromptLoader,
        messages: Sequence[Message],
        context: RunContext,
        tool_choice: Any,
        context_length: int | None,
    ) -> None:
        self._catalog = catalog
        self._prompts = prompts
        forced_names = get_tool_choice_names(tool_choice)
        self._retrieved_names = catalog.select_tools(messages, context, forced_names, context_length)
        omitted_names = set(catalog.get_permitted_names(context)).difference(self._retrieved_names)
        self._omitted_names = [name for name in catalog.tools if name in omitted_names]
        self.search_tool: Tool | None = None
        if omitted_names and allows_tool(tool_choice, search_tool.name):
            self.search_tool = replace(
                search_tool, function=self._search_tools, description=self._build_description()
            )

    def is_search(self, tool_name: str) -> bool:
        return self.search_tool is not None and tool_name == self.search_tool.name

    def get_offered_names(self, finished_calls: Sequence[Call]) -> list[str]:
        """Return the retrieved names, then the found ones, which keeps the prompt's prefix cacheable."""
        names = list(self._retrieved_names)
        for call in finished_calls:
            if self.is_search(call.name) and call.outcome == "ok":
                names += self._find_matches(call.arguments["query"])
        return list(dict.fromkeys(names))

    def build_definitions(self, finished_calls: Sequence[Call]) -> list[dict[str, Any]]:
        definitions = [self._catalog.definitions[name] for name in self.get_offered_names(finished_calls)]
        if self.search_tool:
            definitions.append(build_tool_definition(self.search_tool, self._prompts))
        return definitions

    def _build_description(self) -> str:
        listing = ", ".join(self._omitted_names)
        is_complete = len(listing) <= _MAX_LISTED_CHARS
        return self._prompts.render(
            "toolbox_find_tools", names=listing if is_complete else "", count=len(self._omitted_names)
        )

    def _search_tools(self, query: str) -> str:
        found_names = self._find_matches(query)
        other_names = [name for name in self._omitted_names if name not in found_names]
        return self._prompts.render("toolbox_found_tools", found=found_names, others=other_names)

    def _find_matches(self, query: str) -> list[str]:
        """Return the omitted tools that `query` lists by name or, if there are none, the most relevant."""
        words = query.replace(",", " ").split()
        exact_names = [name for name in self._omitted_names if name in words or name == query]
        if exact_names:
            return exact_names
        omitted_names = set(self._omitted_names)
        ranked_names = self._catalog.retrieval_index.rank_tools([query])
        return [name for name in ranked_names if name in omitted_names][:_SEARCH_RESULT_COUNT]
