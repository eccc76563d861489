"""One model in ONNX Runtime. Its methods take long, so they are for threads, and they see only arrays."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorsession._protocol.arrays import as_array
from tensorsession._protocol.dtypes import STRING, Array
from tensorsession._protocol.text import format_bytes, quote
from tensorsession.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from tensorsession_server.models import rehearsal
from tensorsession_server.models.messages import is_out_of_memory, readable
from tensorsession_server.models.rehearsal import NO_LOG

onnxruntime: Any = rehearsal.onnxruntime  # type: ignore[attr-defined]  # which is imported with its telemetry off
onnxruntime.set_default_logger_severity(NO_LOG)  # errors reach their caller, and the log has its own format

# A smaller output is copied, since it could keep a whole block of the arena from being freed.
_SHARED_BYTES = 64 * 1024
_GROW_AS_REQUESTED = 1


def check_provider(provider: str) -> None:
    if provider not in (available := onnxruntime.get_available_providers()):
        raise FailedPrecondition(
            f"--model-provider {provider} is not in this build of ONNX Runtime, which has {', '.join(available)}"
        )
    try:
        session = rehearsal.open_session(rehearsal.smallest_model(), rehearsal.session_options(1, NO_LOG), provider)
    except Exception as error:
        raise FailedPrecondition(f"--model-provider {provider} did not start: {readable(str(error))}") from None
    if provider not in session.get_providers():  # it falls back to the CPU in silence
        raise FailedPrecondition(f"--model-provider {provider} did not start; check its libraries and its device")


def _offer_arena(size: int) -> None:
    """The next session to be opened takes it. Python has no other way to give a session a limit on the CPU."""
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    place = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)
    arena = onnxruntime.OrtArenaCfg({"max_mem": size, "arena_extend_strategy": _GROW_AS_REQUESTED})
    onnxruntime.create_and_register_allocator(place, arena)


class Runtime:
    def __init__(self, threads: int) -> None:
        self._options = rehearsal.session_options(threads, NO_LOG)
        self._options.add_session_config_entry("session.use_env_allocators", "1")
        # The outputs that are still in the arena. They may be freed on any thread, even within this lock.
        self._lent_bytes = 0
        self._returned: list[int] = []
        self._lock = threading.Lock()

    def open(self, path: str, provider: str, arena_bytes: int) -> None:
        """Only one thread may be in here at a time."""
        _offer_arena(arena_bytes)
        try:
            self._session = rehearsal.open_session(path, self._options, provider)
        except Exception as error:
            if is_out_of_memory(repr(error)):
                raise ResourceExhausted(
                    "the model needs more memory; raise --max-model-memory", "MEMORY_LIMIT"
                ) from None
            cause = readable(str(error).replace(path, "the file"))
            raise InvalidArgument(f"the model did not load: {cause}", "MALFORMED_MODEL") from None
        finally:
            _offer_arena(1)  # so that the model's goes when the model does
            rehearsal.return_freed_memory()

    def cancel_open(self) -> None:
        self._options.set_load_cancellation_flag(True)

    @staticmethod
    def new_run() -> Any:
        """Setting its `terminate` ends the call at the model's next node."""
        run = onnxruntime.RunOptions()
        run.log_severity_level = NO_LOG
        run.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")  # an idle model is not charged for it
        return run

    def call(self, feeds: Mapping[str, Array], names: Sequence[str], run: Any, working_bytes: int) -> list[Array]:
        inputs = {name: _as_input(name, tensor) for name, tensor in feeds.items()}
        try:
            outputs = self._session.run(names, inputs, run)
        except Exception as error:
            if is_out_of_memory(repr(error)):
                raise ResourceExhausted(
                    f"the model's calls need more than their {format_bytes(working_bytes)}; use smaller inputs or "
                    "fewer calls at once, or raise --max-model-memory",
                    "MEMORY_LIMIT",
                ) from None
            raise InvalidArgument(f"the model failed on these inputs: {readable(str(error))}", "MODEL_FAILED") from None
        return [self._as_output(output, working_bytes // 2) for output in outputs]

    def _as_output(self, output: Array, most_lent: int) -> Array:
        """The model's own buffer, unless outputs that are being kept would leave its calls too little room."""
        if output.dtype == STRING:
            return as_array(output)
        if output.nbytes < _SHARED_BYTES:
            return output.copy()
        with self._lock:
            while self._returned:
                self._lent_bytes -= self._returned.pop()
            lend = self._lent_bytes <= most_lent
            self._lent_bytes += lend * output.nbytes
        if not lend:
            return output.copy()
        weakref.finalize(output, self._returned.append, output.nbytes)
        output.flags.writeable = False  # it may be one of the model's weights
        return output


def _as_input(name: str, tensor: Array) -> Array:
    if tensor.dtype != STRING:
        return np.require(tensor, requirements=["C_CONTIGUOUS", "ALIGNED"])
    try:
        return np.array([each.decode() for each in tensor.flat], object).reshape(tensor.shape)
    except UnicodeDecodeError:
        raise InvalidArgument(f"input {quote(name)} has a string that is not UTF-8, as ONNX requires") from None
