import uuid

import pytest


@pytest.fixture(autouse=True)
def _unset_model_environment_variable(monkeypatch):
    monkeypatch.delenv("SURECALL_MODEL", raising=False)


@pytest.fixture(autouse=True)
def _use_temporary_state_directory(monkeypatch, tmp_path_factory):
    """Keep the claims of resumed runs out of the user's state directory, and apart for each test."""
    monkeypatch.setenv("SURECALL_STATE_DIR", str(tmp_path_factory.getbasetemp() / "state" / uuid.uuid4().hex))
