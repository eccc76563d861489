"""A Ray of several nodes on this machine, each with an address of its own, and the cluster's commands."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time

import psutil

from support.servers import COMMAND

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    # A node whose port is closed counts as dead after 5 s, and not 15. One that is only slow has as long as ever.
    "RAY_health_check_period_ms": "1000",
}
HEAD = "127.0.0.2:6379"
_NETWORK = "10.77.0"
BRIDGED_HEAD = f"{_NETWORK}.1:6379"


def cluster(*arguments, code=0, on=None):
    """The command's JSON, or if it is to fail and has none, its one line of error."""
    command = [*(on.enter if on else ()), *COMMAND, "cluster", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == code, done.stderr
    if done.stdout:
        return json.loads(done.stdout)
    assert "Traceback" not in done.stderr, done.stderr
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("Error: ")]  # Ray may add warnings
    return line


def listener(port):
    """The process that listens on this port, once one does."""
    while True:
        for found in psutil.net_connections("tcp"):
            if found.status == psutil.CONN_LISTEN and found.laddr.port == port and found.pid:
                return psutil.Process(found.pid)
        time.sleep(0.05)


def _ip(command, enter=()):
    subprocess.run([*enter, "ip", *command.split()], check=True)


class Host:
    """A network namespace, joined by a veth pair to the bridge of this process's own."""

    def __init__(self, number):
        self.address, self._link = f"{_NETWORK}.{number}", f"veth{number}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec cat"], **pipes)
        self._holder.stdout.readline()
        self.enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
        _ip(f"link add {self._link} type veth peer name eth0 netns {self._holder.pid}")
        _ip(f"link set {self._link} master bridge0 up")
        for command in ("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"):
            _ip(command, self.enter)

    def unplug(self):
        _ip(f"link set {self._link} down")

    def close(self):
        self._holder.communicate()


class Node:
    """`private` is a folder, and another that this node alone sees in its place."""

    def __init__(self, *flags, private=None, host=None):
        self.host = host
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags]
        command += ["--object-store-memory", str(80 * 2**20), "--min-worker-port", "0", "--max-worker-port", "0"]
        command += ["--dashboard-agent-listen-port", "0"]
        if private:
            mount = 'mount --bind "$2" "$1" && shift 2 && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", mount, "sh", *private, *command]
        command = [*(host.enter if host else ()), *command]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        self._process = psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        assert any("--block" in line for line in self._process.stdout), "the node did not start"

    def has(self, process):
        return self._process.pid in [parent.pid for parent in process.parents()]

    def stop(self):
        """In good order."""
        self._process.terminate()
        self._process.wait()

    def kill(self):
        """All of its processes at once, as when a machine dies. A host of its own falls silent first."""
        if self.host:
            self.host.unplug()
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [self._process, *self._process.children(recursive=True)]
            for end in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        end(process)
        self._process.wait()
        self._process.stdout.close()
        if self.host:
            self.host.close()


class Nodes:
    """They have loopback addresses, or if `bridged`, each worker has a network namespace."""

    def __init__(self, bridged=False):
        self.workers = []
        self.head = BRIDGED_HEAD if bridged else HEAD
        self._bridged = bridged
        self._numbers = itertools.count(3)
        if bridged:
            for command in (
                "link add bridge0 type bridge",
                f"address add {_NETWORK}.1/24 dev bridge0",
                "link set bridge0 up",
            ):
                _ip(command)
        flags = "--head", "--num-cpus", "0", "--include-dashboard", "false"
        self._head = Node(*flags, "--node-ip-address", self.head.partition(":")[0])

    def add(self, *privates):
        for private, number in zip(privates, self._numbers, strict=False):
            # One at a time, or they would choose the same names for their sockets.
            host = Host(number) if self._bridged else None
            address = "--node-ip-address", host.address if host else f"127.0.0.{number}"
            self.workers.append(Node("--address", self.head, "--num-cpus", "1", *address, private=private, host=host))

    def node_of(self, process):
        (node,) = [node for node in self.workers if node.has(process)]
        return node

    def kill_node_of(self, process):
        self.workers.remove(node := self.node_of(process))
        node.kill()

    def close(self):
        for node in (*self.workers, self._head):
            node.kill()
