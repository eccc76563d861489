"""What the library needs of a model, whatever its format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from tensorsession._protocol.dtypes import Array
from tensorsession_server.models.signature import Signature

# The reason of a call that ended the process which ran it.
CRASHED = "MODEL_CRASHED"


class LoadedModel(Protocol):
    """It charges the tenant for itself and for its calls."""

    # How often it has been loaded again after a crash.
    restarts: int

    @property
    def nbytes(self) -> int:
        """What it keeps between calls."""

    def is_outdated(self) -> bool:
        """Whether a file has changed that it was loaded from, and that its source's key does not cover."""

    async def signature(self, name: str) -> Signature:
        """Raises if the model has no such signature, or if the server cannot run it."""

    async def call(self, signature: str, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        """The arguments have been checked against the signature. If cancelled, it ends once its memory is free."""

    def close(self) -> None:
        """Refunds it. No call is in progress."""
