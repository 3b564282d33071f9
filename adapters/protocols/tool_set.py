"""Maps the tool types of the wire protocols to the plain functions that the model sees."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..errors import InvalidRequest
from ..generation.custom_input import INPUT_KEY
from ..generation.limits import MAX_TOOLS
from ..grammar.user_grammar import GrammarSyntax, compile_user_grammar
from ..messages import ToolDefinition
from ..prompt_loader import PromptLoader

_CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {INPUT_KEY: {"type": "string"}},
    "required": [INPUT_KEY],
    "additionalProperties": False,
}
_ToolKey = tuple[str | None, str]  # (namespace, name) on the wire


@dataclass(frozen=True)
class ClientTool:
    """A tool that the client executes. `definition.name` is its name on the wire."""

    definition: ToolDefinition
    type: str = "function"  # on the wire; it selects the shape of a call in the response
    namespace: str | None = None
    is_deferred: bool = False  # hidden from the model until the conversation loads it

    @property
    def key(self) -> _ToolKey:
        return self.namespace, self.definition.name


class ToolSet:
    """The tools of one request. Each has a function name, which is unique even across namespaces."""

    def __init__(self, prompts: PromptLoader) -> None:
        self._prompts = prompts
        self._function_names: dict[_ToolKey, str] = {}
        self._tools: dict[str, ClientTool] = {}  # by function name
        self._loaded_definitions: dict[str, ToolDefinition] = {}  # of the callable tools, by function name
        self._revealed_definitions: dict[str, ToolDefinition] = {}  # that a message holds, by function name
        self._custom_tool_count = 0
        self.omitted_names: dict[str, None] = {}  # of hosted tools, as an ordered set

    @property
    def definitions(self) -> tuple[ToolDefinition, ...]:
        return tuple(self._loaded_definitions.values())

    def declare_tools(self, tools: Sequence[ClientTool], can_defer: bool = True) -> None:
        """Add a tool list. Without `can_defer`, nothing could load a deferred tool, so it is loaded now."""
        for (_, name), count in Counter(tool.key for tool in tools).items():
            if count > 1:
                raise InvalidRequest(
                    f"{count} tools are named {name!r}. Tool names must be unique.", param="tools"
                )
        for tool, function_name in zip(tools, self._register_tools(tools), strict=True):
            if not (tool.is_deferred and can_defer):
                self._load_tool(function_name, is_listed=True)

    def reveal_tools(self, tools: Sequence[ClientTool]) -> str:
        """Load `tools` in mid-conversation. Return the text that gives their definitions to the model."""
        new_definitions = []
        known_names = []  # repeating their definitions would only lengthen the prompt
        for function_name in self._register_tools(tools):
            loaded = self._loaded_definitions.get(function_name)
            definition = self._load_tool(function_name, is_listed=loaded is not None and loaded.is_listed)
            if definition.is_listed or self._revealed_definitions.get(function_name) == definition:
                known_names.append(function_name)
            else:
                self._revealed_definitions[function_name] = definition
                new_definitions.append(definition)
        return self._prompts.render("loaded_tools", tools=new_definitions, known_names=known_names)

    def build_custom_definition(
        self, name: str, description: str | None, grammar: tuple[GrammarSyntax, str] | None
    ) -> ToolDefinition:
        """Return the function that represents a custom tool. `grammar` is its syntax and definition."""
        self._custom_tool_count += 1
        if self._custom_tool_count > MAX_TOOLS:  # checked here, because each one compiles a grammar
            raise InvalidRequest(f"The request has more than {MAX_TOOLS} custom tools.", param="tools")
        syntax, source = grammar or (None, None)
        input_grammar = compile_user_grammar(*grammar, param=f"tools.{name:.128}") if grammar else None
        description = self._prompts.render(
            "custom_tool", description=description, syntax=syntax, grammar=source
        )
        return ToolDefinition(name, description, _CUSTOM_TOOL_SCHEMA, input_grammar)

    def remove_tool(self, name: str) -> None:
        self._loaded_definitions.pop(name, None)

    def omit_tool(self, name: str) -> None:
        self.omitted_names[name] = None

    def find_tool(self, function_name: str) -> ClientTool | None:
        return self._tools.get(function_name)

    def get_tool(self, function_name: str) -> ClientTool:
        """Return the tool of a validated call."""
        return self._tools[function_name]

    def get_namespace_members(self, namespace: str) -> list[str]:
        """Return the wire names of the tools in `namespace`."""
        return [name for tool_namespace, name in self._function_names if tool_namespace == namespace]

    def resolve_name(self, name: str, namespace: str | None = None) -> str:
        """Return the function name for a call or a tool choice, and load the tool if it is still deferred."""
        function_name = self._function_names.get((namespace, name), name)
        if function_name in self._tools and function_name not in self._loaded_definitions:
            self._load_tool(function_name, is_listed=True)
        return function_name

    def reject_hosted_choice(self, mode: str, allowed_names: Iterable[str] | None) -> None:
        """Raise InvalidRequest if only a call to a hosted tool could satisfy the tool choice."""
        if mode != "required":
            return
        if allowed_names is None:
            candidate_names = [*self._loaded_definitions, *self.omitted_names]
        else:
            candidate_names = list(allowed_names)
        hosted_names = set(self.omitted_names) - set(self._tools)
        if candidate_names and hosted_names.issuperset(candidate_names):
            raise build_hosted_tool_error(candidate_names[0])

    def _register_tools(self, tools: Sequence[ClientTool]) -> list[str]:
        """Return the function name of each tool: its own name, after its namespace if that is ambiguous."""
        name_counts = Counter(tool.definition.name for tool in tools)
        function_names = []
        for tool in tools:
            if tool.key not in self._function_names:
                name = tool.definition.name
                if tool.namespace and (name_counts[name] > 1 or name in self._tools):
                    name = f"{tool.namespace}__{name}"
                while name in self._tools:
                    name += "_"
                self._function_names[tool.key] = name
            function_names.append(self._function_names[tool.key])
            self._tools[function_names[-1]] = tool
        return function_names

    def _load_tool(self, function_name: str, is_listed: bool) -> ToolDefinition:
        definition = replace(self._tools[function_name].definition, name=function_name, is_listed=is_listed)
        self._loaded_definitions[function_name] = definition
        return definition


def build_hosted_tool_error(name: str) -> InvalidRequest:
    return InvalidRequest(
        f"tool_choice requires the hosted tool {name!r:.80}, which surecall cannot run. "
        "Offer a function that the client executes instead.",
        param="tool_choice",
        code="unsupported_tool",
    )


def reject_unknown_tool_type(tool: dict[str, object], *schema_keys: str) -> None:
    """Raise ValueError if a tool that looks hosted has a schema: then its `type` is probably misspelt."""
    if any(tool.get(key) for key in schema_keys):
        raise ValueError(f"a tool of type {tool.get('type')!r:.80} cannot have a schema; check its `type`")
