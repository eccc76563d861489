"""How long a session lives."""

import subprocess
import sys

import numpy as np
import pytest

import tensorsession as ts
from support.raw import Raw, RawStream, item, status_of, tensor
from tensorsession import errors

MIB = 2**20
EAGER = {"nanos": 1}  # a renew_interval that has been missed as soon as it is promised


def test_an_idle_client_renews_its_lease_and_a_silent_one_is_told_that_it_expired(start_server, wait_until):
    target = start_server().target
    with Raw(target) as raw, ts.connect(target, lease=1.5) as idle:
        handle = idle.put(np.int8(7))
        silent = raw.CreateSession(lease={"seconds": 3}).session_id
        raw.PutTensor(session_id=silent, tensor=tensor("UINT8", 100))
        wait_until(lambda: raw.GetStats().sessions < 2)
        assert idle.get(handle) == 7
        assert idle.stats().held_bytes == 1
        with pytest.raises(errors.NotFound, match="lease of 3 s") as caught:
            ts.connect(target, session_id=silent)
        assert caught.value.reason == "LEASE_EXPIRED"


def test_a_blocked_call_holds_the_lease(start_server, wait_until):
    with Raw(start_server().target) as raw:
        ref = {"session_id": raw.CreateSession(lease={"seconds": 1}).session_id, "shared_name": "jobs"}
        pop = raw.start("MapPop", map=ref)
        raw.CreateSession(lease={"seconds": 2})
        wait_until(lambda: raw.GetStats().sessions < 2)
        raw.MapPut(map=ref, item=item(tensor("BOOL"), key=4))
        assert pop.result(30).item.key == 4


@pytest.fixture
def tight(start_server):
    """A server with room for two tensors of 3 MiB, and not for three."""
    running = start_server("--max-memory", "8MiB")
    with Raw(running.target) as raw:
        raw.target = running.target
        yield raw


def holder(raw, **promise):
    session_id = raw.CreateSession(**promise).session_id
    raw.PutTensor(session_id=session_id, tensor=tensor("UINT8", 3 * MIB))
    return session_id


def test_a_session_that_broke_its_promise_to_renew_goes_only_when_that_makes_room(tight):
    patient, abandoned = holder(tight), holder(tight, renew_interval=EAGER)
    with ts.connect(tight.target) as session:
        session.put(np.zeros(1000))
        with pytest.raises(errors.ResourceExhausted, match="--max-memory"):
            session.put(np.zeros(7 * MIB, np.uint8))
        assert session.stats().sessions == 3
        with session.put(np.zeros(3 * MIB, np.uint8)), pytest.raises(errors.ResourceExhausted):
            session.put(np.zeros(3 * MIB, np.uint8))
    assert tight.GetStats(session_id=patient).session.handles == 1
    failure = tight.refused("GetStats", session_id=abandoned)
    assert status_of(failure) == ("NOT_FOUND", "SESSION_EVICTED")
    assert "memory ran short" in failure.details()


def test_a_session_is_never_evicted_to_make_room_for_its_own_call(tight):
    holder(tight)
    late = holder(tight, renew_interval=EAGER)
    failure = tight.refused("PutTensor", session_id=late, tensor=tensor("UINT8", 3 * MIB))
    assert status_of(failure) == ("RESOURCE_EXHAUSTED", "MEMORY_LIMIT")
    coming = tensor("UINT8", 3 * MIB, payload=0)
    for request in (
        {"put_tensor": {"session_id": late, "tensor": coming}},
        {"map_put": {"map": {"session_id": late}, "item": item(coming)}},
    ):
        with RawStream(tight) as stream:
            assert stream.ask(id=1, payload_sizes=[3 * MIB], **request).error.reason == "MEMORY_LIMIT"
    assert tight.GetStats(session_id=late).session.handles == 1


@pytest.mark.parametrize("close_on_exit", [True, False])
def test_close_on_exit_says_whether_a_session_ends_with_its_process(server, close_on_exit):
    program = f"""
import tensorsession as ts
session = ts.connect({server.target!r}, close_on_exit={close_on_exit}, lease=60)
dropped = session.put([4])
print(session.id, session.put([1, 2]).export())
del dropped
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert done.stderr == ""
    session_id, exported = done.stdout.split()
    if close_on_exit:
        with pytest.raises(errors.NotFound, match="it was closed"):
            ts.connect(server.target, session_id=session_id)
        return
    with ts.connect(server.target, session_id=session_id) as joined:
        assert joined.get(exported).tolist() == [1, 2]
        assert joined.stats().handles == 1
    with Raw(server.target) as raw:
        raw.CloseSession(session_id=session_id)  # a client that joined did not end it


def test_close_ends_a_session_that_a_with_block_would_not(server):
    with ts.connect(server.target, close_on_exit=False, lease=5) as left:
        pass
    ts.connect(server.target, session_id=left.id).close()
    closed = ts.connect(server.target, close_on_exit=False)
    closed.close()
    with pytest.raises(errors.NotFound, match="it was closed"):
        ts.connect(server.target, session_id=closed.id)
    with Raw(server.target) as raw:
        raw.CloseSession(session_id=left.id)


def test_a_run_frees_dropped_tensors_before_it_needs_their_room(start_server):
    with ts.connect(start_server("--max-memory", "12MiB").target) as session:
        for value in range(5):
            (kept,) = session.run([ts.keep(ts.ops.raw("Fill", [2**20], np.float64(value)))]).outputs
            assert session.get(kept, -1) == value
            del kept
