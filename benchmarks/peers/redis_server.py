"""Redis, by redis-py with hiredis. Items are bare bytes in a list: no dtype or shape travels."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import redis

from peers.base import Client, Item, Peer, free_port, joined, split


def redis_program() -> str:
    found = shutil.which("redis-server", path=Path(__file__).parents[2] / ".tools/bench/bin") or shutil.which(
        "redis-server"
    )
    if found is None:
        raise SystemExit("redis-server is not installed; scripts/benchmark installs it")
    return found


class RedisClient(Client):
    def __init__(self, port: int, path: str | None) -> None:
        assert redis.utils.HIREDIS_AVAILABLE
        self._redis = redis.Redis("127.0.0.1", port, unix_socket_path=path, socket_timeout=None)

    def put(self, queue: str, item: Item) -> None:
        self._redis.rpush(queue, joined(item))

    def pop(self, queue: str, like: Item) -> Item:
        return split(self._redis.blpop([queue])[1], like)

    def put_batch(self, queue: str, batch: Item) -> None:
        """One command, which is quicker than a pipeline of them."""
        self._redis.rpush(queue, *[row.tobytes() for row in batch["x"]])

    def pop_batch(self, queue: str, like: Item) -> Item:
        _, rows = self._redis.blmpop(0, 1, queue, direction="LEFT", count=len(like["x"]))
        return {"x": np.frombuffer(b"".join(rows), like["x"].dtype).reshape(len(rows), -1)}


class PipeliningClient(RedisClient):
    def put_batch(self, queue: str, batch: Item) -> None:
        with self._redis.pipeline(transaction=False) as pipeline:
            for row in batch["x"]:
                pipeline.rpush(queue, row.tobytes())
            pipeline.execute()


class Redis(Peer):
    def __init__(self, variant: str = "", options: Sequence[str] = ()) -> None:
        super().__init__()
        self.name = f"Redis, {variant}" if variant else "Redis"
        self.connect = PipeliningClient if variant == "pipelined" else RedisClient
        self._folder = tempfile.TemporaryDirectory()
        port, path = free_port(), f"{self._folder.name}/socket"
        self.address = port, path if variant == "Unix" else None
        where = ["--port", str(port), "--bind", "127.0.0.1", "--unixsocket", path, "--save", ""]
        self.launch([redis_program(), *where, "--dir", self._folder.name, *options], port)
