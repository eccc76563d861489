"""The metrics port. It has a thread and an event loop of its own, so it can tell when the server's loop is stuck."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import ssl
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import BasicAuth, web
from aiohttp.http import HttpProcessingError

from tensorsession._protocol.address import Address
from tensorsession.errors import Error, InvalidArgument, Unauthenticated
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import Dispatcher
from tensorsession_server.listeners.authentication import Authenticator, bearer_token
from tensorsession_server.monitoring import page
from tensorsession_server.monitoring.history import History
from tensorsession_server.monitoring.listing import MAX_LIMIT
from tensorsession_server.monitoring.metrics import Metrics, exposition
from tensorsession_server.monitoring.page.views import ADDRESS_KEYS, ROWS, View
from tensorsession_server.monitoring.users import Users
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.replies import Reply
from tensorsession_server.sessions.tenant import Tenant

log = logging.getLogger(__name__)
# The error of a malformed request quotes it, and it may hold a token.
log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | OSError)))

T = TypeVar("T")

_TIMEOUT_SECONDS = 10
_MAX_CONNECTIONS = 128
_LONGEST_ADDRESS = 16 * 1024  # room for the longest name, percent-encoded
_HEADERS = {
    # Only the page's own script may run, whatever a name in it says.
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Server": "tensorsession",
}
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="tensorsession"'}
_HOW_TO_SIGN_IN = "Send a token as a Bearer token, or as the password with any user name; or a client certificate."
_TOO_BUSY = f"The server is running, but has been stuck or too busy to answer for {_TIMEOUT_SECONDS} seconds."


class HttpServer:
    """Serves until the process ends, so that it can say that the server is draining."""

    def __init__(self, host: Host, dispatcher: Dispatcher, authenticator: Authenticator) -> None:
        self._host = host
        self._dispatcher = dispatcher
        self._authenticator = authenticator
        self._loop = asyncio.get_running_loop()
        self._started = time.monotonic()
        self._on_loopback = True
        self._users = Users()
        self._metrics = Metrics(host, authenticator, self._users)
        self._history = History(host, self._users)
        self._recording = asyncio.create_task(self._history.record())
        dispatcher.observe = self._observe

    def start(self, bound: socket.socket, address: Address, tls: ssl.SSLContext | None) -> str:
        """Returns its URL."""
        self._on_loopback = address.is_loopback
        own_loop = asyncio.new_event_loop()
        threading.Thread(target=own_loop.run_forever, name="metrics", daemon=True).start()
        self._listener = asyncio.run_coroutine_threadsafe(self._listen(bound, tls), own_loop).result()
        return f"{'https' if tls else 'http'}://{address._replace(port=bound.getsockname()[1])}/"

    def _observe(self, call: Call, outcome: Reply | Error, started: float) -> None:
        self._metrics.count(call, outcome, started)
        self._users.note(call, outcome, started)

    async def _listen(self, bound: socket.socket, tls: ssl.SSLContext | None) -> asyncio.Server:
        app = web.Application(middlewares=[self._guard])
        app.on_response_prepare.append(_add_headers)
        app.router.add_get("/", self._overview, name="overview")
        app.router.add_get("/map", self._detail, name="detail")
        app.router.add_get("/sign-in", self._sign_in, name="signing")
        app.router.add_get("/metrics", self._scrape)
        app.router.add_get("/healthz", self._health)
        app.router.add_static("/static", Path(page.__file__).with_name("static"))
        runner = web.AppRunner(
            app,
            logger=log,
            access_log=None,  # someone may have put a token in the address
            keepalive_timeout=_TIMEOUT_SECONDS,
            max_line_size=_LONGEST_ADDRESS,
            handler_cancellation=True,
        )
        await runner.setup()

        def accept() -> asyncio.Protocol:
            assert runner.server is not None
            for oldest in runner.server.connections[:-_MAX_CONNECTIONS]:  # so that silent callers keep nobody out
                oldest.force_close()
            return runner.server()

        loop, handshake = asyncio.get_running_loop(), _TIMEOUT_SECONDS if tls else None
        return await loop.create_server(accept, sock=bound, ssl=tls, ssl_handshake_timeout=handshake)

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        # A page from elsewhere can point its own name at 127.0.0.1, and would then be allowed to read the reply.
        if self._on_loopback and not _names_loopback(request.headers.get("Host", "localhost")):
            return web.Response(status=421, text="Open this page as localhost or 127.0.0.1.\n")
        try:
            return await handler(request)
        except web.HTTPNotFound:
            return web.Response(status=404, text="There is /, /metrics and /healthz.\n")
        except Unauthenticated:
            return _refusal(request, 401, _HOW_TO_SIGN_IN, _CHALLENGE)
        except asyncio.TimeoutError:
            return _refusal(request, 503, _TOO_BUSY)

    async def _health(self, request: web.Request) -> web.Response:
        if await self._on_loop(lambda: self._dispatcher.draining):
            return web.Response(status=503, text="stopping\n")
        return web.Response(text="serving\n")

    async def _scrape(self, request: web.Request) -> web.Response:
        families = await self._as_tenant(
            request, lambda tenant: self._metrics.read(tenant, draining=self._dispatcher.draining)
        )
        text, content_type = exposition(families)
        return web.Response(body=text.encode(), headers={"Content-Type": content_type})

    async def _overview(self, request: web.Request) -> web.Response:
        text = request.query.get("filter", "")
        return await self._page(request, "overview.html", lambda view: view.overview(text))

    async def _detail(self, request: web.Request) -> web.Response:
        address = {key: request.query[key] for key in ADDRESS_KEYS if request.query.get(key)}
        return await self._page(request, "detail.html", lambda view: view.detail(address))

    async def _sign_in(self, request: web.Request) -> web.Response:
        """A browser asks for a password only when it is refused, so this refuses the tenant that the user is now."""
        if await self._as_tenant(request, lambda tenant: tenant.name) == request.query.get("from"):
            return _refusal(request, 401, "Give another tenant's token as the password.", _CHALLENGE)
        raise web.HTTPSeeOther("./")

    async def _page(self, request: web.Request, template: str, read: Callable[[View], dict[str, Any]]) -> web.Response:
        most_rows = MAX_LIMIT if "all" in request.query else ROWS

        def values(tenant: Tenant) -> dict[str, Any]:
            return read(View(tenant, self._history, self._users, most_rows)) | {
                "tenant": tenant.name,
                "draining": self._dispatcher.draining,
                "uptime": time.monotonic() - self._started,
                "can_switch": self._authenticator.has_tokens and self._authenticator.several_tenants,
            }

        text = page.render(template, query=dict(request.query), **await self._as_tenant(request, values))
        return web.Response(text=text, content_type="text/html")

    async def _as_tenant(self, request: web.Request, read: Callable[[Tenant], T]) -> T:
        token, name = _token(request.headers.get("Authorization")), _certificate_name(request)
        return await self._on_loop(lambda: read(self._host.tenant(self._authenticator.identify(token, name).tenant)))

    async def _on_loop(self, read: Callable[[], T]) -> T:
        async def on_loop() -> T:
            return read()

        reading = asyncio.run_coroutine_threadsafe(on_loop(), self._loop)
        return await asyncio.wait_for(asyncio.wrap_future(reading), _TIMEOUT_SECONDS)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


def _refusal(request: web.Request, status: int, cause: str, headers: dict[str, str] | None = None) -> web.Response:
    """A browser gets a page, which keeps trying."""
    if request.match_info.route.name is None:
        return web.Response(status=status, text=f"{cause}\n", headers=headers)
    text = page.render("refusal.html", cause=cause, status=status, query=dict(request.query))
    return web.Response(status=status, text=text, content_type="text/html", headers=headers)


def _names_loopback(host_header: str) -> bool:
    try:
        return Address.parse(host_header).is_loopback
    except InvalidArgument:
        return False


def _token(authorization: str | None) -> str | None:
    """An empty password is no token, which is how a browser goes back to the anonymous tenant."""
    if authorization is None:
        return None
    with contextlib.suppress(ValueError):
        return BasicAuth.decode(authorization).password.strip() or None
    return bearer_token(authorization)


def _certificate_name(request: web.Request) -> str | None:
    """The same name that gRPC finds."""
    certificate = request.get_extra_info("peercert") or {}
    names = [value for part in certificate.get("subject", ()) for key, value in part if key == "commonName"]
    kinds = "DNS", "URI", "email", "IP Address"
    names += [value for kind, value in certificate.get("subjectAltName", ()) if kind in kinds]
    return names[0] if names else None
