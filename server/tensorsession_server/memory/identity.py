"""Tokens that name a buffer's contents, so that storage writes them once, and shares them again when it reads."""

from __future__ import annotations

import secrets
import weakref

from tensorsession._protocol.dtypes import Array

# Lower numbers are free for a file's other records.
LEAST_TOKEN = 2**62

_tokens: dict[int, tuple[int, weakref.ref[Array]]] = {}


def new_token() -> int:
    return LEAST_TOKEN + secrets.randbits(62)


def token_of(buffer: Array) -> int:
    known = _tokens.get(id(buffer))
    return known[0] if known else adopt(buffer, new_token())


def adopt(buffer: Array, token: int) -> int:
    key = id(buffer)
    _tokens[key] = token, weakref.ref(buffer, lambda _: _tokens.pop(key, None))
    return token


def will_change(buffer: Array) -> None:
    _tokens.pop(id(buffer), None)
