"""The Ray actor of one shard. It runs the server as its child, ends when that does, and so is restarted by Ray."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import IO, Any

import ray

from tensorsession._protocol.address import EVERY_INTERFACE, Address
from tensorsession_server.limits import default_max_memory

NAMESPACE = "tensorsession"

_SECONDS_BETWEEN_STARTS = 2


def actor_name(shard: int, count: int) -> str:
    return f"shard-{shard}-of-{count}"


@dataclass(frozen=True)
class Plan:
    """What all shards of a cluster are started with. Each address is shard 0's, and the others' ports follow."""

    cluster_id: str
    count: int
    listen: Address
    advertise: Address | None
    direct_listen: Address | None
    metrics_listen: Address | None
    state_dir: str | None
    tls_ca: str | None
    tls_server_name: str | None
    # The rest of the flags of `serve`, and the directory that their paths start from.
    flags: list[str]
    working_directory: str
    shards_per_node: int
    secret: str = field(repr=False)

    def membership(self, shard: int) -> dict[str, Any]:
        names = "cluster_id", "count", "secret", "tls_ca", "tls_server_name"
        return {"shard": shard, **{name: getattr(self, name) for name in names}}


def _for_shard(address: Address, shard: int) -> Address:
    return address._replace(port=address.port and address.port + shard)


class ShardActor:
    def __init__(self, plan: Plan, shard: int) -> None:
        self._plan = plan
        self._shard = shard
        self._addresses = [""] * plan.count
        self._process: subprocess.Popen[str] | None = None
        self._announced: dict[str, str] = {}
        self._error = self._last_line = ""
        self._stopping = False
        self._lock = threading.RLock()
        context = ray.get_runtime_context()
        self._node, self._restarted = context.get_node_id(), context.was_current_actor_reconstructed
        threading.Thread(target=self._keep_serving, daemon=True).start()

    def report(self) -> dict[str, Any]:
        address = self._addresses[self._shard]
        return {
            "state": "serving" if address else "failing" if self._error else "starting",
            "address": address or None,
            "status_page": self._announced.get("status_page"),
            "node": self._node,
            "pid": self._process.pid if self._process and address else None,
            "restarted": self._restarted,
            "knows_all": all(self._addresses),
            "error": None if address else self._error or None,
        }

    def address(self, newcomer: int | None = None) -> str:
        """A shard that has just started gives its number. It is asked in turn, as its own word could come late."""
        if newcomer is not None:
            self._ask(newcomer, None)
        return self._addresses[self._shard]

    def stop(self) -> bool:
        """Returns whether the server saved its state."""
        with self._lock:
            self._stopping = True
        if self._process is None or self._process.poll() is not None:
            return True
        self._process.terminate()
        return self._process.wait() == 0 or not self._announced

    def _keep_serving(self) -> None:
        """A start that fails is tried again: a port or the state directory may still be the last server's."""
        while not (self._stopping or self._announced):
            try:
                self._serve()
            except Exception as error:
                self._error = str(error)
            if not self._announced:
                time.sleep(_SECONDS_BETWEEN_STARTS)
        if not self._stopping:
            os._exit(1)

    def _serve(self) -> None:
        plan, pipe = self._plan, subprocess.PIPE
        directory = plan.working_directory if os.path.isdir(plan.working_directory) else None
        with self._lock:
            if self._stopping:
                return
            process = self._process = subprocess.Popen(
                self._command(), stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace", cwd=directory
            )
            self._tell(plan.membership(self._shard))
        assert process.stdout is not None
        logging = threading.Thread(target=self._pass_log_on, args=(process.stderr,), daemon=True)
        logging.start()
        if line := process.stdout.readline():
            self._announced = json.loads(line)
            self._note(self._shard, str(self._reachable_at(Address.parse(self._announced["listening"]))))
            for other in set(range(plan.count)) - {self._shard}:
                self._ask(other, self._shard)
        process.wait()
        logging.join(1)
        self._error = self._last_line.strip().removeprefix("Error: ") or f"it ended with code {process.returncode}"

    def _command(self) -> list[str]:
        plan, shard = self._plan, self._shard
        own = ["--json", "--listen", str(_for_shard(plan.listen, shard))]
        own += ["--direct-listen", str(_for_shard(plan.direct_listen, shard))] if plan.direct_listen else []
        own += ["--metrics-listen", str(_for_shard(plan.metrics_listen, shard))] if plan.metrics_listen else []
        own += ["--state-dir", plan.state_dir] if plan.state_dir else []
        share = ["--max-memory", str(default_max_memory() // plan.shards_per_node)]  # unless a later flag says
        # Not `-m`, which would let a file in the working directory stand in for a module.
        program = "import sys; sys.path[:] = filter(None, sys.path); from tensorsession_server.cli import main; main()"
        return [sys.executable, "-c", program, "shard", *share, *plan.flags, *own]

    def _reachable_at(self, bound: Address) -> Address:
        if self._plan.advertise is not None:
            return _for_shard(self._plan.advertise, self._shard)
        return bound._replace(host=ray.util.get_node_ip_address()) if bound.host in EVERY_INTERFACE else bound

    def _pass_log_on(self, log: IO[str]) -> None:
        for self._last_line in log:
            print(self._last_line, end="", file=sys.stderr, flush=True)

    def _ask(self, other: int, newcomer: int | None) -> None:
        """One that is not there now will ask this one when it is."""

        def note(reply: Future[str]) -> None:
            if reply.exception() is None and reply.result():
                self._note(other, reply.result())

        with contextlib.suppress(ValueError):
            actor = ray.get_actor(actor_name(other, self._plan.count), NAMESPACE)
            actor.address.options(max_task_retries=-1).remote(newcomer).future().add_done_callback(note)

    def _note(self, shard: int, address: str) -> None:
        with self._lock:
            self._addresses[shard] = address
            self._tell(self._addresses)

    def _tell(self, news: object) -> None:
        if self._process is not None:
            with contextlib.suppress(OSError):  # it has ended
                print(json.dumps(news), file=self._process.stdin, flush=True)
