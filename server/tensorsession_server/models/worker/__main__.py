"""`worker CONTROL CHANNEL...` serves the sockets with those descriptors. `worker --try PROVIDER` checks a provider.

Each channel has a thread that reads a call, runs it and answers, with no hand-over between threads.
"""

from __future__ import annotations

import contextlib
import os
import resource
import select
import socket
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorsession_server.models.worker import memory, runtime, scheduling, wire

_IDLE_SECONDS = 1

# The address and size of each. They are read-only, so that a kernel that runs wild spoils no tensor of the server's.
_blocks: dict[int, tuple[int, int]] = {}
_writers: Counter[int] = Counter()
_protection = threading.Lock()


def _receive(connection: socket.socket) -> tuple[Any, list[int]]:
    header, descriptors, _, _ = socket.recv_fds(connection, wire.LENGTH.size, 1)
    header += _read(connection, wire.LENGTH.size - len(header))
    return wire.decode_request(_read(connection, *wire.LENGTH.unpack(header))), descriptors


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += connection.recv(size - len(data), socket.MSG_WAITALL) or os._exit(0)  # it never outlives the server
    return data


def _failure(error: Exception) -> wire.Failed:
    if isinstance(error, runtime.Refused):
        return wire.Failed("refused", str(error))
    return wire.Failed("error", f"{type(error).__name__}: {error}"[:4000].encode(errors="replace").decode())


def _array(tensor: wire.Tensor, *, writable: bool = False) -> Any:
    if tensor.block:
        address = _blocks[tensor.block][0] + tensor.offset
        return wire.view(SimpleNamespace(), address, tensor.dtype, tensor.shape, writable=writable)
    if isinstance(tensor.data, list):
        return np.array([each.decode() for each in tensor.data], object).reshape(tensor.shape)
    return np.ndarray(tensor.shape, tensor.dtype, tensor.data)


def _open_for_writing(blocks: Iterable[int], opened: list[int]) -> None:
    with _protection:
        for block in blocks:
            memory.protect(*_blocks[block], writable=True)
            _writers[block] += 1
            opened.append(block)


def _close_for_writing(opened: list[int]) -> None:
    """After the answer, so that no caller waits for it. By then the server may have reused a block, or dropped it."""
    with _protection:
        while opened:
            _writers[block := opened.pop()] -= 1
            if not _writers[block]:
                del _writers[block]
                if block in _blocks:
                    memory.protect(*_blocks[block], writable=False)


class _Channel:
    model: runtime.Runtime

    def __init__(self, descriptor: int) -> None:
        self.running: tuple[int, Any] = 0, None  # the number and the options of the latest run
        self._stopped = 0
        self._connection = socket.socket(fileno=descriptor)
        self._waiting: dict[str, Any] = {}  # outputs, for blocks
        self._written: list[int] = []

    def stop(self, number: int) -> None:
        """This may come before the run has been read."""
        self._stopped = number
        latest, options = self.running
        if latest == number:
            options.terminate = True

    def serve(self) -> None:
        while True:
            self._answer(*_receive(self._connection))

    def _answer(self, request: Any, descriptors: list[int]) -> None:
        if type(request) is wire.Map:
            place = memory.map_shared(descriptors[0], request.size, writable=False), request.size
            os.close(descriptors[0])
            if _blocks.setdefault(request.block, place) is not place:  # another channel has been given it too
                memory.unmap(*place)
        elif type(request) is wire.Store and not request.blocks:
            self._waiting = {}
        else:
            try:
                reply = wire.encode(self._run(request) if type(request) is wire.Run else self._store(request.blocks))
            except Exception as error:
                self._waiting, reply = {}, wire.encode(_failure(error))
            self._connection.sendall(reply)
            _close_for_writing(self._written)

    def _run(self, request: wire.Run) -> wire.Outputs:
        options = self.model.new_run()
        self.running = request.number, options
        if self._stopped == request.number:
            options.terminate = True
        inputs = {name: _array(tensor) for name, tensor in request.inputs.items()}
        into = {name: _array(tensor, writable=True) for name, tensor in request.into.items()}
        _open_for_writing([each.block for each in request.into.values()], self._written)
        outputs = self.model.call(inputs, request.outputs, into, options)
        tensors = {}
        for name, output in zip(request.outputs, outputs, strict=True):
            tensor = tensors[name] = wire.Tensor(output.dtype.str, output.shape)
            if output is into.get(name):
                tensor.block = request.into[name].block
            elif output.dtype.hasobject:
                tensor.data = [each.encode() for each in output.flat]
            elif output.nbytes < wire.SHARED_BYTES:
                tensor.data = output.tobytes()
            else:
                self._waiting[name] = output
        self._inputs = inputs if self._waiting else None  # an output may view one of them
        return wire.Outputs(tensors)

    def _store(self, blocks: dict[str, int]) -> wire.Outputs:
        tensors = {}
        _open_for_writing(blocks.values(), self._written)
        for name, block in blocks.items():
            output = self._waiting.pop(name)
            tensors[name] = wire.Tensor(output.dtype.str, output.shape, None, block)
            _array(tensors[name], writable=True)[...] = output
        return wire.Outputs(tensors)


def _or_exit(work: Callable[[], None]) -> None:
    """A thread that ended alone would leave its caller waiting."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _obey(control: socket.socket, channels: list[_Channel]) -> None:
    waiting = select.poll()
    waiting.register(control, select.POLLIN)
    seen = trimmed = 0
    while True:
        if waiting.poll(1000 * _IDLE_SECONDS):
            request, _ = _receive(control)
            if type(request) is wire.Stop:
                channels[request.channel].stop(request.run)
            elif request.block in _blocks:
                with _protection:
                    memory.unmap(*_blocks.pop(request.block))
            continue
        seen, before = max(channel.running[0] for channel in channels), seen
        if before == seen != trimmed:
            trimmed = seen
            memory.trim()


def _serve(control_descriptor: int, *descriptors: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # if the machine runs out of memory, Linux ends this process and not the server
    memory.tune_malloc(reuse=False)
    control, channels = socket.socket(fileno=control_descriptor), [*map(_Channel, descriptors)]
    load, _ = _receive(control)
    for work in (lambda: _obey(control, channels), *(channel.serve for channel in channels)):
        threading.Thread(target=_or_exit, args=(work,)).start()
    try:
        _Channel.model = runtime.Runtime(load)
    except Exception as error:
        control.sendall(wire.encode(_failure(error)))
    else:
        memory.tune_malloc(reuse=True)
        memory.allow(load.call_bytes)
        scheduling.give_way()
        control.sendall(wire.encode(_Channel.model.description))
    threading.Event().wait()


if sys.argv[1] == "--try":
    try:
        runtime.try_provider(sys.argv[2])
    except ValueError as fault:
        sys.exit(f"it {' '.join(str(fault).split())}")
else:
    _or_exit(lambda: _serve(*map(int, sys.argv[1:])))
