"""A client of one replay system, in a process of its own: `python replay_systems.py SYSTEM ADDRESS BYTES CAPACITY`.

It reads a call from each line, and prints how many items a second that moved. Reverb needs its own environment, so
each system imports only what it uses.
"""

from __future__ import annotations

import json
import sys
import time
from typing import Any

import numpy as np

BATCH, EXPONENT = 256, 0.6


class System:
    def __init__(self, address: str, size: int, capacity: int) -> None:
        random = np.random.default_rng(0)
        self.batch = {
            "obs": random.integers(256, size=(BATCH, size - 16), dtype=np.uint8),
            "action": random.integers(9, size=BATCH),
            "reward": random.random(BATCH),
        }
        self.steps = [{name: column[row] for name, column in self.batch.items()} for row in range(BATCH)]
        self.priorities = random.random(BATCH) + 0.1
        self.open(address, capacity)

    def open(self, address: str, capacity: int) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Returns once the server has all that was written."""


class Ours(System):
    def open(self, address: str, capacity: int) -> None:
        import tensorsession as ts

        session = ts.connect(address, transport="tcp")
        self.replay = session.replay_buffer("r", capacity=capacity, sampler="prioritized", priority_exponent=EXPONENT)
        self.writer, self.samples = self.replay.writer(), self.replay.batches(BATCH)
        self.flush = self.writer.flush

    def add_batch(self) -> None:
        self.replay.add_batch(self.batch)

    def write(self) -> None:
        for step in self.steps:
            self.writer.append(step)

    def sample(self) -> None:
        self.replay.set_priorities(next(self.samples).keys, self.priorities)


class Reverb(System):
    """It has no call for a batch. Its quickest ways are a trajectory writer, and a dataset that prefetches."""

    def open(self, address: str, capacity: int) -> None:
        import reverb
        import tensorflow as tf

        signature = {name: tf.TensorSpec(value.shape, value.dtype) for name, value in self.steps[0].items()}
        self.client, self.samples = reverb.Client(address), None
        self.writer = self.client.trajectory_writer(num_keep_alive_refs=1)
        self.flush = self.writer.flush
        dtypes, shapes = (tf.nest.map_structure(lambda s, a=a: getattr(s, a), signature) for a in ("dtype", "shape"))
        self.dataset = reverb.TrajectoryDataset(address, "r", dtypes, shapes, 2 * BATCH).batch(BATCH)

    def write(self) -> None:
        for step in self.steps:
            self.writer.append(step)
            self.writer.create_item("r", 1.0, {name: column[-1] for name, column in self.writer.history.items()})
        self.writer.end_episode()  # or its history grows without end

    add_batch = write

    def sample(self) -> None:
        self.samples = self.samples or self.dataset.as_numpy_iterator()
        keys = next(self.samples).info.key
        self.client.mutate_priorities("r", dict(zip(keys.tolist(), self.priorities.tolist(), strict=True)))


class Cpprb(System):
    def open(self, address: str, capacity: int) -> None:
        import cpprb

        fields = {name: {"shape": value.shape or 1, "dtype": value.dtype} for name, value in self.steps[0].items()}
        self.replay = cpprb.PrioritizedReplayBuffer(capacity, fields, alpha=EXPONENT)

    def add_batch(self) -> None:
        self.replay.add(**self.batch)

    def write(self) -> None:
        for step in self.steps:
            self.replay.add(**step)

    def sample(self) -> None:
        self.replay.update_priorities(self.replay.sample(BATCH)["indexes"], self.priorities)


def serve_reverb(port: int, capacity: int) -> None:
    import reverb

    selectors = reverb.selectors.Prioritized(EXPONENT), reverb.selectors.Fifo()
    reverb.Server([reverb.Table("r", *selectors, capacity, reverb.rate_limiters.MinSize(1))], port).wait()


def main(name: str, address: str, size: str, capacity: str) -> None:
    if name == "ReverbServer":
        return serve_reverb(int(address), int(capacity))
    system: Any = globals()[name](address, int(size), int(capacity))
    for line in sys.stdin:
        verb, seconds, least = json.loads(line)
        began, count = time.perf_counter(), 0
        while count < least or time.perf_counter() - began < seconds:
            getattr(system, verb)()
            count += BATCH
        system.flush()
        print(count / (time.perf_counter() - began), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
