"""Keeps a text from saying that a withheld call was carried out. It reads English and Chinese."""

import re
from collections.abc import Sequence

from ...messages import ToolDefinition
from ..events import ContentDelta
from .grounding import extract_text_terms

_PARTICIPLE = r"(\w+ed|sent|set|made|paid|put|sold|bought|done|written|taken|given|run|shut|complete)\b"
_ADVERBS = r"(?:(?:now|just|already|successfully|gone ahead and) )*"
_FIRST_PERSON_PATTERN = re.compile(rf"\b(?:i|we)(?:['’]ve| have)? {_ADVERBS}{_PARTICIPLE}")
_PASSIVE_PATTERN = re.compile(
    rf"(?:\bbeen|\bis|\bare|\bwas|\bwere|['’]s|successfully) {_ADVERBS}{_PARTICIPLE}"
)
_INTERJECTION_PATTERN = re.compile(r"^\W*(?:all )?(done|set)\b(?: *[,.!:]|$)")
_CHINESE_PATTERN = re.compile(
    r"(?:已经?|成功)(?:[为帮给][您你])?(?:成功)?(\w{1,2})|(\w{1,2})(?:好了|成功|完成|完毕)"
)
_ADDRESSEE_PATTERN = re.compile(r"\byour?\b|\bit\b|successfully|[您你我]|成功")
_NEGATION_PATTERN = re.compile(r"\b(?:not|no|never|if|once|until|unable)\b|n['’]t|[?？]|没|未|无法|不能|如果")
# These verbs report no action.
_MENTAL_VERBS = ("need", "asked", "wanted", "tried", "noticed", "mentioned", "checked", "looked", "searched")
# These verbs can stand for any action.
_GENERIC_VERBS = (
    "done",
    "complete",
    "processed",
    "confirmed",
    "submitted",
    "placed",
    "issued",
    "完成",
    "处理",
)
_SENTENCE_END_PATTERN = re.compile(r"[.!?]\s|[。！？\n]")
_CLAUSE_END_PATTERN = re.compile(r"(?<=[.!?,;。！？，；\n])| and (?=i |we |you)")
_VERB_PREFIX_LENGTH = 3  # "sent" matches "send"


class ClaimGate:
    """Releases a text sentence by sentence, up to the first that claims the action of a withheld tool.

    `result_text` holds the turn's tool results and the names of their tools: the actions that did occur.
    """

    def __init__(self, withheld_tools: Sequence[ToolDefinition], result_text: str) -> None:
        self._tool_text = " ".join(f"{tool.name} {tool.description or ''}" for tool in withheld_tools)
        self._tool_terms = extract_text_terms(self._tool_text)
        self._result_text = result_text.lower()
        self._pending_deltas: list[ContentDelta] = []
        self._released_parts: list[str] = []
        self._has_claim = False

    def release_deltas(self, delta: ContentDelta) -> list[ContentDelta]:
        """Add `delta`, and return the earlier deltas that can now be sent."""
        released_deltas = []
        previous_text = self._pending_deltas[-1].text[-1:] if self._pending_deltas else ""
        if _SENTENCE_END_PATTERN.match(previous_text + delta.text) and not self._check_pending_text():
            released_deltas, self._pending_deltas = self._pending_deltas, []
            self._released_parts += (released.text for released in released_deltas)
        self._pending_deltas.append(delta)
        return released_deltas

    def get_text_before_claim(self) -> str | None:
        """Return the released text if the whole text has a claim, and None if it has none."""
        return "".join(self._released_parts) if self._check_pending_text() else None

    def _check_pending_text(self) -> bool:
        """Return True if the pending text, or any before it, has a claim."""
        if not self._has_claim:
            text = "".join(delta.text for delta in self._pending_deltas).lower()
            self._has_claim = any(map(self._is_claim, _CLAUSE_END_PATTERN.split(text)))
        return self._has_claim

    def _is_claim(self, clause: str) -> bool:
        verbs = [*_FIRST_PERSON_PATTERN.findall(clause), *_INTERJECTION_PATTERN.findall(clause)]
        if _ADDRESSEE_PATTERN.search(clause) or extract_text_terms(clause) & self._tool_terms:
            verbs += _PASSIVE_PATTERN.findall(clause)
            verbs += map("".join, _CHINESE_PATTERN.findall(clause))
        return not _NEGATION_PATTERN.search(clause) and any(map(self._names_withheld_action, verbs))

    def _names_withheld_action(self, verb: str) -> bool:
        if verb.startswith(_MENTAL_VERBS):
            return False
        if not self._result_text:  # No action of any kind has occurred.
            return True
        prefix = verb[:_VERB_PREFIX_LENGTH]
        pattern = re.compile(f"(?<![a-z]){re.escape(prefix)}")
        if pattern.search(self._result_text):
            return False
        return verb.startswith(_GENERIC_VERBS) or bool(pattern.search(self._tool_text.lower()))
