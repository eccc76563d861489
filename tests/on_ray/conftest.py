"""Ray listens on every interface, so these tests run only where tests/cluster/test_on_ray.py puts them."""

import os
import tempfile

import pytest

collect_ignore_glob = [] if os.environ.get("HAS_OWN_NETWORK") else ["test_*"]


@pytest.fixture(scope="session", autouse=True)
def _own_home():
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:  # short, for Ray's sockets
        for name in ("HOME", "XDG_STATE_HOME", "RAY_TMPDIR"):
            patch.setenv(name, home)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield
