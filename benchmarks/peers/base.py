"""What the benchmark asks of each system."""

from __future__ import annotations

import contextlib
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import psutil
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Function: TypeAlias = Callable[[Array], Array]

CHAIN_NODES = 400
LOOP_STEPS = 1000


class Client:
    """Items are float32 vectors. A system with no graphs leaves `graph` as it is."""

    def stage(self, array: Array) -> None:
        raise NotImplementedError

    def unstage(self) -> Array:
        raise NotImplementedError

    def stage_many(self, arrays: Sequence[Array]) -> None:
        for array in arrays:
            self.stage(array)

    def unstage_many(self, count: int) -> list[Array]:
        """From 1 to `count` items."""
        return [self.unstage()]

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
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return
            time.sleep(0.01)
        self.stop()
        raise RuntimeError(f"{self.name} did not start: {command}")

    def processes(self) -> list[psutil.Process]:
        assert self._process is not None
        return [psutil.Process(self._process.pid)]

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
