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
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import click

from tensorsession import __version__
from tensorsession._address import Address
from tensorsession_server.cli import tuning
from tensorsession_server.cli.access import Access
from tensorsession_server.cli.logs import start_logging
from tensorsession_server.limits import Limits
from tensorsession_server.models.settings import ModelSettings
from tensorsession_server.rpc.admission import Admission
from tensorsession_server.rpc.server import Server
from tensorsession_server.sessions.host import Host

if TYPE_CHECKING:
    import ssl

    from tensorsession_server.cluster.member import Member
    from tensorsession_server.storage.directory import StateDirectory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    listen: Address
    limits: Limits
    access: Access = field(default_factory=Access)
    models: ModelSettings = field(default_factory=ModelSettings)
    metrics_listen: Address | None = None
    log_format: str = "text"
    log_level: str = "warning"
    drain_timeout: float = 0
    state_dir: str | None = None
    snapshot_interval: float = 0
    local_lane: bool = True
    announce_as_json: bool = False
    end_with_input: bool = False


def run_server(settings: Settings, member: Member | None = None) -> None:
    start_logging(settings.log_format, settings.log_level)
    for flag, address in (("--listen", settings.listen), ("--metrics-listen", settings.metrics_listen)):
        if address is not None:
            settings.access.check_exposure(address)
            _check_bindable(address, flag)
    settings.models.check()
    if settings.end_with_input:
        threading.Thread(target=_exit_when_input_ends, daemon=True).start()
    tuning.prepare_process()
    asyncio.run(_serve(settings, member))


async def _serve(settings: Settings, member: Member | None) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    tls = settings.access.tls()
    grpc_tls, http_tls = tls.load() if tls else (None, None)
    admission = settings.access.admission()
    host = Host(settings.limits, settings.models)
    if member is not None:
        host.join_cluster, admission.cluster_secret = member.join, member.membership.secret
    state = await _open_state_directory(settings, host)
    if member is not None:
        from tensorsession_server.cluster.forwarding import forward_calls

        forward_calls()  # after the state directory's interception, which is only for what is served here
    server = Server(host, admission)
    status_page = _open_metrics_port(settings.metrics_listen, host, server, admission, http_tls)
    try:
        port = await server.start(str(settings.listen), grpc_tls, local_lane=settings.local_lane)
    except RuntimeError:
        raise click.ClickException(f"cannot listen on {settings.listen}; choose another with --listen") from None
    _announce(settings, settings.listen._replace(port=port), status_page)
    trimming = asyncio.create_task(tuning.return_freed_memory(host.account))
    await stopping.wait()
    trimming.cancel()
    log.info("stopping")
    if member is not None:
        member.stop_waiting()
    await server.stop(settings.drain_timeout)
    saved = state is None or await state.close()
    log.info("stopped")
    logging.shutdown()
    os._exit(0 if saved else 1)  # a kernel on a thread cannot be interrupted, and nobody waits for its result


async def _open_state_directory(settings: Settings, host: Host) -> StateDirectory | None:
    if not settings.state_dir:
        return None
    from tensorsession_server.cluster.layout import refuse_for_single_server
    from tensorsession_server.rpc import stored_calls
    from tensorsession_server.storage.directory import StateDirectory

    if host.join_cluster is None:
        refuse_for_single_server(settings.state_dir)
    state = StateDirectory(settings.state_dir, host)
    await state.start(settings.snapshot_interval)
    stored_calls.keep_in(state)
    return state


def _open_metrics_port(
    address: Address | None, host: Host, server: Server, admission: Admission, tls: ssl.SSLContext | None
) -> str | None:
    """Returns its URL."""
    if address is None:
        return None
    from tensorsession_server.rpc.web.door import WebDoor

    try:
        return WebDoor(address, host, admission, tls, lambda: server.draining).url
    except OSError as error:
        raise _cannot_listen(address, error, "--metrics-listen") from None


def _announce(settings: Settings, address: Address, status_page: str | None) -> None:
    where = {"listening": str(address)} | ({"status_page": status_page} if status_page else {})
    log.info("serving", extra={**where, "version": __version__})
    settings.access.warn_of_clear_tokens(address)
    if settings.announce_as_json:
        click.echo(json.dumps(where))
    elif settings.log_format == "text":  # a collector that merges both outputs is to see only JSON
        click.echo(f"Listening on {address}" + (f", with a status page at {status_page}" if status_page else ""))


def _cannot_listen(address: Address, error: Exception, flag: str) -> click.ClickException:
    cause = getattr(error, "strerror", None) or error
    return click.ClickException(f"cannot listen on {address}: {cause}; choose another with {flag}")


def _check_bindable(address: Address, flag: str) -> None:
    """gRPC would not say why it failed, and would take ::1 alone for a "localhost" whose IPv4 port is in use."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, kind, _, _, target = min(found, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(target)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(address, error, flag) from None


def _exit_when_input_ends() -> None:
    with contextlib.suppress(OSError):
        while os.read(sys.stdin.fileno(), 1024):
            pass
    os._exit(0)  # from this thread, so that a busy loop cannot outlive the parent
