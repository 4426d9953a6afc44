import pytest

from .simulation import SimulatedNode


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A simulated node with a running daemon. A test that causes a fault must pop its entry."""
    simulated = SimulatedNode(tmp_path, monkeypatch).start_daemon()
    yield simulated
    simulated.close()
    assert [entry.get("trace") for entry in simulated.journal.find_entries("fault")] == []
