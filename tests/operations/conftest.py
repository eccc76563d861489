import pytest

from support.access import Authority, write_token_file
from support.servers import RunningServer


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server with the tenants ada and bob, and a metrics port."""
    tokens = write_token_file(tmp_path_factory.mktemp("tokens"))
    running = RunningServer("--token-file", tokens, "--metrics-listen", "127.0.0.1:0", "--log-level", "debug")
    running.token_file = tokens
    yield running
    assert "token-of-" not in running.log()
    running.stop()


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))
