"""A model that ONNX Runtime runs."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from tensorsession._protocol.dtypes import Array
from tensorsession.errors import ResourceExhausted
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models import loading
from tensorsession_server.models.settings import ModelSettings, require_extra
from tensorsession_server.models.signature import DEFAULT_SIGNATURE, Signature, unknown_signature

if TYPE_CHECKING:
    from tensorsession_server.models.runtime import Runtime

# Apart from the kernels' pool, so that a model which never ends holds up no other op.
_callers = ThreadPoolExecutor(max(4, os.cpu_count() or 1), "model")


class OnnxModel:
    """A `LoadedModel`."""

    def __init__(
        self, runtime: Runtime, signature: Signature, nbytes: int, account: Account, working_bytes: int
    ) -> None:
        self.nbytes = nbytes
        self._runtime = runtime
        self._signature = signature
        self._account = account
        self._working_bytes = working_bytes
        self._calls = 0

    @staticmethod
    async def load(source: Array | Path, settings: ModelSettings, account: Account, working_bytes: int) -> OnnxModel:
        require_extra()
        return OnnxModel(*await loading.load(source, settings, account, working_bytes), account, working_bytes)

    async def signature(self, name: str) -> Signature:
        if name != DEFAULT_SIGNATURE:
            raise unknown_signature(name, [DEFAULT_SIGNATURE])
        return self._signature

    async def call(self, signature: str, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        run = self._runtime.new_run()
        self._begin_call()
        try:
            work = _callers.submit(self._runtime.call, feeds, outputs, run, self._working_bytes)

            def stop() -> None:
                run.terminate = True
                work.cancel()

            results: list[Array] = await loading.to_its_end(asyncio.wrap_future(work), stop)
            return results
        finally:
            self._calls -= 1
            self._account.refund(0 if self._calls else self._working_bytes)

    def _begin_call(self) -> None:
        """Calls in progress share the model's arena, so together they are charged for all that it may grow to."""
        try:
            self._account.charge(0 if self._calls else self._working_bytes)
        except ResourceExhausted as error:
            message = f"a running model sets aside --max-model-memory, which could be lowered: {error.message}"
            raise ResourceExhausted(message, error.reason) from None
        self._calls += 1

    def close(self) -> None:
        self._account.refund(self.nbytes)
