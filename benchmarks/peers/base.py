"""What the benchmark asks of each system."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import psutil
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Item: TypeAlias = dict[str, Array]
Function: TypeAlias = Callable[[Array], Array]

CHAIN_NODES = 400
LOOP_STEPS = 1000
THERE, BACK = QUEUES = "there", "back"


@dataclass(slots=True)
class Step:
    """A call. A case is a generator of these, so that one case serves blocking and asyncio clients."""

    verb: str
    queue: str
    item: Item
    result: Any = None


def joined(item: Item) -> Any:
    parts = [field.data.cast("B") for field in item.values()]
    return parts[0] if len(parts) == 1 else b"".join(parts)


def split(data: Any, like: Item) -> Item:
    item, offset = {}, 0
    for name, field in like.items():
        item[name] = np.ndarray(field.shape, field.dtype, data, offset)
        offset += field.nbytes
    return item


class Client:
    """A system that carries bare bytes takes each field's dtype and shape from `like`."""

    def put(self, queue: str, item: Item) -> None:
        raise NotImplementedError

    def pop(self, queue: str, like: Item) -> Item:
        raise NotImplementedError

    def put_batch(self, queue: str, batch: Item) -> None:
        """Each row is an item that can be popped by itself."""
        for row in batch["x"]:
            self.put(queue, {"x": row})

    def pop_batch(self, queue: str, like: Item) -> Item:
        """From one row to as many as `like` has."""
        return {"x": self.pop(queue, {"x": like["x"][0]})["x"][None]}

    def exchange(self, steps: Iterable[Step]) -> None:
        for step in steps:
            step.result = getattr(self, step.verb)(step.queue, step.item)

    def graph(self, name: str) -> Function | None:
        """One of those in graphs.py."""
        return None

    def close(self) -> None:
        """Called while the server still runs."""


class Peer:
    """A running server. `connect(*address)` gives a client, here or in another process."""

    name: str
    connect: Callable[..., Client]
    address: tuple[Any, ...]

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def launch(self, command: Sequence[str], port: int) -> None:
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        give_up = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < give_up:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as probe:
                if probe.getsockname()[1] != port:  # or else it has connected to itself
                    return
            time.sleep(0.01)
        self.stop()
        raise RuntimeError(f"{self.name} did not start: {command}")

    def processes(self) -> list[psutil.Process]:
        return [] if self._process is None else [psutil.Process(self._process.pid)]

    def reset_peak_memory(self) -> None:
        for process in self.processes():
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")

    def peak_memory(self) -> int:
        """The resident high-water marks of its processes, added up."""
        lines = [line for each in self.processes() for line in Path(f"/proc/{each.pid}/status").read_text().split("\n")]
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
