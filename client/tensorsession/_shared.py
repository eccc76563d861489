"""What staging maps and replay buffers have in common: a name, and a pickle by which another process opens it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from abc import abstractmethod
from typing import Any, cast

from msgspec.structs import asdict

from tensorsession._client import Attached, Client, Options, client_for
from tensorsession._protocol.arguments import duration
from tensorsession._protocol.credentials import Tls


class Shared(Attached):
    def __init__(self, client: Client, ref: Any, python_types: bool = False) -> None:
        super().__init__(client)
        self._ref = ref
        self._python_types = python_types
        _teach_multiprocessing(cast(Any, type(self)))

    @abstractmethod
    def _pickled(self, *, with_token: bool) -> tuple[Any, ...]: ...

    def _address(self, *, with_token: bool) -> tuple[str, dict[str, Any]]:
        """The arguments of `_client_at`."""
        client, options = self._client, self._client.options
        tls = options.credentials.tls
        return client.target, {
            "session_id": client.session_id,
            "transport": options.transport,
            "reconnect_timeout": "auto" if options.reconnect_timeout is None else duration(options.reconnect_timeout),
            "token": options.credentials.token if with_token else None,
            "tls": tls and dataclasses.asdict(tls),
        }

    @staticmethod
    def _client_at(target: str, settings: dict[str, Any]) -> Client:
        """Its first call connects."""
        settings = settings | {"tls": Tls(**settings["tls"]) if settings["tls"] else False}
        return client_for(Options.of(target, **settings))

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may end up in a file, so it has no token, unless multiprocessing makes it for another process."""
        return self._pickled(with_token=False)


@functools.cache
def _teach_multiprocessing(kind: type[Shared]) -> None:
    with contextlib.suppress(ImportError):  # some platforms have none
        from multiprocessing.reduction import ForkingPickler

        ForkingPickler.register(kind, lambda shared: shared._pickled(with_token=True))


def stated_in(ref: Any) -> dict[str, Any]:
    unstated = asdict(type(ref)())
    return {name: value for name, value in asdict(ref).items() if value != unstated[name]}
