"""Probe conversations, whose distinctive values can be found in a rendering."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, cast

from ..chat_template import (
    REASONING_FIELDS,
    RENDER_ERRORS,
    ChatTemplate,
    TemplateDialect,
    TemplateMessage,
    format_call_id,
)

QUESTION = "Probequestion"
SYSTEM_TEXT = "Probesystem"
TEXT = "Probereply"
REASONING = "Probereasoning"
RESULT = "Proberesult"
DESCRIPTION = "Probedescription"
TOOL_NAMES = ("probealpha", "probebeta")
KEYS = ("probekeya", "probekeyb")  # in alphabetical order, since some templates sort keys
NUMBERS = (7001, 7002)
STRING = "Probevalue"

USER = {"role": "user", "content": QUESTION}
SYSTEM = {"role": "system", "content": SYSTEM_TEXT}
ANSWER = {"role": "assistant", "content": TEXT}
_PROPERTIES = {key: {"type": "integer", "description": DESCRIPTION} for key in KEYS}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": DESCRIPTION,
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
        },
    }
    for name in TOOL_NAMES
]
_ASSISTANT_VALUE = re.compile(f"{TEXT}|{REASONING}|{STRING}|{NUMBERS[0]}")
DEFAULT_ARGUMENTS = {KEYS[0]: NUMBERS[0]}


@dataclass(frozen=True)
class Prober:
    """Renders probe conversations. A rendering is "" if the template rejects the conversation."""

    template: ChatTemplate
    dialect: TemplateDialect

    def with_dialect(self, **changes: Any) -> "Prober":
        return replace(self, dialect=replace(self.dialect, **changes))

    def render(
        self, *messages: TemplateMessage, with_tools: bool = True, is_prompt: bool = True, **variables: Any
    ) -> str:
        tools = TOOLS if with_tools else None
        try:
            return self.template.render(self.dialect, list(messages), tools, variables, is_prompt)
        except RENDER_ERRORS:
            return ""

    def render_after_question(
        self, *messages: TemplateMessage, is_prompt: bool = False, **variables: Any
    ) -> str:
        """Render the user's question and `messages`, and return the text after the question."""
        text = self.render(USER, *messages, is_prompt=is_prompt, **variables).rpartition(QUESTION)[2]
        # The tools may follow the question.
        turn_start = _ASSISTANT_VALUE.search(text)
        tools_end = text.rfind(DESCRIPTION, 0, turn_start.start() if turn_start else None)
        return text if tools_end < 0 else text[tools_end + len(DESCRIPTION) :]

    def render_turn(self, message: TemplateMessage, **variables: Any) -> str:
        """Render an assistant's `message`, and return the text after the question."""
        turn = self.render_after_question(message, **variables)
        if "tool_calls" in message and TOOL_NAMES[0] not in turn:
            # Some templates treat the last message as a prefill, and omit its calls.
            result = self.build_result() | {"name": "tool"}
            return self.render_after_question(message, result, **variables).partition(RESULT)[0]
        return turn

    def build_calls(self, *arguments: Mapping[str, Any], content: str = "") -> TemplateMessage:
        """Return an assistant message with one call for each of `arguments`, each to another tool."""
        calls = [
            {
                "id": format_call_id(self.dialect, name, index),
                "type": "function",
                "function": {"name": name, "arguments": values},
            }
            for index, (name, values) in enumerate(
                zip(TOOL_NAMES, arguments or [DEFAULT_ARGUMENTS], strict=False)
            )
        ]
        return {"role": "assistant", "content": content, "tool_calls": calls}

    def build_result(self, index: int = 0) -> TemplateMessage:
        call_id = format_call_id(self.dialect, TOOL_NAMES[index], index)
        return {"role": "tool", "tool_call_id": call_id, "name": TOOL_NAMES[index], "content": RESULT}

    def lists_tools(self) -> bool:
        return DESCRIPTION in self.render(USER)

    def renders_calls(self) -> bool:
        turn = self.render_turn(self.build_calls())
        return all(part in turn for part in (TOOL_NAMES[0], KEYS[0], str(NUMBERS[0])))


def add_reasoning(message: TemplateMessage) -> TemplateMessage:
    return message | {"reasoning_content": REASONING}


def detect_dialect(template: ChatTemplate) -> Prober:
    """Return a prober whose dialect `template` accepts. Each choice defaults to transformers' convention."""
    prober = Prober(template, TemplateDialect())
    for as_parts, requires_tools in product((False, True), repeat=2):
        candidate = prober.with_dialect(content_as_parts=as_parts, requires_tools=requires_tools)
        if QUESTION in candidate.render(USER, with_tools=False):
            prober = candidate
            break
    if (
        not prober.lists_tools()
        and (candidate := prober.with_dialect(tools_location="system_message")).lists_tools()
    ):
        prober = candidate
    prober = next(filter(Prober.renders_calls, _iter_call_dialects(prober)), prober)
    call_with_list = prober.build_calls(cast(Any, [NUMBERS[0]]))
    prober = prober.with_dialect(
        requires_object_arguments=prober.renders_calls()
        and str(NUMBERS[0]) not in prober.render(USER, call_with_list)
    )
    return _detect_reasoning_field(_detect_thinking_variable(prober))


def _iter_call_dialects(prober: Prober) -> Iterator[Prober]:
    """Yield each dialect for calls. Later fields depart less from the convention, and change first."""
    fields = (
        "ids_contain_names",
        "keeps_null_content",
        "arguments_as_text",
        "null_content",
        "requires_reasoning",
    )
    for values in product((False, True), repeat=len(fields)):
        yield prober.with_dialect(**dict(zip(fields, values, strict=True)))


def _detect_thinking_variable(prober: Prober) -> Prober:
    """Select the variable that changes how the prompt ends."""
    for variable in ("enable_thinking", "thinking"):
        candidate = prober.with_dialect(thinking_variable=variable)
        headers = {
            candidate.render_after_question(is_prompt=True, enable_thinking=on) for on in (True, False)
        }
        if len(headers) > 1:
            return candidate
    return prober


def _detect_reasoning_field(prober: Prober) -> Prober:
    for field in (*REASONING_FIELDS, "thought", "tool_plan"):
        candidate = prober.with_dialect(reasoning_field=field)
        for message in (ANSWER, candidate.build_calls()):
            if REASONING in candidate.render_after_question(add_reasoning(message), enable_thinking=True):
                return candidate
    return prober
