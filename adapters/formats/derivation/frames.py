"""Derives the frame of an assistant turn: its header, and the delimiters of reasoning and text."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import permutations

from ...grammar.delimiters import get_leading_whitespace, is_tag
from ...grammar.syntax import CallSyntax
from ..chat_template import TemplateMessage
from .comparison import (
    get_common_prefix,
    remove_loose_prefix,
    take_from_last_tag,
    take_through_first_tag,
)
from .probes import ANSWER, KEYS, REASONING, TEXT, TOOL_NAMES, USER, Prober, add_reasoning

_FIRST_VALUE = re.compile("|".join((TEXT, REASONING, TOOL_NAMES[0], KEYS[0], "call0")))
# For a template that renders no reasoning: the closing tag that it strips or mentions.
_REASONING_CLOSE_TAG = re.compile(
    r"(?:</|<\|/|\[/)[\w:]{0,20}(?:think|thought|reason)\w{0,20}\|?[>\]]", re.IGNORECASE
)
_SPLIT_ARGUMENT = re.compile(r"""split\(["']([^"']+)["']""")


@dataclass(frozen=True)
class ThinkingSupport:
    """How to tell from the end of a prompt whether the model may reason."""

    is_supported: bool = False
    closed_suffix: str = ""  # a prompt that ends with this allows no reasoning
    is_open_by_default: bool = False


class TurnFrame:
    """Separates what the model generates from what the template writes around it."""

    def __init__(
        self,
        prober: Prober,
        stop_tokens: Collection[str],
        renders_calls: bool,
        declared_tags: tuple[str, str] | None,
    ) -> None:
        self._prober = prober
        self._stop_tokens = stop_tokens
        self._declared_tags = declared_tags  # around reasoning, from the checkpoint's `response_template`
        self._messages = [ANSWER, prober.build_calls()] if renders_calls else [ANSWER]
        self._default_prompt = prober.render_after_question(is_prompt=True)
        switched = [prober.render_after_question(is_prompt=True, enable_thinking=on) for on in (True, False)]
        # The thinking switch may also append a command to the user's message.
        anchor = take_through_first_tag(self._default_prompt)
        self._prompts = [
            prompt[max(prompt.find(anchor), 0) :] for prompt in [self._default_prompt, *switched] if prompt
        ]
        self._trailer = self._derive_trailer()
        self._header = self._derive_header()
        self._think_open, self._think_close = self._derive_reasoning_delimiters()

    def render_output(self, message: TemplateMessage) -> str:
        """Return the rendering of `message` after the header and any empty reasoning block."""
        output = self._render_body(message)
        after_open = remove_loose_prefix(output, self._think_open)
        after_close = remove_loose_prefix(after_open, self._think_close)
        return output if after_close == after_open else after_close

    def render_completion(self, message: TemplateMessage) -> str:
        """Return all that the model generates for `message`, up to its stop token."""
        return self.cut_turn_end(self._render_body(message))

    def cut_turn_end(self, text: str) -> str:
        """Remove the stop token after the last probe value in `text`, and what follows it."""
        if self._trailer:
            text = text.rstrip().removesuffix(self._trailer)
        start = max((match.end() for match in re.finditer("[Pp]robe", text)), default=0)
        indices = [index for token in self._stop_tokens if (index := text.find(token, start)) >= 0]
        return text[: min(indices, default=None)]

    def ends_with_stop_token(self, message: TemplateMessage) -> bool:
        return any(token in self._render_body(message) for token in self._stop_tokens)

    def get_thinking_support(self) -> ThinkingSupport:
        suffixes = [self._remove_header(prompt).strip() for prompt in self._prompts] or [""]
        think_open = self._think_open.strip()
        closed_suffixes = [suffix for suffix in suffixes if suffix and not suffix.endswith(think_open)]
        is_open = [suffix.endswith(think_open) for suffix in suffixes]
        is_rendered = any(
            REASONING in self._render_body(add_reasoning(message)) for message in self._messages
        )
        is_mentioned = bool(self._declared_tags) or self._think_close.strip() in self._prober.template.source
        return ThinkingSupport(
            is_rendered or is_mentioned or any(is_open), next(iter(closed_suffixes), ""), is_open[0]
        )

    def apply_to_syntax(self, syntax: CallSyntax) -> CallSyntax:
        """Return `syntax` with this template's delimiters for reasoning and text."""
        before_text, found_text, after_text = self.render_output(ANSWER).partition(TEXT)
        return replace(
            syntax,
            leading_whitespace=self._derive_leading_whitespace(),
            think_open=self._think_open,
            think_close=self._think_close,
            text_open=before_text.lstrip() if found_text else "",
            text_close=self.cut_turn_end(after_text),
        )

    def _render_turn(self, message: TemplateMessage) -> str:
        # With thinking off, some templates drop the reasoning.
        variables = {"enable_thinking": True} if "reasoning_content" in message else {}
        if message.get("tool_calls") and not message["content"]:
            # An empty string may be rendered as an empty text message, which a model would not generate.
            turn = self._prober.with_dialect(null_content=True).render_turn(message, **variables)
            original = self._prober.render_turn(message, **variables)
            return turn if TOOL_NAMES[0] in turn and len(turn) < len(original) else original
        return self._prober.render_turn(message, **variables)

    def _render_body(self, message: TemplateMessage) -> str:
        return self._remove_header(self._render_turn(message))

    def _remove_header(self, text: str) -> str:
        return text.removeprefix(get_common_prefix(text, self._header))

    def _derive_trailer(self) -> str:
        """Return the generation prompt or the instruction that the template appends to every conversation."""
        ending = self._prober.render_after_question()
        if ending != self._default_prompt and self._render_turn(ANSWER).startswith(ending):
            return ""
        return ending.removeprefix(take_through_first_tag(ending)).strip()

    def _derive_header(self) -> str:
        """Return the text between the user's question and the model's output, without any prefilled tag."""
        messages = [*self._messages, *map(add_reasoning, self._messages)]
        turns = list(filter(None, map(self._render_turn, messages)))
        past_turn = self._prober.render(USER, ANSWER, USER | {"content": "Next"}).rpartition(USER["content"])[
            2
        ]
        if TEXT in past_turn:
            turns.append(past_turn)
        turn_starts = [_FIRST_VALUE.split(turn)[0] for turn in turns]
        header = get_common_prefix(*self._prompts, *turn_starts)
        # The prompt may insert an instruction before the same role header that a past turn has.
        role_header = take_through_first_tag(get_common_prefix(*turn_starts).removeprefix(header))
        if role_header.strip() and all(prompt.endswith(role_header) for prompt in self._prompts):
            header += role_header
        if any(turn.removeprefix(header).lstrip().startswith(REASONING) for turn in turns):
            header = header.removesuffix(take_from_last_tag(header))
        return header

    def _derive_leading_whitespace(self) -> str:
        for message in reversed(self._messages):
            turn = self._render_turn(message)
            for prompt in self._prompts:
                if turn.startswith(prompt) and not prompt.rstrip().endswith(self._think_open.strip()):
                    return get_leading_whitespace(turn.removeprefix(prompt))
        return ""

    def _derive_reasoning_delimiters(self) -> tuple[str, str]:
        think_open = ""
        after_reasoning = []  # for each message, the text between its reasoning and its first value
        for message in self._messages:
            before, found_reasoning, after = self._render_body(add_reasoning(message)).partition(REASONING)
            if not found_reasoning or _FIRST_VALUE.search(before) or not before.strip():
                continue
            think_open = before.lstrip()
            following = _FIRST_VALUE.split(after)[0]
            after_reasoning.append(following)
            # If the template omits an empty block, the closing delimiter is all that reasoning adds.
            plain_start = _FIRST_VALUE.split(self._render_body(message))[0]
            think_close = following.removesuffix(plain_start.lstrip())
            if think_close.strip() and following.endswith(plain_start.lstrip()):
                return think_open, think_close
        if len(after_reasoning) > 1 and (think_close := get_common_prefix(*after_reasoning)).strip():
            return think_open, think_close
        if after_reasoning and after_reasoning[0].strip():
            return think_open, take_through_first_tag(after_reasoning[0])
        return self._declared_tags or self._find_reasoning_tags()

    def _find_reasoning_tags(self) -> tuple[str, str]:
        """Return the tags that a template prefills, strips or mentions, or the usual ones."""
        source = self._prober.template.source
        prefills = [self._remove_header(prompt).strip() for prompt in self._prompts]
        closed_prefills = [
            re.sub(r"^(<\|?|\[)/?", r"\1/", take_from_last_tag(prefill)) for prefill in prefills
        ]
        if match := _REASONING_CLOSE_TAG.search(" ".join([*closed_prefills, source])):
            return match[0].replace("/", "", 1) + "\n", f"\n{match[0]}\n\n"
        for prefill in prefills:
            think_close = take_from_last_tag(prefill)
            think_open = prefill.removesuffix(think_close)
            if "" in prefills and is_tag(think_close) and take_from_last_tag(think_open):  # an empty block
                return think_open, think_close
        split_tags = list(dict.fromkeys(filter(is_tag, _SPLIT_ARGUMENT.findall(source))))[:4]
        for think_open, think_close in permutations(split_tags, 2):
            answer = ANSWER | {"content": think_open + REASONING + think_close + TEXT}
            prompt = self._prober.render(USER, answer, USER)
            if TEXT in prompt and REASONING not in prompt:
                return think_open, think_close
        return CallSyntax.think_open, CallSyntax.think_close
