"""What state and kernels need of a cluster."""

from __future__ import annotations

from typing import Protocol

from tensorsession._protocol.messages import ClusterInfo
from tensorsession_server.resources.staging_map.ops import MapOp, MapOpResult


class Shard(Protocol):
    """This server's place among the shards, and one tenant's way to the others."""

    index: int
    count: int

    def info(self) -> ClusterInfo: ...

    async def perform(self, container: str, name: str, op: MapOp) -> MapOpResult:
        """On a map that is not whole here."""
