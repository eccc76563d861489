"""Whether a large transfer fills a link that is not loopback, beside a bare TCP socket on the same link.

The server is in a network namespace of its own. Two veth pairs join it to the client's, and a relay between them
delays and paces each frame, as `tc netem` would on a kernel that has it.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import multiprocessing
import select
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

import tensorsession as ts
from isolation import enter_own_network
from report import table

NEAR, FAR = "10.9.0.1", "10.9.0.2"
_SOL_PACKET, _VNET_HEADER, _IGNORE_OUTGOING, _EVERY_PROTOCOL, _FORCE_RECEIVE_BUFFER = 263, 15, 23, 3, 33
_SINK = """import socket
listener, space = socket.create_server(("", 9000)), bytearray(2**20)
while connection := listener.accept()[0]:
    while size := int.from_bytes(connection.recv(8, socket.MSG_WAITALL), "big"):
        left = size
        while left:
            left -= connection.recv_into(space, min(left, len(space)))
        connection.sendall(b"." + bytes(size))
"""


def relay(delay: float, bits_a_second: float) -> None:
    ends = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_EVERY_PROTOCOL)) for _ in range(2)]
    for end, name in zip(ends, ("near-relay", "far-relay"), strict=True):
        for option in (_VNET_HEADER, _IGNORE_OUTGOING):  # the first lets a frame of 64 KiB pass whole
            end.setsockopt(_SOL_PACKET, option, 1)
        end.setsockopt(socket.SOL_SOCKET, _FORCE_RECEIVE_BUFFER, 2**26)
        end.bind((name, _EVERY_PROTOCOL))
    queues: list[collections.deque[tuple[float, bytes]]] = [collections.deque(), collections.deque()]
    busy_until = [0.0, 0.0]
    while True:
        due = min([queue[0][0] for queue in queues if queue], default=time.monotonic() + 1)
        for end in select.select(ends, [], [], max(0.0, due - time.monotonic()))[0]:
            way, frame = ends.index(end), end.recv(2**17)
            busy_until[way] = max(busy_until[way], time.monotonic()) + 8 * len(frame) / bits_a_second
            queues[way].append((busy_until[way] + delay, frame))
        for way, queue in enumerate(queues):
            while queue and queue[0][0] <= time.monotonic():
                ends[1 - way].send(queue.popleft()[1])


def join_networks(far_pid: int) -> None:
    inside = f"nsenter --net --target {far_pid} ip"
    for command in (
        "ip link add near type veth peer name near-relay",
        f"ip link add far-relay type veth peer name far netns {far_pid}",
        f"ip address add {NEAR}/24 dev near",
        f"{inside} address add {FAR}/24 dev far",
        f"{inside} link set far up",
        *(f"ip link set {name} up" for name in ("near", "near-relay", "far-relay")),
    ):
        subprocess.run(command.split(), check=True)


def bare(array: np.ndarray) -> Callable[[], None]:
    connection = socket.create_connection((FAR, 9000))

    def there_and_back() -> None:
        connection.sendall(array.nbytes.to_bytes(8, "big"))
        connection.sendall(array.data)
        left = np.empty(array.nbytes + 1, np.uint8).data
        while left:
            left = left[connection.recv_into(left) :]

    return there_and_back


def ours(array: np.ndarray, transport: str) -> Callable[[], None]:
    staging = ts.connect(f"{FAR}:8470", transport=transport, timeout=30).staging_map()

    def there_and_back() -> None:
        assert staging.pop(staging.put(None, array))[1].min() == 1

    return there_and_back


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=5, help="milliseconds each way")
    parser.add_argument("--rate", type=float, default=1, help="gigabits a second")
    options = parser.parse_args()
    enter_own_network()
    array = np.ones(2**27, np.uint8)
    with contextlib.ExitStack() as stack:
        serve = ["-m", "tensorsession_server", "serve", "--listen", "0.0.0.0:8470", "--allow-unauthenticated", "--json"]
        server = subprocess.Popen(["unshare", "--net", sys.executable, *serve], stdout=subprocess.PIPE)
        stack.callback(server.kill)
        assert server.stdout is not None and server.stdout.readline()
        stack.callback(
            subprocess.Popen(["nsenter", "--net", "--target", str(server.pid), sys.executable, "-c", _SINK]).kill
        )
        join_networks(server.pid)
        multiprocessing.Process(target=relay, args=(options.delay / 1000, options.rate * 1e9), daemon=True).start()
        ways = {"ours, TCP": ours(array, "tcp"), "ours, gRPC": ours(array, "stream"), "a bare socket": bare(array)}
        rates = collections.defaultdict(list)
        for name in [*ways] * 3:
            start = time.perf_counter()
            ways[name]()
            rates[name].append(16 * array.nbytes / (time.perf_counter() - start) / (options.rate * 1e9))
    print(
        table(
            ["Share of the link, 128 MiB each way", *ways],
            [["", *(f"{statistics.median(rates[name]):.0%}" for name in ways)]],
        )
    )


if __name__ == "__main__":
    main()
