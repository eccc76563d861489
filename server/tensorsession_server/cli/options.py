"""The types of flag values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


class _Parsed(click.ParamType):  # type: ignore[type-arg]  # not generic in older clicks
    def __init__(self, name: str) -> None:
        self.name = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from tensorsession._protocol.address import Address
        from tensorsession._protocol.text import parse_bytes, parse_seconds
        from tensorsession.errors import Error

        parse: Any = {"size": parse_bytes, "time": parse_seconds, "host:port": Address.parse}.get(self.name)
        parse = parse or (lambda text: Address.parse(text, default_host=""))
        try:
            return parse(value) if isinstance(value, str) else value
        except Error as error:
            self.fail(error.message, param, ctx)


SIZE = _Parsed("size")
TIME = _Parsed("time")
ADDRESS = _Parsed("host:port")
PORT = _Parsed("[host:]port")
FILE = click.Path(dir_okay=False, readable=False)  # whoever opens it says why it cannot


def environment_name(flag: str) -> str:
    return "TENSORSESSION_" + flag.removeprefix("--").replace("-", "_").upper()


def setting(flag: str, **options: Any) -> Callable[[F], F]:
    """A flag that an environment variable can stand for."""
    return click.option(flag, envvar=environment_name(flag), **options)
