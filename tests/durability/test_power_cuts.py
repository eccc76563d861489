"""A power cut after each write and each sync of a real server, with what was not synced dropped, kept or torn.

Each directory that is left is loaded in this process, as a server for each would take minutes. Some get a server too.
"""

import asyncio
import bisect
import random
import shutil

import numpy as np
import pytest

import tensorsession as ts
from support import disk_trace
from support.restarts import StoringServer
from support.stored_formats import FIXTURES
from tensorsession_server.limits import Limits
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.sessions.host import Host
from tensorsession_server.storage.directory import load

pytestmark = pytest.mark.timeout(300)


def maps_in(directory):
    """By name, each map's keys and tensors in their order."""

    async def run():
        load(directory, host := Host(Limits(max_memory=2**28)))
        maps = {}
        for _, name, found in host.tenant("default").containers:
            if isinstance(found, StagingMap):
                parts = found.store.claim_first(found.store.size)
                items = [item for part in parts for item in (part.items() if part.count > 1 else [part.item()])]
                maps[name] = [(item.key, [each.tolist() for each in item.tensors().values()]) for item in items]
        return {name: items for name, items in maps.items() if items}

    return asyncio.run(run())


def directories(trace, directory):
    """Each one once, with the lengths of the trace at which a power cut could leave it."""
    last = None
    for position, files in disk_trace.crashes(trace, random.Random(0)):
        if (position, files) != last:
            last = position, files
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            for name, content in files.items():
                (directory / name).write_bytes(content)
            yield position


def restart_and_put(directory):
    server = StoringServer(directory)
    try:
        with ts.connect(server.target) as session:
            session.staging_map(shared_name="later", durable=True).put(1, 2)
    finally:
        server.kill()


def changes(session):
    work, plain = session.staging_map(shared_name="work", durable=True), session.staging_map(shared_name="plain")

    def take(count):
        with work.take(count):
            pass

    def publish(value):
        plain.put(0, np.full(3000, value), replace=True)
        plain.put(value, np.full(9000, value))
        session.snapshot()

    yield lambda: work.put(0, np.arange(3))
    yield lambda: work.put_batch(np.arange(4000).reshape(100, 40))
    yield lambda: publish(1)
    yield lambda: work.pop_many(30)
    yield lambda: work.put(0, np.array([b"text"] * 300, object))
    yield lambda: work.put(50, np.arange(9000), replace=True)
    yield lambda: publish(2)
    yield lambda: take(60)
    for step in range(3):  # enough to wear a segment out
        yield lambda step=step: work.put(7, np.array(bytes([step]) * 1_500_000, object), replace=True)
    yield lambda: work.pop(7)
    yield lambda: work.put(8, np.arange(5))
    yield lambda: publish(3)
    yield work.clear
    yield lambda: work.put(9, np.arange(7))
    yield work.delete


def test_what_was_acknowledged_is_there_and_the_rest_is_whole_or_absent(tmp_path):
    state, trace = tmp_path / "state", tmp_path / "trace"
    server = StoringServer(state, env=disk_trace.environment(tmp_path, state))
    acknowledged_at, states = [0], [{}]
    try:
        with ts.connect(server.target, close_on_exit=False) as session:
            for change in changes(session):
                change()
                acknowledged_at.append(trace.stat().st_size)
                maps = [session.staging_map(shared_name=each.shared_name) for each in session.stats().maps]
                pairs = {each.stats().shared_name: each.peek_many(each.keys()) for each in maps if each.size()}
                states.append({name: [(key, [item.tolist()]) for key, item in each] for name, each in pairs.items()})
    finally:
        server.stop()
    assert not (state / "journal.db.000001").exists()

    count = 0
    for count, position in enumerate(directories(trace, tmp_path / "cut"), 1):
        done = bisect.bisect_right(acknowledged_at, position) - 1
        found = maps_in(tmp_path / "cut")
        assert found in states[done : done + 2], f"after {done} changes"
        if count % 29 == 0:
            restart_and_put(tmp_path / "cut")
            assert maps_in(tmp_path / "cut") == found | {"later": [(1, [2])]}
    assert count > 100


@pytest.mark.parametrize("old", ["format_1", "format_2"])
def test_a_migration_that_is_cut_short_runs_again(tmp_path, old):
    state = shutil.copytree(FIXTURES / old / "state", tmp_path / "state")
    expected = maps_in(state)
    StoringServer(state, env=disk_trace.environment(tmp_path, state)).stop()

    count = 0
    for count, _ in enumerate(directories(tmp_path / "trace", tmp_path / "cut"), 1):
        assert maps_in(tmp_path / "cut") == expected
        if count % 9 == 0:
            restart_and_put(tmp_path / "cut")
            assert maps_in(tmp_path / "cut") == expected | {"later": [(1, [2])]}
    assert count > 20 and len(expected) > 1
