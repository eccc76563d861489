"""A shard dies, and comes back at another address."""

import numpy as np
import pytest

import tensorsession as ts
from support.raw import Raw, ints, item, status_of
from support.shards import keys_on, name_on


@pytest.fixture
def server(start_shards, tmp_path):
    return start_shards(state_dir=tmp_path)


def test_the_others_serve_meanwhile_and_clients_find_it_again(server, transport, wait_until):
    with ts.connect(server.target, transport=transport, reconnect_timeout=100) as session:
        lost, kept = (session.staging_map(shared_name=name_on(shard), durable=True) for shard in (1, 2))
        spread = session.staging_map(shared_name=name_on(1), container="c", durable=True, partitioned=True)
        for staging in (lost, kept, spread):
            staging.put_many([(key, key) for key in range(3)])
        server.kill(1)
        wait_until(lambda: session.stats().missing_shards == (1,))
        waiting = session.submit(lost.pop)

        assert kept.pop() == (0, 0)
        for serial in range(10, 16):
            spread.put(None, serial)
        (stranded,) = keys_on(1, 1)
        assert {int(spread.pop()[1]) for _ in range(8)} == {*range(3), *range(10, 16)} - {stranded}
        with pytest.raises(ts.errors.DeadlineExceeded, match="1 of its shards did not answer"):
            spread.pop(timeout=0)
        last = session.submit(spread.pop)

        server.start(1)
        assert (waiting.result(), last.result()) == ((0, 0), (stranded, stranded))
        assert session.stats().missing_shards == ()


def test_a_session_follows_its_shard(server, transport):
    with ts.connect(server.servers[1].target, transport=transport, reconnect_timeout=100) as session:
        handle = session.put(np.arange(3))
        session.staging_map(shared_name=name_on(2)).put(1, 2)
        session.snapshot()
        old_address = session.target
        server.kill(1)
        server.kill(2)
        server.start(2, listen=old_address)  # which must not be taken for shard 1
        server.start(1)
        with pytest.raises(ts.errors.SessionRestored):
            session.get(handle)
        assert session.get(handle).tolist() == [0, 1, 2]
        assert session.staging_map(shared_name=name_on(2)).pop(timeout=30) == (1, 2)
        assert session.target == server.servers[1].target


def test_a_take_that_a_dead_shard_has_part_of_says_so(server):
    with ts.connect(server.target, reconnect_timeout=100) as session:
        spread = session.staging_map(shared_name="spread", durable=True, partitioned=True)
        spread.put_many([(key, key) for key in range(3)])
        with pytest.raises(ts.errors.Aborted, match="2 of the 3") as raised, spread.take(3):
            server.kill(1)
            server.start(1)
        assert (raised.value.reason, spread.pop()[0], spread.size()) == ("TAKE_PARTLY_ENDED", *keys_on(1, 1), 0)


def test_a_stopping_shard_ends_what_it_passed_on_and_never_repeats_it(server, wait_until):
    ref = {"shared_name": name_on(1), "durable": True}
    with Raw(server.target) as raw, Raw(server.servers[1].target) as owner:
        epoch = raw.MapPut(map=ref, item=item(ints(1)), call_id={"client": "c", "sequence": 1}).epoch
        waiting = raw.start("MapPop", map=ref, key=5)
        wait_until(lambda: owner.GetStats(this_shard=True).waiters == 1)
        server.servers[0].stop()
        assert status_of(waiting.exception()) == ("UNAVAILABLE", "SERVER_DRAINING")
        assert owner.GetStats(this_shard=True).waiters == 0
    server.start(0)
    with Raw(server.target) as raw:
        retry = {"client": "c", "sequence": 1, "retry_of_epoch": epoch}
        refused = raw.refused("MapPut", map=ref, item=item(ints(1)), call_id=retry)
        assert (status_of(refused), raw.MapStats(map=ref).stats.size) == (("ABORTED", "SERVER_RESTARTED"), 1)


def test_an_owner_that_comes_back_empty_strands_no_other_partition(start_shards, transport):
    cluster, name = start_shards(), name_on(1)
    with ts.connect(cluster.target, transport=transport, reconnect_timeout=100) as session:
        for used_again in (True, False):
            session.staging_map(shared_name=name, partitioned=True, capacity=50).put_many(dict.fromkeys(range(30), 0))
            told_nothing = session.staging_map(shared_name=name)
            cluster.kill(1)
            cluster.start(1)
            if used_again:
                stats = told_nothing.stats()
                assert (stats.partitioned, stats.size, stats.capacity) == (True, 20, 50)
            with ts.connect(cluster.servers[2].target, transport=transport) as newcomer:
                assert newcomer.map_clear(shared_name=name).dropped_items == 20


def test_a_cancelled_call_is_not_sent_again_when_its_shard_is_back(server, wait_until):
    with ts.connect(server.target, reconnect_timeout=100) as session, Raw(server.target) as raw:
        staging = session.staging_map(shared_name=name_on(1), durable=True)
        staging.put(1, 1)
        with pytest.raises(ts.errors.Aborted), staging.take():
            waiting = raw.start("MapPop", map={"shared_name": name_on(1), "session_id": session.id})
            wait_until(lambda: staging.stats().waiting_consumers)
            server.kill(1)
            waiting.cancel()
            wait_until(lambda: not raw.ListResources(this_shard=True).sessions[0].calls)
            server.start(1)
        assert raw.MapStats(map={"shared_name": name_on(1)}).stats.size == 1


def test_a_shard_that_stays_down_is_an_error_and_no_hang(server):
    with ts.connect(server.target, reconnect_timeout=0.2) as session:
        spread = session.staging_map(shared_name="spread", partitioned=True)
        spread.close()
        server.kill(1)
        for call in (spread.pop, spread.size, spread.clear):
            with pytest.raises(ts.errors.Unavailable):
                call()
