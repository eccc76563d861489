"""The local lane's guards."""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensorsession as ts
from support.raw import RawLane, item, tensor
from tensorsession._wire import lane, memory
from tensorsession._wire.transfer import copy_to_file

pytestmark = pytest.mark.skipif(not memory.HAS_FILES, reason="the lane needs Linux's memory files")

JOBS = {"shared_name": "jobs"}
SIZE = memory.FILE_BYTES
PUT = {"id": 1, "payload_sizes": [SIZE], "map_put": {"map": JOBS, "item": item(tensor("UINT8", SIZE, payload=0))}}


def lane_files(server):
    """How many memory files the server has open, and how many it has mapped."""
    process = Path(f"/proc/{server.process.pid}")
    opened = 0
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            opened += "memfd:tensorsession" in os.readlink(descriptor)
    return opened, (process / "maps").read_text().count("memfd:tensorsession")


def memory_file(size, *seals):
    import fcntl

    descriptor = os.memfd_create("tensorsession", os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, sum(getattr(fcntl, f"F_SEAL_{seal}") for seal in seals))
    return descriptor


def disk_file():
    with tempfile.TemporaryFile() as file:
        file.truncate(SIZE)
        return os.dup(file.fileno())


def test_a_wrong_ticket_gets_no_proof(raw):
    with RawLane(raw, ticket=bytes(lane.SECRET_BYTES)) as door:
        assert not door.proved
        assert door.receive() is None


def test_a_wrong_secret_gets_no_call_through(raw):
    with RawLane(raw, secret=bytes(lane.SECRET_BYTES)) as door:
        with contextlib.suppress(ConnectionError):
            door.send(id=1, map_stats={"map": JOBS})
        assert door.receive() is None
    assert not raw.GetStats().maps


@pytest.mark.parametrize(
    "make",
    [
        lambda: memory_file(SIZE),
        lambda: memory_file(SIZE, "SHRINK", "GROW"),
        lambda: memory_file(SIZE, "WRITE", "GROW"),
        lambda: memory_file(SIZE - 1, "SHRINK", "GROW", "WRITE"),
        lambda: memory_file(SIZE + 1, "SHRINK", "GROW", "WRITE"),
        disk_file,
        os.pipe,
    ],
    ids=["unsealed", "writable", "shrinkable", "short", "long", "on disk", "pipe"],
)
def test_only_a_sealed_file_of_the_right_size_is_taken(raw, make):
    bad, good = np.atleast_1d(make()).tolist(), memory_file(SIZE, "SHRINK", "GROW", "WRITE")
    with RawLane(raw) as door:
        door.send(**PUT)
        door.send_file(1, bad[0])
        assert "sealed memory file" in door.receive().error.message
        door.send(**PUT)
        door.send_file(1, good)
        assert door.receive().HasField("map_put")
    for descriptor in (*bad, good):
        os.close(descriptor)
    assert raw.MapStats(map=JOBS).stats.size == 1


@pytest.mark.parametrize("size", [16, 100_000, SIZE])
def test_no_write_of_a_clients_reaches_a_held_tensor(server, size):
    with ts.connect(server.target, transport="local") as session:
        mine = np.ones(size, np.uint8)
        shared = ts.Tensor.allocate("uint8", [size], shared=True)
        shared.numpy()[:] = 1
        handles = [session.put(mine), session.put(shared)]
        mine[:] = shared.numpy()[:] = 2
        for handle in handles:
            session.get(handle)[:] = 3
            assert (session.get(handle) == 1).all()
        assert (session.get(session.put(shared)) == 2).all()


def test_a_killed_client_leaks_no_descriptor_or_memory(start_server, wait_until):
    server = start_server()
    program = f"""
import sys, numpy as np, tensorsession as ts
session = ts.connect(sys.argv[1], transport="local", lease=2)
held = [session.put(np.ones({SIZE}, np.uint8)) for _ in range(3)]
full = session.staging_map(shared_name="full", capacity=1)
full.put(None, np.zeros(0))
full.put(None, np.ones({SIZE}, np.uint8))
"""
    with ts.connect(server.target, transport="local") as watcher:
        descriptors = Path(f"/proc/{server.process.pid}/fd")
        before = len(os.listdir(descriptors))
        with subprocess.Popen([sys.executable, "-c", program, server.target]) as client:
            try:
                wait_until(lambda: watcher.stats().waiters == 1)
                assert lane_files(server) == (4, 4)
            finally:
                client.kill()
        wait_until(lambda: lane_files(server) == (0, 0) and len(os.listdir(descriptors)) <= before)
        assert watcher.stats().held_bytes == 0


def test_files_that_belong_to_no_call_are_closed(raw, server, wait_until):
    descriptor = memory_file(SIZE, "SHRINK", "GROW", "WRITE")
    with RawLane(raw) as door:
        for call in range(20):
            door.send_file(call, descriptor)
        door.send(**PUT | {"payload_sizes": [SIZE, SIZE]})
        door.send_file(1, descriptor)
        assert door.ask(id=2, get_stats={}).id == 2
    os.close(descriptor)
    wait_until(lambda: lane_files(server) == (0, 0))


def test_more_large_tensors_can_be_held_than_the_server_has_descriptors(start_server):
    server, limit = start_server(), 48
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    with ts.connect(server.target, transport="local") as session:
        handles = [session.put(np.full(SIZE, number, np.uint8)) for number in range(limit + 8)]
        with ts.connect(server.target, session_id=session.id, transport="local") as latecomer:
            for number, handle in enumerate(handles):
                assert (latecomer.get(handle) == number).all()


@pytest.mark.parametrize("size", [memory.FILE_BYTES, memory.FILE_BYTES + 1, 19 * 2**20 + 4097])
def test_a_file_holds_every_byte_wherever_its_huge_pages_end(size):
    pairs = np.random.default_rng(size).integers(1, 256, (size, 2), np.uint8)
    for array in (pairs[:, 0], pairs[:, 1].copy()):
        mapped = memory.map_file(copy_to_file(array), size, writable=True)
        assert np.array_equal(mapped, array)
