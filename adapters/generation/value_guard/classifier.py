"""Uses the model as a binary classifier: the log odds of "Yes" against "No" in one output token."""

from threading import Event

from ...engines.base import CacheScope, EngineRequest, SamplingParams
from ...formats.renderer import PromptInput
from ...messages import Message
from ..cancellation import Cancelled
from ..events import Usage
from ..limits import resolve_max_tokens
from ..model import Model

_TOP_LOGPROB_COUNT = 10
_MAX_VALUE_LENGTH = 200


class SynonymClassifier:
    """Asks the model whether two values mean the same. Each question costs one engine request."""

    def __init__(self, model: Model, cancel_event: Event, cache_salt: str) -> None:
        self._cache_scope = CacheScope(cache_salt)
        self._model = model
        self._cancel_event = cancel_event
        self.usage = Usage()

    def score_synonym(self, value: str, member: str) -> float:
        """Return the log odds that `value` means the same as the enum `member`."""
        question = self._model.prompts.render(
            "same_meaning", value=value[:_MAX_VALUE_LENGTH], member=member[:_MAX_VALUE_LENGTH]
        )
        model = self._model
        messages = (Message("system", model.prompts.render("yes_or_no")), Message("user", question))
        prompt_token_ids = model.renderer.render(PromptInput(messages)).token_ids
        request = EngineRequest(
            prompt_token_ids=prompt_token_ids,
            grammar=None,
            sampling_params=SamplingParams(temperature=0, logprobs=_TOP_LOGPROB_COUNT),
            max_tokens=resolve_max_tokens(model, len(prompt_token_ids), 1),
            cache_scope=self._cache_scope,
        )
        self.usage += Usage(prompt_tokens=len(prompt_token_ids), completion_tokens=1)
        top_logprobs: dict[int, float] = {}
        for output in model.engine.generate(request, self._cancel_event):
            self.usage += Usage(forward_passes=output.forward_passes, cached_tokens=output.cached_tokens)
            for logprobs in output.logprobs:
                top_logprobs.update(logprobs.top_logprobs)
        if self._cancel_event.is_set():
            raise Cancelled()
        # The lowest reported logprob is an upper bound for a token that was not reported.
        lowest_logprob = min(top_logprobs.values(), default=0.0)
        yes_logprob = top_logprobs.get(model.tokenizer.encode("Yes")[0], lowest_logprob)
        no_logprob = top_logprobs.get(model.tokenizer.encode("No")[0], lowest_logprob)
        return yes_logprob - no_logprob
