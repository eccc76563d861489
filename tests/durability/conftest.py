import pytest

import tensorsession as ts
from support.restarts import StoringServer


@pytest.fixture
def stored(tmp_path):
    server = StoringServer(tmp_path / "state dir?#%")
    yield server
    server.stop()


@pytest.fixture
def session(stored, transport):
    with ts.connect(stored.target, transport=transport, reconnect_timeout=60) as connected:
        yield connected
