"""Loading a profile, and matching it to a model."""

import json
from dataclasses import replace

import openai
import pytest
import torch

from surecall.engines.base import WeightsDigest
from surecall.engines.sources.digest import compute_weights_digest
from surecall.generation.decision.profile import (
    Profile,
    Thresholds,
    load_default_profile,
    load_model_profiles,
    load_profile,
    select_profile,
)
from tests.generation.decision.scripted_model import LogprobEngine, request_completion

DIGEST = WeightsDigest("v", "m")


@pytest.mark.parametrize(
    ("name", "digest", "is_accepted"),
    [
        ("/a/copy", DIGEST, True),
        ("quantized.gguf", WeightsDigest("v", None), True),
        ("ORG/model", None, True),
        ("org/other", None, False),
        ("org/model", WeightsDigest("v", "merged adapter"), False),
        ("org/model", WeightsDigest("retrained", None), False),
    ],
)
def test_profile_is_refused_for_another_model(tmp_path, name, digest, is_accepted):
    path = tmp_path / "profile.json"
    Profile(format_version=1, model="org/model", weights_digest=DIGEST).save_file(path)
    engine = LogprobEngine(["Hello."], name=name, weights_digest=digest)
    if is_accepted:
        assert request_completion(engine, "Hi", profile=path).choices[0].message.content == "Hello."
    else:
        with pytest.raises(openai.BadRequestError, match="fitted for 'org/model'"):
            request_completion(engine, "Hi", profile=path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"\xff\xfe{}", "not UTF-8"),
        (b'{"format_version": 1', "Invalid JSON"),
        (b'{"format_version": 2}', "format_version"),
        (b'{"format_version": 1, "thresholds": {"min_provided": 2}}', "thresholds.min_provided"),
        (b'{"format_version": 1, "thresholds": {"min_providd": 0}}', "thresholds.min_providd"),
        (b'{"format_version": 1, "classifiers": {"call": {"bias": NaN}}}', "classifiers.call.bias"),
    ],
)
def test_invalid_profile_names_the_cause(tmp_path, content, message):
    if content:
        (tmp_path / "p.json").write_bytes(content)
    with pytest.raises(openai.BadRequestError, match=message):
        request_completion(LogprobEngine([]), "Hi", profile=tmp_path / "p.json")


def test_profile_may_have_a_byte_order_mark_and_crlf(tmp_path):
    text = json.dumps({"format_version": 1, "thresholds": {"min_provided": 0.5}}, indent=1)
    (tmp_path / "p.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_profile(tmp_path / "p.json").thresholds == Thresholds(min_provided=0.5)


def test_built_in_profile_applies_to_its_weights_and_not_to_a_fine_tune():
    model_config = LogprobEngine([]).model_config
    assert load_model_profiles()
    for profile in load_model_profiles():
        same_weights = replace(model_config, weights_digest=profile.weights_digest)
        assert select_profile(None, same_weights) == profile
        assert select_profile(None, replace(model_config, name=profile.model)) == profile
        fine_tune = replace(model_config, name=profile.model, weights_digest=DIGEST)
        assert select_profile(None, fine_tune) == load_default_profile()


def test_weights_digest_survives_conversion_but_not_training():
    generator = torch.Generator().manual_seed(0)
    weights = {
        "layers.1.norm.weight": torch.randn(8, generator=generator).bfloat16(),
        "layers.1.proj.weight": torch.randn(4, 64, generator=generator).bfloat16(),
    }
    digest = compute_weights_digest(weights)
    assert compute_weights_digest({name: tensor.half() for name, tensor in weights.items()}) == digest
    for name, tensor in weights.items():
        assert not compute_weights_digest(weights | {name: tensor + 0.5}).matches_digest(digest)
