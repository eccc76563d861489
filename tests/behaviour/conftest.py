import pytest

from tensorsession._protocol.memory import HAS_FILES


def pytest_generate_tests(metafunc):
    """Every test in this folder runs on each transport, and those of maps and replay buffers in a cluster too."""
    if "way" in metafunc.fixturenames:
        on_maps = metafunc.definition.path.name.startswith(("test_map", "test_replay"))
        metafunc.parametrize("way", ["local", "tcp", "stream", "unary", *["cluster auto", "cluster unary"] * on_maps])


@pytest.fixture
def transport(way):
    if way == "local" and not HAS_FILES:
        pytest.skip("the local socket needs Linux")
    return way.removeprefix("cluster ")


@pytest.fixture
def server(server, way, request):
    return request.getfixturevalue("shards") if way.startswith("cluster") else server


@pytest.fixture
def park(session, wait_until):
    """Starts a call, and returns its future once the server has it waiting."""

    def start(method, *args, **options):
        before = session.stats().waiters
        future = session.submit(method, *args, **options)
        wait_until(lambda: session.stats().waiters > before)
        return future

    return start
