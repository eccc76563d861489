"""The server's certificate, for all of its ports. It can be replaced while they are open."""

from __future__ import annotations

import ssl
from typing import NamedTuple

import grpc

from tensorsession._protocol.credentials import key_fault, load_authorities, load_identity
from tensorsession.errors import InvalidArgument


class _Loaded(NamedTuple):
    for_grpc: grpc.ServerCertificateConfiguration
    for_direct_port: ssl.SSLContext
    for_metrics_port: ssl.SSLContext


class ServerTls:
    """The arguments are paths of PEM files."""

    def __init__(self, cert: str, key: str, client_ca: str | None) -> None:
        self._cert, self._key, self._client_ca = cert, key, client_ca
        self._loaded = self._load()

    def reload(self) -> None:
        """New connections get what the files have now. If that is unfit, it raises, and nothing changes."""
        self._loaded = self._load()

    def grpc_credentials(self) -> grpc.ServerCredentials:
        given = self._loaded

        def if_new() -> grpc.ServerCertificateConfiguration | None:
            nonlocal given
            earlier, given = given, self._loaded
            return None if given is earlier else given.for_grpc

        return grpc.dynamic_ssl_server_credentials(given.for_grpc, if_new, bool(self._client_ca))  # type: ignore[arg-type]

    def context(self, *, for_probes: bool = False) -> ssl.SSLContext:
        """It hands each connection on to the latest one. A probe of /healthz has no certificate."""

        def latest() -> ssl.SSLContext:
            return self._loaded.for_metrics_port if for_probes else self._loaded.for_direct_port

        first = latest()
        first.sni_callback = lambda connection, *_: setattr(connection, "context", latest())
        return first

    def _load(self) -> _Loaded:
        if fault := key_fault(self._cert):
            raise InvalidArgument(f"the TLS certificate {self._cert} {fault}")
        contexts, authorities = [], None
        for verify_mode in (ssl.CERT_REQUIRED, ssl.CERT_OPTIONAL):
            contexts.append(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
            context.options |= ssl.OP_NO_TICKET  # a resumed session would pass a new --tls-client-ca unchecked
            context.num_tickets = 0
            key, cert = load_identity(context, self._cert, self._key)
            if self._client_ca:
                authorities, context.verify_mode = load_authorities(context, self._client_ca), verify_mode
        for_grpc = grpc.ssl_server_certificate_configuration([(key, cert)], authorities)
        return _Loaded(for_grpc, contexts[0], contexts[1])
