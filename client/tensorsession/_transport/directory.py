"""Where the shards of a cluster are, and what each has, as last heard."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsession._protocol.address import Address
from tensorsession._protocol.messages import ClusterInfo
from tensorsession._protocol.placement import Placement


class Directory:
    """It may have more `addresses` than the placement has shards: those that are joining or leaving."""

    def __init__(self, cluster_id: str, addresses: Iterable[str], sizes: Iterable[int] = ()) -> None:
        self.id = cluster_id
        self.addresses = list(addresses)
        self.placement = Placement(*sizes or [len(self.addresses)])

    def address(self, shard: int) -> Address | None:
        listed = self.addresses[shard : shard + 1]
        return Address.parse(listed[0]) if any(listed) else None

    def has(self, shard: int) -> bool:
        return shard < max(len(self.addresses), self.placement.count)

    def learn(self, info: ClusterInfo, lost_shard: int | None = None) -> None:
        """Takes another shard's word only for what is missing here, as that shard may be behind on the rest."""
        if info.id != self.id:
            return
        sizes, known = self.placement.sizes, self.addresses
        if len(info.sizes) >= len(sizes):
            known = (known + [""] * len(info.addresses))[: len(info.addresses)]
        for shard, address in enumerate(info.addresses[: len(known)]):
            if address and (shard == lost_shard or not known[shard]):
                known[shard] = address
        self.addresses = known
        if len(info.sizes) > len(sizes):
            self.placement = Placement(*info.sizes)
