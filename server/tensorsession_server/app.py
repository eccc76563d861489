"""Puts a server together from its settings, and runs it to its end."""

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
import uvloop

from tensorsession import __version__
from tensorsession._protocol.address import EVERY_INTERFACE, Address
from tensorsession_server.dispatch.dispatcher import Dispatcher, Serve, handle
from tensorsession_server.dispatch.stored_calls import StoredCalls
from tensorsession_server.kernels.io.files import Files
from tensorsession_server.limits import Limits
from tensorsession_server.listeners.access import Access
from tensorsession_server.listeners.authentication import Authenticator
from tensorsession_server.listeners.renewal import Renewal
from tensorsession_server.listeners.server import Server
from tensorsession_server.memory import tuning
from tensorsession_server.models.settings import ModelSettings
from tensorsession_server.monitoring import listing  # noqa: F401  (which registers its handler)
from tensorsession_server.monitoring.logs import start_logging
from tensorsession_server.sessions.host import Host

if TYPE_CHECKING:
    import ssl

    from tensorsession_server.cluster.fence import Fence
    from tensorsession_server.cluster.member import Member
    from tensorsession_server.storage.directory import StateDirectory
    from tensorsession_server.storage.spill import SpillFiles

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
    spill_dir: str | None = None
    files_dir: str | None = None
    direct_listen: Address | None = None
    no_direct: bool = False
    no_local_lane: bool = False
    announce_as_json: bool = False
    end_with_input: bool = False
    owner_only: bool = False

    @property
    def direct_address(self) -> Address:
        host, port = self.direct_listen or ("", 0)
        return Address(host or self.listen.host, port)

    def addresses(self) -> dict[str, Address]:
        """Those that were given, by flag."""
        direct = None if self.no_direct or self.direct_listen is None else self.direct_address
        given = {"--listen": self.listen, "--direct-listen": direct, "--metrics-listen": self.metrics_listen}
        return {flag: address for flag, address in given.items() if address is not None}


def run_server(settings: Settings, member: Member | None = None) -> None:
    start_logging(settings.log_format, settings.log_level)
    for flag, address in settings.addresses().items():
        settings.access.check_exposure(address)
        _bind(address, flag).close()
    settings.models.check()
    if settings.end_with_input:
        threading.Thread(target=_exit_when_input_ends, daemon=True).start()
    tuning.prepare_process()
    uvloop.run(_serve(settings, member))


async def _serve(settings: Settings, member: Member | None) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    renewal, tls = Renewal(settings.access), settings.access.tls()
    grpc_tls, direct_tls = (tls.grpc_credentials(), tls.context()) if tls else (None, None)
    authenticator = settings.access.authenticator()
    host = Host(settings.limits, settings.models, _open_files(settings), several_tenants=authenticator.several_tenants)
    if member is not None:
        host.join_cluster, authenticator.cluster_secret = member.join, member.membership.secret
    spill_files = _start_spiller(settings, host)
    fence = None if member is None else member.fence
    state = await _open_state_directory(settings, host, fence)
    dispatcher = Dispatcher(await _serving(host, state, member))
    server = Server(host, dispatcher, authenticator)
    http_tls = tls.context(for_probes=True) if tls else None
    status_page = _open_metrics_port(settings.metrics_listen, host, dispatcher, authenticator, http_tls)
    try:
        address = settings.listen._replace(port=server.listen_by_grpc(settings.listen, grpc_tls))
    except RuntimeError:
        raise click.ClickException(f"cannot listen on {settings.listen}; choose another with --listen") from None
    if settings.owner_only:
        authenticator.admit_only_owner(address.port)
    renewal.start(authenticator, tls, server.end_revoked, has_files=bool(settings.files_dir))
    if not settings.no_local_lane:
        server.listen_locally()
    direct = None if settings.no_direct else _open_direct_port(settings, server, direct_tls)
    await server.start()
    _announce(settings, address, direct, status_page, member)
    trimming = asyncio.create_task(tuning.return_freed_memory(host.account))
    await stopping.wait()
    trimming.cancel()
    log.info("stopping")
    if member is not None:
        member.stop_waiting()
    await server.stop(settings.drain_timeout)
    saved = state is None or await state.close()
    if fence is not None and saved:
        fence.release()
    if spill_files is not None:
        spill_files.close()
    log.info("stopped")
    logging.shutdown()
    os._exit(0 if saved else 1)  # a kernel on a thread cannot be interrupted, and nobody waits for its result


async def _serving(host: Host, state: StateDirectory | None, member: Member | None) -> Serve:
    """A shard passes on what is not its own, and a state directory keeps what is served here."""
    serve = handle if member is None else await member.start(host, state)
    if state is not None:
        serve = StoredCalls(state, serve).serve
    if member is not None:
        from tensorsession_server.cluster.forwarding import Forwarder

        serve = Forwarder(serve).serve
    return serve


def _open_direct_port(settings: Settings, server: Server, tls: ssl.SSLContext | None) -> Address:
    wanted = settings.direct_address
    bound = _bind(wanted, "--direct-listen")
    address = wanted._replace(port=bound.getsockname()[1])
    # Unless the port is on a host of its own, clients look for it on the one by which they reached gRPC.
    same_host = address.host in (settings.listen.host, *EVERY_INTERFACE)
    server.listen_directly(bound, tls, address._replace(host="") if same_host else address)
    return address


def _open_files(settings: Settings) -> Files:
    if not settings.files_dir:
        return Files()
    directory = os.path.abspath(os.path.expanduser(settings.files_dir))
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise click.ClickException(f"cannot use --files-dir {settings.files_dir}: {error.strerror}") from None
    return Files(directory)


def _start_spiller(settings: Settings, host: Host) -> SpillFiles | None:
    if not (settings.spill_dir or settings.state_dir):
        return None
    from tensorsession_server.storage.spill import Spiller, SpillFiles

    files = SpillFiles(settings.spill_dir, settings.limits.max_spill) if settings.spill_dir else None
    host.account.spiller = Spiller(host.account, files)
    return files


async def _open_state_directory(settings: Settings, host: Host, fence: Fence | None) -> StateDirectory | None:
    if not settings.state_dir:
        return None
    from tensorsession_server.cluster.layout import refuse_for_single_server
    from tensorsession_server.storage.directory import StateDirectory

    if host.join_cluster is None:
        refuse_for_single_server(settings.state_dir)
    state = StateDirectory(settings.state_dir, host, None if fence is None else fence.acquire)
    await state.start(settings.snapshot_interval)
    return state


def _open_metrics_port(
    address: Address | None,
    host: Host,
    dispatcher: Dispatcher,
    authenticator: Authenticator,
    tls: ssl.SSLContext | None,
) -> str | None:
    """Returns its URL."""
    if address is None:
        return None
    from tensorsession_server.monitoring.http_server import HttpServer

    return HttpServer(host, dispatcher, authenticator).start(_bind(address, "--metrics-listen"), address, tls)


def _announce(
    settings: Settings, address: Address, direct: Address | None, status_page: str | None, member: Member | None
) -> None:
    where = {"listening": str(address)} | ({"direct": str(direct)} if direct else {})
    where |= {"status_page": status_page} if status_page else {}
    log.info("serving", extra={**where, "version": __version__})
    settings.access.warn_of_clear_tokens(direct if direct and address.is_loopback else address)
    if settings.announce_as_json:
        click.echo(json.dumps(where | ({"pid": os.getpid()} if member else {})))
    elif settings.log_format == "text":  # a collector that merges both outputs is to see only JSON
        click.echo(f"Listening on {address}" + (f", with a status page at {status_page}" if status_page else ""))


def _cannot_listen(address: Address, error: Exception, flag: str) -> click.ClickException:
    cause = getattr(error, "strerror", None) or error
    return click.ClickException(f"cannot listen on {address}: {cause}; choose another with {flag}")


def _bind(address: Address, flag: str) -> socket.socket:
    """Tried for gRPC too, which would not say why it failed, and would take ::1 alone for a "localhost" in use."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        family, kind, _, _, target = min(found, key=lambda each: each[0] != socket.AF_INET)
        with contextlib.ExitStack() as undo:
            bound = undo.enter_context(socket.socket(family, kind))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(target)
            undo.pop_all()
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(address, error, flag) from None
    return bound


def _exit_when_input_ends() -> None:
    with contextlib.suppress(OSError):
        while os.read(sys.stdin.fileno(), 1024):
            pass
    os._exit(0)  # from this thread, so that a busy loop cannot outlive the parent
