"""A server with a state directory, which comes back at the same address."""

import grpc

from support.servers import RunningServer
from tensorsession.v1.service_pb2_grpc import SessionServiceStub


class StoringServer:
    def __init__(self, directory, *flags, env=None):
        self.directory = directory
        self.target = "127.0.0.1:0"
        self._channels = []
        self.start(*flags, env=env)

    def start(self, *flags, env=None):
        flags = "--state-dir", self.directory, "--snapshot-interval", "0", *flags
        self.running = RunningServer(*flags, listen=self.target, env=env)
        self.target = self.running.target

    def kill(self):
        self.running.kill()
        self.stop()

    def stop(self):
        while self._channels:
            self._channels.pop().close()
        self.running.stop()

    def crash(self, *flags):
        self.kill()
        self.start(*flags)

    def restart(self, *flags):
        self.stop()
        assert self.running.process.returncode == 0
        self.start(*flags)

    def stub(self):
        """Plain unary calls, until this server ends."""
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self._channels.append(grpc.insecure_channel(self.target, options))
        return SessionServiceStub(self._channels[-1])


def contents(directory):
    """SQLite's -shm file is an index that any reader may rebuild, and an empty log holds nothing."""
    files = {path.name: path.read_bytes() for path in directory.iterdir() if not path.name.endswith("-shm")}
    return {name: data for name, data in files.items() if data or not name.endswith("-wal")}
