"""Connects this process to a Ray, or says why it cannot."""

from __future__ import annotations

import importlib.util
import logging
import os
import socket
import threading

from tensorsession._protocol.address import Address
from tensorsession._protocol.text import quote
from tensorsession.errors import FailedPrecondition, Unavailable

_PROBE_SECONDS = 3
_CONNECT_SECONDS = 30
_GCS_PORT = 6379


def require_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise FailedPrecondition("a cluster needs Ray: pip install 'tensorsession[cluster]'")


def connect(address: str) -> None:
    """`address` is "auto", HOST:PORT, or ray://HOST:PORT."""
    address = address.strip()
    advice = "start it with `ray start --head`, or leave --address out for a local one"
    if address.lower() == "auto":
        address = "auto"
    else:
        scheme = "ray://" if address.lower().startswith("ray://") else ""
        head = Address.parse(address[len(scheme) :], default_port=10001 if scheme else _GCS_PORT)
        address = f"{scheme}{head}"
        try:
            socket.create_connection(head, _PROBE_SECONDS).close()
        except OSError as error:
            raise Unavailable(f"no Ray answers at {address}: {error.strerror or error}; {advice}") from None

    def give_up() -> None:  # Ray would try for many minutes, and cannot be interrupted
        os.write(stderr, f"Error: {address} is no Ray, or has no node on this machine; {advice}\n".encode())
        os._exit(1)

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    from tensorsession_server.cluster.actor import NAMESPACE

    watchdog = threading.Timer(_CONNECT_SECONDS, give_up)
    stderr = os.dup(2)
    with open(os.devnull, "w") as nowhere:  # Ray's core writes a line for each attempt
        os.dup2(nowhere.fileno(), 2)
    watchdog.start()
    try:
        ray.init(address, namespace=NAMESPACE, log_to_driver=False, logging_level=logging.CRITICAL)
    except Exception as error:
        cause = quote(str(error).strip().partition("\n")[0], 300)
        raise Unavailable(f"cannot use the Ray at {address}: {cause}; {advice}") from None
    finally:
        watchdog.cancel()
        os.dup2(stderr, 2)
        os.close(stderr)
