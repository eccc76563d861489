"""Which tenant a caller is. Every listener asks here."""

from __future__ import annotations

import hashlib
import hmac
import logging
import math
import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import grpc

from tensorsession._protocol.credentials import DEFAULT_TENANT
from tensorsession.errors import Unauthenticated, Unavailable
from tensorsession_server.listeners import owner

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


class Identity(NamedTuple):
    """`credential` stands for the token that admitted a caller, if one of the file's did, so that it can be revoked."""

    tenant: str
    credential: bytes = b""


class Authenticator:
    """A token decides, then a client certificate, then the anonymous tenant."""

    def __init__(
        self, tokens: Mapping[str, str] | None = None, anonymous: str | None = None, *, certificates: bool = False
    ) -> None:
        self.refusals = 0
        self.cluster_secret = ""
        # Only keyed digests are compared, so the time of a lookup says nothing about a token.
        self._key = secrets.token_bytes(32)
        self.has_tokens = bool(tokens)
        self._certificates = certificates
        self._anonymous = anonymous or (None if tokens or certificates else DEFAULT_TENANT)
        self._last_warning = -math.inf
        self._owner: tuple[int, int] | None = None  # the user id, and the server's port
        self.use_tokens(tokens or {})

    def use_tokens(self, tokens: Mapping[str, str]) -> None:
        self._tenants = {self._digest(token): tenant for token, tenant in tokens.items()}
        self.tenant_names = {*tokens.values(), *filter(None, [self._anonymous])}
        self.several_tenants = self._certificates or len(self.tenant_names) > 1

    def admit_only_owner(self, port: int) -> None:
        """From now on, gRPC's callers on that port of 127.0.0.1 must be processes of this server's user."""
        if (user := owner.own_user()) is None:
            log.warning("this system cannot tell whose a connection is, so its other users can reach this server")
        else:
            self._owner = user, port

    def still_admits(self, tenant: str, credential: bytes) -> bool:
        return not credential or self._tenants.get(credential) == tenant

    def identify(self, token: str | None, certificate_name: str | None) -> Identity:
        if token is not None and self.cluster_secret and (tenant := self._tenant_of_shard(token)):
            return Identity(tenant)
        if token is not None and self.has_tokens:
            tenant = self._tenants.get(digest := self._digest(token))
            if tenant is None:
                raise self._refusal("the server does not know this token; use one from its --token-file", "WRONG_TOKEN")
            return Identity(tenant, digest)
        if name := certificate_name or self._anonymous:
            return Identity(name)
        if not self.has_tokens:
            raise self._refusal("the server needs a client certificate that has a name", "CLIENT_CERTIFICATE")
        raise self._refusal(
            "the server needs a token; set TENSORSESSION_TOKEN, pass token= to ts.connect, or send the metadata "
            "'authorization: Bearer TOKEN'",
            "NO_TOKEN",
        )

    def identify_call(self, context: grpc.aio.ServicerContext[Any, Any]) -> Identity:
        if self._owner is not None:
            (user, server_port), (host, port) = self._owner, context.peer().split(":")[-2:]
            if (caller := owner.user_of(host, int(port), server_port)) is None:  # so it is no news for the log
                raise Unavailable("the connection has ended")
            if caller != user:
                raise self._refusal(
                    "this is another user's private server; start one to share with `tensorsession serve`", "NOT_OWNER"
                )
        token = name = None
        if self.has_tokens or self.cluster_secret:
            for key, value in context.invocation_metadata() or ():
                if key == "authorization":
                    token = bearer_token(str(value))
        if self._certificates:
            peer = context.auth_context()
            names = [*peer.get("x509_common_name", ()), *peer.get("x509_subject_alternative_name", ())]
            name = next(filter(None, names), b"").decode(errors="backslashreplace")  # a missing common name is b""
        return self.identify(token, name)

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
