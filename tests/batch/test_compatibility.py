"""Outputs of the first release must stay resumable. Do not regenerate the fixtures or the digests."""

import json
import shutil
from pathlib import Path

from surecall import run_batch
from surecall.batch.fingerprint import compute_model_fingerprint
from surecall.engines.options import Options
from surecall.testing import ScriptedEngine

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"


def test_a_released_output_resumes(tmp_path):
    """The fixture has a successful row for each of the 4 endpoints, an engine error and an invalid line."""
    output_path = shutil.copyfile(FIXTURES_DIRECTORY / "output_v1.jsonl", tmp_path / "out.jsonl")
    old_lines = output_path.read_bytes().splitlines()
    summary = run_batch(FIXTURES_DIRECTORY / "input.jsonl", output_path, engine=ScriptedEngine(["Retried."]))
    assert (summary.resumed, summary.answered, summary.failed) == (4, 1, 1)

    new_lines = output_path.read_bytes().splitlines()
    assert new_lines[:4] == old_lines[:4]
    new_rows = [json.loads(line) for line in new_lines]
    assert [row["id"] for row in new_rows] == [json.loads(line)["id"] for line in old_lines]
    assert new_rows[4]["response"]["body"]["choices"][0]["message"]["content"] == "Retried."
    assert new_rows[5]["error"]["code"] == "invalid_line"


def test_a_model_directory_keeps_its_released_fingerprint(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(bytes(range(251)) * 4000)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "declined.jinja").write_text("Be brief.")
    options = Options(revision="main", quantize="int8", prompts=tmp_path)
    assert compute_model_fingerprint(str(tmp_path), options) == "bcc63419"
