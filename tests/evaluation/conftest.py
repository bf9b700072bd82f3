import pytest

from tests.evaluation.mock_server import running_mock
from tests.evaluation.runs import Workspace


@pytest.fixture
def mock():
    with running_mock() as server:
        yield server


@pytest.fixture
def llm():
    """A second server, for the judge or the writer of ComPairs."""
    with running_mock() as server:
        server.model = "mock-llm"
        yield server


@pytest.fixture
def work(tmp_path, mock, monkeypatch):
    # Drawing takes longer than all the rest of a run, and has its own tests.
    monkeypatch.setattr("vllm_tofu.tools.evaluation.plot.draw", lambda results, path: path.touch())
    return Workspace(tmp_path, mock.url)
