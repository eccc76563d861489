"""Arrow Flight, with a Python server that queues tables."""

from __future__ import annotations

import queue
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import flight

from peers.base import Array, Client, Peer, free_port

_SCHEMA = pa.schema([("values", pa.float32())])


class QueueServer(flight.FlightServerBase):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self._batches: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
        for chunk in reader:
            self._batches.put(chunk.data)

    def do_get(self, context: Any, ticket: Any) -> Any:
        batches = [self._batches.get() for _ in range(int(ticket.ticket))]
        return flight.RecordBatchStream(pa.Table.from_batches(batches, _SCHEMA))


class FlightClient(Client):
    def __init__(self, location: str) -> None:
        self._client = flight.connect(location)

    def stage(self, array: Array) -> None:
        self.stage_many([array])

    def unstage(self) -> Array:
        return self.unstage_many(1)[0]

    def stage_many(self, arrays: Sequence[Array]) -> None:
        writer, _ = self._client.do_put(flight.FlightDescriptor.for_path("benchmark"), _SCHEMA)
        with writer:
            for array in arrays:
                writer.write_batch(pa.record_batch([pa.array(array)], schema=_SCHEMA))

    def unstage_many(self, count: int) -> list[Array]:
        return [chunk.data.column(0).to_numpy() for chunk in self._client.do_get(flight.Ticket(b"%d" % count))]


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
