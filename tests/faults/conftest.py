import pytest

from tests.faults.store import seaweed


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("seaweed")) as store:
        yield store


@pytest.fixture
def store(server, monkeypatch):
    """With this process's environment pointing at it."""
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    return server
