"""The client's side of TLS, and the cause when the two sides do not agree."""

from __future__ import annotations

import contextlib
import socket
import ssl

import grpc

from tensorsession._address import Address
from tensorsession._credentials import Tls, load_authorities, load_identity
from tensorsession.errors import Error, FailedPrecondition, Unauthenticated

_PROBE_SECONDS = 1.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"


def _context(tls: Tls) -> tuple[ssl.SSLContext, grpc.ChannelCredentials]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    authorities = None if tls.ca is None else load_authorities(context, tls.ca)
    key, cert = load_identity(context, tls.cert, tls.key) if tls.cert and tls.key else (None, None)
    return context, grpc.ssl_channel_credentials(authorities, key, cert)


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    return _context(tls)[1]


def find_mismatch(address: Address, tls: Tls | None) -> Error | None:
    """Why a connection failed, if TLS is why. gRPC reports most such failures as a closed socket."""
    context, _ = _context(tls or Tls())
    if tls is None:  # the probe sends no secret, and only asks whether there is a handshake
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif tls.ca is None:
        context.load_default_certs()
    server = f"the server at {address}"
    try:
        with (
            socket.create_connection(address, _PROBE_SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=(tls and tls.server_name) or address.host) as secure,
        ):
            if tls is None:
                advice = "pass tls=True or ts.Tls(ca=...), or set TENSORSESSION_TLS=1 or TENSORSESSION_TLS_CA"
                return FailedPrecondition(f"{server} uses TLS, and this client does not; {advice}", "TLS_MISMATCH")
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
    fault = "does not accept this client's certificate" if tls.cert else "needs a client certificate"
    return Unauthenticated(
        f"{server} {fault}; give one that its --tls-client-ca signed, with ts.Tls(cert=..., key=...) or "
        "TENSORSESSION_TLS_CLIENT_CERT and TENSORSESSION_TLS_CLIENT_KEY",
        "CLIENT_CERTIFICATE",
    )
