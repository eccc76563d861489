"""From a model's bytes or file to a loaded model: first in a process of its own, and then in this one."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tensorsession._protocol import memory
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.text import format_bytes
from tensorsession.errors import Error, InvalidArgument, ResourceExhausted
from tensorsession_server.memory.ledger import Account
from tensorsession_server.models.messages import is_out_of_memory, readable
from tensorsession_server.models.settings import ModelSettings
from tensorsession_server.models.signature import Signature, read_specs

if TYPE_CHECKING:
    from tensorsession_server.models.runtime import Runtime

_REHEARSAL = Path(__file__).with_name("rehearsal.py")
# Loading holds a model's weights this many times over: as bytes, parsed, folded and packed.
_COPIES_IN_A_LOAD = 4
# What a loaded model takes besides, for each of its threads.
_THREAD_BYTES = 256 * 1024
# One thread, since a session takes its arena from a place that the whole process shares.
_loader = ThreadPoolExecutor(1, "model-loader")


async def load(
    source: Array | Path, settings: ModelSettings, account: Account, working_bytes: int
) -> tuple[Runtime, Signature, int]:
    """The model, and the bytes that it keeps, for which `account` has been charged."""
    with contextlib.ExitStack() as undo:

        def reserve(size: int) -> None:
            account.charge(size)
            undo.callback(account.refund, size)

        if isinstance(source, Path):
            path, room = str(source), account.available()
            signature, size = await _rehearse(path, None, settings, room)
            reserve(size + source.stat().st_size)
        else:
            reserve(source.nbytes)
            file = undo.enter_context(_new_file())
            await to_its_end(asyncio.to_thread(_write, file, source))
            path = f"/proc/self/fd/{file.fileno()}" if memory.HAS_FILES else file.name
            room = max(1, min(account.available(), _COPIES_IN_A_LOAD * source.nbytes + working_bytes))
            reserve(room)
            signature, size = await _rehearse(path, file, settings, room)
        runtime = await _open(path, settings, size + working_bytes)
    size += _THREAD_BYTES * settings.threads
    account.charge(size)
    return runtime, signature, size


def _new_file() -> IO[bytes]:
    """ONNX Runtime holds the GIL while it copies bytes, but not while it reads a file."""
    return open(os.memfd_create("model"), "wb") if memory.HAS_FILES else tempfile.NamedTemporaryFile()


def _write(file: IO[bytes], content: Array) -> None:
    file.write(content.data)
    file.flush()


async def to_its_end(work: Any, hurry: Callable[[], None] = lambda: None) -> Any:
    """Even if it is cancelled, waits for a thread, which goes on using the file and the memory."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        hurry()
        await asyncio.gather(future, return_exceptions=True)
        raise


async def _open(path: str, settings: ModelSettings, arena_bytes: int) -> Runtime:
    loop = asyncio.get_running_loop()
    module = await asyncio.to_thread(importlib.import_module, "tensorsession_server.models.runtime")
    runtime: Runtime = module.Runtime(settings.threads)
    opening = loop.run_in_executor(_loader, runtime.open, path, settings.model_provider, arena_bytes)
    await to_its_end(opening, runtime.cancel_open)
    return runtime


async def _rehearse(path: str, sent: IO[bytes] | None, settings: ModelSettings, room: int) -> tuple[Signature, int]:
    task = {"path": path, "trusted": sent is None, "provider": settings.model_provider, "memory": room}
    # Not the loop's own subprocesses: uvloop forks, which is unsafe beside gRPC's threads.
    with tempfile.TemporaryFile() as errors:
        child = subprocess.Popen(
            [sys.executable, _REHEARSAL, json.dumps(task)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            pass_fds=[sent.fileno()] if sent else [],
            start_new_session=True,  # Ctrl-C is for the server, which lets its calls finish
        )

        def report_of() -> bytes:
            with child:  # its input stays open until then, as it ends with that
                assert child.stdout is not None
                output = child.stdout.read()
                child.wait()
            return output

        try:
            output = await asyncio.to_thread(report_of)
        finally:
            child.kill()
        errors.seek(0)
        log = errors.read()
    report = json.loads(output.splitlines()[-1]) if output and not child.returncode else None
    # A constant that fails to fold is only logged, and would be folded here, where there is no limit.
    if is_out_of_memory(log.decode(errors="replace") + (report or {}).get("failed", "")):
        flags = "--max-memory or --max-model-memory" if sent else "--max-memory"
        raise ResourceExhausted(
            f"loading the model takes more than the {format_bytes(room)} that it may have; free some memory, or "
            f"raise {flags}",
            "MEMORY_LIMIT",
        )
    if report is None:
        last_words = log.decode(errors="replace").strip().rpartition("\n")[2]
        raise _malformed(f"a trial of it ended with status {child.returncode} {last_words}")
    if "failed" in report:
        raise _malformed(report["failed"].replace(path, "the file").replace(os.path.dirname(path), "."))
    if "refused" in report:
        raise InvalidArgument(
            f"a client may not send this model: {report['refused']}; change that, or put the model in the server's "
            "--model-dir",
            "MODEL_REFUSED",
        )
    return Signature(read_specs(report["inputs"]), read_specs(report["outputs"])), report["size"]


def _malformed(cause: str) -> Error:
    return InvalidArgument(f"this is no ONNX model that the server can run: {readable(cause)}", "MALFORMED_MODEL")
