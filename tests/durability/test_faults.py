"""The fault test of `support/faults.py`, on one server."""

import copy

import pytest

from support.faults import PUTS, run_with_faults
from support.proxy import Proxy
from support.restarts import StoringServer

FLAGS = "--snapshot-interval", "200ms"

pytestmark = [pytest.mark.long, pytest.mark.timeout(300 + PUTS // 500)]


class OneServer:
    def __init__(self, server, proxy):
        self.target, self.proxies = server.target, [proxy]
        self.kill = server.kill
        self.revive = lambda: server.start(*FLAGS)
        self.restart = lambda: server.restart(*FLAGS)
        self.crash_all = server.crash


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    server = StoringServer(folder / "state", *FLAGS)
    try:
        with Proxy(server.target) as proxy:
            return run_with_faults(OneServer(server, proxy), folder)
    finally:
        server.stop()


def test_each_acknowledged_put_is_committed_once_and_whole(outcome):
    history, _, _ = outcome
    assert len(history.acknowledged) >= PUTS
    assert history.faults() == []


def test_the_ledger_returns_to_zero(outcome):
    for stats in outcome[1:]:
        assert (stats.held_bytes, stats.waiters, stats.maps[0].size, stats.maps[0].taken) == (0, 0, 0, 0)


def test_the_checker_catches_a_planted_loss_and_a_planted_repeat(outcome):
    history = outcome[0]
    doubtful = {item for take in history.maybe_committed for item in take}
    take = next(take for take in history.committed if not doubtful.intersection(take))
    item = take[0]
    lossy, repeating, miscounted = (copy.copy(history) for _ in range(3))
    lossy.committed = [each[1:] if each is take else each for each in history.committed]
    repeating.committed = [*history.committed, [item]]
    miscounted.total_popped += 1  # a repeat by a consumer that died before it could tell

    assert lossy.faults() == [f"1 lost, such as {item}"]
    assert repeating.faults() == [f"1 repeated, such as {item}"]
    assert "the server counts" in miscounted.faults()[0]
