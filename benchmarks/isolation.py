"""TensorFlow's server and Ray listen on every interface, so the benchmarks that start them have only loopback."""

from __future__ import annotations

import os
import socket
import sys


def enter_own_network() -> None:
    """Starts this program again in a new network namespace, unless it is in one."""
    if os.environ.get("BENCHMARK_HAS_OWN_NETWORK") or [name for _, name in socket.if_nameindex()] == ["lo"]:
        return
    unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.argv]
    os.execvpe("unshare", command, os.environ | {"BENCHMARK_HAS_OWN_NETWORK": "1"})
