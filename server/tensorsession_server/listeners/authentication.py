"""Which tenant a caller is. Every listener asks here."""

from __future__ import annotations

import hashlib
import hmac
import logging
import math
import secrets
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import grpc

from tensorsession._protocol.credentials import DEFAULT_TENANT, load_authorities, load_identity
from tensorsession.errors import Unauthenticated

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_WARNINGS = 10
_SHARD_TOKEN = "shard:"


def bearer_token(authorization: str) -> str:
    """Any other scheme gives "", which is refused as a wrong token."""
    scheme, _, value = authorization.strip().partition(" ")
    return value.strip() if scheme.lower() == "bearer" else ""


def shard_token(secret: str, tenant: str) -> str:
    """With this, a shard acts for one tenant on the others. Only they know the secret."""
    name = tenant.encode().hex()
    return f"{_SHARD_TOKEN}{name}:{hmac.new(secret.encode(), name.encode(), hashlib.sha256).hexdigest()}"


@dataclass(frozen=True)
class ServerTls:
    """Paths of PEM files."""

    cert: str
    key: str
    client_ca: str | None = None

    def load(self, *, for_probes: bool = False) -> tuple[grpc.ServerCredentials, ssl.SSLContext]:
        """For the gRPC port, then for another. A probe of /healthz has no certificate."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        pair = load_identity(context, self.cert, self.key)
        if self.client_ca is None:
            return grpc.ssl_server_credentials([pair]), context
        authorities = load_authorities(context, self.client_ca)
        context.verify_mode = ssl.CERT_OPTIONAL if for_probes else ssl.CERT_REQUIRED
        return grpc.ssl_server_credentials([pair], authorities, require_client_auth=True), context


class Authenticator:
    """A token decides, then a client certificate, then the anonymous tenant."""

    def __init__(
        self, tokens: Mapping[str, str] | None = None, anonymous: str | None = None, *, certificates: bool = False
    ) -> None:
        self.refusals = 0
        self.cluster_secret = ""
        # Only keyed digests are compared, so the time of a lookup says nothing about a token.
        self._key = secrets.token_bytes(32)
        self._tenants = {self._digest(token): tenant for token, tenant in (tokens or {}).items()}
        self._certificates = certificates
        self._anonymous = anonymous or (None if tokens or certificates else DEFAULT_TENANT)
        self._last_warning = -math.inf
        self.several_tenants = certificates or len({*self._tenants.values(), self._anonymous} - {None}) > 1

    @property
    def has_tokens(self) -> bool:
        return bool(self._tenants)

    def tenant_of(self, token: str | None, certificate_name: str | None) -> str:
        if token is not None and self.cluster_secret and (tenant := self._tenant_of_shard(token)):
            return tenant
        if token is not None and self._tenants:
            tenant = self._tenants.get(self._digest(token))
            if tenant is None:
                raise self._refusal("the server does not know this token; use one from its --token-file", "WRONG_TOKEN")
            return tenant
        if name := certificate_name or self._anonymous:
            return name
        if not self._tenants:
            raise self._refusal("the server needs a client certificate that has a name", "CLIENT_CERTIFICATE")
        raise self._refusal(
            "the server needs a token; set TENSORSESSION_TOKEN, pass token= to ts.connect, or send the metadata "
            "'authorization: Bearer TOKEN'",
            "NO_TOKEN",
        )

    def tenant_of_call(self, context: grpc.aio.ServicerContext[Any, Any]) -> str:
        token = name = None
        if self._tenants or self.cluster_secret:
            for key, value in context.invocation_metadata() or ():
                if key == "authorization":
                    token = bearer_token(str(value))
        if self._certificates:
            peer = context.auth_context()
            names = [*peer.get("x509_common_name", ()), *peer.get("x509_subject_alternative_name", ())]
            name = next(filter(None, names), b"").decode(errors="backslashreplace")  # a missing common name is b""
        return self.tenant_of(token, name)

    def _tenant_of_shard(self, token: str) -> str | None:
        try:
            tenant = bytes.fromhex(token.removeprefix(_SHARD_TOKEN).partition(":")[0]).decode()
            return (
                tenant
                if hmac.compare_digest(token.encode(), shard_token(self.cluster_secret, tenant).encode())
                else None
            )
        except ValueError:
            return None

    def _digest(self, token: str) -> bytes:
        return hmac.digest(self._key, token.encode(errors="replace"), hashlib.sha256)

    def _refusal(self, message: str, reason: str) -> Unauthenticated:
        self.refusals += 1
        if time.monotonic() - self._last_warning > _SECONDS_BETWEEN_WARNINGS:
            self._last_warning = time.monotonic()
            log.warning("refused a caller", extra={"reason": reason, "refusals": self.refusals})
        return Unauthenticated(message, reason)
