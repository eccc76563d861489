"""TensorFlow's gRPC server, with its StagingArea and callables."""

from __future__ import annotations

import sys

import numpy as np

from peers.base import QUEUES, Client, Function, Item, Peer, free_port, joined, split
from peers.graphs import build_graphs, tensorflow

_SERVE = "import sys, tensorflow as tf; tf.distribute.Server({'localhost': [sys.argv[1]]}).join()"


class TensorFlowClient(Client):
    def __init__(self, target: str) -> None:
        tf = tensorflow()
        with build_graphs().as_default() as graph:
            item = tf.placeholder(tf.uint8)
            stages = {name: tf.raw_ops.Stage(values=[item], shared_name=name) for name in QUEUES}
            unstages = {name: tf.raw_ops.Unstage(dtypes=[tf.uint8], shared_name=name)[0] for name in QUEUES}
        self._session = tf.Session(target, graph)
        self._stage = {name: self._session.make_callable(stage, [item]) for name, stage in stages.items()}
        self._unstage = {name: self._session.make_callable(unstage) for name, unstage in unstages.items()}

    def put(self, queue: str, item: Item) -> None:
        self._stage[queue](np.frombuffer(joined(item), np.uint8))

    def pop(self, queue: str, like: Item) -> Item:
        return split(self._unstage[queue](), like)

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
