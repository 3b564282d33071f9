import pytest

from surecall.errors import InvalidRequest
from surecall.evals import Cause, load_run

# Format version 1, which every later release must load.
VERSION_1 = """\
{"surecall_results": 1, "setup": {"model": "m", "where": "the local engine", "settings": {}, \
"fingerprint": "f", "verifiable": true}}
{"result": {"id": "a", "asked": "d", "tags": [], "messages": [{"role": "user", "content": "Hi"}], \
"tools": ["clock"], "wants_call": false, "expected": [], "says": [], "reply": {"seconds": 0.5, \
"calls": [["clock", {}]], "text": "", "cut_off": false, "error": null, "prompt_tokens": 9, \
"completion_tokens": 4, "repairs": 0, "forward_passes": 2}, "cause": "needless call", \
"detail": "Called clock.", "problems": []}}
{"finished": true}
"""


@pytest.mark.parametrize(
    "text", [VERSION_1, "\ufeff" + VERSION_1.strip().replace("\n", "\r\n")], ids=["original", "resaved"]
)
def test_format_version_1_loads(tmp_path, text):
    (tmp_path / "run.jsonl").write_bytes(text.encode())
    run = load_run(tmp_path / "run.jsonl")
    assert run.finished
    assert [(result.cause, result.reply.calls) for result in run.misses] == [
        (Cause.NEEDLESS_CALL, (("clock", {}),))
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('results": 1', 'results": 3', "later release"), ('"reply"', '"r"', "corrupt")],
)
def test_a_newer_or_corrupt_file_is_rejected(tmp_path, old, new, message):
    (tmp_path / "run.jsonl").write_text(VERSION_1.replace(old, new))
    with pytest.raises(InvalidRequest, match=message):
        load_run(tmp_path / "run.jsonl")
