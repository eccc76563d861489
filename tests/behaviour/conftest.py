import pytest

from tensorsession._wire.memory import HAS_FILES


@pytest.fixture(params=["local", "stream", "unary"])
def transport(request):
    """Every test in this folder runs on each transport."""
    if request.param == "local" and not HAS_FILES:
        pytest.skip("the local lane needs Linux")
    return request.param


@pytest.fixture
def park(session, wait_until):
    """Starts a call, and returns its future once the server has it waiting."""

    def start(method, *args, **options):
        before = session.stats().waiters
        future = session.submit(method, *args, **options)
        wait_until(lambda: session.stats().waiters > before)
        return future

    return start
