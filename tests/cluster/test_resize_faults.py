"""The fault test of `support/faults.py`, while the cluster goes from 2 shards to 4 and then to 3."""

import itertools

import pytest

from support.faults import PUTS, run_with_faults
from support.proxy import Proxy
from support.shards import STEPS, RunningShards, resize_until

pytestmark = [pytest.mark.long, pytest.mark.timeout(600 + PUTS // 200)]

# It is on a new shard after each resize.
MOVING = "work1"


class Cluster(RunningShards):
    """Each shard is known by the address of its proxy."""

    def __init__(self, state_dir):
        self.proxies = []
        self._sizes = iter([4, 3])
        self._turns = itertools.count()
        super().__init__(2, "--snapshot-interval", "200ms", state_dir=state_dir)

    @property
    def target(self):
        return self.proxies[0].target

    def addresses(self):
        for shard, running in enumerate(filter(None, self.servers)):
            if shard == len(self.proxies):
                self.proxies.append(Proxy(running.target))
            self.proxies[shard].upstream = running.target
        return [self.proxies[shard].target if running else "" for shard, running in enumerate(self.servers)]

    def kill(self):
        self._victim = next(self._turns) % self.count()
        super().kill(self._victim)

    def revive(self):
        self.start(self._victim)

    def restart(self):
        shard = next(self._turns) % self.count()
        self.servers[shard].stop()
        self.start(shard)

    def crash_all(self):
        for shard in range(self.count()):
            super().kill(shard)
            self.start(shard)

    def resize(self, chance):
        """The first try is killed, and a shard with it."""
        count = next(self._sizes)
        resize_until(self, count, chance.choice(STEPS))
        self.kill()
        self.revive()
        assert super().resize(count).leaving == []


@pytest.mark.parametrize("partitioned", [True, False], ids=["partitioned", "whole"])
def test_nothing_is_lost_or_repeated(tmp_path, partitioned):
    cluster, puts = Cluster(tmp_path / "state"), PUTS // 5
    try:
        history, *totals = run_with_faults(
            cluster, tmp_path, puts, ["resize"] * 2, partitioned=partitioned, shared_name=MOVING
        )
    finally:
        cluster.stop()
        for proxy in cluster.proxies:
            proxy.close()
    assert cluster.count() == 3 and len(history.acknowledged) >= puts
    assert history.faults() == []
    for stats in totals:
        assert (stats.held_bytes, stats.waiters, stats.maps[0].size, stats.maps[0].taken) == (0, 0, 0, 0)
