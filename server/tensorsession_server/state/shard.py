"""What state and kernels need of a cluster."""

from __future__ import annotations

from typing import Protocol

from tensorsession.v1.cluster_pb2 import ClusterInfo
from tensorsession_server.state.map_ops import MapOp, MapOpResult


class Shard(Protocol):
    """This server's place among the shards, and one tenant's way to the others."""

    index: int
    count: int

    def info(self) -> ClusterInfo: ...

    async def perform(self, container: str, name: str, op: MapOp) -> MapOpResult:
        """On a map that is not whole here."""
