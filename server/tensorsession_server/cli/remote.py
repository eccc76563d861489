"""What the commands that call a server share: their options, and their connection."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import secrets
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from tensorsession_server.cli.options import ADDRESS, FILE, setting

if TYPE_CHECKING:
    from tensorsession import Session
    from tensorsession._protocol.address import Address
    from tensorsession._protocol.credentials import Credentials

_CONNECT_SECONDS = 3
_EVERYWHERE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclasses.dataclass(frozen=True)
class Remote:
    server: Address | None
    token_file: str | None
    tls: bool
    tls_ca: str | None
    tls_client_cert: str | None
    tls_client_key: str | None
    tls_server_name: str | None

    @property
    def address(self) -> Address:
        """Next to a server, as in its container, its own setting says where it is."""
        from tensorsession._protocol.address import DEFAULT_PORT, Address

        if self.server is not None:
            return self.server
        listen = Address.parse(os.environ.get("TENSORSESSION_LISTEN") or str(DEFAULT_PORT))
        return listen._replace(host=_EVERYWHERE.get(listen.host, listen.host))

    def credentials(self, *, with_token: bool = True) -> Credentials:
        from tensorsession._protocol.credentials import Credentials, first_token, tls_from_environment

        token = "" if not with_token else first_token(self.token_file) if self.token_file else None
        tls = tls_from_environment(
            required=self.tls,
            ca=self.tls_ca,
            cert=self.tls_client_cert,
            key=self.tls_client_key,
            server_name=self.tls_server_name,
        )
        return Credentials.resolve(token, tls or False)

    def connect(self, **options: Any) -> Session:
        import tensorsession as ts

        credentials = self.credentials()
        return ts.connect(str(self.address), token=credentials.token, tls=credentials.tls or False, **options)

    def without_session(self) -> Callable[[Any], Any]:
        """Gives a function from a request to its response. It works on a server too full for one more session."""
        import grpc

        from tensorsession._protocol import channels, protobuf
        from tensorsession._protocol import messages as m
        from tensorsession._protocol.methods import METHOD_OF, SERVICE
        from tensorsession.errors import Unavailable

        address, credentials = self.address, self.credentials()

        def call(request: Any) -> Any:
            method, give_up = METHOD_OF[type(request)], time.monotonic() + _CONNECT_SECONDS
            binding = protobuf.BINDINGS[method]
            protobuf.write(request, proto := binding.request())
            call_id = m.CallId(secrets.token_hex(8), 1) if method.changes_state else None  # so that it is applied once
            protobuf.write_envelope(method, m.Envelope(call_id=call_id), proto)
            while True:
                with channels.open_channel(address, credentials.tls) as channel:
                    stub: Any = channel.unary_unary(f"/{SERVICE}/{method.name}", None, binding.response.FromString)
                    try:
                        response = stub(proto.SerializeToString(), metadata=channels.metadata_for(credentials.token))
                        return protobuf.read(method.response, response)
                    except grpc.RpcError as failure:
                        error, answered = channels.error_of(failure)
                if refusal := error if answered else channels.find_mismatch(address, credentials.tls, error.message):
                    raise refusal
                if time.monotonic() > give_up:
                    raise Unavailable(
                        f"no server answers at {address}; start one with `tensorsession serve`", "NO_SERVER"
                    )
                time.sleep(0.05)  # it may be starting

        return call


_OPTIONS = (
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
    setting("--server", type=ADDRESS, help="The server.  [default: 127.0.0.1:8470]"),
    click.option("--token-file", type=FILE, help="Send this file's first token, and not TENSORSESSION_TOKEN."),
    click.option("--tls", is_flag=True, help="Use TLS. Each option below implies it."),
    click.option("--tls-ca", type=FILE, help="Trust these authorities, and not the public ones."),
    click.option("--tls-client-cert", type=FILE, help="A certificate for mutual TLS."),
    click.option("--tls-client-key", type=FILE, help="Its private key."),
    click.option("--tls-server-name", metavar="NAME", help="The name in the server's certificate."),
)


def calls_server(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the shared options. The command gets `remote` and `as_json`."""

    @functools.wraps(command)
    def with_remote(**options: Any) -> None:
        command(remote=Remote(*(options.pop(field.name) for field in dataclasses.fields(Remote))), **options)

    for option in reversed(_OPTIONS):
        with_remote = option(with_remote)
    return with_remote


def report(as_json: bool, result: object, text: str) -> None:
    click.echo(json.dumps(result) if as_json else text, click.get_current_context().meta.get("results"))


def keep_stdout_for_reports() -> None:
    """Sends all else that this process prints to stderr, from now on."""
    click.get_current_context().meta["results"], sys.stdout = sys.stdout, sys.stderr
