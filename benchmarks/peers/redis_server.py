"""Redis, by redis-py with hiredis. Items are bare bytes in a list: no dtype or shape travels."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import redis

from peers.base import Array, Client, Peer, free_port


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
        self._redis = redis.Redis(unix_socket_path=path) if path else redis.Redis("127.0.0.1", port)

    def stage(self, array: Array) -> None:
        self._redis.rpush("benchmark", array.data.cast("B"))

    def unstage(self) -> Array:
        return np.frombuffer(self._redis.blpop(["benchmark"])[1], np.float32)

    def stage_many(self, arrays: Sequence[Array]) -> None:
        with self._redis.pipeline(transaction=False) as pipeline:
            for array in arrays:
                pipeline.rpush("benchmark", array.tobytes())
            pipeline.execute()

    def unstage_many(self, count: int) -> list[Array]:
        _, items = self._redis.blmpop(0, 1, "benchmark", direction="LEFT", count=count)
        return [np.frombuffer(item, np.float32) for item in items]


class Redis(Peer):
    connect = RedisClient

    def __init__(self, *, unix: bool) -> None:
        super().__init__()
        self.name = "Redis, Unix" if unix else "Redis, TCP"
        self._folder = tempfile.TemporaryDirectory()
        port, path = free_port(), f"{self._folder.name}/socket"
        self.address = port, path if unix else None
        options = ["--port", str(port), "--bind", "127.0.0.1", "--unixsocket", path, "--save", ""]
        self.launch([redis_program(), *options, "--dir", self._folder.name], port)
