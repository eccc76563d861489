"""Settings from the environment."""

from __future__ import annotations

import os

from tensorsession.errors import InvalidArgument


def switch(name: str) -> bool | None:
    """Read as the server reads its own switches. None if it is unset or empty."""
    if not (text := os.environ.get(name, "").strip()):
        return None
    import click  # only now, for a quick start

    try:
        return bool(click.BOOL.convert(text, None, None))
    except click.BadParameter:
        raise InvalidArgument(f"{name} must be 1 or 0") from None
