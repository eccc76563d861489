"""tensorsession."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import tensorsession as ts
from peers.base import Array, Client, Function, Peer, free_port
from peers.graphs import build_graphs


class OurClient(Client):
    def __init__(self, target: str, transport: Any) -> None:
        self.session = ts.connect(target, transport=transport)
        self.map = self.session.staging_map(shared_name="benchmark")
        self._has_graphs = False

    def stage(self, array: Array) -> None:
        self.map.put(None, array)

    def unstage(self) -> Array:
        return self.map.pop()[1]

    def stage_many(self, arrays: Sequence[Array]) -> None:
        self.map.put_many([(None, array) for array in arrays])

    def unstage_many(self, count: int) -> list[Array]:
        return [item for _, item in self.map.pop_many(count)]

    def close(self) -> None:
        self.session.close()

    def graph(self, name: str) -> Function:
        if not self._has_graphs:
            self.session.extend(build_graphs().as_graph_def())
            self._has_graphs = True
        return lambda value: self.session.run([f"{name}/out:0"], {f"{name}/in:0": value}).outputs[0]


class Ours(Peer):
    connect = OurClient

    def __init__(self, transport: str, *flags: str) -> None:
        super().__init__()
        self.name = {"stream": "ours, TCP", "local": "ours, lane"}[transport]
        port = free_port()
        self.address = f"127.0.0.1:{port}", transport
        self.launch([sys.executable, "-m", "tensorsession_server", "serve", "--listen", str(port), *flags], port)
