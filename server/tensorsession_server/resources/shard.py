"""What state and kernels need of a cluster."""

from __future__ import annotations

from typing import Any, Protocol

from tensorsession._protocol.messages import ClusterInfo, Message
from tensorsession._protocol.placement import Placement
from tensorsession_server.resources.staging_map.ops import MapOp, MapOpResult


class Shard(Protocol):
    """This server's place among the shards, and one tenant's way to the others."""

    index: int

    @property
    def placement(self) -> Placement: ...

    def owns(self, container: str, name: str) -> bool:
        """Whether it is the owner of that map or buffer, and no resize is moving it."""

    def info(self) -> ClusterInfo: ...

    async def perform(self, container: str, name: str, op: MapOp) -> MapOpResult:
        """On a map that is not whole here."""

    async def call(self, shard: int, request: Message) -> Any: ...

    def tell(self, shard: int, request: Message, session_id: str) -> None:
        """Makes a call whose outcome does not matter."""

    async def ask_others(self, request: Message) -> dict[int, Any]:
        """Each one's response or error. It does not wait for a shard that is down."""
