"""Tenants share no cached token after the shared prefix."""

import threading
from dataclasses import replace

import pytest

from surecall.engines.base import CacheScope
from tests.engines.local.tiny_engines import MergedOutput, create_engine, make_request, matches_reference

TOOLS_TEXT = "The tools are ring and knock. "
PROMPT = f"{TOOLS_TEXT}My PIN is 7245."


def start_request(engine, cache_salt, shared_prefix_length=0, start_rule="/[a-z]{4}/"):
    scope = CacheScope(cache_salt, shared_prefix_length)
    return engine.generate(replace(make_request(PROMPT, start_rule), cache_scope=scope), threading.Event())


@pytest.mark.parametrize("architecture", ["llama", "half-sliding", "convolution"])
def test_tenants_share_only_the_shared_prefix(architecture):
    engine = create_engine(architecture)
    outputs = [
        MergedOutput(start_request(engine, cache_salt, len(TOOLS_TEXT)))
        for cache_salt in ("ann", "bob", "", "eve", "ann")
    ]
    assert all(matches_reference(architecture, PROMPT, output.text) for output in outputs)
    assert max(output.cached_tokens for output in outputs[:4]) == len(TOOLS_TEXT)
    if architecture != "convolution":  # a recurrent model resumes only where it saved its state
        assert outputs[4].cached_tokens == len(PROMPT) - 1


def test_a_longer_shared_prefix_does_not_reach_private_tokens():
    engine = create_engine()
    MergedOutput(start_request(engine, "ann", len(TOOLS_TEXT)))
    assert MergedOutput(start_request(engine, "eve", len(PROMPT))).cached_tokens == len(TOOLS_TEXT)


def test_a_running_request_is_not_shared_with_another_tenant():
    engine = create_engine(speculate=False)
    running_outputs = start_request(engine, "ann", start_rule="/[a-z]{3000}/")
    next(output for output in running_outputs if output.token_ids)
    assert MergedOutput(start_request(engine, "eve")).cached_tokens == 0
    assert MergedOutput(start_request(engine, "ann")).cached_tokens == len(PROMPT) - 1
    running_outputs.close()
