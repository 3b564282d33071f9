"""The decoding state of one request: builds each forward pass's input and samples from its logits."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, ParamSpec, TypeVar

from torch import Tensor

from ...errors import EngineError, SurecallError
from ...grammar.tokenizer import Tokenizer
from ..base import EngineOutput, EngineRequest, TokenLogprobs
from .kv_cache import KVCache
from .model_runner import SequenceInput
from .sampler import Sampler
from .spec_decode.cost_model import ForwardCostModel
from .spec_decode.draft_model import DraftModel, DraftModelProposer
from .spec_decode.proposer import DraftProposer
from .top_logits import TopLogits, fetch_top_logits

_P = ParamSpec("_P")
_T = TypeVar("_T")


class SequenceState:
    """One request's tokens, grammar matcher, sampler and draft proposer."""

    def __init__(
        self,
        request: EngineRequest,
        tokenizer: Tokenizer,
        speculate: bool,
        earlier_outputs: bytes = b"",
        draft_model: DraftModel | None = None,
    ) -> None:
        self.request = request
        self.num_prompt_tokens = len(request.prompt_token_ids)
        self.token_ids = list(request.prompt_token_ids)  # the prompt, then the output
        self.finish_reason: Literal["stop", "length"] | None = None if request.max_tokens > 0 else "length"
        self.vocab_size = tokenizer.vocab_size
        self._tokenizer = tokenizer
        self._matcher = None if request.grammar is None else tokenizer.create_matcher(request.grammar)
        # Only the mask decides whether these are allowed.
        self._control_token_ids = tokenizer.stop_token_ids.union(tokenizer.special_tokens.values())
        self._sampler = Sampler(request.sampling_params, request.prompt_token_ids, tokenizer.vocab_size)
        self._proposer: DraftProposer | None = None
        if speculate:
            model_proposer = DraftModelProposer(draft_model, request, self._sampler) if draft_model else None
            self._proposer = DraftProposer(
                request.draft_hints, tokenizer, self._matcher, earlier_outputs, model_proposer
            )
        # With `logprobs`, every token needs logits, including those that the grammar forces.
        self._returns_logprobs = request.sampling_params.logprobs is not None
        # Tokens that the matcher has consumed but that still need logits. Used only with `logprobs`.
        self._pending_token_ids: deque[int] = deque()

        # The contents of the next `EngineOutput`.
        self._num_reported_tokens = len(self.token_ids)
        self._num_cached_tokens = 0
        self._num_forward_passes = 0
        self._logprobs: list[TokenLogprobs] = []
        self._sampled_token_logprobs: dict[int, float] = {}  # keyed by index in `token_ids`

        self._accept_tokens([])  # appends any prefix that the grammar forces

    @property
    def _remaining_tokens(self) -> int:
        return self.num_prompt_tokens + self.request.max_tokens - len(self.token_ids)

    def is_prefilling(self, kv_cache: KVCache) -> bool:
        return len(kv_cache.token_ids) < self.num_prompt_tokens

    def record_cached_tokens(self, num_tokens: int) -> None:
        """Report in the next output that `num_tokens` prompt tokens came from the prefix cache."""
        self._num_cached_tokens = num_tokens

    def prepare_input(
        self, kv_cache: KVCache, chunk_size: int, cost_model: ForwardCostModel | None
    ) -> SequenceInput:
        """Return the next `chunk_size` uncached tokens. With a `cost_model`, the last chunk gets a draft."""
        num_cached = len(kv_cache.token_ids)
        chunk = self.token_ids[num_cached : num_cached + chunk_size]
        if num_cached + chunk_size < len(self.token_ids):
            return SequenceInput(kv_cache, chunk, logits_indices=[])

        max_lookahead = self._remaining_tokens - 1  # the last output token is never an input
        pending_token_ids = list(self._pending_token_ids)[: min(max_lookahead, chunk_size)]
        token_ids = chunk + pending_token_ids
        num_known_tokens = len(token_ids)
        logits_indices = list(range(len(chunk) - 1, num_known_tokens))
        draft_parents: list[int] = []
        if self._proposer and cost_model and len(pending_token_ids) == len(self._pending_token_ids):
            max_depth = max_lookahead - len(pending_token_ids)
            for node in _call_proposer(self._proposer.propose_draft, cost_model, num_known_tokens, max_depth):
                if self._returns_logprobs or not node.is_next_token_forced:
                    logits_indices.append(len(token_ids))
                token_ids.append(node.token_id)
                draft_parents.append(num_known_tokens + node.parent_index)
        return SequenceInput(kv_cache, token_ids, logits_indices, draft_parents)

    def verify_draft(
        self, sequence_input: SequenceInput, logits: Tensor, top_logits: Sequence[TopLogits] = ()
    ) -> None:
        """Sample for as long as the sampled tokens follow the draft, then commit them to the KV cache.

        logits: [len(sequence_input.logits_indices), vocab_size]. Without a draft this is one decode step.
        `top_logits` has an entry for each row of `logits`. If it is empty, only the rows in use are reduced.
        """
        self._num_forward_passes += 1
        num_known_tokens = sequence_input.num_known_tokens
        logits_indices = sequence_input.logits_indices
        logits_rows = {index: row for row, index in enumerate(logits_indices)}
        child_indices = _build_child_indices(sequence_input)
        recycler = self._proposer.recycler if self._proposer and self._proposer.is_recycling else None
        if recycler and not top_logits:
            top_logits = fetch_top_logits(logits)

        accepted_indices: list[int] = []
        # The input index of the sequence's last token, or None if that token is not in the input.
        index = logits_indices[0] if logits_indices else None
        while index in logits_rows and not self.finish_reason:
            previous_length = len(self.token_ids)
            row = logits_rows[index]
            top = top_logits[row] if top_logits else fetch_top_logits(logits[row : row + 1])[0]
            self._decode_next_token(logits[row], top)
            for token_id in self.token_ids[previous_length:]:  # the sampled token, then forced tokens
                index = child_indices.get((index, token_id))
                if index is None:
                    break
                if index >= num_known_tokens:
                    accepted_indices.append(index)
        if index is not None and not self.finish_reason:
            accepted_indices.pop()  # the last token has no logits, so the next forward pass recomputes it

        if self._proposer and logits_indices:
            _call_proposer(self._proposer.record_acceptance, num_known_tokens, len(accepted_indices))
        if recycler and logits_indices:
            input_ids = [sequence_input.token_ids[index] for index in logits_indices]
            last_index = accepted_indices[-1] if accepted_indices else num_known_tokens - 1
            sibling_ids = [token_id for parent, token_id in child_indices if parent == last_index]
            recycler.record_logits(input_ids, top_logits, sibling_ids)
        num_draft_tokens = len(sequence_input.draft_parents)
        sequence_input.kv_cache.commit_tokens(sequence_input.token_ids, num_draft_tokens, accepted_indices)

    def take_output(self) -> EngineOutput:
        """Return the tokens and counts that accumulated since the previous call."""
        token_logprobs: tuple[float, ...] = ()
        if self.request.return_token_logprobs:
            new_indices = range(self._num_reported_tokens, len(self.token_ids))
            # A forced token has no entry, and counts as certain.
            token_logprobs = tuple(self._sampled_token_logprobs.pop(index, 0.0) for index in new_indices)
        output = EngineOutput(
            token_ids=tuple(self.token_ids[self._num_reported_tokens :]),
            logprobs=tuple(self._logprobs),
            finish_reason=self.finish_reason,
            cached_tokens=self._num_cached_tokens,
            forward_passes=self._num_forward_passes,
            token_logprobs=token_logprobs,
        )
        self._num_reported_tokens = len(self.token_ids)
        self._num_cached_tokens = 0
        self._num_forward_passes = 0
        self._logprobs = []
        return output

    def _decode_next_token(self, logits: Tensor, top_logits: TopLogits) -> None:
        """Append the next token, given its logits [vocab_size]. Forced tokens may be appended after it."""
        index = len(self.token_ids)
        if not self._pending_token_ids:  # otherwise the grammar has forced the next token
            token_id = self._sample_token(logits, top_logits)
            self._accept_tokens([token_id], top_logits)
            if self.request.return_token_logprobs:
                logprob = top_logits.find_logprob(token_id)
                if logprob is None:
                    logprob = float(logits[token_id]) - top_logits.log_normalizer
                self._sampled_token_logprobs[index] = logprob
        if self._returns_logprobs:
            self._append_token(self._pending_token_ids.popleft())
            self._logprobs.append(self._sampler.compute_logprobs(logits, self.token_ids[index]))

    def _sample_token(self, logits: Tensor, top_logits: TopLogits) -> int:
        position = len(self.token_ids) - self.num_prompt_tokens
        if self._matcher and self._sampler.is_greedy:
            # Validating one token is much cheaper than computing the mask, which rarely changes the result.
            token_id = self._sampler.sample_token(logits, None, position, top_logits)
            if token_id not in self._control_token_ids and self._matcher.count_valid_tokens([token_id]):
                return token_id
        return self._sampler.sample_token(logits, self._compute_token_mask(), position, top_logits)

    def _accept_tokens(self, token_ids: list[int], top_logits: TopLogits | None = None) -> None:
        """Accept `token_ids`, sampled from the row of `top_logits`, and the forced tokens after them."""
        if self._matcher and self._tokenizer.stop_token_ids.isdisjoint(token_ids):
            token_ids = token_ids + self._matcher.consume_and_fast_forward(token_ids)
            if self._tokenizer.must_stop(self._matcher):
                token_ids.append(self._tokenizer.eos_token_id)
        if self._proposer:
            _call_proposer(self._proposer.append_tokens, token_ids, top_logits)
        self._pending_token_ids += token_ids
        if not self._returns_logprobs:
            while self._pending_token_ids and not self.finish_reason:
                self._append_token(self._pending_token_ids.popleft())

    def _append_token(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        self._sampler.record_token(token_id)
        if token_id in self._tokenizer.stop_token_ids:
            self.finish_reason = "stop"
        elif self._remaining_tokens == 0:
            self.finish_reason = "length"

    def _compute_token_mask(self) -> bytearray | None:
        if not self._matcher:
            return None
        mask = bytearray(self._matcher.compute_bitmask())
        # The grammar knows only the EOS token. Every stop token is allowed exactly where EOS is.
        can_stop = self._matcher.is_accepting
        for token_id in self._tokenizer.stop_token_ids:
            byte_index, bit_index = divmod(token_id, 8)
            if can_stop:
                mask[byte_index] |= 1 << bit_index
            else:
                mask[byte_index] &= ~(1 << bit_index)
        return mask


def _build_child_indices(sequence_input: SequenceInput) -> dict[tuple[int, int], int]:
    """Map (parent's index, token id) to the token's index, for each pending token and draft token."""
    token_ids = sequence_input.token_ids
    num_known_tokens = sequence_input.num_known_tokens
    pending_indices = [index for index in sequence_input.logits_indices[1:] if index < num_known_tokens]
    child_indices = {(index - 1, token_ids[index]): index for index in pending_indices}
    for index, parent in enumerate(sequence_input.draft_parents, num_known_tokens):
        child_indices[parent, token_ids[index]] = index
    return child_indices


def _call_proposer(method: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call a `DraftProposer` method. Its exceptions become `EngineError`, which fails only this request."""
    try:
        return method(*args, **kwargs)
    except SurecallError:
        raise
    except Exception as error:
        raise EngineError(
            f"The draft proposer failed: {type(error).__name__}: {error}. "
            "Set speculate=False to disable speculative decoding."
        ) from error
