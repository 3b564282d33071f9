"""Finds the call syntax of a template that renders no past call, in its tool prompt and special tokens."""

import re
from collections.abc import Collection
from dataclasses import replace

from ...grammar.delimiters import is_tag, split_atoms
from ...grammar.syntax import CallSyntax
from ..call_parser import ARGUMENT_KEYS, NAME_KEYS
from ..profiles import NAMED_PROFILES, build_json_list_syntax
from .probes import DESCRIPTION

_TAG = r"<[^<>\s]{1,40}>|\[[A-Z_]{3,40}\]"
_JSON_EXAMPLE_PATTERN = re.compile(
    rf"(?P<marker>{_TAG})(?P<padding>\s*)(?P<bracket>\[?)\s*\{{\s*"
    rf'"(?P<name_key>{"|".join(NAME_KEYS)})"\s*:[^,\n]+,\s*"(?P<arguments_key>{"|".join(ARGUMENT_KEYS)})"\s*:'
    r"(?P<arguments>.{1,300})",
    re.DOTALL,
)
_CALL_TOKEN_PATTERN = re.compile(r"\W+(?:tool|function)_?calls?(?:_start|_begin)?\W+", re.IGNORECASE)


def find_instructed_syntax(prompt: str) -> CallSyntax | None:
    """Return the syntax of the example call in `prompt`."""
    for match in _JSON_EXAMPLE_PATTERN.finditer(prompt):
        marker, padding = match["marker"], match["padding"]
        if DESCRIPTION in match["arguments"].partition("}")[0]:  # a tool definition, not a call
            continue
        closing_tag = _find_closing_tag(marker, split_atoms(match["arguments"]))
        call_open = f'{{"{match["name_key"]}": "${{name}}", "{match["arguments_key"]}": '
        if match["bracket"]:
            syntax = build_json_list_syntax(marker, padding + closing_tag if closing_tag else "")
            return replace(
                syntax, list_open=f"{marker}{padding}[", call_open=call_open, allows_empty_list=True
            )
        call_close = "}" + (padding + closing_tag if closing_tag else "")
        return CallSyntax(marker, marker + padding + call_open, call_close, call_separator="\n")
    for syntax in (profile.syntax for profile in NAMED_PROFILES):
        is_distinctive = syntax.calls_prefix != syntax.marker and not syntax.marker_optional
        if is_distinctive and syntax.calls_prefix in prompt:
            return syntax
    return None


def find_token_syntax(
    prompt: str, template_source: str, special_tokens: Collection[str]
) -> CallSyntax | None:
    """Return the syntax that the tokenizer's token for calls implies. The usual content is a JSON list."""
    tokens = [token for token in special_tokens if _CALL_TOKEN_PATTERN.fullmatch(token) and "/" not in token]
    mentioned_tokens = [token for token in tokens if token in prompt]
    # If the template uses a token without explaining it, it has a syntax that no probe could render.
    unused_tokens = [token for token in tokens if token not in template_source]
    marker = next(iter(mentioned_tokens + unused_tokens), None)
    if marker is None:
        return None
    named_syntaxes = (profile.syntax for profile in NAMED_PROFILES if profile.syntax.marker == marker)
    list_syntax = build_json_list_syntax(marker, _find_closing_tag(marker, special_tokens))
    # A model that has opened the list declines by closing it. Forbidding that would force a call.
    return next(named_syntaxes, replace(list_syntax, allows_empty_list=True))


def _find_closing_tag(opening_tag: str, candidates: Collection[str]) -> str:
    """Return the candidate that is `opening_tag` with a slash, or with "end" as its last word."""
    end_tag = re.sub("_start|_begin", "_end", opening_tag)
    for tag in filter(is_tag, candidates):
        if tag != opening_tag and (tag.replace("/", "", 1) == opening_tag or tag == end_tag):
            return tag
    return ""
