"""Producers and consumers on a durable map, while connections are cut and delayed and processes are killed.

TENSORSESSION_FAULT_PUTS=2000000 makes a long run, and TENSORSESSION_FAULT_SEED picks other faults.
"""

import copy
import os
import random
import subprocess
import sys
import time
from collections import Counter

import pytest

import tensorsession as ts
from support import fault_workers
from support.fault_history import History
from support.proxy import Proxy
from support.restarts import StoringServer

PUTS = int(os.environ.get("TENSORSESSION_FAULT_PUTS", 100_000))
SEED = os.environ.get("TENSORSESSION_FAULT_SEED", "1")
# Each round has these faults in a random order, spread over this many puts, however fast the machine is.
ROUND = ["kill server"] * 2 + ["restart server", "kill producer", "kill consumer", "cut", "cut later", "mute", "delay"]
PUTS_PER_ROUND = 20_000
FLAGS = "--snapshot-interval", "200ms"

pytestmark = pytest.mark.timeout(300 + PUTS // 500)


class Crew:
    def __init__(self, folder, target):
        self.workers = []
        self.logs = []
        self._folder = folder
        self._target = target
        self._read = {}
        self._batch = {}
        self._acknowledged = 0

    def hire(self, role):
        log = self._folder / f"{role}-{len(self.logs)}.log"
        log.touch()
        command = [sys.executable, fault_workers.__file__, role, str(len(self.logs)), SEED, self._target, log]
        self.logs.append(log)
        self.workers.append((role, subprocess.Popen(command)))

    def kill(self, role, chance):
        worker = chance.choice([worker for worker in self.workers if worker[0] == role])
        assert worker[1].poll() is None, f"a {role} failed"
        self.workers.remove(worker)
        worker[1].kill()
        worker[1].wait()
        self.hire(role)

    def acknowledged(self):
        """How many puts have been, by the producers' logs."""
        assert all(process.poll() is None for _, process in self.workers), "a worker failed"
        for log in self.logs:
            if log.name.startswith("producer"):
                with log.open("rb") as file:
                    file.seek(self._read.get(log, 0))
                    lines = file.read().split(b"\n")[:-1]
                for line in lines:
                    self._read[log] = self._read.get(log, 0) + len(line) + 1
                    self._acknowledged += self._batch[log] if line.startswith(b'["acknowledged"') else 0
                    self._batch[log] = line.count(b"[") - 2
        return self._acknowledged

    def dismiss(self):
        for _, process in self.workers:
            process.kill()
            process.wait()


def inflict(fault, chance, server, proxy, crew):
    proxy.delay = 0
    if fault == "kill server":
        proxy.swallow_replies = chance.random() < 0.5  # so that it dies with commits that nobody has heard of
        time.sleep(chance.uniform(0, 0.05))
        server.kill()
        proxy.cut()
        server.start(*FLAGS)
    elif fault == "restart server":
        server.restart(*FLAGS)
    elif fault.startswith("kill"):
        crew.kill(fault.removeprefix("kill "), chance)
    elif fault == "cut later":
        proxy.cut_after_request_bytes = chance.randrange(1, 50_000)
    elif fault == "delay":
        proxy.delay = chance.uniform(0.001, 0.02)
    else:
        proxy.swallow_replies = fault == "mute"
        time.sleep(chance.uniform(0, 0.05))
        proxy.cut()


def run_with_faults(server, proxy, crew):
    chance, inflicted = random.Random(SEED), Counter()
    for role in ("producer", "consumer") * 2:
        crew.hire(role)
    for start in range(0, PUTS, PUTS_PER_ROUND):
        moments = sorted(chance.randrange(start + 1, start + PUTS_PER_ROUND) for _ in ROUND)
        for moment, fault in zip(moments, chance.sample(ROUND, len(ROUND)), strict=True):
            while crew.acknowledged() < moment:
                time.sleep(0.005)
            inflict(fault, chance, server, proxy, crew)
            inflicted[fault] += 1
    proxy.delay = 0
    while crew.acknowledged() < PUTS:
        time.sleep(0.005)
    print(f"seed {SEED}: {dict(inflicted)}")


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """The history, and the server's stats once the map has been drained."""
    folder = tmp_path_factory.mktemp("faults")
    server = StoringServer(folder / "state", *FLAGS)
    with Proxy(server.target) as proxy:
        crew = Crew(folder, proxy.target)
        try:
            run_with_faults(server, proxy, crew)
            with ts.connect(server.target) as session:
                session.staging_map(**fault_workers.MAP).close()
                assert [process.wait(60) for _, process in crew.workers] == [0] * len(crew.workers)
                drained = session.stats()
            server.crash()
            with ts.connect(server.target) as session:
                recovered = session.stats()
        finally:
            crew.dismiss()
            server.stop()
    history = History(total_put=recovered.maps[0].total_put, total_popped=recovered.maps[0].total_popped)
    for log in crew.logs:
        history.read(log)
    return history, drained, recovered


def test_each_acknowledged_put_is_committed_once_and_whole(outcome):
    history, _, _ = outcome
    assert len(history.acknowledged) >= PUTS
    assert history.faults() == []


def test_the_ledger_returns_to_zero(outcome):
    for stats in outcome[1:]:
        assert (stats.held_bytes, stats.waiters, stats.maps[0].size, stats.maps[0].taken) == (0, 0, 0, 0)


def test_the_checker_catches_a_planted_loss_and_a_planted_repeat(outcome):
    history = outcome[0]
    doubtful = {item for take in history.maybe_committed for item in take}
    take = next(take for take in history.committed if not doubtful.intersection(take))
    item = take[0]
    lossy, repeating, miscounted = (copy.copy(history) for _ in range(3))
    lossy.committed = [each[1:] if each is take else each for each in history.committed]
    repeating.committed = [*history.committed, [item]]
    miscounted.total_popped += 1  # a repeat by a consumer that died before it could tell

    assert lossy.faults() == [f"1 lost, such as {item}"]
    assert repeating.faults() == [f"1 repeated, such as {item}"]
    assert "the server counts" in miscounted.faults()[0]
