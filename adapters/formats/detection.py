"""Selects a model's format, and detects which message sequences its chat template supports."""

import logging
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from ..grammar.syntax import CallSyntax
from ..grammar.tokenizer import Tokenizer
from .chat_template import ChatTemplate, TemplateDialect, TemplateMessage
from .derivation import probes
from .derivation.calls import derive_call_syntax
from .derivation.comparison import DerivationError
from .derivation.frames import ThinkingSupport, TurnFrame
from .derivation.instructions import find_instructed_syntax, find_token_syntax
from .derivation.probes import ANSWER, RESULT, SYSTEM, SYSTEM_TEXT, TEXT, USER, Prober
from .derivation.response_template import read_call_syntax, read_reasoning_tags
from .derivation.verification import RoundTripResult, verify_syntax
from .profiles import GENERIC_PROFILE, NAMED_PROFILES, PROFILES_BY_SYSTEM_PHRASE, ModelProfile

_logger = logging.getLogger("surecall")


@dataclass(frozen=True)
class TemplateCapabilities:
    """The message sequences that a chat template renders without raising or dropping content."""

    supports_leading_system: bool
    supports_later_system: bool  # a system message after the first message
    supports_repeated_roles: bool  # consecutive messages with the same role
    supports_leading_assistant: bool  # an assistant message before any user message
    supports_empty_assistant: bool  # an assistant message without content or calls
    # These are true if calls and results are converted to text before they reach the template.
    supports_parallel_calls: bool = True  # several calls in one assistant message
    supports_text_with_calls: bool = True  # content and calls in one assistant message
    supports_orphan_results: bool = True  # a tool message without a preceding call


@dataclass(frozen=True)
class DetectedFormat:
    profile: ModelProfile
    dialect: TemplateDialect
    capabilities: TemplateCapabilities
    thinking: ThinkingSupport
    round_trips: tuple[RoundTripResult, ...]
    error: str | None  # set if the format and the chat template disagree


_cache: WeakKeyDictionary[Tokenizer, dict[object, DetectedFormat]] = WeakKeyDictionary()


def detect_format(
    template: ChatTemplate, tokenizer: Tokenizer, override: ModelProfile | None
) -> DetectedFormat:
    """Derive and verify the format of `template`. `override` is the format that the user chose, if any."""
    formats = _cache.setdefault(tokenizer, {})
    key = (template.source, override)
    if key not in formats:
        formats[key] = detected = _FormatDetector(template, tokenizer).detect_format(override)
        if detected.error and override is None:
            _logger.warning("%s Run `surecall check`, and set `tool_format`.", detected.error)
    return formats[key]


class _FormatDetector:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._prober = probes.detect_dialect(template)
        self._renders_calls = self._prober.renders_calls()
        self._lists_tools = self._prober.lists_tools()
        self._response_template = getattr(tokenizer.hf_tokenizer, "response_template", None) or {}
        stop_tokens = [tokenizer.decode([token_id]) for token_id in tokenizer.stop_token_ids]
        self._frame = TurnFrame(
            self._prober, stop_tokens, self._renders_calls, read_reasoning_tags(self._response_template)
        )

    def detect_format(self, override: ModelProfile | None) -> DetectedFormat:
        error = None
        try:
            profile = self._apply_override(override) if override else self._select_profile()
        except DerivationError as cause:
            error = f"The chat template renders calls, but their format cannot be derived: {cause}."
            profile = self._add_frame(
                GENERIC_PROFILE, "no format fits the calls that the chat template renders"
            )
        round_trips = self._verify_syntax(profile.syntax, profile.template_renders_calls)
        if failed_labels := [result.label.lower() for result in round_trips if not result.passed]:
            error = error or f"The format disagrees with the chat template on {' and '.join(failed_labels)}."
        thinking = self._frame.get_thinking_support()
        # An override that defines its own reasoning tags enables thinking.
        if override and profile.syntax.think_close != self._frame.apply_to_syntax(profile.syntax).think_close:
            thinking = replace(thinking, is_supported=True)
        capabilities = _detect_capabilities(self._prober, profile)
        return DetectedFormat(profile, self._prober.dialect, capabilities, thinking, round_trips, error)

    def _verify_syntax(self, syntax: CallSyntax, renders_calls: bool) -> tuple[RoundTripResult, ...]:
        return verify_syntax(syntax, self._prober, self._frame, self._tokenizer, renders_calls)

    def _add_frame(self, profile: ModelProfile, reason: str) -> ModelProfile:
        """Return `profile` with the chat template's delimiters around reasoning and text."""
        return replace(profile, syntax=self._frame.apply_to_syntax(profile.syntax), reason=reason)

    def _apply_override(self, override: ModelProfile) -> ModelProfile:
        reason = "set by `tool_format`"
        if override.name != "custom":  # a named format describes only the calls
            override = self._add_frame(override, reason)
        if override.calls_prompt:
            return override
        return self._complete_profile(override, reason)

    def _select_profile(self) -> ModelProfile:
        if self._renders_calls:
            return self._derive_profile()
        prompt = self._prober.render(USER)
        if syntax := read_call_syntax(self._response_template):
            reason = "read from the checkpoint's response_template"
        elif not self._lists_tools:
            profiles = (profile for phrase, profile in PROFILES_BY_SYSTEM_PHRASE.items() if phrase in prompt)
            return self._add_frame(next(profiles, GENERIC_PROFILE), "the chat template has no tool support")
        elif syntax := find_instructed_syntax(prompt):
            reason = "taken from the example call in the chat template's tool prompt"
        elif syntax := find_token_syntax(
            prompt, self._prober.template.source, self._tokenizer.special_tokens
        ):
            reason = f"implied by the special token {syntax.marker}"
        else:
            reason = "the chat template lists tools, but nothing in it or the tokenizer shows a call"
            return self._complete_profile(self._add_frame(GENERIC_PROFILE, reason), reason)
        return self._complete_profile(_build_named_profile(self._frame.apply_to_syntax(syntax)), reason)

    def _derive_profile(self) -> ModelProfile:
        """Derive the format from rendered calls, or else from `response_template`, which omits whitespace."""
        try:
            profile = _build_named_profile(derive_call_syntax(self._prober, self._frame))
            single_call = self._verify_syntax(profile.syntax, renders_calls=True)[0]
            if not single_call.parser_matches:
                raise DerivationError(f"the parser misreads {single_call.output!r}")
        except DerivationError:
            if not (syntax := read_call_syntax(self._response_template)):
                raise
            profile = _build_named_profile(self._frame.apply_to_syntax(syntax))
            return self._complete_profile(profile, "read from the checkpoint's response_template")
        return self._complete_profile(profile, "derived from the calls that the chat template renders")

    def _complete_profile(self, profile: ModelProfile, reason: str) -> ModelProfile:
        """Record whether the template renders tools, calls and results. Prompt files render the others."""
        prober = self._prober
        call = prober.build_calls() if self._renders_calls else ANSWER
        default_calls_prompt = None if self._lists_tools else "example_calls"
        result_prompt = prober.render(USER, call, prober.build_result())
        # A template without past calls may pass a result off as the user's text. The model then calls again.
        user_prompt = prober.render(USER, call, USER | {"content": RESULT})
        marks_results = self._renders_calls or result_prompt != user_prompt
        return replace(
            profile,
            reason=reason,
            calls_prompt=profile.calls_prompt or default_calls_prompt,
            template_lists_tools=self._lists_tools,
            template_renders_calls=self._renders_calls,
            template_renders_results=RESULT in result_prompt and marks_results,
        )


def _build_named_profile(syntax: CallSyntax) -> ModelProfile:
    """Return a profile for `syntax`, with the name and the data of the named format that it matches."""

    def format_sample(candidate: CallSyntax) -> str:
        with_turn_end = replace(candidate, list_close=candidate.list_close + candidate.turn_end)
        text = with_turn_end.format_calls([("f", '{"a": 1}')])
        return "".join(text.split())

    for profile in NAMED_PROFILES:
        named = profile.syntax
        if format_sample(syntax).startswith(format_sample(named)):
            if named.marker_optional:
                syntax = replace(
                    syntax, marker=named.marker, call_separator=syntax.call_separator or named.call_separator
                )
            return replace(profile, syntax=syntax)
    return ModelProfile("native", syntax)


def _detect_capabilities(prober: Prober, profile: ModelProfile) -> TemplateCapabilities:
    def render_with_tools(*messages: TemplateMessage) -> str:
        return prober.render(*messages, with_tools=profile.template_lists_tools)

    def render_plain(*messages: TemplateMessage) -> str:
        return prober.render(*messages, with_tools=False)

    capabilities = TemplateCapabilities(
        supports_leading_system=SYSTEM_TEXT in render_with_tools(SYSTEM, USER, ANSWER, USER),
        supports_later_system=SYSTEM_TEXT in render_plain(USER, ANSWER, SYSTEM, USER),
        supports_repeated_roles=bool(render_plain(USER, USER)),
        supports_leading_assistant=TEXT in render_plain(ANSWER, USER),
        supports_empty_assistant=bool(render_plain(USER, ANSWER | {"content": ""}, USER)),
    )
    if not profile.template_renders_calls:
        return capabilities
    call = prober.build_calls()
    result = prober.build_result() if profile.template_renders_results else USER | {"content": RESULT}
    # End on a result: some templates drop the system message unless the user's message is last.
    system_prompt = render_with_tools(SYSTEM, USER, call, result)
    parallel_call = prober.build_calls(
        *[{key: number} for key, number in zip(probes.KEYS, probes.NUMBERS, strict=True)]
    )
    parallel_prompt = render_with_tools(USER, parallel_call, result, prober.build_result(1))
    calls_with_text = [call | ANSWER, probes.add_reasoning(call | ANSWER)]
    return replace(
        capabilities,
        supports_leading_system=SYSTEM_TEXT in system_prompt,
        supports_leading_assistant=str(probes.NUMBERS[0]) in render_with_tools(call, result, ANSWER, USER),
        supports_parallel_calls=all(str(number) in parallel_prompt for number in probes.NUMBERS),
        supports_text_with_calls=all(
            part in render_with_tools(USER, message, result)
            for message in calls_with_text
            for part in (TEXT, str(probes.NUMBERS[0]))
        ),
        supports_orphan_results=RESULT in render_with_tools(USER, result),
    )
