"""The server's process, from its start to its end."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import sys
import threading
from dataclasses import dataclass

import click

from tensorsession._address import Address
from tensorsession_server.cli import tuning
from tensorsession_server.limits import Limits
from tensorsession_server.rpc.server import Server
from tensorsession_server.sessions.host import Host


@dataclass(frozen=True)
class Settings:
    listen: Address
    limits: Limits
    local_lane: bool = True
    announce_as_json: bool = False
    end_with_input: bool = False


def run_server(settings: Settings) -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    _check_bindable(settings.listen)
    if settings.end_with_input:
        threading.Thread(target=_exit_when_input_ends, daemon=True).start()
    tuning.prepare_process()
    asyncio.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    host = Host(settings.limits)
    server = Server(host)
    try:
        port = await server.start(str(settings.listen), local_lane=settings.local_lane)
    except RuntimeError:
        raise click.ClickException(f"cannot listen on {settings.listen}; choose another with --listen") from None
    address = str(settings.listen._replace(port=port))
    click.echo(json.dumps({"listening": address}) if settings.announce_as_json else f"Listening on {address}")
    trimming = asyncio.create_task(tuning.return_freed_memory(host.account))
    await stopping.wait()
    trimming.cancel()
    await server.stop()
    logging.shutdown()
    os._exit(0)  # a kernel on a thread cannot be interrupted, and nobody waits for its result


def _check_bindable(address: Address) -> None:
    """gRPC would not say why it failed, and would take ::1 alone for a "localhost" whose IPv4 port is in use."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, kind, _, _, target = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(target)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise click.ClickException(f"cannot listen on {address}: {cause}; choose another with --listen") from None


def _exit_when_input_ends() -> None:
    with contextlib.suppress(OSError):
        while os.read(sys.stdin.fileno(), 1024):
            pass
    os._exit(0)  # from this thread, so that a busy loop cannot outlive the parent
