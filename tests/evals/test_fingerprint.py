import json
from dataclasses import dataclass

from surecall import OpenAI
from surecall.engines.options import Options
from surecall.evals import fingerprint
from surecall.testing import ScriptedEngine


@dataclass(frozen=True)
class ExtendedOptions(Options):
    new_option: int = 1


def test_the_code_digest_covers_a_module_in_any_subpackage(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_PACKAGE_DIRECTORY", tmp_path)
    compute_uncached_digest = fingerprint._compute_code_digest.__wrapped__
    module_path = tmp_path / "new_package" / "module.py"
    module_path.parent.mkdir()
    module_path.write_text("LIMIT = 1")
    original_digest = compute_uncached_digest()
    module_path.write_text("LIMIT = 2")
    assert compute_uncached_digest() != original_digest


def test_a_new_option_changes_the_fingerprint_only_if_it_is_set():
    engine = ScriptedEngine([])
    client = OpenAI(engine=engine)

    def get_fingerprint(options):
        client.model_registry.options = options
        return fingerprint.resolve_setup(client, None, {}).fingerprint

    original_fingerprint = get_fingerprint(Options(engine=engine))
    assert get_fingerprint(ExtendedOptions(engine=engine)) == original_fingerprint
    assert get_fingerprint(ExtendedOptions(engine=engine, new_option=2)) != original_fingerprint


def test_the_fingerprint_depends_on_the_content_of_the_profile(tmp_path):
    path = tmp_path / "profile.json"

    def compute_fingerprint(min_requested):
        path.write_text(json.dumps({"format_version": 1, "thresholds": {"min_requested": min_requested}}))
        return fingerprint.resolve_setup(
            OpenAI(engine=ScriptedEngine([]), profile=path), None, {}
        ).fingerprint

    assert compute_fingerprint(0.1) == compute_fingerprint(0.1) != compute_fingerprint(0.2)
