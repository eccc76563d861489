"""The older ops name a resource by two strings, its container and its name, where the newer pass a resource tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.stateful.resources import handle_to, resolve
from tensorsession_server.resources.containers import DEFAULT_CONTAINER
from tensorsession_server.resources.resource_name import ResourceName

R = TypeVar("R")
MakeHandle: TypeAlias = Callable[[ResourceName], Array]

_PRIVATE = "_session"  # no container's name may start so


def reference_to(name: ResourceName) -> Array:
    container = _PRIVATE if name.container is None else name.container or DEFAULT_CONTAINER
    return np.array([container.encode(), name.name.encode()], STRING)


def both_forms(op: str) -> tuple[str, str]:
    return op, f"{op}V2"


def handle_makers(op: str) -> list[tuple[str, MakeHandle]]:
    """Each form of an op that opens a resource, and how it makes its handle."""
    return list(zip(both_forms(op), (reference_to, handle_to), strict=True))


def resolve_either(context: Context, handle: Array, kind: type[R]) -> R:
    """`resolve`, for a handle of either form."""
    if handle.dtype == STRING:
        if handle.size != 2:
            raise InvalidArgument(f"a string handle has 2 elements, but this has shape {handle.shape}")
        container, name = (text.decode(errors="replace") for text in handle.flat)
        handle = handle_to(ResourceName(kind, None if container == _PRIVATE else container, name))
    return resolve(context, handle, kind)
