"""`multiprocessing.Queue`, which has no server: it pickles each item into a pipe."""

from __future__ import annotations

import multiprocessing
from typing import Any

from peers.base import QUEUES, Client, Item, Peer


class QueueClient(Client):
    def __init__(self, queues: dict[str, Any]) -> None:
        self._queues = queues

    def put(self, queue: str, item: Item) -> None:
        self._queues[queue].put(item)

    def pop(self, queue: str, like: Item) -> Item:
        return self._queues[queue].get()


class PythonQueue(Peer):
    name = "mp.Queue"
    connect = QueueClient

    def __init__(self) -> None:
        super().__init__()
        self.address = ({name: multiprocessing.get_context("spawn").Queue() for name in QUEUES},)
