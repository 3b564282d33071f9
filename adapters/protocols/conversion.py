"""The state that the conversion of one wire request builds up, and that its response needs."""

import base64
import binascii
import codecs
import re
from collections.abc import Iterable
from dataclasses import replace

from ..errors import InvalidRequest
from ..generation.events import Usage
from ..messages import Message
from ..prompt_loader import PromptLoader
from .http import JsonObject
from .tool_set import ToolSet

# Claude Code starts its system prompt with this line, whose values change between requests. A proxy may
# forward it in another protocol, and may join it to the following text without a newline.
_CLIENT_METADATA_PATTERN = re.compile(
    r"^x-anthropic-billing-header:(?:(?: *+[\w-]++=[^;\n]*+;?)++|.*)\s*", re.MULTILINE
)
_BINARY_MEDIA_TYPES = ("image/", "audio/", "video/", "application/pdf")


class Conversion:
    """Holds a request's tools, converts its attachments to text, and records what was omitted."""

    def __init__(self, prompts: PromptLoader) -> None:
        self.prompts = prompts
        self.tool_set = ToolSet(prompts)
        self._omitted_kinds: list[str] = []

    def omit_content(self, kind: str, name: str | None = None) -> str:
        """Return the note that replaces content which a text model cannot read, such as an image."""
        self._omitted_kinds.append(kind[:80])
        return self.prompts.render("omitted_content", kind=kind[:80], name=name)

    def format_document(self, text: str, title: str | None, context: str | None = None) -> str:
        return self.prompts.render("document", text=text, title=title, context=context)

    def read_file(self, data: str | None, name: str | None, media_type: str = "") -> str:
        """Return a text file as a document, and a note for any other. `data` is base64 or a data URL."""
        if data and data.startswith("data:"):
            media_type, _, data = data.removeprefix("data:").partition(",")
        text = _decode_text(data, media_type.lower()) if data else None
        return self.omit_content("file", name) if text is None else self.format_document(text, name)

    def finalize_messages(self, messages: Iterable[Message], param: str) -> tuple[Message, ...]:
        """Return `messages` without client metadata. `param` names the request field that holds them."""
        finalized = []
        for message in messages:
            if message.role == "system" and _CLIENT_METADATA_PATTERN.search(message.content):
                if content := _CLIENT_METADATA_PATTERN.sub("", message.content):
                    finalized.append(replace(message, content=content))
            else:
                finalized.append(message)
        # A client resends its history, so an error would end a conversation that is under way.
        is_first_turn = all(message.role in ("system", "user") for message in finalized)
        if is_first_turn and self._omitted_kinds:
            raise InvalidRequest(
                f"The model reads only text, but `{param}` has content of type {self._omitted_kinds[0]!r}. "
                "Send text or a text document instead.",
                param=param,
                code="unsupported_content",
            )
        return tuple(finalized)

    def format_omissions(self) -> JsonObject:
        """Return the entries of a response's `surecall` field that name what the model did not see."""
        omissions = {"omitted_tools": self.tool_set.omitted_names, "omitted_content": self._omitted_kinds}
        return {key: list(names) for key, names in omissions.items() if names}


def pop_assistant_prefix(messages: list[Message]) -> str | None:
    """Remove a final assistant message that has no calls, and return its text for the model to continue."""
    if not messages or messages[-1].role != "assistant" or messages[-1].calls:
        return None
    return messages.pop().content or None


def format_surecall_field(usage: Usage, conversion: Conversion | None) -> JsonObject:
    omissions = conversion.format_omissions() if conversion else {}
    return {"surecall": {"repairs": usage.repairs, "forward_passes": usage.forward_passes, **omissions}}


def _decode_text(base64_data: str, media_type: str) -> str | None:
    """Return the text of a file, or None if it is binary."""
    if media_type.startswith(_BINARY_MEDIA_TYPES):
        return None
    try:
        data = base64.b64decode("".join(base64_data.split()), validate=True)
    except (binascii.Error, ValueError):
        return None
    encodings = ["utf-16"] if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else ["utf-8-sig"]
    if media_type.startswith("text/"):
        encodings.append("cp1252")  # what Excel and older Windows editors save
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        return None if "\0" in text or text.startswith("%PDF-") else text
    return None
