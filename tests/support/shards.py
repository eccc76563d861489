"""The shards of a cluster as real servers with no Ray, which is slow to start. The test restarts them itself."""

import itertools
import secrets

from support.servers import RunningServer
from tensorsession._protocol.placement import shard_of_key, shard_of_map
from tensorsession_server.cluster import layout


class RunningShards:
    def __init__(self, count, *flags, state_dir=None, **told):
        self.count = count
        self.servers = [None] * count
        self._flags = [*flags, *(["--state-dir", state_dir] if state_dir else [])]
        self._told = {"cluster_id": secrets.token_hex(8), "count": count, "secret": secrets.token_hex(32), **told}
        if state_dir and (found := layout.labels_in(state_dir)):
            self._told["cluster_id"] = layout.check_labels(state_dir, {"here": found}, count)
        elif state_dir:
            layout.write_labels(state_dir, [layout.Label(self._told["cluster_id"], n, count) for n in range(count)])
        for shard in range(count):
            self.start(shard)

    @property
    def target(self):
        return self.servers[0].target

    @property
    def process(self):
        return self.servers[0].process

    def start(self, shard, listen="127.0.0.1:0"):
        """By default on a new port, as after a move to another node."""
        self.servers[shard] = RunningServer(*self._flags, listen=listen, membership={**self._told, "shard": shard})
        for running in filter(None, self.servers):
            if running.process.poll() is None:
                running.tell([each.target if each else "" for each in self.servers])

    def kill(self, shard):
        self.servers[shard].kill()
        self.servers[shard].stop()

    def stop(self):
        for running in self.servers:
            running.process.terminate()
        for running in self.servers:
            running.stop()


def name_on(shard, count=3):
    """Of a map that this shard owns."""
    return next(name for name in map("map{}".format, itertools.count()) if shard_of_map("", name, count) == shard)


def keys_on(shard, many, count=3):
    return list(itertools.islice((key for key in itertools.count() if shard_of_key(key, count) == shard), many))
