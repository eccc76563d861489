"""Tokens, certificates and plain requests, for tests of who may do what."""

import ssl
import urllib.error
import urllib.request
from typing import NamedTuple

import grpc
import trustme
from google.protobuf.message_factory import GetMessageClass

import tensorsession as ts
from support.raw import CALLS
from tensorsession._protocol.methods import SERVICE

TOKENS = {"ada": "token-of-ada-0123456789", "bob": "token-of-bob-0123456789"}


def write_token_file(folder):
    path = folder / "tokens"
    path.write_text("".join(f"{tenant} {token}\n" for tenant, token in TOKENS.items()))
    return path


class Authority:
    def __init__(self, folder):
        self._folder, self._signer = folder, trustme.CA()
        self.path = folder / "ca.pem"
        self._signer.cert_pem.write_to_path(self.path)

    def issue(self, name, common_name=None):
        """The paths of a certificate and of its key."""
        issued = self._signer.issue_cert(name, common_name=common_name)
        cert, key = self._folder / f"{name}.pem", self._folder / f"{name}.key"
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return cert, key

    def server_flags(self, name="127.0.0.1"):
        cert, key = self.issue(name)
        return "--tls-cert", cert, "--tls-key", key

    def client(self, name, common_name=None):
        cert, key = self.issue(name, common_name)
        return ts.Tls(ca=self.path, cert=cert, key=key)


def channel_to(server):
    return grpc.insecure_channel(server.target, [("grpc.enable_http_proxy", 0)])


def bearer(token):
    return [("authorization", f"Bearer {token}")] if token else []


def unary(server, request, token=None):
    """One call, as a client in another language would make it."""
    method = CALLS[type(request).__name__.removesuffix("Request")]
    with channel_to(server) as channel:
        call = channel.unary_unary(f"/{SERVICE}/{method.name}", None, GetMessageClass(method.output_type).FromString)
        return call(request.SerializeToString(), metadata=bearer(token), timeout=60)


class Page(NamedTuple):
    status: int
    text: str
    headers: dict


def fetch(server, path="", headers=(), tls=None):
    """A page of the metrics port."""
    context = ssl.create_default_context(cafile=tls.ca) if tls else None
    if tls and tls.cert:
        context.load_cert_chain(tls.cert, tls.key)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    try:
        reply = opener.open(urllib.request.Request(server.announcement["status_page"] + path, headers=dict(headers)))
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return Page(reply.status, reply.read().decode(), dict(reply.headers))
