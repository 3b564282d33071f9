"""Builds the draft tree: predicted text is tokenized, checked against the grammar and sized by its cost."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....errors import GrammarError
from ....grammar.matcher import GrammarMatcher
from ....grammar.tokenizer import Tokenizer
from ...base import DraftHints
from ..kv_cache import get_common_prefix_length
from ..top_logits import TopLogits
from .cost_model import DraftBudget, ForwardCostModel
from .draft_model import DraftModelProposer
from .template_matcher import Hypothesis, TemplateMatcher
from .token_recycling import TokenRecycler

_MAX_DRAFT_TOKENS = 120
_MAX_SEARCH_STEPS = 120
_MIN_DRAFT_PROBABILITY = 0.02
_MIN_UNCERTAINTY_FOR_DRAFT_MODEL = 0.25  # below this, a copied passage is drafted without the model
_PROPOSAL_SECONDS_PER_TOKEN = 8e-5  # the proposer's own CPU time, measured on replayed tool calls
_NUM_RETOKENIZED_TOKENS = 3  # appending text can change this many trailing tokens
_MAX_COUNTED_KNOWN_TOKENS = 6  # a prefill is not representative of decode passes
_PASS_AVERAGE_DECAY = 0.8
_ACCEPTANCE_DECAY = 0.95
_ACCEPTANCE_SMOOTHING = 0.2


class DraftNode(NamedTuple):
    token_id: int
    parent_index: int  # in the draft, or -1 for the last known token
    is_next_token_forced: bool  # by the grammar, so this node needs no logits
    probability: float  # that this node is accepted


@dataclass
class _TrieNode:
    """A node in the trie of candidate tokens, with the probability that the output follows its path."""

    probability: float = 0.0
    children: dict[int, "_TrieNode"] = field(default_factory=dict)  # keyed by token id

    def add_probability(self, token_ids: Sequence[int], probability: float) -> None:
        """Add `probability`, which may be negative, to each node along `token_ids`."""
        node = self
        for token_id in token_ids:
            if token_id not in node.children:
                node.children[token_id] = _TrieNode()
            node = node.children[token_id]
            node.probability += probability

    def raise_probability(self, token_ids: Sequence[int], probability: float) -> None:
        """Make the probability of the last node along `token_ids` at least `probability`."""
        node = self
        for token_id in token_ids:
            node = node.children.setdefault(token_id, _TrieNode())
        node.probability = max(node.probability, probability)


class DraftProposer:
    """Proposes the drafts of one sequence. `grammar_matcher` is the sequence's own, and is only copied."""

    def __init__(
        self,
        hints: DraftHints,
        tokenizer: Tokenizer,
        grammar_matcher: GrammarMatcher | None,
        earlier_outputs: bytes = b"",
        model_proposer: DraftModelProposer | None = None,
    ) -> None:
        self._hints = hints
        self._tokenizer = tokenizer
        self._grammar_matcher = grammar_matcher
        self._template_matcher: TemplateMatcher | None = None  # created for the first draft
        self._earlier_outputs = earlier_outputs
        self._model_proposer = model_proposer
        self.recycler = TokenRecycler()
        self.is_recycling = False  # whether the last draft was prose, so that `recycler` needs its logits
        self._token_ids: list[int] = []  # the output
        self._num_matched_tokens = 0  # those that the template matcher has consumed
        self._draft_model_seconds = 0.0  # for the last draft
        self._last_top_logits: TopLogits | None = None  # None if the last token was forced
        self._last_draft: list[DraftNode] = []
        # Moving averages per forward pass. The initial values are typical of a tool call.
        self._mean_input_tokens = 6.0
        self._mean_output_tokens = 3.0
        self._mean_draft_model_seconds = 0.0
        # Decayed totals of draft tokens. Their ratio calibrates the predicted probabilities.
        self._predicted_acceptances = 4.0
        self._actual_acceptances = 4.0

    def append_tokens(self, token_ids: Sequence[int], top_logits: TopLogits | None) -> None:
        """Record output tokens. The first was sampled from the row of `top_logits`; others were forced."""
        self._token_ids += token_ids
        self._last_top_logits = top_logits if len(token_ids) == 1 else None

    def record_acceptance(self, num_known_tokens: int, num_accepted_tokens: int) -> None:
        """Update the statistics with the result of verifying the last draft."""
        num_known_tokens = min(num_known_tokens, _MAX_COUNTED_KNOWN_TOKENS)
        num_input_tokens = num_known_tokens + len(self._last_draft)
        num_output_tokens = num_known_tokens + num_accepted_tokens
        self._mean_input_tokens = _update_mean(self._mean_input_tokens, num_input_tokens)
        self._mean_output_tokens = _update_mean(self._mean_output_tokens, num_output_tokens)
        self._mean_draft_model_seconds = _update_mean(
            self._mean_draft_model_seconds, self._draft_model_seconds
        )
        num_predicted_tokens = sum(node.probability for node in self._last_draft)
        self._predicted_acceptances = _update_total(self._predicted_acceptances, num_predicted_tokens)
        self._actual_acceptances = _update_total(self._actual_acceptances, num_accepted_tokens)
        self._last_draft = []

    def propose_draft(
        self, cost_model: ForwardCostModel, num_known_tokens: int, max_depth: int
    ) -> list[DraftNode]:
        """Return the draft, at most `max_depth` deep, that maximizes the expected time saved.

        `num_known_tokens` is the size of the forward pass without a draft. Parents precede their children.
        """
        # An accepted draft token saves the current average latency per output token.
        mean_pass_seconds = cost_model.estimate_seconds(round(self._mean_input_tokens))
        mean_pass_seconds += self._mean_draft_model_seconds
        calibration = min(self._actual_acceptances / self._predicted_acceptances, 1)
        seconds_saved_per_token = mean_pass_seconds / self._mean_output_tokens * calibration
        budget = DraftBudget(cost_model, num_known_tokens, seconds_saved_per_token)
        # Below this probability, a token costs more to propose or to verify than it is expected to save.
        min_probability = max(
            _MIN_DRAFT_PROBABILITY,
            _PROPOSAL_SECONDS_PER_TOKEN / seconds_saved_per_token,
            cost_model.estimate_marginal_seconds(num_known_tokens) / seconds_saved_per_token,
        )
        try:
            trie = self._build_candidate_trie(budget, min_probability, max_depth)
            nodes = self._select_nodes(trie, min_probability, max_depth, cost_model.supports_tree_attention)
        except GrammarError:  # if the output reaches the same state, the sequence's own matcher raises it
            nodes = []

        draft_size, _ = budget.find_best_size([node.probability for node in nodes])
        self._last_draft = nodes[:draft_size]
        return self._last_draft

    def _build_candidate_trie(self, budget: DraftBudget, min_probability: float, max_depth: int) -> _TrieNode:
        if self._template_matcher is None:
            self._template_matcher = TemplateMatcher(self._hints, self._earlier_outputs)
        new_token_ids = self._token_ids[self._num_matched_tokens :]
        self._template_matcher.consume_text(self._join_token_bytes(new_token_ids))
        self._num_matched_tokens = len(self._token_ids)

        root = self._search_continuations(self._template_matcher, min_probability)
        self._draft_model_seconds = 0.0
        self.is_recycling = False
        if not self._template_matcher.is_in_prose():
            return root
        remaining_probability = max(1 - sum(child.probability for child in root.children.values()), 0)
        if self._model_proposer and remaining_probability > _MIN_UNCERTAINTY_FOR_DRAFT_MODEL:
            paths, self._draft_model_seconds = self._model_proposer.propose_paths(
                self._token_ids, budget, max_depth
            )
            for path, probability in paths.items():
                root.raise_probability(path, probability)
            if paths:
                return root
        if new_token_ids and self._last_top_logits:
            self.is_recycling = True
            paths = self.recycler.propose_paths(new_token_ids[-1], self._last_top_logits, min_probability)
            for path, probability in paths.items():
                root.raise_probability(path, probability * remaining_probability)
        return root

    def _search_continuations(self, template_matcher: TemplateMatcher, min_probability: float) -> _TrieNode:
        """Run a best-first search over text continuations, and return the trie of their tokenizations."""
        root = _TrieNode(1.0)
        tiebreaker = itertools.count()
        # Entries: (negated probability, tiebreaker, hypothesis, drafted text, its token ids).
        heap: list[tuple[float, int, Hypothesis, bytes, list[int]]] = [
            (-hypothesis.probability, next(tiebreaker), hypothesis, b"", [])
            for hypothesis in template_matcher.get_hypotheses()
        ]
        heapq.heapify(heap)
        for _ in range(_MAX_SEARCH_STEPS):
            if not heap:
                break
            _, _, hypothesis, text, token_ids = heapq.heappop(heap)
            if hypothesis.probability < min_probability:
                break
            stable_token_ids = token_ids[:-_NUM_RETOKENIZED_TOKENS]
            old_tail = token_ids[-_NUM_RETOKENIZED_TOKENS:]
            tail_text = self._join_token_bytes(old_tail)
            stable_node = root
            for token_id in stable_token_ids:
                stable_node = stable_node.children[token_id]
            continuations = template_matcher.predict_continuations(hypothesis, text, min_probability / 4)
            for fragment, successor in continuations:
                # Move the successor's probability from the old tokenization of the tail to the new one.
                new_tail = self._tokenizer.encode_bytes(tail_text + fragment) if fragment else old_tail
                probability = successor.probability
                stable_node.add_probability(old_tail, -probability)
                stable_node.add_probability(new_tail, probability)
                entry = (
                    -probability,
                    next(tiebreaker),
                    successor,
                    text + fragment,
                    stable_token_ids + new_tail,
                )
                heapq.heappush(heap, entry)
        return root

    def _select_nodes(
        self, root: _TrieNode, min_probability: float, max_depth: int, allow_branching: bool
    ) -> list[DraftNode]:
        """Flatten the trie, most probable first. Drop tokens that the grammar forbids; add forced ones."""
        matcher = self._grammar_matcher.copy() if self._grammar_matcher else None
        matcher_path: list[int] = []  # the draft tokens that `matcher` has consumed
        nodes: list[DraftNode] = []
        tiebreaker = itertools.count()
        # Entries: (negated probability, tiebreaker, parent index in `nodes`, path from the root, trie node).
        heap: list[tuple[float, int, int, list[int], _TrieNode]] = []

        def push_children(parent_index: int, path: list[int], parent: _TrieNode, probability: float) -> None:
            if len(path) >= max_depth:
                return
            total = max(
                parent.probability, sum(child.probability for child in parent.children.values()), 1e-9
            )
            for token_id, child in parent.children.items():
                child_probability = probability * child.probability / total
                if child_probability >= min_probability:
                    entry = (-child_probability, next(tiebreaker), parent_index, [*path, token_id], child)
                    heapq.heappush(heap, entry)

        push_children(-1, [], root, 1.0)
        while heap and len(nodes) < _MAX_DRAFT_TOKENS:
            negated_probability, _, parent_index, path, trie_node = heapq.heappop(heap)
            probability = -negated_probability
            parent_path = path[:-1]
            chain = path[-1:]  # the candidate token, then the tokens that it forces
            if matcher:
                num_shared = get_common_prefix_length(matcher_path, parent_path)
                matcher.rollback(len(matcher_path) - num_shared)
                matcher.consume_tokens(parent_path[num_shared:])
                matcher_path = parent_path
                if not matcher.count_valid_tokens(chain):
                    continue
                chain += matcher.consume_and_fast_forward(chain)
                matcher_path = parent_path + chain
                if self._tokenizer.must_stop(matcher):  # the output would end here, so no logits are needed
                    continue
            chain = chain[: max_depth - len(parent_path)]
            for offset, token_id in enumerate(chain):
                is_next_token_forced = offset < len(chain) - 1
                nodes.append(DraftNode(token_id, parent_index, is_next_token_forced, probability))
                parent_index = len(nodes) - 1
            for forced_token_id in chain[1:]:
                trie_node = trie_node.children.get(forced_token_id) or _TrieNode()
            if not allow_branching:
                heap.clear()
            push_children(parent_index, parent_path + chain, trie_node, probability)
        return nodes[:_MAX_DRAFT_TOKENS]

    def _join_token_bytes(self, token_ids: Sequence[int]) -> bytes:
        return b"".join(map(self._tokenizer.get_token_bytes, token_ids))


def _update_mean(mean: float, value: float) -> float:
    return mean + (1 - _PASS_AVERAGE_DECAY) * (value - mean)


def _update_total(total: float, num_tokens: float) -> float:
    return total * _ACCEPTANCE_DECAY + num_tokens + _ACCEPTANCE_SMOOTHING
