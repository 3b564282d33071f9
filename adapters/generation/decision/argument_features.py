"""The features of one argument: how sure the model was of its value, and where that value occurs."""

import math
import re
from collections.abc import Set
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ..value_guard.json_values import is_number, iter_scalars
from .call_logprobs import ArgumentLogprobs
from .conversation import Conversation
from .feature_values import Features, compute_improbability, drop_zeros
from .grounding import count_words, extract_terms, extract_text_terms, is_number_term
from .tool_info import ToolInfo

_MAX_SCALARS = 32  # per argument
_MIN_PROSE_SPACES = 3
_START_TOKEN_COUNT = 3  # the first two tokens of a value may be only a colon and a quote
_MAX_UNEXPLAINED_WORDS = 8
# The names of arguments that a model is meant to compose or infer, and not to copy.
COMPOSED_KEY_PATTERN = re.compile(
    r"command|cmd|query|sql|(?<!de)script|expression|pattern|regex|patch|prompt|summary|latitude|longitude"
    r"|category|priority|severity|sentiment|^(?:code|input|lat|lon|lng)$",
    re.IGNORECASE,
)
# These three mark a value that no wording of a request implies: it is copied, or else invented.
_OPAQUE_KEY_PATTERN = re.compile(r"(?:^|_)(?:id|number|phone|email|account|address|password)$|[a-z]Id$")
_OPAQUE_VALUE_PATTERN = re.compile(r"[^\s@]+@[^\s@]+|[^\W\d]{1,4}-?\d{3,}\w*")
_PLACEHOLDER_PATTERN = re.compile(
    r"123|xxx|example|sample|unknown|placeholder|\bdoe\b|\byour[ _]|path/to|^<.*>$|^n/a$|示例|未知|张三",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ArgumentFeatures:
    values: Features
    is_required: bool
    is_mentioned: bool  # the conversation contains most of the value
    is_added: bool  # see `ArgumentLogprobs`


class ArgumentDescriber:
    """Describes the `arguments` of one call. `unexplained_terms` are the request's unused terms."""

    def __init__(
        self,
        conversation: Conversation,
        tool: ToolInfo,
        arguments: dict[str, Any],
        unexplained_terms: Set[str],
    ) -> None:
        self._conversation = conversation
        self._tool = tool
        self._arguments = arguments
        self._unexplained_terms = unexplained_terms

    def describe_argument(self, key: str, logprobs: ArgumentLogprobs) -> ArgumentFeatures:
        value, index = self._arguments[key], self._conversation.index
        scalars = list_scalars(value)
        variants = self._tool.get_value_variants(key)
        is_required = key in self._tool.required_keys
        is_enum = any(variant.enum_values is not None for variant in variants)
        value_terms = frozenset().union(*map(extract_terms, scalars))
        # "refund" occurs in "I want a refund", but is no reason for one.
        echoes_tool = bool(value_terms) and value_terms <= self._tool.name_terms | extract_text_terms(key)
        values: Features = {
            "value_improbability": compute_improbability(sum(logprobs.value)),
            "key_improbability": compute_improbability(logprobs.key),
            "is_optional": not is_required,
            "is_added": logprobs.is_added,
            "is_default": any(value in variant.get_keyword_values("default") for variant in variants),
            "is_enum": is_enum,
            "is_boolean": isinstance(value, bool),
            "is_container": isinstance(value, dict | list),
            "is_blank": isinstance(value, str) and not value.strip(),
            "is_verbatim": bool(scalars) and all(map(index.contains_verbatim, scalars)),
            "is_prose": _is_prose(value),
            "echoes_tool": echoes_tool and not is_enum,
            "repeats_other_value": bool(value_terms) and value_terms <= self._collect_other_terms(key),
        }
        coverage = sum(map(index.compute_coverage, scalars)) / len(scalars) if scalars else 1
        is_declared = bool(is_enum or values["is_default"])
        is_opaque = not (is_declared or values["is_verbatim"]) and _is_opaque(key, value)
        if is_opaque and index.contains_reformatted(str(value)):
            coverage, is_opaque = 1, False
        if coverage < 1:
            # The features of an opaque value count in full: "ann@example.com" is not half right for "Ann".
            weight = 1 if is_opaque else 1 - coverage
            unmentioned_values = self._describe_unmentioned_value(key, logprobs, is_declared, is_opaque)
            values |= {f"unmentioned{name}": weight * item for name, item in unmentioned_values.items()}
        values["is_opaque_and_not_verbatim"] = is_opaque
        is_mentioned = bool(scalars) and coverage > 0.5 and not (values["echoes_tool"] or is_opaque)
        return ArgumentFeatures(drop_zeros(values), is_required, is_mentioned, logprobs.is_added)

    def _describe_unmentioned_value(
        self, key: str, logprobs: ArgumentLogprobs, is_declared: bool, is_opaque: bool
    ) -> Features:
        """`is_declared` says that the value is an enum member or the default."""
        value = self._arguments[key]
        has_digits = any(map(str.isdigit, str(value)[:100]))
        is_example = not is_declared and self._tool.has_example(key, list_scalars(value))
        values: Features = {
            "": 1,
            "_improbability": compute_improbability(sum(logprobs.value[:_START_TOKEN_COUNT])),
            "_optional": key not in self._tool.required_keys and not is_declared,
            "_declared": is_declared,
            "_number": is_number(value),
            "_digits_in_text": isinstance(value, str) and has_digits and not _is_prose(value),
            "_example": is_example,
            "_example_with_digits": is_example and has_digits,
            "_prose": _is_prose(value),
        }
        if is_opaque:
            return values
        # The evidence that the value was inferred.
        is_english_text = isinstance(value, str) and value.isascii() and not has_digits
        return values | {
            "_composed": bool(COMPOSED_KEY_PATTERN.search(key)),
            "_unexplained_words": math.log1p(
                min(count_words(self._unexplained_terms), _MAX_UNEXPLAINED_WORDS)
            ),
            "_unexplained_number": has_digits and any(map(is_number_term, self._unexplained_terms)),
            "_context": self._conversation.has_context,
            "_translation": self._conversation.language != "en" and is_english_text,
        }

    def _collect_other_terms(self, key: str) -> frozenset[str]:
        """Return the terms of the other short strings: a date explains the mention of its day."""
        texts = (
            value
            for other_key, value in islice(self._arguments.items(), _MAX_SCALARS)
            if other_key != key and isinstance(value, str) and not _is_prose(value)
        )
        return frozenset().union(*map(extract_terms, texts))


def list_scalars(value: Any) -> list[str | float]:
    return list(islice(iter_scalars(value), _MAX_SCALARS))


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and value.count(" ") >= _MIN_PROSE_SPACES


def _is_opaque(key: str, value: Any) -> bool:
    if not (isinstance(value, str) or is_number(value)) or COMPOSED_KEY_PATTERN.search(key):
        return False
    text = str(value)
    if is_number(value):  # A short number may be a count in words, or a code that the schema explains.
        return len(text) > 2 and bool(_OPAQUE_KEY_PATTERN.search(key))
    if _is_prose(value) or len(text) > 100:
        return False
    return bool(
        _OPAQUE_KEY_PATTERN.search(key)
        or _OPAQUE_VALUE_PATTERN.fullmatch(text)
        or _PLACEHOLDER_PATTERN.search(text)
    )
