import pytest

from vklab.bench.child import Proxy


@pytest.fixture
def ignore_new_inputs(monkeypatch):
    """Once this is called, an engine in a child process gets no new input, as if it had kept its last answer."""
    return lambda: monkeypatch.setattr(Proxy, "feed", lambda *_: None, raising=False)
