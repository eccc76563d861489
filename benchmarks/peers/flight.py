"""Arrow Flight, with a Python server that queues tables."""

from __future__ import annotations

import queue
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import flight

from peers.base import QUEUES, Array, Client, Item, Peer, free_port, joined, split

_SCHEMA = pa.schema([("bytes", pa.uint8())])


class QueueServer(flight.FlightServerBase):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._queues: dict[str, queue.SimpleQueue[Any]] = {name: queue.SimpleQueue() for name in QUEUES}

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        for chunk in reader:
            self._queues[descriptor.path[0].decode()].put(chunk.data)

    def do_get(self, context: Any, ticket: Any) -> Any:
        name, count = ticket.ticket.decode().split()
        batches = [self._queues[name].get() for _ in range(int(count))]
        return flight.RecordBatchStream(pa.Table.from_batches(batches, _SCHEMA))


class FlightClient(Client):
    def __init__(self, location: str) -> None:
        self._client = flight.connect(location)

    def put(self, queue: str, item: Item) -> None:
        self._send(queue, [np.frombuffer(joined(item), np.uint8)])

    def pop(self, queue: str, like: Item) -> Item:
        return split(self._receive(queue, 1)[0], like)

    def put_batch(self, queue: str, batch: Item) -> None:
        self._send(queue, batch["x"].view(np.uint8))

    def pop_batch(self, queue: str, like: Item) -> Item:
        return split(np.concatenate(self._receive(queue, len(like["x"]))), like)

    def _send(self, queue: str, rows: Any) -> None:
        writer, _ = self._client.do_put(flight.FlightDescriptor.for_path(queue), _SCHEMA)
        with writer:
            for row in rows:
                writer.write_batch(pa.record_batch([pa.array(row)], schema=_SCHEMA))

    def _receive(self, queue: str, count: int) -> list[Array]:
        return [each.data.column(0).to_numpy() for each in self._client.do_get(flight.Ticket(f"{queue} {count}"))]


class Flight(Peer):
    name = "Flight"
    connect = FlightClient

    def __init__(self) -> None:
        super().__init__()
        port = free_port()
        self.address = (f"grpc://127.0.0.1:{port}",)
        program = (
            "import sys; sys.path[0] = sys.argv[1]; from peers import flight; flight.QueueServer(sys.argv[2]).serve()"
        )
        self.launch([sys.executable, "-c", program, str(Path(__file__).parents[1]), *self.address], port)
