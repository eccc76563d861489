"""What a pipeline cannot do is an error, and no hang."""

import concurrent.futures

import numpy as np
import pytest

import tensorsession as ts
from support.raw import Raw, ints, item, status_of
from tensorsession import errors
from tensorsession._protocol.placement import Placement


def test_commits_that_wait_only_for_each_other_are_told_so(session, threads):
    def grow(source, target):
        with source.take() as items:
            items.put_batch(target, np.zeros(2))

    own, left, right = (session.staging_map(shared_name=name, capacity=2) for name in ("own", "left", "right"))
    for staging in (own, left, right):
        staging.put_batch(np.zeros(2))
    alone, *both = (threads.submit(grow, *pair) for pair in ((own, own), (left, right), (right, left)))
    with pytest.raises(errors.ResourceExhausted, match="from map 'own' to map 'own'") as caught:
        alone.result(60)
    assert caught.value.reason == "COMMIT_DEADLOCK" and own.size() == 2
    told = next(iter(concurrent.futures.wait(both, 60, "FIRST_COMPLETED").done))
    assert told.exception().reason == "COMMIT_DEADLOCK"
    left.clear(), right.clear()
    assert sum(each.exception(30) is None for each in both) == 1


def test_a_take_moves_only_the_bytes_of_its_fields_and_outputs_need_no_python(server):
    with Raw(server.target) as raw, ts.connect(server.target) as session:
        staging = session.staging_map(shared_name="m", consumer_groups=["a", "b"])
        staging.put_batch({"small": np.arange(10, dtype=np.uint8), "large": np.zeros((10, 2**20), np.uint8)})
        session_id = raw.CreateSession().session_id
        ref = {"session_id": session_id, "shared_name": "m"}
        taken = raw.MapTake(map=ref, count=10, consumer_group="a", fields=["small"], give_back_after={"seconds": 60})
        assert taken.ByteSize() < 1000 and not taken.attempts
        take = {"session_id": session_id, "take_id": taken.take_id}
        score = {"key": 3, "fields": [{"name": "score", "tensor": ints(7)}]}
        output = {"map": {"shared_name": "out"}, "items": [item(ints(1, 2))]}
        for wrong in ({"give_back": [11]}, {"add_fields": [{"items": [score | {"key": 11}]}]}, {"errors": ["why"]}):
            assert status_of(raw.refused("MapCommit", **take, outputs=[output], **wrong))[0] == "INVALID_ARGUMENT"
        raw.MapRenewTake(**take)
        raw.MapCommit(**take, outputs=[output], add_fields=[{"items": [score]}], give_back=[9], errors=["later"])
        assert raw.MapTake(map=ref, count=1, consumer_group="a", fields=["small"]).attempts == [2]
        with staging.take(consumer_group="b", fields=["score"]) as items:
            assert items == [(3, {"score": 7})]
        assert session.staging_map(shared_name="out").pop_batch(5, min_count=1).data.tolist() == [[1, 2]]
        raw.CloseSession(session_id=session_id)


def test_a_commit_that_would_span_shards_is_refused_untouched(shards):
    shard_of = Placement(3).shard_of_map
    apart = next(name for name in map(str, range(99)) if shard_of("", name) != shard_of("", "in"))
    with ts.connect(shards.target) as session, Raw(shards.target) as raw:
        source, target = session.staging_map(shared_name="in"), session.staging_map(shared_name=apart)
        source.put(0, 0)
        with pytest.raises(errors.FailedPrecondition, match="in braces"), source.take() as items:
            items.put(target, None, 0)
        session_id = raw.CreateSession().session_id
        take_id = raw.MapTake(map={"session_id": session_id, "shared_name": "in"}, count=1).take_id
        outputs = [{"map": {"shared_name": name}, "items": [item(ints(1))]} for name in ("in", apart)]
        refusal = raw.refused("MapCommit", session_id=session_id, take_id=take_id, outputs=outputs)
        assert status_of(refusal) == ("FAILED_PRECONDITION", "NOT_ON_ONE_SHARD")
        assert (source.size(), source.stats().taken, target.size()) == (0, 1, 0)
        raw.CloseSession(session_id=session_id)
        for name, settings in [
            ("in", {"max_attempts": 2, "dead_letter": apart}),
            ("spread", {"partitioned": True, "consumer_groups": ["a"]}),
        ]:
            with pytest.raises(errors.FailedPrecondition, match="shard"):
                session.staging_map(shared_name=name, **settings)


def test_a_partitioned_map_counts_attempts_and_drops_stale_items(shards):
    with ts.connect(shards.target) as session:
        staging = session.staging_map(shared_name="m", partitioned=True)
        staging.put_batch({"x": np.arange(30)}, keys=range(30))
        with staging.take(30) as items:
            items.renew(60)
            for key in range(10):
                items.give_back(key)
        assert staging.drop_below("x", 4) == 4
        with staging.take_batch(6) as batch:
            assert (sorted(batch.keys), set(batch.attempts)) == ([4, 5, 6, 7, 8, 9], {2})
        with pytest.raises(errors.FailedPrecondition, match="partitioned"), staging.take(fields=["x"]):
            pass


def test_a_pipeline_works_on_a_backlog_that_has_spilled(start_server, tmp_path):
    with ts.connect(start_server("--max-memory", "24MiB", "--spill-dir", tmp_path).target) as session:
        staging = session.staging_map(shared_name="m", spill=True, consumer_groups=["score", "train"])
        for numbers in np.arange(6400).reshape(-1, 100):
            staging.put_batch({"n": numbers, "id": numbers // 4, "data": numbers[:, None].repeat(1000, 1)})
        assert staging.stats().spilled_bytes and staging.drop_below("n", 400) == 400
        for _ in range(100):
            with staging.take_batch(60, consumer_group="score", fields=["data"]) as batch:
                batch.add_fields({"reward": -batch.data["data"][:, -1]})
        for start in range(400, 6400, 200):
            with staging.take_batch(200, consumer_group="train", group_by="id", group_size=4) as batch:
                assert batch.data["n"].tolist() == batch.data["data"][:, 0].tolist() == list(range(start, start + 200))
                assert not (batch.data["n"] + batch.data["reward"]).any()
        assert session.stats().held_bytes == 0
