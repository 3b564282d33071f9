import os
import threading

import pytest

from surecall.engines.sources.read_ahead import read_checkpoint_ahead


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="requires named pipes")
def test_weight_files_are_read_in_the_background_even_after_an_unreadable_one(tmp_path):
    (tmp_path / "a.safetensors").mkdir()
    pipe_path = tmp_path / "b.safetensors"
    os.mkfifo(pipe_path)
    # More than a pipe's capacity, so the write ends only if the data is read.
    writer = threading.Thread(target=pipe_path.write_bytes, args=[bytes(2**21)], daemon=True)
    with read_checkpoint_ahead(str(tmp_path), revision=None):
        writer.start()
        writer.join(10)
        assert not writer.is_alive()


@pytest.mark.parametrize(
    "model_name", ["org/not-downloaded", "not a name", "/missing/model.gguf", "ollama:a:b"]
)
def test_a_model_without_local_files_leaves_no_thread(model_name):
    with read_checkpoint_ahead(model_name, revision=None):
        pass
    assert "surecall-read-ahead" not in {thread.name for thread in threading.enumerate()}
