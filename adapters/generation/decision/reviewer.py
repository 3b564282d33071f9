"""The decision policy's interface to the retry loop."""

from dataclasses import dataclass, replace

from ...messages import ToolCall
from ..attempt import AttemptResult
from ..events import ScoredCall, WithheldCall
from ..model import Model
from ..output_validation import find_call_issues
from ..preprocessing import PreparedRequest
from .argument_text import copy_arguments
from .call_logprobs import CallLogprobs, split_logprobs
from .claim_gate import ClaimGate
from .conversation import Conversation
from .features import FeatureExtractor
from .omitted_arguments import find_omitted_keys
from .policy import Action, estimate_call, score_call, select_action
from .profile import Thresholds
from .question import describe_missing_arguments


@dataclass(frozen=True)
class CallReview:
    scored_calls: tuple[ScoredCall, ...] = ()
    withheld_calls: tuple[WithheldCall, ...] = ()


class CallReviewer:
    """Scores the calls of one choice, whose first attempt ran `request`, and applies the model's profile."""

    def __init__(self, request: PreparedRequest, model: Model) -> None:
        self._request = request
        self._model = model
        self._tools = {tool.name: tool for tool in request.prompt_input.tools}
        self._conversation = Conversation(request.prompt_input.messages)
        self._extractor = FeatureExtractor(
            self._conversation, request.prompt_input.tools, request.tool_schemas
        )
        self._thresholds = Thresholds() if request.constraints.must_call else model.profile.thresholds
        self._logprobs_by_call: dict[ToolCall, CallLogprobs] = {}
        self._opening_logprob: float | None = None
        self._latest_review: tuple[list[ToolCall], CallReview] = ([], CallReview())

    def record_logprobs(self, result: AttemptResult) -> None:
        """Remember the logprobs of the calls in `result`, since a reply may combine several attempts."""
        for index, logprobs in enumerate(split_logprobs(result.confidence, result.calls)):
            if self._opening_logprob is None:
                self._opening_logprob = logprobs.opening
            elif index == 0:  # A retry's grammar forces the opening.
                logprobs = replace(logprobs, opening=self._opening_logprob)
            self._logprobs_by_call.setdefault(result.calls[index], logprobs)

    def find_omitted_arguments(self, calls: list[ToolCall]) -> dict[str, list[str]]:
        """Return the keys to generate for each tool of the valid `calls`, or {} if there are none."""
        are_objects = all(call.arguments.startswith("{") for call in calls)
        if self._thresholds.min_added == 1 or self._conversation.follows_result or not are_objects:
            return {}
        keys_by_tool = {
            call.name: find_omitted_keys(self._tools[call.name], calls, self._conversation.request_terms)
            for call in calls
        }
        return keys_by_tool if any(keys_by_tool.values()) else {}

    def add_arguments(
        self, calls: list[ToolCall], keys_by_tool: dict[str, list[str]], result: AttemptResult
    ) -> list[ToolCall]:
        """Return `calls` with the arguments `keys_by_tool` from the corresponding calls in `result`."""
        if [call.name for call in calls] != [call.name for call in result.calls]:
            return calls
        extended_calls = []
        for call, source, logprobs in zip(
            calls, result.calls, split_logprobs(result.confidence, result.calls), strict=True
        ):
            keys = keys_by_tool[call.name]
            extended = call if self._has_issues(source) else copy_arguments(source, call, keys)
            if extended == call or self._has_issues(extended):
                extended_calls.append(call)
                continue
            added = {
                key: replace(item, is_added=True) for key, item in logprobs.arguments.items() if key in keys
            }
            own_logprobs = self._logprobs_by_call.get(call, CallLogprobs())
            self._logprobs_by_call[extended] = replace(
                own_logprobs, arguments={**own_logprobs.arguments, **added}
            )
            extended_calls.append(extended)
        return extended_calls

    def review_calls(self, calls: list[ToolCall]) -> CallReview:
        """Decide on each of `calls`. If one names no tool of the request, the review is empty."""
        if not calls or any(call.name not in self._tools for call in calls):
            return CallReview()
        if self._latest_review[0] != calls:
            self._latest_review = (calls, self._compute_review(calls))
        return self._latest_review[1]

    def compose_question(self, review: CallReview) -> str | None:
        """Return the reply that asks for the missing values, or None if the model must answer instead."""
        incomplete_calls = [withheld for withheld in review.withheld_calls if withheld.missing_arguments]
        if not incomplete_calls or self._request.constraints.answer_schema is not None:
            return None
        arguments = [
            argument
            for withheld in incomplete_calls
            for argument in describe_missing_arguments(
                self._tools[withheld.scored.call.name], withheld.missing_arguments, self._is_chinese
            )
        ]
        return self._model.prompts.render(
            "missing_values", arguments=list(dict.fromkeys(arguments)), is_chinese=self._is_chinese
        )

    def plan_answer(self, review: CallReview) -> tuple[PreparedRequest, ClaimGate | None]:
        """Return the request for an answer without tools, and the gate for its text if it needs one."""
        request = self._request.without_tools()
        # A tool that already ran in this turn may be reported as done.
        names = dict.fromkeys(withheld.scored.call.name for withheld in review.withheld_calls)
        tools = [self._tools[name] for name in names if not self._conversation.has_called_tool(name, True)]
        if not tools or request.constraints.answer_schema is not None:
            return request, None
        if not self._conversation.follows_result:
            request = replace(request, prompt_input=replace(request.prompt_input, purpose="withheld"))
        return request, ClaimGate(tools, self._conversation.result_text)

    def compose_correction(self, text_before_claim: str) -> str:
        """Return the text that replaces an answer from its false claim on."""
        correction = self._model.prompts.render("not_done", is_chinese=self._is_chinese)
        return text_before_claim + (" " if text_before_claim[-1:].strip() else "") + correction

    @property
    def _is_chinese(self) -> bool:
        return self._conversation.language == "zh"

    def _compute_review(self, calls: list[ToolCall]) -> CallReview:
        pairs = [(call, self._logprobs_by_call.get(call, CallLogprobs())) for call in calls]
        all_features = self._extractor.extract_features(pairs)
        if self._request.on_features:
            self._request.on_features(all_features)

        scored_calls: list[ScoredCall] = []
        withheld_calls = []
        classifiers = self._model.profile.classifiers
        for features in all_features:
            estimate = estimate_call(features, classifiers)
            action = select_action(estimate, self._thresholds)
            scored = score_call(estimate, action, classifiers)
            if action.kind != "send":
                withheld_calls.append(WithheldCall(scored, action.kind, action.keys))
            elif not scored.withheld_arguments or self._can_replace_call(scored.call, scored_calls):
                scored_calls.append(scored)
            else:
                added_keys = tuple(key for key in action.keys if features.arguments[key].is_added)
                scored_calls.append(score_call(estimate, Action("send", added_keys), classifiers))
        return CallReview(tuple(scored_calls), tuple(withheld_calls))

    def _can_replace_call(self, reduced_call: ToolCall, earlier_calls: list[ScoredCall]) -> bool:
        """Return True if a call without some optional arguments is still valid and distinct."""
        is_duplicate = any(earlier.call == reduced_call for earlier in earlier_calls)
        return not is_duplicate and not self._has_issues(reduced_call)

    def _has_issues(self, call: ToolCall) -> bool:
        return bool(find_call_issues(call, self._request.constraints))
