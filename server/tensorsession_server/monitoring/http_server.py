"""The HTTP server. Its threads do the I/O and the drawing, and visit the event loop only to read state."""

from __future__ import annotations

import asyncio
import base64
import concurrent.futures
import contextlib
import logging
import socket
import socketserver
import ssl
import sys
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

from tensorsession._protocol.address import Address
from tensorsession.errors import InvalidArgument, Unauthenticated
from tensorsession_server.dispatch.dispatcher import Dispatcher
from tensorsession_server.listeners.authentication import Authenticator, bearer_token
from tensorsession_server.monitoring import page
from tensorsession_server.monitoring.history import History
from tensorsession_server.monitoring.listing import listing_of
from tensorsession_server.monitoring.metrics import Metrics, exposition
from tensorsession_server.sessions.host import Host

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT_SECONDS = 10
_MAX_CONNECTIONS = 128
_HEADERS = {
    # The page has no script, so none may run, whatever a name in it says.
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class _Reply(NamedTuple):
    status: HTTPStatus
    body: str
    content_type: str = "text/plain; charset=utf-8"


class HttpServer(socketserver.ThreadingTCPServer):
    """Serves until the process ends, so that it can say that the server is draining."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(
        self,
        address: Address,
        host: Host,
        authenticator: Authenticator,
        tls: ssl.SSLContext | None,
        dispatcher: Dispatcher,
    ) -> None:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        self.address_family, *_, target = min(found, key=lambda each: each[0] != socket.AF_INET)
        super().__init__(target, _Request)  # type: ignore[arg-type]
        self.url = f"{'https' if tls else 'http'}://{address._replace(port=self.server_address[1])}/"
        self._on_loopback = address.is_loopback
        self._host = host
        self._authenticator = authenticator
        self._tls = tls
        self._dispatcher = dispatcher
        self._loop = asyncio.get_running_loop()
        self._metrics = Metrics(host, dispatcher, authenticator)
        self._history = History(host)
        self._connections = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        self._stylesheet = files(__package__).joinpath("status.css").read_text("utf-8")
        threading.Thread(target=self.serve_forever, name="metrics", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._connections.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            request.settimeout(_TIMEOUT_SECONDS)
            with self._tls.wrap_socket(request, server_side=True) if self._tls else request as connection:
                super().finish_request(connection, client_address)
        finally:
            self._connections.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # a client that left, or that does not speak TLS
            log.exception("a request to the metrics port failed")

    def answer(self, request: _Request) -> _Reply:
        # A page from elsewhere can point its own name at 127.0.0.1, and would then be allowed to read the reply.
        if self._on_loopback and not _names_loopback(request.headers.get("Host", "localhost")):
            return _Reply(HTTPStatus.MISDIRECTED_REQUEST, "Open this page as localhost or 127.0.0.1.\n")
        path, _, query = request.path.partition("?")
        try:
            if path == "/healthz":
                if self._on_loop(lambda: self._dispatcher.draining):
                    return _Reply(HTTPStatus.SERVICE_UNAVAILABLE, "stopping\n")
                return _Reply(HTTPStatus.OK, "serving\n")
            if path == "/status.css":
                return _Reply(HTTPStatus.OK, self._stylesheet, "text/css; charset=utf-8")
            if path not in ("/", "/metrics"):
                return _Reply(HTTPStatus.NOT_FOUND, "There is /, /metrics and /healthz.\n")
            token, certificate = _token(request.headers.get("Authorization")), _certificate_name(request.connection)
            tenant = self._on_loop(lambda: self._host.tenant(self._authenticator.tenant_of(token, certificate)))
            if path == "/metrics":
                return _Reply(HTTPStatus.OK, *exposition(self._on_loop(lambda: self._metrics.read(tenant))))
            listing, samples = self._on_loop(lambda: (listing_of(tenant, page.MAX_ROWS), self._history.of(tenant)))
            return _Reply(HTTPStatus.OK, page.render(listing, samples, live=query != "paused"), page.CONTENT_TYPE)
        except Unauthenticated:
            advice = "Send a token as a Bearer token, or as the password with any user name; or a client certificate.\n"
            return _Reply(HTTPStatus.UNAUTHORIZED, advice)
        except concurrent.futures.TimeoutError:
            return _Reply(HTTPStatus.SERVICE_UNAVAILABLE, "The server is too busy to answer.\n")

    def _on_loop(self, read: Callable[[], T]) -> T:
        async def on_loop() -> T:
            return read()

        return asyncio.run_coroutine_threadsafe(on_loop(), self._loop).result(_TIMEOUT_SECONDS)


class _Request(BaseHTTPRequestHandler):
    server: HttpServer

    def do_GET(self) -> None:
        reply = self.server.answer(self)
        body = reply.body.encode()
        self.send_response(reply.status)
        for name, value in (*_HEADERS.items(), ("Content-Type", reply.content_type), ("Content-Length", len(body))):
            self.send_header(name, str(value))
        if reply.status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="tensorsession"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "tensorsession"

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing: someone may have put a token in the address."""


def _names_loopback(host_header: str) -> bool:
    try:
        return Address.parse(host_header).is_loopback
    except InvalidArgument:
        return False


def _token(authorization: str | None) -> str | None:
    if authorization is None:
        return None
    scheme, _, value = authorization.strip().partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2].strip()
    return bearer_token(authorization)


def _certificate_name(connection: socket.socket) -> str | None:
    """The same name that gRPC finds."""
    certificate: Any = (connection.getpeercert() if isinstance(connection, ssl.SSLSocket) else None) or {}
    names = [value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"]
    kinds = "DNS", "URI", "email", "IP Address"
    names += [value for kind, value in certificate.get("subjectAltName", ()) if kind in kinds]
    return names[0] if names else None
