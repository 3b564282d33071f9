import torch

from surecall.engines.base import DraftHints
from surecall.engines.draft_template import Slot
from surecall.engines.local.spec_decode.cost_model import ForwardCostModel
from surecall.engines.local.spec_decode.proposer import DraftProposer
from surecall.engines.local.spec_decode.token_recycling import TokenRecycler
from surecall.engines.local.top_logits import fetch_top_logits
from tests.engines.local.tiny_engines import TOKENIZER, create_engine, matches_reference, run_request


def propose_text(hints, seconds_for_64_tokens):
    """Return the draft after sampling "a" from logits that rank "b" and "c" next."""
    logits = torch.full([TOKENIZER.vocab_size], -30.0)
    logits[TOKENIZER.encode("abc")] = torch.tensor([3.0, 2.0, 1.0])
    proposer = DraftProposer(hints, TOKENIZER, grammar_matcher=None)
    proposer.append_tokens(TOKENIZER.encode("a"), fetch_top_logits(logits[None])[0])
    cost_model = ForwardCostModel((1, 64), (1.0, seconds_for_64_tokens), supports_tree_attention=True)
    nodes = proposer.propose_draft(cost_model, num_known_tokens=1, max_depth=8)
    return TOKENIZER.decode([node.token_id for node in nodes])


def test_top_k_candidates_are_drafted_only_in_prose_and_only_if_extra_tokens_are_cheap():
    assert propose_text(DraftHints(), seconds_for_64_tokens=1.0) == "bc"
    assert propose_text(DraftHints(), seconds_for_64_tokens=64.0) == ""
    assert propose_text(DraftHints(Slot("json")), seconds_for_64_tokens=1.0) == ""


def build_row(next_token_id):
    logits = torch.full([1, 100], -30.0)
    logits[0, next_token_id] = 0
    return fetch_top_logits(logits)[0]


def test_logits_after_the_same_token_and_after_its_rejected_siblings_are_drafted():
    recycler = TokenRecycler()
    recycler.record_logits([10, 11, 20], [build_row(11), build_row(12), build_row(21)], sibling_ids=[20])
    paths = recycler.propose_paths(10, build_row(10), min_probability=0.02)
    assert {path for path, probability in paths.items() if probability > 0.02} == {(11,), (11, 12), (21,)}


def test_recycled_logits_save_forward_passes_and_keep_the_output():
    engine = create_engine(prefix_cache=False)
    output = run_request(engine, "Go", "/[a-z]{40}/")
    assert matches_reference("llama", "Go", output.text)
    assert output.forward_passes < 36
