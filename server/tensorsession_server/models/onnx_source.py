"""What a worker loads its model from. The server keeps it, so that a worker that starts again has the same model."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.text import format_bytes, quote
from tensorsession.errors import Error, FailedPrecondition, InvalidArgument, ResourceExhausted
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.copying import in_thread
from tensorsession_server.models.messages import is_out_of_memory, readable
from tensorsession_server.models.settings import ModelSettings
from tensorsession_server.models.worker import memory, wire
from tensorsession_server.models.worker_process import Worker, WorkerEnded

# Loading holds a model's weights this many times over: as bytes, parsed, folded and packed.
_COPIES_IN_A_LOAD = 4


class OnnxSource:
    """A client's bytes, or the operator's files. Those are held open, so renaming others over them changes nothing."""

    def __init__(self, source: Array | Path, settings: ModelSettings, account: Account, working_bytes: int) -> None:
        self._settings = settings
        self._account = account
        self._working_bytes = working_bytes
        self._path = source if isinstance(source, Path) else None
        self._content = None if isinstance(source, Path) else source
        # By their names within the model's folder; the .onnx file's is "".
        self._files: dict[str, tuple[int, wire.FileState]] = {}
        if isinstance(source, Path):
            self._open("", source)
        else:
            account.pin([source])

    @property
    def nbytes(self) -> int:
        return 0 if self._content is None else self._content.nbytes

    def is_outdated(self) -> bool:
        """Whether its external data's names now lead to something else."""
        try:
            return any(wire.FileState.of(self._beside(name).stat()) != state for name, state in self._data_states())
        except OSError:
            return True

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1][0])
        if self._content is not None:
            self._account.unpin([self._content])

    async def start(self, charged: int, ended: Callable[[Worker], None]) -> tuple[Worker, wire.Loaded]:
        """A worker that has loaded the model. The tenant has been `charged` that much for it already."""
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as undo:

            def reserve(size: int) -> None:
                self._account.charge(size)
                cleanup.callback(self._account.refund, size)

            if self._content is None:
                self._require_unchanged()
                file, room = self._files[""][0], self._account.available()
            else:
                reserve(self.nbytes)
                copy = cleanup.enter_context(open(memory.new_file(), "wb"))
                await in_thread(copy.write, self._content.data)
                copy.flush()
                file = copy.fileno()
                room = max(1, min(self._account.available(), _COPIES_IN_A_LOAD * self.nbytes + self._working_bytes))
                reserve(room)
            data_files = {name: descriptor for name, (descriptor, _) in self._files.items() if name}
            settings, path = self._settings, os.fsencode(self._path) if self._path else None
            worker = Worker(settings, [file, *data_files.values()], ended)
            undo.callback(worker.close)
            limits = room + charged, self._working_bytes
            request = wire.Load(file, path, data_files, settings.model_provider, settings.threads, *limits)
            loaded = await self._load(worker, request)
            for name in loaded.data_files.keys() - self._files.keys():
                self._open(name, self._beside(name), loaded.data_files[name])
            self._require_unchanged()
            undo.pop_all()
        return worker, loaded

    async def _load(self, worker: Worker, request: wire.Load) -> wire.Loaded:
        try:
            reply = await worker.load(request)
        except WorkerEnded as end:
            reply = wire.Failed("error", f"the process that loaded it {end.cause}")
        # A constant that fails to fold is only logged, and each call would then fail instead.
        if is_out_of_memory(worker.log() + getattr(reply, "text", "")):
            flags = "--max-memory" if self._path else "--max-memory or --max-model-memory"
            raise ResourceExhausted(
                f"loading the model takes more than the {format_bytes(request.load_bytes)} that it may have; free some "
                f"memory, or raise {flags}",
                "MEMORY_LIMIT",
            )
        if isinstance(reply, wire.Failed):
            raise self._refusal(reply, request.file)
        return reply

    def _refusal(self, failure: wire.Failed, file: int) -> Error:
        if failure.kind == "refused":
            return InvalidArgument(
                f"a client may not send this model: {failure.text}; change that, or put the model in the server's "
                "--model-dir",
                "MODEL_REFUSED",
            )
        cause = failure.text.replace(f"/dev/fd/{file}", "the file")
        if self._path:
            cause = cause.replace(str(self._path), "the file").replace(str(self._path.parent), ".")
        return InvalidArgument(f"this is no ONNX model that the server can run: {readable(cause)}", "MALFORMED_MODEL")

    def _beside(self, name: str) -> Path:
        assert self._path is not None
        return self._path.parent / name

    def _data_states(self) -> list[tuple[str, wire.FileState]]:
        return [(name, state) for name, (_, state) in self._files.items() if name]

    def _open(self, name: str, path: Path, state: wire.FileState | None = None) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        self._files[name] = descriptor, state or wire.FileState.of(os.fstat(descriptor))

    def _require_unchanged(self) -> None:
        for name, (descriptor, state) in self._files.items():
            if wire.FileState.of(os.fstat(descriptor)) != state:
                raise FailedPrecondition(
                    f"the model's {quote(name) if name else 'file'} has been written to since the server opened it, so "
                    "the same model cannot be loaded from it; update the model, or load it anew",
                    "MODEL_CHANGED",
                )
