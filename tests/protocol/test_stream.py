"""The stream, message by message."""

import grpc
import pytest

from support.raw import Raw, RawStream, ints, item, tensor

JOBS = {"shared_name": "jobs"}
MIB = 2**20


@pytest.fixture
def stream(raw):
    with RawStream(raw) as opened:
        yield opened


def begin_put(stream, call, size):
    stream.send(id=call, payload_sizes=[size], map_put={"map": JOBS, "item": item(tensor("UINT8", size, payload=0))})


def test_payloads_go_both_ways_in_chunks_that_may_interleave(stream):
    contents = {1: bytes(range(256)) * 9000, 2: bytes(range(200)) * 300}
    for call, content in contents.items():
        begin_put(stream, call, len(content))
        stream.send(id=call, chunk=content[:5000])
    for call, content in contents.items():
        assert stream.ask(id=call, chunk=content[5000:]).HasField("map_put")
    for content in contents.values():
        reply = stream.ask(id=3, map_pop={"map": JOBS})
        assert reply.payload_sizes == [len(content)]
        assert reply.map_pop.item.fields[0].tensor == tensor("UINT8", len(content), payload=0)
        received = b""
        while len(received) < len(content):
            received += stream.receive().chunk
        assert received == content


def test_a_blocked_call_and_a_half_sent_one_hold_up_nothing_and_can_be_cancelled(stream):
    stream.send(id=1, map_pop={"map": JOBS})
    begin_put(stream, 2, MIB)
    assert stream.ask(id=3, get_stats={}).get_stats.waiters == 1
    for call in (1, 2):
        reply = stream.ask(id=call, cancel=True)
        assert (reply.id, reply.error.reason) == (call, "CANCELLED")
    stream.send(id=2, chunk=bytes(MIB))  # too late, as is a second cancel
    stream.send(id=1, cancel=True)
    stats = stream.ask(id=4, map_stats={"map": JOBS}).map_stats.stats
    assert (stats.size, stats.waiting_consumers) == (0, 0)


def test_a_transfer_cut_half_way_leaves_nothing(start_server, wait_until):
    with Raw(start_server().target) as raw:
        with RawStream(raw) as stream:
            begin_put(stream, 1, 4 * MIB)
            stream.send(id=1, chunk=bytes(2 * MIB))
            assert stream.ask(id=2, get_stats={}).get_stats.used_bytes >= 4 * MIB
        wait_until(lambda: raw.GetStats().used_bytes == 0)
        assert not raw.GetStats().maps


def test_a_bad_transfer_fails_alone(stream):
    begin_put(stream, 1, 10)
    assert "past the end" in stream.ask(id=1, chunk=bytes(11)).error.message
    begin_put(stream, 2, 2**50)
    assert stream.receive().error.reason == "MEMORY_LIMIT"
    begin_put(stream, 3, 0)
    assert stream.receive().error.reason == "INVALID_ARGUMENT"
    assert stream.ask(id=4).error.reason == "UNIMPLEMENTED"
    assert stream.ask(id=5, map_stats={"map": JOBS}).map_stats.stats.total_put == 0


def test_a_client_that_has_sent_its_last_message_still_gets_every_reply(raw, stream, wait_until):
    stream.send(id=1, map_pop={"map": JOBS})
    stream.finish()
    wait_until(lambda: raw.GetStats().waiters == 1)
    raw.MapPut(map=JOBS, item=item(ints(1), key=9))
    assert [reply.map_pop.item.key for reply in stream.replies] == [9]


@pytest.mark.parametrize("slip", ["reused id", "no message"])
def test_a_message_that_breaks_the_protocol_ends_the_stream_and_its_waits(raw, stream, slip, wait_until):
    stream.send(id=1, map_pop={"map": JOBS})
    if slip == "reused id":
        stream.send(id=1, get_stats={})
    else:
        stream.send_bytes(b"\xff")
    with pytest.raises(grpc.RpcError) as caught:
        stream.receive()
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    wait_until(lambda: raw.GetStats().waiters == 0)


def test_a_newer_stream_of_a_client_ends_the_older_and_gives_back_its_takes(raw, session_id, stream):
    raw.MapPut(map=JOBS, item=item(ints(1)))
    stream.ask(id=1, hello={"client": session_id})
    assert stream.ask(id=2, map_take={"map": JOBS | {"session_id": session_id}, "count": 1}).map_take.items
    with RawStream(raw) as newer:
        newer.ask(id=1, hello={"client": session_id})
        assert newer.ask(id=2, map_stats={"map": JOBS}).map_stats.stats.size == 1
    with pytest.raises(grpc.RpcError) as caught:
        stream.receive()
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_the_takes_of_a_group_go_back_with_its_last_stream(raw, session_id, stream, wait_until):
    raw.MapPut(map=JOBS, item=item(ints(1)))
    stream.ask(id=1, hello={"client": "first", "group": session_id})
    with RawStream(raw) as second:
        second.ask(id=1, hello={"client": "second", "group": session_id})
        assert second.ask(id=2, map_take={"map": JOBS | {"session_id": session_id}, "count": 1}).map_take.items
        second.send(id=3, map_pop={"map": JOBS})
        wait_until(lambda: raw.GetStats().waiters == 1)
    wait_until(lambda: raw.GetStats().waiters == 0)
    assert raw.MapStats(map=JOBS).stats.taken == 1
    stream.close()
    wait_until(lambda: raw.MapStats(map=JOBS).stats.size == 1)
