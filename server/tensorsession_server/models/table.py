"""The models that a session has loaded."""

from __future__ import annotations

import secrets
from typing import NamedTuple

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.model import Model

_ENTRY_OVERHEAD = 1024


def new_model_handle() -> str:
    return f"model-{secrets.token_hex(16)}"


class Entry(NamedTuple):
    """The signatures of a SavedModel share one copy of it."""

    model: Model
    signature: str


class ModelTable:
    """Each load has a handle of its own, so that one client of a session cannot unload another's by accident."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._models: dict[str, Entry] = {}

    def __contains__(self, handle: str) -> bool:
        return handle in self._models

    def items(self) -> list[tuple[str, Entry]]:
        return list(self._models.items())

    def add(self, handle: str, model: Model, signature: str) -> None:
        self._account.charge(_ENTRY_OVERHEAD)
        self._models[handle] = Entry(model.acquire(), signature)

    def get(self, handle: str) -> Entry:
        if handle not in self._models:
            raise InvalidArgument(
                f"model {quote(handle)} was unloaded, or belongs to another session; load it in this one",
                "UNKNOWN_MODEL",
            )
        return self._models[handle]

    def delete(self, handle: str) -> None:
        self.get(handle).model.release()
        del self._models[handle]
        self._account.refund(_ENTRY_OVERHEAD)

    def clear(self) -> None:
        for handle in list(self._models):
            self.delete(handle)
