import pytest

from tests.evals.mock_server import run_mock_server


@pytest.fixture
def server():
    with run_mock_server() as mock_server:
        yield mock_server
