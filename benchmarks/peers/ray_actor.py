"""A Ray actor that queues references to objects in the object store."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from typing import Any

import psutil
import ray

from peers.base import Array, Client, Peer

# Ray advises passing smaller values in the call, and not by ray.put.
_BY_VALUE_BYTES = 100 * 1024


def _queue_class() -> Any:
    class Queue:  # local, so that Ray sends its code to the worker
        def __init__(self) -> None:
            self._items: asyncio.Queue[Any] = asyncio.Queue()

        async def put(self, items: list[Any]) -> None:
            for item in items:
                self._items.put_nowait(item)

        async def get(self, count: int) -> list[Any]:
            return [await self._items.get() for _ in range(count)]

    return ray.remote(num_cpus=0)(Queue)


class RayClient(Client):
    def __init__(self, address: str) -> None:
        if not ray.is_initialized():
            ray.init(address, namespace="benchmark", logging_level="ERROR", log_to_driver=False)
        self._queue = ray.get_actor("queue")

    def stage(self, array: Array) -> None:
        self.stage_many([array])

    def unstage(self) -> Array:
        return self.unstage_many(1)[0]

    def stage_many(self, arrays: Sequence[Array]) -> None:
        ray.get(self._queue.put.remote([each if each.nbytes < _BY_VALUE_BYTES else ray.put(each) for each in arrays]))

    def unstage_many(self, count: int) -> list[Array]:
        items = ray.get(self._queue.get.remote(count))
        return [ray.get(item) if isinstance(item, ray.ObjectRef) else item for item in items]


class Ray(Peer):
    name = "Ray"
    connect = RayClient

    def __init__(self) -> None:
        super().__init__()
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        earlier = set(psutil.Process().children())
        context = ray.init(
            "local",
            namespace="benchmark",
            include_dashboard=False,
            object_store_memory=2**30,
            logging_level="ERROR",
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
        )
        self._roots = set(psutil.Process().children()) - earlier
        self._queue = _queue_class().options(name="queue").remote()
        ray.get(self._queue.put.remote([]))
        self.address = (context.address_info["gcs_address"],)

    def processes(self) -> list[psutil.Process]:
        alive = [root for root in self._roots if root.is_running() and root.status() != psutil.STATUS_ZOMBIE]
        return [process for root in alive for process in (root, *root.children(recursive=True))]

    def stop(self) -> None:
        ray.shutdown()
