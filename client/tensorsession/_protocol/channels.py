"""gRPC channels and TLS from the calling side, and why a call on one failed."""

from __future__ import annotations

import contextlib
import os
import socket
import ssl
from typing import Any

import grpc

from tensorsession._protocol.address import Address
from tensorsession._protocol.credentials import Tls, key_fault, load_authorities, load_identity
from tensorsession._protocol.methods import ERROR_DOMAIN
from tensorsession.errors import Error, FailedPrecondition, Unauthenticated, _from_status

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # A connection of its own, which starts with no back-off and shares no flow control.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    # Finds a dead server within a minute, even during a blocked call.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
# What gRPC reports when a connection is lost.
_BREAKS = {grpc.StatusCode[name] for name in ("UNAVAILABLE", "CANCELLED", "UNKNOWN", "INTERNAL", "DEADLINE_EXCEEDED")}
_PROBE_SECONDS = 1.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


def _trust(context: ssl.SSLContext, tls: Tls) -> bytes | None:
    """Returns the authorities that were named, if any. gRPC and `ssl` heed one variable each, and must trust alike."""
    named = {os.environ.get(name, "") for name in ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "SSL_CERT_FILE")}
    files = list(filter(os.path.isfile, named)) if tls.ca is None else [os.fspath(tls.ca)]
    return b"\n".join(load_authorities(context, file) for file in files) or None


def _channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authorities = _trust(context, tls)
    key, cert = load_identity(context, tls.cert, tls.key) if tls.cert and tls.key else (None, None)
    return grpc.ssl_channel_credentials(authorities, key, cert)


def tls_context(tls: Tls) -> ssl.SSLContext:
    """The files are read each time, as they may have been renewed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    _trust(context, tls)
    if tls.ca is None:
        context.load_default_certs()
    if tls.cert and tls.key:
        load_identity(context, tls.cert, tls.key)
    return context


def open_channel(address: Address, tls: Tls | None) -> grpc.Channel:
    options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not address.is_loopback))]
    if tls is None:
        return grpc.insecure_channel(f"dns:///{address}", options)
    renamed = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return grpc.secure_channel(f"dns:///{address}", _channel_credentials(tls), [*options, *renamed])


def metadata_for(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()


def error_of(failure: Any) -> tuple[Error, bool]:
    """A failed gRPC call's error, and whether that is the server's answer, and not a broken connection."""
    from google.rpc import error_details_pb2
    from grpc_status import rpc_status

    info = error_details_pb2.ErrorInfo()
    with contextlib.suppress(ValueError):
        status = rpc_status.from_call(failure) if failure.trailing_metadata() else None
        for detail in status.details if status else ():
            detail.Unpack(info)
    code = failure.code()
    answered = code != grpc.StatusCode.UNAVAILABLE and (info.domain == ERROR_DOMAIN or code not in _BREAKS)
    return _from_status(code.value[0], failure.details() or "", info.reason), answered


def find_mismatch(address: Address, tls: Tls | None, failure: str) -> Error | None:
    """Why a connection failed, if TLS is why. gRPC's own account, `failure`, is mostly that the socket was closed."""
    context = tls_context(tls or Tls())
    context.set_alpn_protocols(["h2"])
    if tls is None:  # the probe sends no secret, and only asks whether there is a handshake
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    server = f"the server at {address}"
    try:
        with (
            socket.create_connection(address, _PROBE_SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=(tls and tls.server_name) or address.host) as secure,
        ):
            if tls is None:
                advice = "pass tls=True or ts.Tls(ca=...), or set TENSORSESSION_TLS=1 or TENSORSESSION_TLS_CA"
                return FailedPrecondition(f"{server} uses TLS, and this client does not; {advice}", "TLS_MISMATCH")
            if "CERTIFICATE_VERIFY_FAILED" in failure or "certificate routines" in failure:
                return FailedPrecondition(
                    f"gRPC does not trust the certificate of {server}: {failure.rpartition('OPENSSL_internal:')[2]}; "
                    "name its authority, which needs an RSA, elliptic-curve or Ed25519 key, with ts.Tls(ca=...), "
                    "TENSORSESSION_TLS_CA or SSL_CERT_FILE",
                    "TLS_MISMATCH",
                )
            with contextlib.suppress(ssl.SSLError, ConnectionError):
                secure.sendall(_HTTP2_GREETING)
                if secure.recv(1):
                    return None
    except ssl.SSLCertVerificationError as error:
        return FailedPrecondition(
            f"the certificate of {server} cannot be trusted: {error.verify_message.rstrip('.')}; name its authority "
            "with ts.Tls(ca=...) or TENSORSESSION_TLS_CA, and a name that it has with server_name or "
            "TENSORSESSION_TLS_SERVER_NAME",
            "TLS_MISMATCH",
        )
    except (OSError, ValueError) as error:
        if tls is None or getattr(error, "reason", "") not in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return None
        advice = "leave out tls and the TENSORSESSION_TLS variables, or start the server with --tls-cert"
        return FailedPrecondition(f"this client uses TLS, and {server} does not; {advice}", "TLS_MISMATCH")
    if tls.cert and (unfit := key_fault(tls.cert)):
        return Unauthenticated(f"the client certificate {tls.cert} {unfit}", "CLIENT_CERTIFICATE")
    fault = "does not accept this client's certificate" if tls.cert else "needs a client certificate"
    return Unauthenticated(
        f"{server} {fault}; give one that its --tls-client-ca signed, with ts.Tls(cert=..., key=...) or "
        "TENSORSESSION_TLS_CLIENT_CERT and TENSORSESSION_TLS_CLIENT_KEY",
        "CLIENT_CERTIFICATE",
    )
