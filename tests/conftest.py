import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import hypothesis
import pytest

import tensorsession as ts
from support.servers import RunningServer
from support.shards import RunningShards
from tensorsession.v1 import tensorflow_master_pb2

# A shell's background job ignores Ctrl-C, and so would each process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

_HEALTH = list(hypothesis.HealthCheck)
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, suppress_health_check=_HEALTH)
hypothesis.settings.register_profile("long", max_examples=3000, deadline=None, suppress_health_check=_HEALTH)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the long fault tests, as CI does")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        for item in items:
            if item.get_closest_marker("long"):
                item.add_marker(pytest.mark.skip(reason="needs --long"))


@pytest.fixture(scope="session")
def _shared_server():
    running = RunningServer()
    yield running
    running.stop()


@pytest.fixture(scope="session")
def _shared_shards():
    running = RunningShards(3)
    yield running
    running.stop()


@pytest.fixture(scope="session")
def files_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    running = RunningServer("--files-dir", directory, "--max-memory", "256MiB")
    running.directory = directory
    yield running
    running.stop()


@pytest.fixture
def server(_shared_server):
    """One server for all tests, with nothing left in it by earlier ones."""
    yield _shared_server
    _empty(_shared_server.target)


@pytest.fixture
def shards(_shared_shards):
    """The same, for a cluster of three."""
    yield _shared_shards
    _empty(_shared_shards.target)


def _empty(target):
    with ts.connect(target) as session:
        containers = {"", *(found.container for found in session.stats().maps)}
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        request = tensorflow_master_pb2.MasterResetRequest(container=containers)
        channel.unary_unary("/tensorflow.MasterService/Reset")(request.SerializeToString())


@pytest.fixture
def start_server():
    """Starts a server of the test's own, with flags."""
    servers = []

    def start(*flags, **options):
        servers.append(RunningServer(*flags, **options))
        return servers[-1]

    yield start
    for running in servers:
        running.stop()


@pytest.fixture
def transport():
    """tests/behaviour/conftest.py runs its tests on each."""
    return "auto"


@pytest.fixture
def session(server, transport):
    with ts.connect(server.target, transport=transport) as connected:
        yield connected


@pytest.fixture
def other(server, transport):
    """A second session, on a connection of its own."""
    with ts.connect(server.target, transport=transport) as connected:
        yield connected


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(32)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture
def wait_until():
    def wait(condition, timeout=30):
        give_up = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < give_up, "the condition did not come true"
            time.sleep(0.005)

    return wait
