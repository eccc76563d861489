"""A model that ONNX Runtime runs, in a worker process that is started again if it ends."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorsession._protocol.dtypes import STRING, Array
from tensorsession.errors import Aborted, ResourceExhausted
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.blocks import BlockPool
from tensorsession_server.models.loaded import CRASHED
from tensorsession_server.models.messages import readable
from tensorsession_server.models.onnx_call import OnnxCall, size_of
from tensorsession_server.models.onnx_source import OnnxSource
from tensorsession_server.models.output_shapes import Guess, OutputShapes
from tensorsession_server.models.settings import ModelSettings, require_extra
from tensorsession_server.models.signature import DEFAULT_SIGNATURE, Signature, read_signature, unknown_signature
from tensorsession_server.models.worker import wire
from tensorsession_server.models.worker_process import Worker, WorkerEnded

# Of a call whose workers end for others' faults.
_MOST_ATTEMPTS = 5


class OnnxModel:
    """A `LoadedModel`."""

    _worker: Worker
    _signature: Signature

    def __init__(
        self, source: OnnxSource, settings: ModelSettings, account: Account, pool: BlockPool, working_bytes: int
    ) -> None:
        self.restarts = 0
        self._source = source
        self._account = account
        self._pool = pool
        self._working_bytes = working_bytes
        self._worker_bytes = 0
        self._calls = 0
        self._restarting: asyncio.Task[None] | None = None
        self._channels = asyncio.Semaphore(settings.calls_at_once)
        self._one_suspect_at_a_time = asyncio.Lock()
        self._shapes: OutputShapes | None = None  # until an output is large

    @staticmethod
    async def load(
        source: Array | Path, settings: ModelSettings, account: Account, pool: BlockPool, working_bytes: int
    ) -> OnnxModel:
        require_extra()
        model = OnnxModel(OnnxSource(source, settings, account, working_bytes), settings, account, pool, working_bytes)
        with contextlib.ExitStack() as undo:
            undo.callback(model._source.close)
            model._worker, loaded = await model._source.start(0, model._replace)
            undo.callback(model._worker.close)
            model._signature = read_signature(loaded.inputs, loaded.outputs)
            account.charge(loaded.nbytes)
            model._worker_bytes = loaded.nbytes
            undo.pop_all()
        return model

    @property
    def nbytes(self) -> int:
        return self._worker_bytes + self._source.nbytes

    def is_outdated(self) -> bool:
        return self._source.is_outdated()

    async def signature(self, name: str) -> Signature:
        if name != DEFAULT_SIGNATURE:
            raise unknown_signature(name, [DEFAULT_SIGNATURE])
        return self._signature

    async def call(self, signature: str, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        """A call has no effect but its outputs, so it is run again if another may have ended the worker."""
        suspected = False
        for _ in range(_MOST_ATTEMPTS):
            try:
                if not suspected:
                    return await self._attempt(feeds, outputs)
                async with self._one_suspect_at_a_time:
                    return await self._attempt(feeds, outputs)
            except WorkerEnded as end:
                cause = end.cause
                if not end.blameless and (end.alone or suspected):
                    break
                suspected = suspected or not end.blameless
            except OSError as error:  # such as a lack of descriptors or of processes
                raise ResourceExhausted(f"the server could not run the model: {error.strerror}; try again") from None
        raise Aborted(
            f"the model's worker process failed during this call: {readable(f'it {cause}')}. The model is being loaded "
            "again and nothing else is lost, but the same inputs may do the same",
            CRASHED,
        )

    def close(self) -> None:
        if self._restarting is not None:
            self._restarting.cancel()
        self._worker.close()
        self._source.close()
        self._pool.drop_spares()
        self._account.refund(self._worker_bytes)

    async def _attempt(self, feeds: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        async with self._channels:
            if not self._worker.alive:
                await asyncio.shield(self._restart())
            self._begin_call()
            call = OnnxCall(self._worker, self._pool, self._account, self._working_bytes)
            try:
                guess = self._shapes.guess(feeds, names) if self._shapes else None
                outputs = await call.run(feeds, names, self._expected(guess) if guess else {})
            finally:
                call.close()
                self._calls -= 1
                self._account.refund(0 if self._calls else self._working_bytes)
        if guess is None and max([output.nbytes for output in outputs.values()]) >= wire.SHARED_BYTES:
            specs = (*self._signature.inputs.values(), *self._signature.outputs.values())
            if all(spec.dtype != STRING for spec in specs):  # ONNX Runtime binds no strings
                self._shapes = OutputShapes()
                guess = self._shapes.guess(feeds, names)
        if guess is not None:
            guess.compare({name: output.shape for name, output in outputs.items()})
        return [outputs[name] for name in names]

    def _expected(self, guess: Guess) -> dict[str, wire.Tensor]:
        """The large outputs, if they fit the memory that is set aside."""
        specs, tensors, total = self._signature.outputs, {}, 0
        for name, shape in guess.shapes.items():
            tensor = wire.Tensor(specs[name].dtype.str, shape)
            if (size := size_of(tensor)) >= wire.SHARED_BYTES and min(shape) > 0:
                tensors[name], total = tensor, total + size
        return tensors if total <= self._working_bytes else {}

    def _begin_call(self) -> None:
        """Calls in progress share the worker's memory, so together they are charged for all that it may grow by."""
        try:
            self._account.charge(0 if self._calls else self._working_bytes)
        except ResourceExhausted as error:
            message = f"a running model sets aside --max-model-memory, which could be lowered: {error.message}"
            raise ResourceExhausted(message, error.reason) from None
        self._calls += 1

    def _replace(self, worker: Worker) -> None:
        """One that ends before it has had a call waits for one, or it could end and start for ever."""
        if worker.runs and worker is self._worker:
            self._restart()

    def _restart(self) -> asyncio.Task[None]:
        async def restart() -> None:
            try:
                self._worker, _ = await self._source.start(self._worker_bytes, self._replace)
                self.restarts += 1
            finally:
                self._restarting = None

        if self._restarting is None:
            self._restarting = asyncio.create_task(restart())
            self._restarting.add_done_callback(lambda task: task.cancelled() or task.exception())  # none may wait
        return self._restarting
