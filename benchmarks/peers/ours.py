"""tensorsession, with its default settings."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterable
from typing import Any

import tensorsession as ts
from peers.base import QUEUES, Client, Function, Item, Peer, Step, free_port
from peers.graphs import build_graphs

NAMES = {"local": "same host", "tcp": "TCP", "stream": "gRPC"}


class OurClient(Client):
    def __init__(self, target: str, transport: Any) -> None:
        self.session = ts.connect(target, transport=transport)
        self.maps = {name: self.session.staging_map(shared_name=name) for name in QUEUES}
        self._has_graphs = False

    def put(self, queue: str, item: Item) -> None:
        self.maps[queue].put(None, item)

    def pop(self, queue: str, like: Item) -> Item:
        return self.maps[queue].pop()[1]

    def put_batch(self, queue: str, batch: Item) -> None:
        self.maps[queue].put_batch(batch)

    def pop_batch(self, queue: str, like: Item) -> Item:
        return self.maps[queue].pop_batch(len(like["x"])).data

    def close(self) -> None:
        self.session.close()

    def graph(self, name: str) -> Function:
        if not self._has_graphs:
            self.session.extend(build_graphs().as_graph_def())
            self._has_graphs = True
        fetches, feed = [f"{name}/out:0"], f"{name}/in:0"
        return lambda value: self.session.run(fetches, {feed: value}).outputs[0]


class AsyncioClient(Client):
    def __init__(self, target: str, transport: Any) -> None:
        self._run = asyncio.new_event_loop().run_until_complete
        self._session = self._run(ts.aio.connect(target, transport=transport))
        self._maps = {name: self._run(self._session.staging_map(shared_name=name)) for name in QUEUES}

    def exchange(self, steps: Iterable[Step]) -> None:
        async def take_steps() -> None:
            for step in steps:
                if step.verb == "put":
                    await self._maps[step.queue].put(None, step.item)
                else:
                    step.result = (await self._maps[step.queue].pop())[1]

        self._run(take_steps())

    def close(self) -> None:
        self._run(self._session.close())


class Ours(Peer):
    def __init__(self, transport: str, *flags: str, variant: str = "") -> None:
        super().__init__()
        self.name = ", ".join(filter(None, ("ours", NAMES[transport], variant)))
        self.connect = AsyncioClient if variant == "asyncio" else OurClient
        port = free_port()
        self.address = f"127.0.0.1:{port}", transport
        self.launch([sys.executable, "-m", "tensorsession_server", "serve", "--listen", str(port), *flags], port)
