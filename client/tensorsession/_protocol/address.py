"""HOST:PORT, as people type it."""

from __future__ import annotations

import ipaddress
import re
from typing import NamedTuple

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument

DEFAULT_PORT = 8470
EVERY_INTERFACE = "0.0.0.0", "::"
_ADDRESS = re.compile(r"(?:(?:grpc|tcp)://)?(\[[0-9a-f:.]+(?:%\w+)?\]|[\w.\-]*)(?::(\d{1,5}))?/?", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT, default_host: str = "127.0.0.1") -> Address:
        """A bare port, or ":port", is on the default host. A bare host has the default port."""
        tidy = text.strip().lower() if isinstance(text, str) else ""
        match = _ADDRESS.fullmatch(f":{tidy}" if tidy.isdigit() else tidy)
        if not match or not any(match.groups()) or int(match[2] or 0) > 65535:
            raise InvalidArgument(
                f"{quote(str(text))} is not an address; write it like localhost:{DEFAULT_PORT} or [::1]:{DEFAULT_PORT}"
            )
        return cls(match[1].strip("[]") or default_host, default_port if match[2] is None else int(match[2]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
