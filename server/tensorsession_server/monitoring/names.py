"""Clients' names, made safe to show and easy to tell apart."""

from __future__ import annotations

import hashlib
import re

from tensorsession._protocol.messages import ClientInfo
from tensorsession._protocol.placement import DEFAULT_CONTAINER

_LONGEST_SHOWN = 80
_PLAIN_WORD = re.compile(r"\w[\w@%+=:,./-]*")


def printable(text: str) -> str:
    """A client's text with nothing in it that a terminal would obey, or that would reorder a line."""
    return abridged("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text))


def abridged(text: str) -> str:
    """A long text keeps both ends, and gains a digest, so that two which differ in the middle do not look alike."""
    if len(text) <= _LONGEST_SHOWN:
        return text
    return f"{text[:40]}...{text[-28:]} #{hashlib.sha256(text.encode()).hexdigest()[:6]}"


def shell_word(text: str) -> str:
    """The text as bash and zsh would read it back. So a space at its end, or a character with no shape, is seen."""
    if _PLAIN_WORD.fullmatch(text):
        return text
    if text.isprintable() and "'" not in text:
        return f"'{text}'"
    return "$'" + "".join(map(_escaped, text)) + "'"


def _escaped(letter: str) -> str:
    if not letter.isprintable():
        return "".join(f"\\x{byte:02x}" for byte in letter.encode())
    return f"\\{letter}" if letter in "'\\" else letter


def place_path(container: str, name: str) -> str:
    """The default container is left out, unless the name would then look like a flag."""
    if container in ("", DEFAULT_CONTAINER) and not name.startswith("-"):
        return name
    return f"{container or DEFAULT_CONTAINER}/{name}"


def place_name(container: str, name: str) -> str:
    return shell_word(place_path(container, name)) if name else "(private)"


def spellings(container: str, name: str) -> tuple[str, ...]:
    """What a user may type to mean a place."""
    return place_path(container, name), f"{container}/{name}", place_name(container, name)


def process_name(client: ClientInfo | None) -> str:
    """Such as "train.py on gpu-7, pid 4120"."""
    if client is None:
        return ""
    where = " on ".join(filter(None, map(printable, (client.program, client.host))))
    return ", ".join(filter(None, (where, f"pid {client.pid}" if client.pid else "")))


def client_name(client: ClientInfo | None) -> str:
    return ": ".join(filter(None, (printable(client.name) if client else "", process_name(client))))
