"""The shards of a cluster as real servers with no Ray, which is slow to start. The test restarts them itself."""

import contextlib
import itertools
import secrets
import threading

import pytest

from support.servers import RunningServer
from tensorsession._protocol.placement import Placement
from tensorsession_server.cluster import coordinator, layout
from tensorsession_server.cluster.steps import Steps


class RunningShards:
    """They are the `Members` of a resize too."""

    def __init__(self, count, *flags, state_dir=None, **told):
        self.servers = [None] * count
        self._steps = {}
        self._lock = threading.Lock()
        self._state_dir = state_dir
        self._flags = [*flags, *(["--state-dir", state_dir] if state_dir else [])]
        self._told = {"cluster_id": secrets.token_hex(8), "sizes": [count], "secret": secrets.token_hex(32), **told}
        if state_dir and (found := layout.labels_in(state_dir)):
            label, members = layout.check_labels(state_dir, {"here": found}, count)
            self._told["cluster_id"], self.servers = label.cluster, [None] * members
        elif state_dir:
            layout.write_labels(state_dir, [layout.Label(self._told["cluster_id"], n, count) for n in range(count)])
        for shard in range(self.count()):
            self.start(shard)

    @property
    def target(self):
        return self.servers[0].target

    @property
    def process(self):
        return self.servers[0].process

    def count(self):
        return len(self.servers)

    def start(self, shard, listen="127.0.0.1:0"):
        """By default on a new port, as after a move to another node."""
        membership = {**self._told, "shard": shard, "count": self.count()}
        running = self.servers[shard] = RunningServer(*self._flags, listen=listen, membership=membership)
        steps = self._steps[shard] = Steps(lambda news: self._tell(running, news))
        threading.Thread(target=_follow, args=(steps, running.process.stdout), daemon=True).start()
        self._tell_addresses()

    def addresses(self):
        return [each.target if each else "" for each in self.servers]

    def kill(self, shard):
        self.servers[shard].kill()
        self.servers[shard].stop()

    def stop(self):
        for running in filter(None, self.servers):
            running.process.terminate()
        for running in filter(None, self.servers):
            running.stop()

    def resize(self, count, take_timeout=60, **options):
        return coordinator.resize(self, count, take_timeout=take_timeout, **options)

    def ask(self, shard, **step):
        return self._steps[shard].ask(step)

    def grow(self, count, sizes):
        for shard in range(self.count(), count):
            if self._state_dir:
                label = layout.Label(self._told["cluster_id"], shard, sizes[0], tuple(sizes[1:]))
                layout.write_labels(self._state_dir, [label])
            self.servers.append(None)
            self.start(shard)

    def remove_last(self):
        self.servers.pop().stop()
        if self._state_dir:
            layout.remove_folder(self._state_dir, self.count())
        self._tell_addresses()

    def note(self, sizes):
        self._told["sizes"] = sizes

    def _tell_addresses(self):
        for running in filter(None, self.servers):
            self._tell(running, self.addresses())

    def _tell(self, running, news):
        with self._lock, contextlib.suppress(OSError, ValueError):  # it has ended
            running.tell(news)


# Each point at which a resize can be cut short. "decide" is shard 0's taking the new size, and "finish" any other's.
STEPS = [("drain", 1), ("pause", 1), ("copy", 0), ("copy", 1), ("decide", 0), ("finish", 1)]


class _Killed(BaseException):
    pass


def resize_until(members, count, point):
    """Its coordinator dies at one of the `STEPS`."""

    class Dying:
        def __getattr__(self, name):
            return getattr(members, name)

        def ask(self, shard, **step):
            name = step["step"]
            if name == "settle" and step["sizes"][-1] == count:
                name = "finish" if shard else "decide"
            if (name, shard) == point:
                raise _Killed
            return members.ask(shard, **step)

    with pytest.raises(_Killed):
        coordinator.resize(Dying(), count, take_timeout=60)


def _follow(steps, output):
    with output:
        steps.follow(output)


def name_on(shard, count=3):
    """Of a map that this shard owns."""
    names = map("map{}".format, itertools.count())
    return next(name for name in names if Placement(count).shard_of_map("", name) == shard)


def keys_on(shard, many, count=3):
    return Placement(count).first_keys(0, shard, many).tolist()
