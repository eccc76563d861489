"""Tokens and TLS settings: from arguments, files and the environment. No message here quotes a secret."""

from __future__ import annotations

import os
import re
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from tensorsession._protocol.environment import switch
from tensorsession.errors import InvalidArgument

if TYPE_CHECKING:
    import ssl

FilePath: TypeAlias = "str | os.PathLike[str]"

DEFAULT_TENANT = "default"
TENANT_NAME = re.compile(r"[A-Za-z0-9][\w.@-]{0,63}", re.ASCII)
TENANT_NAME_RULE = "1 to 64 letters, digits and . _ @ -, from a letter or digit"
_TOKEN = re.compile(r"[!-~]{1,4096}")
_MIN_TOKEN_LENGTH = 16
_MAX_FILE_BYTES = 16 * 1024**2
_TLS_VARIABLES = {"ca": "CA", "cert": "CLIENT_CERT", "key": "CLIENT_KEY", "server_name": "SERVER_NAME"}


@dataclass(frozen=True, kw_only=True)
class Tls:
    """How `ts.connect` checks a server, and proves itself to one. The first three are paths of PEM files.

    ca: the authorities to trust. By default, those in the file that SSL_CERT_FILE names, or else the public ones.
    cert, key: this client's certificate and private key, for mutual TLS.
    server_name: the name that the server's certificate must have, if that is not the host in the address.
    """

    ca: FilePath | None = None
    cert: FilePath | None = None
    key: FilePath | None = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        for name in ("ca", "cert", "key"):
            path = getattr(self, name)
            if path is not None and (not isinstance(path, str | os.PathLike) or "-----BEGIN" in str(path)):
                raise InvalidArgument(f"the TLS {name} must be the path of a PEM file, and not its contents")
        if (self.cert is None) != (self.key is None):
            raise InvalidArgument("a TLS client certificate and its key go together; give both, or neither")


@dataclass(frozen=True)
class Credentials:
    token: str = field(default="", repr=False)
    tls: Tls | None = None

    @classmethod
    def resolve(cls, token: str | None, tls: bool | Tls | None) -> Credentials:
        """What an argument leaves as None comes from the environment."""
        if token is None:
            token = os.environ.get("TENSORSESSION_TOKEN")
            if not token and (path := os.environ.get("TENSORSESSION_TOKEN_FILE")):
                token = first_token(path)
        if token is not None and not (isinstance(token, str) and _TOKEN.fullmatch(token.strip() or "-")):
            raise InvalidArgument("a token is a str of printable ASCII with no spaces; pass it without 'Bearer'")
        if not isinstance(tls, bool | Tls | None):
            raise InvalidArgument(f"tls must be True, False or a ts.Tls, not a {type(tls).__name__}")
        if tls is None or tls is True:
            tls = tls_from_environment(required=bool(tls))
        return cls((token or "").strip(), tls or None)


def tls_from_environment(*, required: bool = False, **given: str | None) -> Tls | None:
    """`given` has settings that go before the environment's."""
    try:
        stated = switch("TENSORSESSION_TLS")
    except InvalidArgument as error:
        raise InvalidArgument(f"{error.message}; a CA's file goes in TENSORSESSION_TLS_CA") from None
    settings = {
        name: given.get(name) or os.environ.get(f"TENSORSESSION_TLS_{suffix}") or None
        for name, suffix in _TLS_VARIABLES.items()
    }
    wanted = required or any(given.values()) or (any(settings.values()) if stated is None else stated)
    return Tls(**settings) if wanted else None


def read_token_file(path: FilePath, *, may_be_empty: bool = False) -> dict[str, str]:
    """The tenant of each token. A line is "TENANT TOKEN", a lone token for the default tenant, or a # comment."""
    tenants: dict[str, str] = {}
    lines = [re.split(r"(?:^|\s)#", line)[0].split() for line in _read_text(path, "token file").splitlines()]
    has_names = any(len(words) > 1 for words in lines)
    for number, words in enumerate(lines, start=1):
        if not words:
            continue
        tenant, token = (words[0] if len(words) > 1 else DEFAULT_TENANT), words[-1]
        if len(words) > 2:
            fault = 'write "TENANT TOKEN", or a token alone'
        elif has_names and len(words) == 1 and len(token) < 2 * _MIN_TOKEN_LENGTH:  # or a name would be a token
            fault = 'it looks like a tenant with no token; write "TENANT TOKEN", with "default" for a lone token'
        elif len(token) < _MIN_TOKEN_LENGTH or not _TOKEN.fullmatch(token):
            fault = f"the token, which comes last, needs {_MIN_TOKEN_LENGTH} or more printable ASCII characters"
        elif not TENANT_NAME.fullmatch(tenant):
            fault = f"the tenant, which comes first, is {TENANT_NAME_RULE}"
        elif tenants.setdefault(token, tenant) != tenant:
            fault = "an earlier line gives this token to another tenant"
        else:
            continue
        raise InvalidArgument(f"line {number} of the token file {path}: {fault}")
    if not (tenants or may_be_empty):
        raise InvalidArgument(f'the token file {path} has no token; write a line "TENANT TOKEN" in it')
    return tenants


def first_token(path: FilePath) -> str:
    return next(iter(read_token_file(path)))


def load_authorities(context: ssl.SSLContext, path: FilePath) -> bytes:
    """Has `context` trust the file's certificates, and returns them. Unlike gRPC, `ssl` says if they are bad."""
    pem = _read_pem(path, "CA file")
    try:
        context.load_verify_locations(cadata=pem.decode())
    except (OSError, ValueError):
        raise InvalidArgument(f"the CA file {path} holds no certificate in PEM form, as ASCII or UTF-8 text") from None
    return pem


def load_identity(context: ssl.SSLContext, cert: FilePath, key: FilePath) -> tuple[bytes, bytes]:
    """Has `context` present the certificate. Returns the key, then the certificate."""
    pair = _read_pem(key, "TLS key"), _read_pem(cert, "TLS certificate")
    if b"ENCRYPTED" in pair[0]:
        raise InvalidArgument(f"the TLS key {key} has a passphrase; write it without one, with `openssl pkey`")
    try:
        context.load_cert_chain(os.path.expanduser(cert), os.path.expanduser(key), password="")
    except OSError:
        raise InvalidArgument(f"{cert} and {key} are not a certificate and its private key, in PEM form") from None
    return pair


def key_fault(cert: FilePath) -> str | None:
    """What keeps gRPC from using a PEM certificate's key, if anything does. Python's `ssl` accepts more kinds."""
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import PublicKeyAlgorithmOID as Algorithm

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of oddities that TLS does not mind
            leaf = x509.load_pem_x509_certificate(_read_pem(cert, "TLS certificate"))
        key = leaf.public_key()
    except Exception:  # the handshake will be the judge
        return None
    if isinstance(key, ec.EllipticCurvePublicKey):
        kind = {"secp256r1": "", "secp384r1": "", "secp521r1": "P-521"}.get(key.curve.name, key.curve.name)
    else:
        others = {
            Algorithm.ED25519: "Ed25519",
            Algorithm.ED448: "Ed448",
            Algorithm.RSASSA_PSS: "RSA-PSS",
            Algorithm.DSA: "DSA",
        }
        kind = others.get(leaf.public_key_algorithm_oid, "")
    return (
        f"has a key of type {kind}, which gRPC cannot use; make one with an RSA, P-256 or P-384 key" if kind else None
    )


def _read_pem(path: FilePath, what: str) -> bytes:
    return _read_text(path, what, "ascii", "ignore").encode()  # a bundle's comments may be in any encoding


def _read_text(path: FilePath, what: str, encoding: str = "utf-8-sig", errors: str = "strict") -> str:
    try:
        with open(os.path.expanduser(path), encoding=encoding, errors=errors) as file:
            return file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise InvalidArgument(f"cannot read the {what} {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgument(f"the {what} {path} is not UTF-8 text; save it as UTF-8, and not as UTF-16") from None
