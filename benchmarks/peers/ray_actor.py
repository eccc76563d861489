"""A Ray actor that queues references to objects in the object store."""

from __future__ import annotations

import asyncio
import os
from typing import Any

import psutil
import ray

from peers.base import QUEUES, Client, Item, Peer, split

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
        self._queues = {name: ray.get_actor(name) for name in QUEUES}

    def put(self, queue: str, item: Item) -> None:
        by_value = sum(field.nbytes for field in item.values()) < _BY_VALUE_BYTES
        ray.get(self._queues[queue].put.remote([item if by_value else ray.put(item)]))

    def pop(self, queue: str, like: Item) -> Item:
        (item,) = ray.get(self._queues[queue].get.remote(1))
        return ray.get(item) if isinstance(item, ray.ObjectRef) else item

    def put_batch(self, queue: str, batch: Item) -> None:
        ray.get(self._queues[queue].put.remote([row.tobytes() for row in batch["x"]]))

    def pop_batch(self, queue: str, like: Item) -> Item:
        return split(b"".join(ray.get(self._queues[queue].get.remote(len(like["x"])))), like)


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
        self._queues = [_queue_class().options(name=name).remote() for name in QUEUES]
        ray.get([queue.put.remote([]) for queue in self._queues])
        self.address = (context.address_info["gcs_address"],)

    def processes(self) -> list[psutil.Process]:
        alive = [root for root in self._roots if root.is_running() and root.status() != psutil.STATUS_ZOMBIE]
        return [process for root in alive for process in (root, *root.children(recursive=True))]

    def stop(self) -> None:
        ray.shutdown()
