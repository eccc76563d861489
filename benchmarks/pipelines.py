"""Three stages in three processes, beside TransferQueue; how soon an idle stage wakes; and a take from a deep map.

The first stage puts batches of 256 items. The second reads their data and adds a reward, and the third reads both.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorsession as ts
from isolation import enter_own_network
from peers.ours import Ours
from report import table, verdict

BATCH, TURNS = 256, 3
STAGES = "generate", "score", "train"
Stage = Callable[[], object]


def our_stages(target: str, size: int) -> dict[str, Stage]:
    session = ts.connect(target, transport="tcp")
    rollouts = session.staging_map(shared_name="rollouts", consumer_groups=STAGES[1:], capacity=16 * BATCH)
    data = np.ones((BATCH, size), np.uint8)

    def score() -> None:
        with rollouts.take_batch(BATCH, consumer_group="score", fields=["data"]) as batch:
            batch.add_fields({"reward": batch.data["data"][:, 0].astype(np.float32)})

    def train() -> None:
        with rollouts.take_batch(BATCH, consumer_group="train", fields=["data", "reward"]) as batch:
            assert batch.data["reward"].sum() == BATCH

    return {"generate": lambda: rollouts.put_batch({"data": data}), "score": score, "train": train}


def their_stages(target: str, size: int) -> dict[str, Stage]:
    import ray
    import torch
    import transfer_queue
    from tensordict import TensorDict

    ray.init(target, namespace="benchmark", logging_level="error", log_to_driver=False)
    transfer_queue.init()
    client = transfer_queue.get_client()
    data = TensorDict({"data": torch.ones(BATCH, size, dtype=torch.uint8)}, BATCH)

    def next_batch(task: str, fields: list[str]) -> Any:
        while not (meta := client.get_meta(fields, BATCH, "rollouts", task_name=task)).size:
            time.sleep(0.002)
        return meta

    def score() -> None:
        meta = next_batch("score", ["data"])
        reward = torch.stack([row[0] for row in client.get_data(meta)["data"].unbind()]).float()
        client.put(TensorDict({"reward": reward}, BATCH), meta)

    def train() -> None:
        meta = next_batch("train", ["data", "reward"])
        assert client.get_data(meta)["reward"].sum() == BATCH
        client.clear_samples(meta)

    return {"generate": lambda: client.put(data, partition_id="rollouts"), "score": score, "train": train}


def _run_stage(pipe: Any, make: Callable[[str, int], dict[str, Stage]], target: str, size: int, name: str) -> None:
    stage = make(target, size)[name]
    while True:
        for _ in range(pipe.recv()):
            stage()
        pipe.send(None)


@contextlib.contextmanager
def processes(work: Callable[..., None], *calls: tuple[Any, ...]) -> Iterator[list[Any]]:
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in calls]
    started = [context.Process(target=work, args=(pipe[1], *call)) for pipe, call in zip(pipes, calls, strict=True)]
    for process, (_, theirs) in zip(started, pipes, strict=True):
        process.start()
        theirs.close()
    try:
        yield [mine for mine, _ in pipes]
    finally:
        for process in started:
            process.kill()
            process.join()


def _rate(pipes: list[Any], batches: int) -> float:
    began = time.perf_counter()
    for pipe in pipes:
        pipe.send(batches)
    for pipe in pipes:
        pipe.recv()
    return batches * BATCH / (time.perf_counter() - began)


def throughput(target: str) -> Iterator[list[str]]:
    os.environ["TQ_NUM_THREADS"] = str(min(8, os.cpu_count() or 1))  # or it logs a warning for each call
    import ray
    import transfer_queue
    from omegaconf import OmegaConf

    address = ray.init("local", namespace="benchmark", num_cpus=8, include_dashboard=False, logging_level="error")[
        "address"
    ]
    transfer_queue.init(OmegaConf.create({"controller": {"polling_mode": True}}))  # or a stage that waits stalls all
    try:
        for label, size, batches, wanted in (("400 B", 400, 400, 10), ("28 KB", 28_240, 60, 3)):
            calls = [
                (make, at, size, name)
                for make, at in ((our_stages, target), (their_stages, address))
                for name in STAGES
            ]
            with processes(_run_stage, *calls) as pipes:
                turns = [(_rate(pipes[:3], batches), _rate(pipes[3:], 16)) for _ in range(TURNS + 1)][1:]
            mine, theirs = (f"{statistics.median(each):,.0f}/s" for each in zip(*turns, strict=True))
            ratio = verdict(statistics.median(one / other for one, other in turns), wanted)
            yield [f"Three stages, {label}: ours, and TransferQueue", mine, theirs, ratio]
    finally:
        ray.shutdown()


def _wait(pipe: Any, target: str) -> None:
    session = ts.connect(target, transport="tcp")
    plain, staged = session.staging_map(shared_name="plain"), session.staging_map(shared_name="staged")
    while True:
        if pipe.recv():
            with staged.take(consumer_group="stage", fields=["data"]):
                woken = time.perf_counter()
        else:
            plain.pop()
            woken = time.perf_counter()
        pipe.send(woken)


def wake(target: str) -> Iterator[list[str]]:
    with ts.connect(target, transport="tcp") as session:
        maps = (
            session.staging_map(shared_name="plain"),
            session.staging_map(shared_name="staged", consumer_groups=["stage"]),
        )
        item, times = {"data": np.ones(400, np.uint8), "other": np.ones(1)}, ([], [])
        with processes(_wait, (target,)) as (pipe,):
            for turn in range(1000):
                pipe.send(turn % 2)
                time.sleep(0.002)
                began = time.perf_counter()
                maps[turn % 2].put(None, item)
                times[turn % 2].append(pipe.recv() - began)
    plain, staged = map(statistics.median, times)
    ratio = verdict(staged / plain, 2, at_most=True)
    yield ["To wake an idle stage, and a plain pop", f"{1e6 * staged:.0f} µs", f"{1e6 * plain:.0f} µs", ratio]


def depth(target: str) -> Iterator[list[str]]:
    def turn(staging: ts.StagingMap) -> float:
        began = time.perf_counter()
        with staging.take_batch(BATCH, consumer_group="stage", fields=["data"]):
            pass
        elapsed = time.perf_counter() - began
        staging.put_batch(batch)
        return elapsed

    batch = {"data": np.ones((BATCH, 400), np.uint8), "other": np.ones(BATCH)}
    with ts.connect(target, transport="tcp") as session:
        maps = [session.staging_map(shared_name=name, consumer_groups=["stage"]) for name in ("deep", "shallow")]
        for staging, count in zip(maps, (10**6, 1000), strict=True):
            for _ in range(-(-count // BATCH)):
                staging.put_batch(batch)
        deep, shallow = map(statistics.median, zip(*[[*map(turn, maps)] for _ in range(500)], strict=True))
    ratio = verdict(deep / shallow, 1.5, at_most=True)
    yield ["A take with a million waiting, and a thousand", f"{1e6 * deep:.0f} µs", f"{1e6 * shallow:.0f} µs", ratio]


def main() -> None:
    parts = {part.__name__: part for part in (wake, depth, throughput)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    enter_own_network()
    with contextlib.ExitStack() as stack:
        stack.callback((peer := Ours("tcp")).stop)
        rows = [row for name in options.only for row in parts[name](peer.address[0])]
    print(table(["Over TCP", "First", "Second", "Ratio"], rows))


if __name__ == "__main__":
    main()
