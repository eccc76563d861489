"""Which user of this machine is at the other end of a loopback connection. Linux tells, through sock_diag(7)."""

from __future__ import annotations

import socket
import struct
import sys

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_ESTABLISHED, _ANY = 1, 0xFFFFFFFF
_LOOPBACK = socket.inet_aton("127.0.0.1")


def user_of(host: str, port: int, server_port: int) -> int | None:
    """The user id of the socket that leads from host:port to 127.0.0.1:server_port. None if it cannot be told."""
    if sys.platform != "linux":
        return None
    try:
        ends = struct.pack("!HH16s16s", port, server_port, socket.inet_aton(host), _LOOPBACK)
        query = (
            struct.pack("=BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ANY) + ends + struct.pack("=3I", 0, _ANY, _ANY)
        )
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST, 0, 0) + query)
            kind, state, user = struct.unpack_from("=4xH11xB62xI", kernel.recv(1024))
    except (OSError, struct.error):
        return None
    # A socket that has been closed reads as root's.
    return user if (kind, state) == (_SOCK_DIAG_BY_FAMILY, _ESTABLISHED) else None


def own_user() -> int | None:
    """What `user_of` gives for this process's own connections."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        host, port = client.getsockname()
        return user_of(host, port, server.getsockname()[1])
