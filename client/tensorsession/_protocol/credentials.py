"""Tokens and TLS settings: from arguments, files and the environment. No message here quotes a secret."""

from __future__ import annotations

import codecs
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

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
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True, kw_only=True)
class Tls:
    """How `ts.connect` checks a server, and proves itself to one. The first three are paths of PEM files.

    ca: the authorities to trust. By default, the public ones.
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
    switch = os.environ.get("TENSORSESSION_TLS", "").strip().lower()
    if switch and switch not in _SWITCH:
        raise InvalidArgument("TENSORSESSION_TLS must be 1 or 0; a CA's file goes in TENSORSESSION_TLS_CA")
    settings = {
        name: given.get(name) or os.environ.get(f"TENSORSESSION_TLS_{suffix}") or None
        for name, suffix in _TLS_VARIABLES.items()
    }
    wanted = required or any(given.values()) or _SWITCH.get(switch, any(settings.values()))
    return Tls(**settings) if wanted else None


def read_token_file(path: FilePath) -> dict[str, str]:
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
    if not tenants:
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
        raise InvalidArgument(f"the CA file {path} holds no certificate in PEM form") from None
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


def _read_pem(path: FilePath, what: str) -> bytes:
    return _read_text(path, what).encode("ascii", errors="ignore")


def _read_text(path: FilePath, what: str) -> str:
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise InvalidArgument(f"cannot read the {what} {path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes
    return data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
