"""The demo: producer processes stage batches through a bounded map, and a learner trains on them."""

from __future__ import annotations

import contextlib
import multiprocessing
import secrets
import signal
import threading
from collections.abc import Sequence
from multiprocessing.process import BaseProcess

import click
import numpy as np

import tensorsession as ts
from tensorsession import ops
from tensorsession._protocol.dtypes import Array
from tensorsession_server.cli.demo_data import DataSet

BATCH_SIZE = 64
CAPACITY = 8
HIDDEN_UNITS = 64
LEARNING_RATE = 0.2


def produce(target: str, map_name: str, examples: Array, labels: Array, epochs: int, seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the learner ends the producers
    random = np.random.default_rng(seed)
    with ts.connect(target) as session:
        batches = session.staging_map(shared_name=map_name)
        for _ in range(epochs):
            for rows in np.array_split(random.permutation(len(labels)), -(-len(labels) // BATCH_SIZE)):
                batches.put(None, {"x": examples[rows], "y": labels[rows]})  # waits while the map is full


class Network:
    """A dense network with one hidden layer, and its step of gradient descent."""

    def __init__(self, features: int, classes: int) -> None:
        self.shapes = (features, HIDDEN_UNITS), (HIDDEN_UNITS,), (HIDDEN_UNITS, classes), (classes,)
        self.weights = w1, b1, w2, b2 = [ts.placeholder("float32", shape) for shape in self.shapes]
        self.x = ts.placeholder("float32", (None, features), name="x")
        self.y = ts.placeholder("int64", (None,), name="y")
        hidden = ops.relu(self.x @ w1 + b1)
        logits = hidden @ w2 + b2
        truth = ops.one_hot(self.y, classes)
        self.loss = -ops.mean(ops.sum(truth * ops.log_softmax(logits), axis=1))
        self.accuracy = ops.mean(ops.equal(ops.argmax(logits, axis=1), self.y))

        d_logits = (ops.softmax(logits) - truth) / ops.cast(ops.shape(self.x)[0], "float32")
        d_hidden = ops.where(hidden > 0, d_logits @ w2.T, 0)
        gradients = self.x.T @ d_hidden, ops.sum(d_hidden, axis=0), hidden.T @ d_logits, ops.sum(d_logits, axis=0)
        rate = LEARNING_RATE * min(1, 64 / features) ** 0.5
        self.updated = [ts.keep(weight - rate * slope) for weight, slope in zip(self.weights, gradients, strict=True)]

    def initial_weights(self) -> list[Array]:
        random = np.random.default_rng(0)
        drawn = [random.normal(size=shape) * (len(shape) - 1) / np.sqrt(shape[0]) for shape in self.shapes]
        return [weight.astype(np.float32) for weight in drawn]

    def feeds(self, weights: Sequence[ts.Handle], x: Array, y: Array) -> dict[ts.Value, object]:
        return {self.x: x, self.y: y, **dict(zip(self.weights, weights, strict=True))}


def run_demo(data: DataSet, target: str | None, producers: int, epochs: int) -> None:
    with ts.connect(target) as session:
        click.echo(f"Server: {session.target}, by the {session.transport} transport")
        click.echo(f"Data: {data.name}, {len(data.train_y)} examples to train on and {len(data.test_y)} to test on")
        map_name = f"demo-{secrets.token_hex(4)}"
        batches = session.staging_map(shared_name=map_name, capacity=CAPACITY)
        producers = min(producers, len(data.train_y))
        processes = [
            multiprocessing.get_context("spawn").Process(
                target=produce,
                args=(session.target, map_name, data.train_x[n::producers], data.train_y[n::producers], epochs, n),
            )
            for n in range(producers)
        ]
        try:
            for process in processes:
                process.start()
            click.echo(f"Producers: {producers} processes, staging through a map that holds {CAPACITY} batches")
            threading.Thread(target=_close_after, args=(processes, batches), daemon=True).start()
            _learn(session, batches, data)
            if any(process.exitcode for process in processes):
                raise click.ClickException("a producer failed, so the network saw only part of the data")
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
            cleared = session.map_clear(shared_name=map_name)
            batches.delete()
        click.echo(f"map_clear dropped {cleared.dropped_items} batches")
        click.echo(f"The server holds {session.stats().held_bytes} bytes")


def _close_after(processes: Sequence[BaseProcess], batches: ts.StagingMap) -> None:
    for process in processes:
        process.join()
    with contextlib.suppress(ts.errors.Error):  # the learner has stopped first
        batches.close()


def _learn(session: ts.Session, batches: ts.StagingMap, data: DataSet) -> None:
    network = Network(data.train_x.shape[1], data.classes)
    weights = [session.put(weight) for weight in network.initial_weights()]
    losses = session.tensor_array("float32", dynamic_size=True)
    for step, (_, batch) in enumerate(batches.items(prefetch=2)):
        feeds = network.feeds(weights, batch["x"], batch["y"])
        loss, *updated = session.run([network.loss, *network.updated], feeds).outputs
        losses.write(step, loss)
        for weight in weights:
            session.delete_session_tensor(weight)
        weights = updated

    steps = losses.size()
    if not steps:
        raise click.ClickException("the producers staged nothing")
    history = losses.stack()
    (accuracy,) = session.run([network.accuracy], network.feeds(weights, data.test_x, data.test_y)).outputs
    click.echo(f"Learner: {steps} steps, in which the loss went from {history[0]:.3f} to {history[-10:].mean():.3f}")
    click.echo(f"Test accuracy: {accuracy:.1%}")
    click.echo(f"The weights, held by handle, take {session.stats().session_held_bytes} bytes; freeing them")
    session.tensor_array_close(losses)
    for weight in weights:
        session.delete_session_tensor(weight)
