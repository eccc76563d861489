"""Producers and consumers on a durable map, while connections are cut and delayed and processes are killed.

TENSORSESSION_FAULT_PUTS=2000000 makes a long run, and TENSORSESSION_FAULT_SEED picks other faults.

A site is a server or a cluster. It has a `target`, and the `proxies` through which the workers reach it; `kill()` and
`revive()` crash a server, `restart()` stops one in good order, and `crash_all()` returns once all serve again. A
cluster may have `kill_node()` and `resize(chance)` too.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter

import tensorsession as ts
from support import fault_workers
from support.fault_history import History

PUTS = int(os.environ.get("TENSORSESSION_FAULT_PUTS", 100_000))
SEED = os.environ.get("TENSORSESSION_FAULT_SEED", "1")
# Each round has these faults in a random order, spread over this many puts, however fast the machine is.
ROUND = ["kill server"] * 2 + ["restart server", "kill producer", "kill consumer", "cut", "cut later", "mute", "delay"]
PUTS_PER_ROUND = 20_000
MAP = {"shared_name": "work", "capacity": 2000, "durable": True}


class Crew:
    def __init__(self, folder, target, settings):
        self.workers = []
        self.logs = []
        self._folder = folder
        self._told = target, json.dumps(settings)
        self._read = {}
        self._batch = {}
        self._acknowledged = 0

    def hire(self, role):
        log = self._folder / f"{role}-{len(self.logs)}.log"
        log.touch()
        command = [sys.executable, fault_workers.__file__, role, str(len(self.logs)), SEED, *self._told, log]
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


def inflict(fault, chance, site, crew):
    def on_proxies(**settings):
        for proxy in site.proxies:
            vars(proxy).update(settings)

    on_proxies(delay=0)
    if fault in ("kill server", "kill node"):
        on_proxies(swallow_replies=chance.random() < 0.5)  # so that it dies with commits that nobody has heard of
        time.sleep(chance.uniform(0, 0.05))
        site.kill() if fault == "kill server" else site.kill_node()
        for proxy in site.proxies:
            proxy.cut()
        site.revive()
    elif fault == "resize":
        site.resize(chance)
    elif fault == "restart server":
        site.restart()
    elif fault.startswith("kill"):
        crew.kill(fault.removeprefix("kill "), chance)
    elif fault == "cut later":
        on_proxies(cut_after_request_bytes=chance.randrange(1, 50_000))
    elif fault == "delay":
        on_proxies(delay=chance.uniform(0.001, 0.02))
    else:
        on_proxies(swallow_replies=fault == "mute")
        time.sleep(chance.uniform(0, 0.05))
        for proxy in site.proxies:
            proxy.cut()


def _work_with_faults(site, crew, puts, once):
    chance, inflicted = random.Random(SEED), Counter()
    for role in ("producer", "consumer") * 2:
        crew.hire(role)
    for start in range(0, puts, PUTS_PER_ROUND):
        faults = ROUND + (once if start == 0 else [])
        moments = sorted(chance.randrange(start + 1, start + PUTS_PER_ROUND) for _ in faults)
        for moment, fault in zip(moments, chance.sample(faults, len(faults)), strict=True):
            while crew.acknowledged() < moment:
                time.sleep(0.005)
            inflict(fault, chance, site, crew)
            inflicted[fault] += 1
    for proxy in site.proxies:
        proxy.delay = 0
    while crew.acknowledged() < puts:
        time.sleep(0.005)
    print(f"seed {SEED}: {dict(inflicted)}")


def _whole_stats(session):
    """Once each shard has found the others again, and has heard that the last worker is gone."""
    give_up = time.monotonic() + 60
    while ((stats := session.stats()).missing_shards or stats.waiters) and time.monotonic() < give_up:
        time.sleep(0.05)
    return stats


def run_with_faults(site, folder, puts=PUTS, once=(), **settings):
    """The history, then the stats once the map has been drained, and again after a last crash."""
    settings = MAP | settings
    crew = Crew(folder, site.proxies[0].target, settings)
    try:
        _work_with_faults(site, crew, puts, list(once))
        for proxy in site.proxies:
            proxy.cut_after_request_bytes = None
        with ts.connect(site.target, timeout=None, reconnect_timeout=None) as session:
            session.staging_map(**settings).close()
            assert [process.wait(60) for _, process in crew.workers] == [0] * len(crew.workers)
            drained = _whole_stats(session)
        site.crash_all()
        with ts.connect(site.target, timeout=None, reconnect_timeout=None) as session:
            staging = session.staging_map(**settings)
            totals, recovered = staging.stats(), _whole_stats(session)
            staging.delete()
    finally:
        crew.dismiss()
    history = History(total_put=totals.total_put, total_popped=totals.total_popped)
    for log in crew.logs:
        history.read(log, takes_are_whole=not totals.partitioned)
    return history, drained, recovered
