"""What is in flight is bounded on both sides, and counts toward the server's memory."""

import asyncio

import numpy as np
import pytest

import tensorsession as ts
from support.raw import Raw, RawSocket, item, status_of, tensor
from tensorsession._protocol import messages as m

MIB = 2**20


@pytest.fixture
def server(start_server):
    return start_server("--max-memory", "64MiB")


@pytest.mark.parametrize("transport", ["local", "tcp", "stream"])
def test_submit_waits_while_a_full_map_has_a_quarter_of_the_memory(session, threads, wait_until):
    jobs, futures = session.staging_map(capacity=1), []

    def produce():
        for key in range(100):
            futures.append(session.submit(jobs.put, key, np.zeros(MIB, np.uint8)))

    producing = threads.submit(produce)
    wait_until(lambda: jobs.stats().waiting_producers == 15)
    session.submit(session.staging_map(shared_name="other").put, 0, np.zeros(MIB, np.uint8)).result(30)
    assert len(futures) == 16
    assert sorted(jobs.pop(timeout=30)[0] for _ in range(100)) == list(range(100))
    producing.result(30)


def test_asyncio_puts_wait_their_turn_or_time_out_and_pops_pass_them(server):
    async def main():
        async with ts.aio.connect(server.target) as session:
            jobs, array = await session.staging_map(capacity=1), np.zeros(MIB, np.uint8)
            puts = asyncio.gather(*(jobs.put(key, array) for key in range(100)))
            while (await jobs.stats()).waiting_producers < 16:
                await asyncio.sleep(0.005)
            with pytest.raises(ts.errors.DeadlineExceeded, match="window"):
                await jobs.put(-1, array, timeout=0.01)
            assert sorted([(await jobs.pop())[0] for _ in range(100)]) == await puts

    asyncio.run(main())


def test_a_reply_that_is_not_read_counts_once_until_its_connection_ends(server, session, wait_until):
    session.staging_map(shared_name="jobs").put(0, np.zeros(20 * MIB, np.uint8))
    with Raw(server.target) as raw, RawSocket(raw, local=False) as framed:
        for number in range(3):
            framed.send(number, m.MapPeek(m.MapRef("jobs"), 0))
        framed.send(3, m.MapClear(m.MapRef("jobs")))
        wait_until(lambda: session.stats().held_bytes == 0)
        assert 20 * MIB < session.stats().used_bytes < 21 * MIB
    wait_until(lambda: session.stats().used_bytes < MIB)


def test_a_unary_reply_that_is_larger_than_the_memory_limit_is_refused(server):
    with Raw(server.target) as raw:
        session_id = raw.CreateSession(graph={"node": [{"name": "x", "op": "Placeholder"}]}).session_id
        handle = raw.PutTensor(session_id=session_id, tensor=tensor("UINT8", 40 * MIB)).handle
        assert len(raw.GetTensor(session_id=session_id, handle=handle).tensor.tensor_content) == 40 * MIB
        feeds = [{"name": "x", "tensor": {"handle": handle}}]
        failure = raw.refused("Run", session_id=session_id, feeds=feeds, fetches=["x"] * 8)
        assert status_of(failure) == ("RESOURCE_EXHAUSTED", "MEMORY_LIMIT")
        raw.MapPut(map={"shared_name": "jobs"}, item=item(tensor("UINT8", 20 * MIB)))
        assert raw.MapPop(map={"shared_name": "jobs"}, max_reply_bytes=21 * MIB).item.fields  # a full server drains
