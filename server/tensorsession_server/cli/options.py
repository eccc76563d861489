"""The types of flag values."""

from __future__ import annotations

from typing import Any

import click


class _Parsed(click.ParamType):
    def __init__(self, name: str) -> None:
        self.name = name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from tensorsession._address import Address
        from tensorsession._text import parse_bytes, parse_seconds
        from tensorsession.errors import Error

        parse = {"size": parse_bytes, "time": parse_seconds, "host:port": Address.parse}[self.name]
        try:
            return parse(value) if isinstance(value, str) else value
        except Error as error:
            self.fail(error.message, param, ctx)


SIZE = _Parsed("size")
TIME = _Parsed("time")
ADDRESS = _Parsed("host:port")


def environment_name(flag: str) -> str:
    return "TENSORSESSION_" + flag.removeprefix("--").replace("-", "_").upper()


def setting(flag: str, **options: Any) -> Any:
    """A flag that an environment variable can stand for."""
    return click.option(flag, envvar=environment_name(flag), **options)
