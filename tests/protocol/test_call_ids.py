"""`CallId`: a call that is sent again is never applied twice."""

import secrets

import pytest

from support.raw import PATIENCE, Raw, RawStream, ints, item, status_of, tensor

JOBS = {"shared_name": "jobs"}


@pytest.fixture
def call():
    client = secrets.token_hex(8)
    return lambda sequence, **fields: {"client": client, "sequence": sequence, **fields}


def test_a_repeat_gets_the_kept_reply(raw, call):
    puts = [raw.MapPut(map=JOBS, item=item(ints(1)), call_id=call(1)) for _ in range(2)]
    raw.MapPut(map=JOBS, item=item(ints(2)))
    pops = [raw.MapPop(map=JOBS, call_id=call(2, retry_of_epoch=epoch)) for epoch in (0, puts[0].epoch)]
    assert puts[0] == puts[1]
    assert pops[0] == pops[1]
    stats = raw.MapStats(map=JOBS).stats
    assert (stats.total_put, stats.total_popped) == (2, 1)


def test_a_repeat_of_a_failed_call_fails_alike_though_it_would_now_succeed(raw, call):
    first = raw.refused("MapPop", map=JOBS, timeout={}, call_id=call(1))
    raw.MapPut(map=JOBS, item=item(ints(1)))
    assert raw.refused("MapPop", map=JOBS, timeout={}, call_id=call(1)).details() == first.details()


def test_the_id_of_another_kind_of_call_is_refused(raw, call):
    raw.MapPut(map=JOBS, item=item(ints(1)), call_id=call(1))
    with RawStream(raw) as stream:
        stream.send(id=1, map_pop={"map": JOBS, "key": -1, "call_id": call(2)})
        for sequence, earlier in [(1, "MapPut"), (2, "MapPop")]:
            assert earlier in stream.ask(id=2, map_clear={"map": JOBS, "call_id": call(sequence)}).error.message
    assert raw.MapStats(map=JOBS).stats.size == 1


def test_a_retry_joins_the_call_that_is_parked(raw, call):
    pop = {"map": JOBS, "call_id": call(1)}
    with RawStream(raw) as stream:
        stream.send(id=1, map_pop=pop)
        stream.send(id=2, map_pop=pop)
        assert stream.ask(id=3, map_stats={"map": JOBS}).map_stats.stats.waiting_consumers == 1
        unary = raw.start("MapPop", **pop)
        raw.MapPutMany(map=JOBS, items=[item(ints(key), key=key) for key in (7, 8)])
        assert [stream.receive().map_pop.item.key for _ in range(2)] == [7, 7]
    assert unary.result(PATIENCE).item.key == 7
    assert raw.MapStats(map=JOBS).stats.size == 1


def test_a_wait_that_was_cancelled_runs_anew_when_retried(raw, call):
    with RawStream(raw) as stream:
        stream.send(id=1, map_pop={"map": JOBS, "call_id": call(1)})
        assert stream.ask(id=1, cancel=True).error.reason == "CANCELLED"
    raw.MapPut(map=JOBS, item=item(ints(1), key=5))
    assert raw.MapPop(map=JOBS, call_id=call(1)).item.key == 5


def test_a_retry_meant_for_an_earlier_server_is_not_run(raw, call):
    stale = call(1, retry_of_epoch=raw.GetServerInfo().epoch + 1)
    assert status_of(raw.refused("MapPut", map=JOBS, item=item(ints(1)), call_id=stale)) == (
        "ABORTED",
        "SERVER_RESTARTED",
    )
    assert raw.MapStats(map=JOBS).stats.size == 0


def test_kept_replies_are_on_the_ledger_and_bounded(start_server, call):
    with Raw(start_server("--max-kept-replies", "64KiB").target) as raw:
        for size in (25_000, 25_000, 25_000, 100_000, 1):
            raw.MapPut(map=JOBS, item=item(tensor("UINT8", size)))
        pops = [raw.MapPop(map=JOBS, call_id=call(sequence)) for sequence in (1, 2, 3, 4)]
        kept = raw.GetStats()
        assert 50_000 < kept.kept_reply_bytes <= 64 * 1024
        assert raw.MapPop(map=JOBS, call_id=call(3)) == pops[2]
        for pushed_out_or_too_large in (1, 4):
            failure = raw.refused("MapPop", map=JOBS, call_id=call(pushed_out_or_too_large))
            assert status_of(failure) == ("ABORTED", "REPLY_NOT_KEPT")
            assert "--max-kept-replies" in failure.details()

        assert raw.refused("MapPop", map=JOBS, call_id=call(3, acknowledged_below=5)).code().name == "ABORTED"
        freed = raw.GetStats()
        assert (freed.kept_reply_bytes, freed.used_bytes) == (0, kept.used_bytes - kept.kept_reply_bytes)
        assert raw.MapStats(map=JOBS).stats.size == 1


def test_a_withdrawal_cancels_a_wait_or_gives_its_reply_and_never_starts_a_call(raw, call, wait_until):
    waiting = raw.start("MapPop", map=JOBS, call_id=call(1))
    wait_until(lambda: raw.GetStats().waiters == 1)
    assert raw.refused("MapPop", call_id=call(1, withdraw=True)).code().name == waiting.code().name == "CANCELLED"
    raw.MapPutMany(map=JOBS, items=[item(ints(key), key=key) for key in (7, 8)])
    assert raw.refused("MapPop", call_id=call(2, withdraw=True)).code().name == "CANCELLED"
    assert raw.refused("MapPop", map=JOBS, call_id=call(2)).code().name == "CANCELLED"  # it was overtaken
    popped = raw.MapPop(map=JOBS, call_id=call(3))
    assert raw.MapPop(call_id=call(3, withdraw=True)) == popped
    raw.MapClose(map=JOBS)
    raw.MapPutMany(map=JOBS, items=[popped.item], put_back=True)
    assert [each.key for each in raw.MapPopMany(map=JOBS, count=2).items] == [7, 8]
