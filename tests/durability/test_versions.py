"""Replaced items and their versions, across each kind of restart."""

import itertools
import os

import numpy as np
import pytest

import tensorsession as ts
from tensorsession import errors


@pytest.fixture
def a_day_ago(tmp_path):
    """The environment of a server whose machine's clock has been set back."""
    (tmp_path / "sitecustomize.py").write_text(
        "import time\ntrue_ns = time.time_ns\ntime.time_ns = lambda: true_ns() - 86400 * 10**9\n"
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}


@pytest.mark.parametrize("durable", [False, True])
def test_a_waiting_peek_goes_on_through_a_restart(stored, session, wait_until, durable):
    weights = session.staging_map(shared_name="weights", durable=durable)
    for value in (1.0, 2.0):
        weights.put(0, value, replace=True)
    seen = weights.peek_newer(0)
    waiting = session.submit(weights.peek_newer, 0, seen.version)
    wait_until(lambda: weights.stats().waiting_consumers)

    stored.restart()

    wait_until(lambda: weights.stats().waiting_consumers)
    assert (weights.peek_newer(0).version, weights.peek(0)) == (seen.version, (0, 2.0))
    weights.put(0, 3.0, replace=True)
    assert waiting.result(60).item == 3.0


def test_a_version_that_a_crash_lost_is_not_given_again(stored, session):
    weights = session.staging_map(shared_name="weights")
    weights.put(0, 1.0)
    session.snapshot()
    weights.put(0, 2.0, replace=True)
    lost = weights.peek_newer(0)

    stored.crash()

    with pytest.raises(errors.SessionRestored):
        weights.size()
    with pytest.raises(errors.DeadlineExceeded):
        weights.peek_newer(0, lost.version, timeout=0)
    weights.put(0, 3.0, replace=True)
    assert weights.peek_newer(0, lost.version, timeout=0).item == 3.0


def test_stored_versions_rise_though_the_clock_went_back(stored, session, a_day_ago):
    weights = session.staging_map(shared_name="weights", durable=True)
    weights.put(0, 1.0)
    seen = weights.peek_newer(0)
    weights.pop(0)

    stored.stop()
    stored.start(env=a_day_ago)

    weights.put(0, 2.0)
    assert weights.peek_newer(0).version == seen.version + 1


def test_a_server_with_no_state_gives_its_item_to_one_who_knew_another(start_server, a_day_ago):
    versions = [0]
    for env in (None, None, a_day_ago):
        with ts.connect(start_server(env=env).target) as session:
            weights = session.staging_map(shared_name="weights")
            weights.put(0, 1.0, replace=True)
            versions.append(weights.peek_newer(0, versions[-1], timeout=0).version)
    assert versions[3] < versions[1] < versions[2]


def test_a_kill_leaves_the_old_item_or_the_new(stored, threads, wait_until):
    acknowledged = []

    def publish(weights):
        for step in itertools.count(len(acknowledged)):
            weights.put(0, {"large": np.full(200_000, step), "step": step}, replace=True)
            acknowledged.append(step)

    for count in (3, 9, 12):
        with ts.connect(stored.target, reconnect_timeout=0) as session:
            publishing = threads.submit(publish, session.staging_map(shared_name="weights", durable=True))
            wait_until(lambda count=count: len(acknowledged) >= count)
            stored.kill()
            assert isinstance(publishing.exception(60), errors.Unavailable)
        stored.start()
        with ts.connect(stored.target) as session:
            _, item = session.staging_map(shared_name="weights").peek(0, timeout=0)
            assert item["step"] - acknowledged[-1] in (0, 1) and (item["large"] == item["step"]).all()
            assert session.stats().held_bytes == item["large"].nbytes + item["step"].nbytes


def test_the_journal_does_not_grow_with_replacements(stored, session):
    weights = session.staging_map(shared_name="weights", durable=True)
    for step in range(200):  # 50 MiB
        weights.put(0, np.full(2**15, step), replace=True)
    assert sum(path.stat().st_size for path in stored.directory.iterdir()) < 8 * 2**20
