"""Turns the flags about who may connect into the server's settings."""

from __future__ import annotations

import logging
import os
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

import click

from tensorsession._protocol.address import Address
from tensorsession._protocol.credentials import TENANT_NAME, TENANT_NAME_RULE, read_token_file
from tensorsession_server.listeners.authentication import Authenticator
from tensorsession_server.listeners.tls import ServerTls

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Access:
    """Each field is a flag of `serve`."""

    token_file: str | None = None
    create_token_file: bool = False
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    anonymous_tenant: str | None = None
    allow_unauthenticated: bool = False

    def __post_init__(self) -> None:
        if self.create_token_file and not self.token_file:
            raise click.UsageError("--create-token-file needs --token-file, to say where")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise click.UsageError("TLS needs both --tls-cert and --tls-key")
        if self.anonymous_tenant is not None and not TENANT_NAME.fullmatch(self.anonymous_tenant):
            raise click.UsageError(f"--anonymous-tenant is {TENANT_NAME_RULE}")

    def check_exposure(self, address: Address) -> None:
        if address.is_loopback or self.allow_unauthenticated:
            return
        if self.anonymous_tenant:
            raise click.UsageError(
                f"anyone who can reach {address} could use this server as the --anonymous-tenant; listen on "
                "127.0.0.1, or pass --allow-unauthenticated"
            )
        if not (self.token_file or self.tls_client_ca):
            raise click.UsageError(
                f"anyone who can reach {address} could use this server; listen on 127.0.0.1, or pass --token-file, "
                "--tls-client-ca or --allow-unauthenticated"
            )

    def warn_of_clear_tokens(self, address: Address) -> None:
        if self.token_file and not self.tls_cert and not address.is_loopback:
            log.warning("tokens and tensors reach %s unencrypted; on a network that others share, add TLS", address)

    def tls(self) -> ServerTls | None:
        return ServerTls(self.tls_cert, self.tls_key, self.tls_client_ca) if self.tls_cert and self.tls_key else None

    def authenticator(self) -> Authenticator:
        tokens = None
        if self.token_file:
            path = Path(os.path.expanduser(self.token_file))
            made = self.create_token_file and _create_token_file(path)
            tokens = read_token_file(path)
            log.info("%s %s", "made a token for clients, in" if made else "clients need a token from", path.absolute())
        return Authenticator(tokens, self.anonymous_tenant, certificates=bool(self.tls_client_ca))


def _create_token_file(path: Path) -> bool:
    """Whole or not at all, with mode 0600, and never over a file that is there."""
    if os.path.lexists(path):
        return False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_hex(24), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    except OSError as error:
        if os.path.lexists(path):  # another server was first
            return False
        raise click.ClickException(f"cannot make the token file {path}: {error.strerror}") from None
    return True
