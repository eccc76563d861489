import json
import shutil

import pytest

import tensorsession as ts
from support.stored_formats import CLUSTER_MAPS, FIXTURES
from tensorsession_server.cluster import layout
from tensorsession_server.storage.segment import FORMAT


@pytest.fixture
def state(tmp_path):
    return shutil.copytree(FIXTURES / "format_2/cluster", tmp_path / "state")


@pytest.mark.parametrize("number", range(2, FORMAT + 1))
def test_a_stored_cluster_opens_whole(start_shards, tmp_path, number):
    state = shutil.copytree(FIXTURES / f"format_{number}/cluster", tmp_path / "state")
    known = json.loads((state / "known.json").read_text())
    with ts.connect(start_shards(count=2, state_dir=state).target, session_id=known["session"]) as session:
        assert session.get(known["handle"]).tolist() == [0, 1, 2]
        for name, settings in CLUSTER_MAPS.items():
            staging = session.staging_map(shared_name=name)
            stats = staging.stats()
            assert (stats.partitioned, stats.durable) == ("partitioned" in settings, "durable" in settings)
            assert [staging.pop(key, timeout=0)[1] for key in range(6)] == [0, -1, -2, -3, -4, -5]


def test_a_released_cluster_can_be_resized_and_opens_again(start_shards, state):
    cluster = start_shards(count=2, state_dir=state)
    cluster.resize(3)
    cluster.stop()
    with pytest.raises(ts.errors.FailedPrecondition, match="Start with --shards 3"):
        start_shards(count=2, state_dir=state)
    with ts.connect(start_shards(count=3, state_dir=state).target) as session:
        for name in CLUSTER_MAPS:
            staging = session.staging_map(shared_name=name)
            assert [staging.pop(key, timeout=0)[1] for key in range(6)] == [0, -1, -2, -3, -4, -5]


def foreign(state):
    layout.write_labels(state, [layout.Label("another", 1, 2)])


@pytest.mark.parametrize(
    ("harm", "count", "cause"),
    [
        (lambda state: None, 3, "Start with --shards 2"),
        (lambda state: None, 1, "Start with --shards 2"),
        (lambda state: shutil.rmtree(state / "shard-1"), 2, "no node has .*shard-1"),
        (lambda state: (state / "shard-1").rename(state / "shard-2"), 2, "no shard.json that matches"),
        (lambda state: (state / "shard-1/shard.json").unlink(), 2, "no shard.json that matches"),
        (lambda state: (state / "shard-1/shard.json").write_text("[]"), 2, "is damaged"),
        (lambda state: (state / "journal.db").touch(), 2, "single server"),
        (foreign, 2, "different clusters"),
    ],
)
def test_a_start_that_would_strand_data_is_refused(state, harm, count, cause):
    harm(state)
    with pytest.raises(ts.errors.Error, match=cause):
        layout.check_labels(state, {"node": layout.labels_in(state)}, count)


def test_a_shard_does_not_start_empty_on_a_node_that_lacks_its_state(start_shards, state):
    cluster = start_shards(count=2, state_dir=state)
    cluster.kill(1)
    shutil.rmtree(state / "shard-1")
    with pytest.raises(AssertionError, match="does not have the shard's state"):
        cluster.start(1)
    assert not (state / "shard-1").exists()
