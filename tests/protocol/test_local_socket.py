"""The local socket's guards."""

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
from support.raw import RawSocket
from tensorsession._items import item_to_send
from tensorsession._protocol import frames, memory
from tensorsession._protocol import messages as m
from tensorsession._protocol.payloads import slabs

pytestmark = pytest.mark.skipif(not memory.HAS_FILES, reason="the local socket needs Linux's memory files")

JOBS = m.MapRef("jobs")
SIZE = memory.FILE_BYTES
ITEM = item_to_send(None, np.zeros(SIZE, np.uint8))


def memory_files(server):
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


@pytest.mark.parametrize("local", [True, False])
def test_a_wrong_ticket_gets_no_proof(raw, local):
    with RawSocket(raw, local=local, ticket=bytes(frames.SECRET_BYTES)) as framed:
        assert not framed.proved
        assert framed.receive() is None


@pytest.mark.parametrize("local", [True, False])
def test_a_wrong_secret_gets_no_call_through(raw, local):
    with RawSocket(raw, local=local, secret=bytes(frames.SECRET_BYTES)) as framed:
        with contextlib.suppress(ConnectionError):
            framed.send(1, m.GetMapStats(JOBS))
        assert framed.receive() is None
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
    with RawSocket(raw) as framed:
        framed.send(1, m.MapPut(JOBS, ITEM))
        framed.send_file(1, bad[0])
        assert "sealed memory file" in framed.receive().message
        framed.send(1, m.MapPut(JOBS, ITEM))
        framed.send_file(1, good)
        assert framed.receive() == m.Key(0)
    for descriptor in (*bad, good):
        os.close(descriptor)
    assert raw.MapStats(map={"shared_name": "jobs"}).stats.size == 1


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
        watcher.submit(watcher.stats).result()  # which opens its background connection
        before = len(os.listdir(descriptors))
        with subprocess.Popen([sys.executable, "-c", program, server.target]) as client:
            try:
                wait_until(lambda: watcher.stats().waiters == 1)
                assert memory_files(server) == (4, 4)
            finally:
                client.kill()
        wait_until(lambda: memory_files(server) == (0, 0) and len(os.listdir(descriptors)) <= before)
        assert watcher.stats().held_bytes == 0


def test_files_that_belong_to_no_call_are_closed(raw, server, wait_until):
    descriptor = memory_file(SIZE, "SHRINK", "GROW", "WRITE")
    with RawSocket(raw) as framed:
        for call in range(20):
            framed.send_file(call, descriptor)
        framed.send(1, m.MapPutMany(JOBS, [ITEM, ITEM]))
        framed.send_file(1, descriptor)
        framed.send(2, m.GetStats())
        assert framed.receive().used_bytes > 2 * SIZE
    os.close(descriptor)
    wait_until(lambda: memory_files(server) == (0, 0))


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
        list(memory.fill(file := memory.new_file(size), size, slabs(array, memory.HUGE_PAGE_BYTES)))
        mapped = memory.map_file(file, size, writable=True)
        assert np.array_equal(mapped, array)


def test_an_item_of_many_small_tensors_is_one_file_and_its_scalars_do_not_keep_it(start_server, wait_until):
    server = start_server()
    weights = {f"layer{n}": np.full(SIZE // 100 + n, n, np.uint8) for n in range(150)} | {"step": np.array(7)}
    with ts.connect(server.target, transport="local") as session:
        staging = session.staging_map()
        staging.put(0, weights)
        assert memory_files(server) == (1, 1)
        got = staging.pop()[1]
        assert list(got) == list(weights) and all(np.array_equal(got[name], weights[name]) for name in got)
        assert memory.owner_of(got["layer0"]) is memory.owner_of(got["layer149"])
        assert memory.owner_of(got["layer0"]).sealed and not isinstance(memory.owner_of(got["step"]), memory.Mapping)
        wait_until(lambda: memory_files(server) == (0, 0))


def test_shared_memory_works_in_a_python_that_lacks_its_names(start_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import fcntl, os\n"
        "for module in (fcntl, os):\n"
        "    for name in [name for name in vars(module) if 'SEAL' in name or 'MFD' in name or 'memfd' in name]:\n"
        "        delattr(module, name)\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    server = start_server(env=environment)
    program = f"""
import numpy as np, tensorsession as ts
ts.connect({server.target!r}, transport="local").staging_map(shared_name="jobs").put(0, np.ones({SIZE}, np.uint8))
"""
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=60)
    assert memory_files(server) == (1, 1)
