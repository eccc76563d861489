"""Prioritized replay over TCP, beside Reverb and an in-process cpprb."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from isolation import enter_own_network
from peers.base import Peer, free_port
from peers.ours import Ours
from report import table, verdict

SYSTEMS = str(Path(__file__).with_name("peers") / "replay_systems.py")
TURNS, SECONDS = 5, 0.5
CASES = {"sample": "Samples, with priority updates", "add_batch": "Inserts in batches", "write": "Inserts by a writer"}
Measure = Callable[..., float]


@contextlib.contextmanager
def client(python: str, system: str, address: str, size: int, capacity: int) -> Iterator[Measure]:
    command = [python, "-P", SYSTEMS, system, address, str(size), str(capacity)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def measure(verb: str, seconds: float = SECONDS, least: int = 0) -> float:
        assert process.stdin and process.stdout
        print(json.dumps([verb, seconds, least]), file=process.stdin, flush=True)
        return float(process.stdout.readline())

    try:
        yield measure
    finally:
        process.kill()
        process.wait()


def ours(stack: contextlib.ExitStack, size: int, capacity: int) -> tuple[Measure, float]:
    """Full, and with the server's growth over the items' bytes."""
    stack.callback((peer := Ours("tcp")).stop)
    measure = stack.enter_context(client(sys.executable, "Ours", peer.address[0], size, capacity))
    measure("add_batch", 0, 1)
    idle = peer.peak_memory()
    measure("add_batch", 0, capacity)
    return measure, (peer.peak_memory() - idle) / (size * capacity)


def beside_peers(python: str, label: str, size: int, capacity: int, sample_target: float) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        stack.callback((server := Peer()).stop)
        server.name, port = "Reverb", free_port()
        server.launch([python, "-P", SYSTEMS, "ReverbServer", str(port), "0", str(capacity)], port)
        idle = server.peak_memory()
        others = [
            stack.enter_context(client(python, "Reverb", f"127.0.0.1:{port}", size, capacity)),
            stack.enter_context(client(sys.executable, "Cpprb", "", size, capacity)),
        ]
        for measure in others:
            measure("add_batch", 0, capacity)
        mine, memory = ours(stack, size, capacity)
        theirs = (server.peak_memory() - idle) / (size * capacity)
        for (verb, title), target in zip(CASES.items(), (sample_target, 10, 3), strict=True):
            turns = [[measure(verb) for measure in (mine, *others)] for _ in range(TURNS + 1)][1:]
            rates = [f"{statistics.median(each):,.0f}/s" for each in zip(*turns, strict=True)]
            yield [f"{title}, {label}", *rates, verdict(statistics.median(turn[0] / turn[1] for turn in turns), target)]
        yield [f"Memory over the items' bytes, {label}", verdict(memory, 1.15, at_most=True), f"{theirs:.2f}", "", ""]


def by_size(size: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        small, large = (ours(stack, size, capacity)[0] for capacity in (10**5, 10**7))
        ratio = statistics.median([small("sample") / large("sample") for _ in range(TURNS + 1)][1:])
    return ["A sample's time at 10 million items over that at 100,000", verdict(ratio, 1.5, at_most=True), "", "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "reverb_python", help="a Python 3.11 with dm-reverb==0.14.0, tensorflow-cpu==2.14.* and numpy<2"
    )
    parser.add_argument("--items", type=int, default=10**6, help="of 400 B; there are a fiftieth as many of 28 KB")
    options = parser.parse_args()
    enter_own_network()
    rows = [
        *beside_peers(options.reverb_python, "400 B", 400, options.items, 5),
        *beside_peers(options.reverb_python, "28 KB", 28_240, options.items // 50, 3),
        by_size(400),
    ]
    print(table(["Batches of 256", "Ours", "Reverb", "cpprb", "Ours over Reverb"], rows))


if __name__ == "__main__":
    main()
