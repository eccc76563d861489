"""A cluster whose nodes each have a network namespace, so that no address is loopback. Its client has the defaults."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import psutil
import pytest

import tensorsession as ts
from support.access import write_token_file
from support.ray_nodes import BRIDGED_HEAD, ENVIRONMENT, Nodes, cluster
from support.servers import COMMAND, run_cli

ON_RAY = "--address", BRIDGED_HEAD

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def nodes(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    settings = {"TENSORSESSION_TOKEN_FILE": str(write_token_file(tmp_path)), "RAY_health_check_timeout_ms": "5000"}
    settings["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "1"
    for name, value in (ENVIRONMENT | settings).items():
        monkeypatch.setenv(name, value)
    with contextlib.closing(Nodes(bridged=True)) as started:
        started.add(None, None, None)
        yield started


def server_of(shard):
    """Once it serves."""
    while not (pid := json.loads(run_cli("cluster", "status", "--json", *ON_RAY).stdout)["shards"][shard]["pid"]):
        pass
    return psutil.Process(pid)


def test_a_cluster_grows_loses_nodes_and_shrinks(nodes, tmp_path):
    flags = "--listen", "0.0.0.0:8470", "--state-dir", tmp_path / "state", "--snapshot-interval", 0
    shards = cluster("up", "--shards", 2, *ON_RAY, *flags)["shards"]
    assert len({shard["address"].rpartition(":")[0] for shard in shards} - {"127.0.0.1"}) == 2
    server = server_of(1)
    assert server.nice() == os.nice(0) and "OMP_NUM_THREADS" not in server.environ()
    assert len({Path(f"/proc/{pid}/oom_score_adj").read_text() for pid in (server.pid, "self")}) == 1

    with ts.connect(shards[0]["address"], transport="tcp") as session:
        spread, keys = session.staging_map(shared_name="spread", partitioned=True), []

        def put_more():
            """Each shard has some, which no snapshot has."""
            keys.extend(spread.put_many([(key, -key) for key in range(len(keys), len(keys) + 30)]))

        def check():
            assert spread.size() == len(keys)
            assert spread.peek_many(keys) == [(key, -key) for key in keys]

        put_more()
        with subprocess.Popen([*COMMAND, "cluster", "resize", "--shards", "3", *ON_RAY], stderr=subprocess.PIPE) as cut:
            assert any(b"Moving slots" in line for line in cut.stderr)
            cut.kill()
        assert cluster("resize", "--shards", 3, *ON_RAY)["leaving"] == []
        check()

        put_more()
        nodes.node_of(server_of(1)).stop()
        check()

        put_more()
        durable = session.staging_map(shared_name="durable", partitioned=True, durable=True)
        session.snapshot()
        home = nodes.node_of(server_of(0))
        nodes.kill_node_of(next(each for each in map(server_of, (2, 1)) if not home.has(each)))
        durable.put_many([(key, key) for key in range(30)])  # some of whose bytes go to a machine that says nothing
        assert durable.size() == 30
        check()

        assert cluster("resize", "--shards", 2, *ON_RAY) == {"shards": 2, "before": 3, "leaving": []}
        assert sorted(path.name for path in (tmp_path / "state").iterdir()) == ["shard-0", "shard-1"]
        put_more()
        assert cluster("drain", *ON_RAY, on=nodes.node_of(server_of(0)).host) == {"stopped": 2, "unsaved": []}
        assert cluster("down", *ON_RAY) == {"stopped": 2, "unsaved": []}
        cluster("up", "--shards", 2, *ON_RAY, *flags)
        check()
