import contextlib
import itertools

import pytest

import tensorsession as ts
from support.access import write_token_file
from support.faults import MAP, PUTS, run_with_faults
from support.proxy import Proxy
from support.ray_nodes import ENVIRONMENT, HEAD, Nodes, cluster, listener
from tensorsession._protocol.placement import Placement

SHARDS, PORT, PROXY_PORT = 3, 8470, 9470
ON_RAY = "--address", HEAD

pytestmark = pytest.mark.timeout(600 + PUTS // 200)


@pytest.fixture
def nodes(monkeypatch, tmp_path):
    access = {"TENSORSESSION_TOKEN_FILE": str(write_token_file(tmp_path)), "TENSORSESSION_LISTEN": f"0.0.0.0:{PORT}"}
    for name, value in (ENVIRONMENT | access).items():
        monkeypatch.setenv(name, value)
    with contextlib.closing(Nodes()) as started:
        yield started


class Cluster:
    """Faults strike the map's owner first, and then each shard in turn if the map is partitioned."""

    def __init__(self, nodes, proxies, partitioned):
        owner = Placement(SHARDS).shard_of_map("", MAP["shared_name"])
        self.target, self.proxies = proxies[0].upstream, proxies
        self._nodes = nodes
        self._victims = (PORT + (owner + turn * partitioned) % SHARDS for turn in itertools.count())

    def kill(self):
        listener(next(self._victims)).kill()

    def kill_node(self):
        self._nodes.kill_node_of(listener(next(self._victims)))

    def revive(self):
        """Ray does that."""

    def restart(self):
        server = listener(next(self._victims))
        server.terminate()
        server.wait()

    def crash_all(self):
        for server in [listener(PORT + shard) for shard in range(SHARDS)]:
            server.kill()
            server.wait()
        for shard in range(SHARDS):
            listener(PORT + shard)


def test_the_fault_test_passes_with_nodes_killed(nodes, tmp_path):
    nodes.add(None, None, None)
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(f"127.0.0.1:{PORT + n}", PROXY_PORT + n)) for n in range(SHARDS)]
        flags = "--state-dir", tmp_path / "state", "--snapshot-interval", "200ms", "--advertise", PROXY_PORT
        before = cluster("up", "--shards", SHARDS, *ON_RAY, *flags)["shards"]
        assert len({shard["node"] for shard in before}) == SHARDS
        for partitioned in (False, True):
            logs = tmp_path / f"partitioned {partitioned}"
            logs.mkdir()
            site, puts = Cluster(nodes, proxies, partitioned), PUTS // 5
            history, *totals = run_with_faults(site, logs, puts, ["kill node"], partitioned=partitioned)

            assert len(history.acknowledged) >= puts
            assert history.faults() == []
            for stats in totals:
                assert (stats.held_bytes, stats.waiters, stats.maps[0].size, stats.maps[0].taken) == (0, 0, 0, 0)
        assert len({shard["node"] for shard in cluster("status", *ON_RAY)["shards"]}) == 1
        assert cluster("down", *ON_RAY) == {"stopped": SHARDS, "unsaved": []}


def test_a_shard_stays_with_a_state_directory_that_is_not_shared(nodes, tmp_path, wait_until):
    state, *disks = folders = [tmp_path / name for name in ("state", "disk a", "disk b")]
    for folder in folders:
        folder.mkdir()
    nodes.add(*[(state, disk) for disk in disks])
    up = "up", "--shards", 2, "--state-dir", state, *ON_RAY
    assert "could not reach each other" in cluster(*up, "--listen", PORT, code=1)
    assert len({shard["address"].rpartition(":")[0] for shard in cluster(*up)["shards"]}) == 2
    assert sorted(folder.name for disk in disks for folder in disk.iterdir()) == ["shard-0", "shard-1"]
    with ts.connect(f"127.0.0.1:{PORT}", reconnect_timeout=None) as session:
        spread = session.staging_map(shared_name="spread", partitioned=True, durable=True)
        spread.put_many([(key, key) for key in range(4)])
        listener(PORT + 1).kill()
        assert spread.size() == 4
        (lost_disk,) = [disk for disk in disks if (disk / "shard-1").exists()]
        nodes.kill_node_of(listener(PORT + 1))
        wait_until(lambda: cluster("status", *ON_RAY, code=1)["shards"][1]["state"] == "dead", 120)
    cluster("down", *ON_RAY)

    assert "no node has" in cluster(*up, code=1)
    nodes.add((state, lost_disk))
    cluster(*up)
    with ts.connect(f"127.0.0.1:{PORT + 1}") as session:
        assert session.staging_map(shared_name="spread").size() == 4
