"""The tensors that a session holds by handle."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.protobuf import DEVICE
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import compact


@dataclass(frozen=True)
class HandleResource:
    """What `GetSessionHandleV2` boxes."""

    handle: str


def new_handle(label: str = "tensor") -> str:
    # TensorFlow's client reads the last part as a device, and keys its reader nodes by the first.
    return f"{label};{secrets.token_hex(16)};{DEVICE}"


class HandleTable:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._tensors: dict[str, tuple[Array, float]] = {}

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, handle: str) -> bool:
        return handle in self._tensors

    def __iter__(self) -> Iterator[tuple[str, Array, float]]:
        """Each handle, its tensor, and when it was made."""
        return iter([(handle, tensor, created) for handle, (tensor, created) in self._tensors.items()])

    def add_all(self, tensors: dict[str, Array], created: float | None = None) -> None:
        """Stores each tensor under its new handle, or none of them."""
        tensors = {handle: compact(tensor) for handle, tensor in tensors.items()}
        self._account.hold_all(tensors.values())
        now = created or time.time()
        for handle, tensor in tensors.items():
            self._tensors[handle] = tensor, now

    def get(self, handle: str) -> Array:
        entry = self._tensors.get(handle)
        if entry is None:
            # Not NOT_FOUND: this is TensorFlow's status, and it leaves NOT_FOUND to mean that the session has ended.
            raise InvalidArgument(
                f"handle {quote(handle)} names no tensor: it was deleted, or belongs to another session",
                "UNKNOWN_HANDLE",
            )
        return entry[0]

    def move(self, handle: str, tensor: Array, copy: Array) -> None:
        """Has the handle name an equal copy of its tensor, if it still names that."""
        held, created = self._tensors.get(handle, (None, 0.0))
        if held is tensor:
            self._account.hold(copy)
            self._account.release(tensor)
            self._tensors[handle] = copy, created

    def delete(self, handle: str) -> None:
        self._account.release(self.get(handle))
        del self._tensors[handle]

    def clear(self) -> None:
        self._account.release_all(tensor for tensor, _ in self._tensors.values())
        self._tensors.clear()
