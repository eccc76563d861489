"""TensorFlow's server and Ray listen on every interface, so whatever starts them has a network of loopback alone.

`python isolation.py ARGUMENTS` runs `python ARGUMENTS` in one.
"""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import sys

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def has_own_network() -> bool:
    return bool(os.environ.get("HAS_OWN_NETWORK"))


def enter_own_network() -> None:
    """Starts this program again in a new network namespace, unless it is in one."""
    if not has_own_network():
        unshare = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | {"HAS_OWN_NETWORK": "1"})
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


if __name__ == "__main__":
    enter_own_network()
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
