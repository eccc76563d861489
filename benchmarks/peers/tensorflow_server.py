"""TensorFlow's gRPC server, with its StagingArea and callables."""

from __future__ import annotations

import sys

from peers.base import Array, Client, Function, Peer, free_port
from peers.graphs import build_graphs, tensorflow

_SERVE = "import sys, tensorflow as tf; tf.distribute.Server({'localhost': [sys.argv[1]]}).join()"


class TensorFlowClient(Client):
    def __init__(self, target: str) -> None:
        tf = tensorflow()
        with build_graphs().as_default() as graph:
            item = tf.placeholder(tf.float32)
            stage = tf.raw_ops.Stage(values=[item], shared_name="benchmark")
            (unstage,) = tf.raw_ops.Unstage(dtypes=[tf.float32], shared_name="benchmark")
        self._session = tf.Session(target, graph)
        self._stage = self._session.make_callable(stage, [item])
        self._unstage = self._session.make_callable(unstage)

    def stage(self, array: Array) -> None:
        self._stage(array)

    def unstage(self) -> Array:
        return self._unstage()

    def close(self) -> None:
        self._session.close()

    def graph(self, name: str) -> Function:
        return self._session.make_callable(f"{name}/out:0", [f"{name}/in:0"])


class TensorFlowServer(Peer):
    name = "TensorFlow"
    connect = TensorFlowClient

    def __init__(self) -> None:
        super().__init__()
        port = free_port()
        self.address = (f"grpc://127.0.0.1:{port}",)
        self.launch([sys.executable, "-c", _SERVE, f"127.0.0.1:{port}"], port)
