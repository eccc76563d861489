import pytest

from support.raw import Raw


@pytest.fixture
def raw(server):
    with Raw(server.target) as connected:
        yield connected


@pytest.fixture
def session_id(raw):
    made = raw.CreateSession().session_id
    yield made
    raw.CloseSession(session_id=made)
