import pytest

from tensorsession._wire.memory import HAS_FILES


@pytest.fixture(params=["local", "stream", "unary"])
def transport(request):
    """Every test in this folder runs on each transport."""
    if request.param == "local" and not HAS_FILES:
        pytest.skip("the local lane needs Linux")
    return request.param
