"""`tensorsession cluster` with no --address."""

import socket

import psutil
import pytest

import tensorsession as ts
from support.access import TOKENS, Authority, write_token_file
from support.ray_nodes import cluster
from support.servers import run_cli
from support.shards import name_on

pytestmark = pytest.mark.timeout(600)


def listening():
    return {each.laddr.ip for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN}


@pytest.fixture(autouse=True)
def _nothing_is_left_running(wait_until):
    yield
    cluster("down")
    wait_until(lambda: not listening())


def test_a_cluster_comes_up_mends_itself_goes_down_and_keeps_its_state(tmp_path):
    authority, state = Authority(tmp_path), tmp_path / "state"
    flags = "--state-dir", state, "--listen", "0", "--token-file", write_token_file(tmp_path), "--max-memory", "1 gib"
    flags += (*authority.server_flags(), "--tls-ca", authority.path)
    access = {"token": TOKENS["ada"], "tls": ts.Tls(ca=authority.path), "reconnect_timeout": None}
    assert "no cluster is up" in cluster("status", code=1)

    shards = cluster("up", "--shards", 2, *flags)["shards"]
    assert [shard["state"] for shard in shards] == ["serving"] * 2
    assert listening() <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert "2 shards is up already" in cluster("up", "--shards", 3, *flags, code=1)
    with ts.connect(shards[0]["address"], **access) as direct:
        with ts.connect(shards[0]["address"], transport="unary", **access) as forwarded:
            assert direct.stats().memory_limit == 2 * 2**30
            maps = [each.staging_map(shared_name=name_on(1, 2), durable=True) for each in (direct, forwarded)]
            maps[0].put_many([(1, 10), (2, 20)])
            psutil.Process(shards[1]["pid"]).kill()
            assert [staging.pop() for staging in maps] == [(1, 10), (2, 20)]
        direct.staging_map(shared_name="spread", partitioned=True).put_many([(key, -key) for key in range(10)])
    mended = cluster("status")["shards"]
    assert [shard["restarted"] for shard in mended] == [False, True] and mended[1]["pid"] != shards[1]["pid"]
    assert cluster("down") == {"stopped": 2, "unsaved": []}

    assert "Start with --shards 2" in cluster("up", "--shards", 3, *flags, code=1)
    assert "state of a cluster" in run_cli("serve", "--state-dir", state / "shard-1", "--listen", "0").stderr
    shards = cluster("up", "--shards", 2, *flags)["shards"]
    assert cluster("resize", "--shards", 3) == {"shards": 3, "before": 2, "leaving": []}
    with ts.connect(shards[1]["address"], **access) as session:
        spread = session.staging_map(shared_name="spread")
        chosen = spread.put(None, 5)
        assert [spread.pop(key, timeout=0)[1] for key in (*range(10), chosen)] == [*range(0, -10, -1), 5]


def test_a_shard_that_cannot_start_is_named_and_none_is_left(wait_until):
    with socket.create_server(("127.0.0.1", 8471)):
        assert "shard 1 did not start: cannot listen on 127.0.0.1:8471" in cluster("up", "--shards", 2, code=1)
    wait_until(lambda: not listening())


def test_shards_that_cannot_trust_each_other_do_not_start(tmp_path):
    assert "pass --tls-ca" in cluster("up", "--shards", 1, *Authority(tmp_path).server_flags(), code=1)


@pytest.mark.parametrize("address", ["127.0.0.1:6379", "ray://localhost", "AUTO", "not an address"])
def test_an_unreachable_ray_is_one_clear_line(address):
    error = cluster("up", "--shards", 2, "--address", address, code=1)
    assert ("is not an address" if " " in address else "ray start --head") in error


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        assert "tensorsession[cluster]" in cluster("up", "--shards", 2, code=1)
