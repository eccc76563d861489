"""Records what each node of a run did, as a RunMetadata."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np

from tensorsession._protocol.dtypes import TO_WIRE
from tensorsession._protocol.protobuf import DEVICE
from tensorsession._protocol.tensors import encode_shape
from tensorsession.v1 import run_metadata_pb2
from tensorsession_server.kernels.context import Context
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import size_of

# Once a trace has this many entries, it takes only the first execution of each node, so a long loop cannot fill memory.
MAX_REPEATED_ENTRIES = 10_000
_MAX_LABEL_INPUTS = 16


class Trace:
    def __init__(self, account: Account) -> None:
        self._account = account
        self._metadata = run_metadata_pb2.RunMetadata()
        self._entries = self._metadata.step_stats.dev_stats.add(device=DEVICE).node_stats
        self._seen: set[str] = set()

    def record(
        self, name: str, op: str, sources: Sequence[str], started_ns: int, outputs: Sequence[object], context: Context
    ) -> None:
        elapsed = max(0, time.time_ns() - started_ns)
        if name in self._seen and len(self._entries) >= MAX_REPEATED_ENTRIES:
            return
        self._seen.add(name)
        entry = self._entries.add(
            node_name=name,
            all_start_micros=started_ns // 1000,
            all_start_nanos=started_ns,
            op_end_rel_micros=elapsed // 1000,
            all_end_rel_micros=elapsed // 1000,
            all_end_rel_nanos=elapsed,
            timeline_label=f"{name} = {op}({', '.join(sources[:_MAX_LABEL_INPUTS])})",
            held_bytes=self._account.held,
        )
        if name in context.model_calls:
            count, batch = context.model_calls.pop(name)
            entry.model_version, entry.batch_rows, outputs = batch.version, batch.rows, outputs[:count]
            entry.queue_nanos = round(batch.queue_seconds * 1e9)
        for slot, value in enumerate(outputs):
            # TensorFlow's timeline finds an output by its place in the list, so a dead one or a reference keeps its.
            description = entry.output.add(slot=slot).tensor_description
            description.allocation_description.allocator_name = "cpu"
            if isinstance(value, np.ndarray):
                description.dtype = TO_WIRE[value.dtype]
                encode_shape(value.shape, description.shape)
                description.allocation_description.requested_bytes = size_of(value)

    def serialize(self) -> bytes:
        return self._metadata.SerializeToString()
