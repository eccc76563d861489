"""Where the shards of a cluster are, as last heard."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsession._protocol.address import Address
from tensorsession._protocol.messages import ClusterInfo


class Directory:
    def __init__(self, cluster_id: str, addresses: Iterable[str]) -> None:
        self.id = cluster_id
        self.addresses = list(addresses)
        self.count = len(self.addresses)

    def address(self, shard: int) -> Address | None:
        return Address.parse(self.addresses[shard]) if self.addresses[shard] else None

    def learn(self, info: ClusterInfo, lost_shard: int) -> None:
        """Takes another shard's word only for what is missing here, as that shard may be behind on the rest."""
        if info.id == self.id:
            for shard, address in enumerate(info.addresses[: self.count]):
                if address and (shard == lost_shard or not self.addresses[shard]):
                    self.addresses[shard] = address
