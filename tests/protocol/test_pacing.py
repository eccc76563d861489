"""Transfers make way for small calls."""

import numpy as np
import pytest

import tensorsession as ts
from support.raw import RawStream, item, tensor
from tensorsession._transport import direct_stream
from tensorsession._wire.pacing import Pacer
from tensorsession._wire.transfer import Outbox
from tensorsession.v1.stream_pb2 import StreamRequest

KIB = 1024
ITEM = {"map": {"shared_name": "paced"}, "item": item(tensor("UINT8", 2**26, payload=0))}


def paces_beside(stream, small_calls):
    """Sends small calls and a chunk together, and returns the `Pace` messages that come of it."""
    for call in range(small_calls):
        stream.send(id=10 + call, get_server_info={})
    stream.send(id=1, chunk=bytes(2 * KIB))
    stream.send(id=3)  # refused, after all the rest
    paces = []
    while (reply := stream.receive()).id != 3:
        paces += [reply.pace] if reply.HasField("pace") else []
    return paces


def test_pacing_is_on_only_while_small_calls_come_beside_a_transfer(raw, wait_until):
    with RawStream(raw) as stream:
        stream.ask(id=1, hello={"client": "follower", "follows_pace": True})
        stream.send(id=1, payload_sizes=[2**26], map_put=ITEM)
        assert not paces_beside(stream, 0)
        wait_until(lambda: any(pace.on and pace.read_bytes > 4 * KIB for pace in paces_beside(stream, 5)))
        wait_until(lambda: any(not pace.on for pace in paces_beside(stream, 0)))


def test_a_client_that_did_not_ask_is_never_paced(raw):
    with RawStream(raw) as stream:
        stream.ask(id=1, hello={"client": "stranger"})
        stream.send(id=1, payload_sizes=[2**26], map_put=ITEM)
        assert not [pace for _ in range(10) for pace in paces_beside(stream, 5)]


def test_a_paced_sender_holds_chunks_but_not_messages_and_ends_with_its_last_chunk():
    outbox, ended = Outbox(), []
    pacer = Pacer(outbox, StreamRequest)
    pacer.on = True
    outbox.add_transfer(1, pacer.chunks(1, [np.zeros(300 * KIB, np.uint8)]), lambda: ended.append(1))
    first = pacer.pop()
    assert pacer.pop() is None
    outbox.add_message(b"small")
    assert (pacer.pop(), pacer.pop(), ended) == (b"small", None, [])

    pacer.confirm(len(first))

    assert sum(len(StreamRequest.FromString(each).chunk) for each in (first, pacer.pop())) == 300 * KIB
    assert ended == [1] and not outbox


@pytest.mark.parametrize("direct", [direct_stream.AVAILABLE, False])
def test_tensors_cross_whole_beside_small_calls(start_server, monkeypatch, direct, wait_until):
    monkeypatch.setattr(direct_stream, "AVAILABLE", direct)
    sent = np.arange(9 * 2**20 + 3, dtype=np.int32), np.arange(2**20).reshape(1024, 1024).T
    with ts.connect(start_server().target, transport="stream") as session:
        items, pacer = session.staging_map(), session._connection._link._pacer

        def beside_small_calls(*call):
            future, paced = session.submit(*call), False
            while not future.done():
                items.size()
                paced |= pacer.on
            return future.result(), paced

        def both_ways_paced():
            _, put_was_paced = beside_small_calls(items.put, 1, sent)
            (_, received), pop_was_paced = beside_small_calls(items.pop)
            assert all(map(np.array_equal, sent, received))
            return put_was_paced and pop_was_paced

        wait_until(both_ways_paced)
        items.size()
        assert not pacer.on
