"""Reads the token file and the TLS files again when they change."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable

from tensorsession._protocol.credentials import read_token_file
from tensorsession.errors import InvalidArgument
from tensorsession_server.listeners.access import Access
from tensorsession_server.listeners.authentication import Authenticator
from tensorsession_server.listeners.tls import ServerTls

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class Renewal:
    """Make it before the files are first read, so that it misses no change."""

    def __init__(self, access: Access) -> None:
        self._token_file = access.token_file
        self._token_changes = _Changes(access.token_file)
        self._tls_changes = _Changes(access.tls_cert, access.tls_key, access.tls_client_ca)
        self._tasks: list[asyncio.Task[None]] = []

    def start(
        self, authenticator: Authenticator, tls: ServerTls | None, end_revoked: Callable[[], None], *, has_files: bool
    ) -> None:
        if tls is not None:
            self._tasks.append(asyncio.create_task(self._follow_tls(tls)))
        if self._token_file:
            following = self._follow_tokens(self._token_file, authenticator, end_revoked, has_files)
            self._tasks.append(asyncio.create_task(following))

    async def _follow_tls(self, tls: ServerTls) -> None:
        async for _ in self._tls_changes:
            try:
                await asyncio.to_thread(tls.reload)
            except InvalidArgument as error:
                log.warning("kept the earlier TLS files: %s", error.message)
            else:
                log.info("read the TLS files again")

    async def _follow_tokens(
        self, path: str, authenticator: Authenticator, end_revoked: Callable[[], None], has_files: bool
    ) -> None:
        # A lone tenant has all of --files-dir, so a second one could read its files.
        lone = authenticator.tenant_names if has_files and not authenticator.several_tenants else None
        async for _ in self._token_changes:
            try:
                tokens = await asyncio.to_thread(read_token_file, path, may_be_empty=True)
            except InvalidArgument as error:
                log.warning("kept the earlier tokens: %s", error.message)
                continue
            if lone is not None and set(tokens.values()) - lone:
                log.warning("a second tenant needs a restart, which gives each tenant its own folder in --files-dir")
                tokens = {token: tenant for token, tenant in tokens.items() if tenant in lone}
            authenticator.use_tokens(tokens)
            end_revoked()
            log.info("read the token file again", extra={"tokens": len(tokens)})


class _Changes:
    """Yields once for each change, when the files have stood still for a moment, so that none is read half written."""

    def __init__(self, *paths: str | None) -> None:
        self._paths = [os.path.expanduser(path) for path in paths if path]
        self._read = self._stamps()

    async def __aiter__(self) -> AsyncIterator[None]:
        earlier = self._read
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            now = await asyncio.to_thread(self._stamps)
            if now == earlier and now != self._read:
                self._read = now
                yield
            earlier = now

    def _stamps(self) -> list[object]:
        return list(map(_stamp, self._paths))


def _stamp(path: str) -> object:
    """It follows links, since Kubernetes renews a secret by replacing one."""
    try:
        found = os.stat(path)
    except OSError as error:
        return error.errno
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
