"""Express calls on the lane, whose replies leave before the server's books are up to date."""

import itertools
import secrets

import pytest

from support.raw import RawLane, item, tensor
from tensorsession._wire import express
from tensorsession.v1.stream_pb2 import StreamRequest

SIZE = 8000


@pytest.fixture
def jobs(session_id):
    return {"session_id": session_id}


@pytest.fixture
def message(jobs):
    """A put of `content`, or a pop, whose id is its sequence number."""
    client = secrets.token_bytes(16)
    put = express.outline_of(StreamRequest(map_put={"map": jobs, "item": item(tensor("UINT8", SIZE))}))
    pop = express.outline_of(StreamRequest(map_pop={"map": jobs}))

    def build(sequence, content=b""):
        outline = put if content else pop
        length = express.padded_length(express.REQUEST.size + len(outline) + len(content))
        start = express.REQUEST.pack(express.TAG, length, False, len(outline), sequence, 0, client, sequence, 0)
        return start + outline + content

    return build


def test_replies_that_overflow_the_socket_arrive_whole_and_in_order(raw, jobs, message):
    contents, sequence = [secrets.token_bytes(SIZE) for _ in range(1000)], itertools.count(1)
    with RawLane(raw) as door:
        for content in contents:
            door.send_bytes(message(next(sequence), content))
            door.send_bytes(message(next(sequence)))
        popped = [door.receive().express[-SIZE:] for _ in range(2 * len(contents))][1::2]
    assert popped == contents
    stats = raw.MapStats(map=jobs).stats
    assert (stats.size, stats.total_put, stats.total_popped) == (0, len(contents), len(contents))


def test_a_repeat_right_behind_a_call_gets_its_reply_and_a_stale_one_is_refused(raw, jobs, message):
    first, second = bytes(SIZE), bytes([1]) * SIZE
    with RawLane(raw) as door:
        for each in [message(1, first)] * 2 + [message(2, second)] + [message(3)] * 2 + [message(2, second)]:
            door.send_bytes(each)
        put, put_again, _, popped, popped_again, stale = (door.receive() for _ in range(6))
    assert put == put_again and popped == popped_again and popped.express.endswith(first)
    assert stale.error.reason == "REPLY_NOT_KEPT"
    stats = raw.MapStats(map=jobs).stats
    assert (stats.size, stats.total_put, stats.total_popped) == (1, 2, 1)
