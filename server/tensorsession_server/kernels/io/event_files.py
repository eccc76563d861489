"""The ops of `tf.summary`'s file writer, which add events to a file that TensorBoard reads."""

from __future__ import annotations

import os
import secrets
import struct
import time
from collections.abc import Callable

from tensorsession._protocol.strings import varint
from tensorsession_server.kernels.arrays import scalar_int
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.data.records import framed
from tensorsession_server.kernels.io import summaries
from tensorsession_server.kernels.io.access import one_string, with_files
from tensorsession_server.kernels.io.files import Files
from tensorsession_server.kernels.io.summaries import delimited_field
from tensorsession_server.kernels.registry import PLAIN, REAL, AnyArray, Array, Index, kernel
from tensorsession_server.kernels.stateful.resources import (
    delete,
    handle_to,
    lookup,
    lookup_or_create,
    name_from_attributes,
    name_in,
    resolve,
)
from tensorsession_server.kernels.work import reserve_bytes
from tensorsession_server.resources.summary_writer import SummaryWriter

# The fields of TensorFlow's Event, and the keys of its time and its step.
_FILE_VERSION, _GRAPH, _SUMMARY = 3, 4, 5
_TIME_KEY, _STEP_KEY = b"\x09", b"\x10"
_FILE_START = b"events.out.tfevents."


def _event(step: int, field: int, content: bytes) -> bytes:
    reserve_bytes(3 * len(content))
    head = _TIME_KEY + struct.pack("<d", time.time()) + _STEP_KEY + varint(step % 2**64)
    return head + delimited_field(field, content)


@kernel("SummaryWriter")
def summary_writer(context: Context, *, node_name: str, container: str = "", shared_name: str = "") -> AnyArray:
    return handle_to(name_from_attributes(SummaryWriter, container, shared_name, node_name))


@kernel("CreateSummaryFileWriter", blocks=False)
async def create_file_writer(
    context: Context, writer: AnyArray, logdir: AnyArray, max_queue: Index, flush_millis: Index, suffix: AnyArray
) -> None:
    """A writer that has a file in `logdir` keeps it. Programs share default names, so any other starts a new one."""
    name = name_in(writer, SummaryWriter)
    start, end = os.path.join(one_string(logdir, "logdir"), _FILE_START), one_string(suffix, "filename_suffix")
    known = lookup(context, SummaryWriter, name)

    def start_file(files: Files) -> bytes:
        if known and known.path.startswith(start) and known.path.endswith(end) and files.exists(known.path):
            return known.path
        unique = f"{time.time():017.6f}.{secrets.token_hex(4)}".encode()
        path = start + unique + (end if end[:1] in b"." else b"." + end)
        with files.create(path) as file:
            file.write(framed(_event(0, _FILE_VERSION, b"brain.Event:2")))
        return path

    path = await with_files(context, start_file)
    delete(context, name)
    lookup_or_create(context, SummaryWriter, name, lambda account: SummaryWriter(account, path))


@kernel("FlushSummaryWriter", changes_state=False)
def flush_writer(context: Context, writer: AnyArray) -> None:
    """Events are never held back, so only the op's check is left."""
    resolve(context, writer, SummaryWriter)


@kernel("CloseSummaryWriter")
def close_writer(context: Context, writer: AnyArray) -> None:
    resolve(context, writer, SummaryWriter)
    delete(context, name_in(writer, SummaryWriter))


async def _append(context: Context, writer: AnyArray, event: Callable[[], bytes]) -> None:
    path = resolve(context, writer, SummaryWriter).path
    await with_files(context, lambda files: files.append(path, framed(event())))


async def append_summary(context: Context, writer: AnyArray, step: Index, summary: Callable[[], AnyArray]) -> None:
    await _append(context, writer, lambda: _event(scalar_int(step, "step"), _SUMMARY, summary().item()))


@kernel("WriteSummary", dtypes=PLAIN, blocks=False)
async def write_tensor(
    context: Context, writer: AnyArray, step: Index, tensor: Array, tag: AnyArray, metadata: AnyArray
) -> None:
    await append_summary(context, writer, step, lambda: summaries.tensor_summary(tag, tensor, metadata))


@kernel("WriteScalarSummary", dtypes=REAL, blocks=False)
async def write_scalar(context: Context, writer: AnyArray, step: Index, tag: AnyArray, value: Array) -> None:
    await append_summary(context, writer, step, lambda: summaries.scalar_summary(tag, value))


@kernel("WriteHistogramSummary", dtypes=REAL, blocks=False)
async def write_histogram(context: Context, writer: AnyArray, step: Index, tag: AnyArray, values: Array) -> None:
    await append_summary(context, writer, step, lambda: summaries.histogram_summary(tag, values))


@kernel("WriteRawProtoSummary", blocks=False)
async def write_serialized(context: Context, writer: AnyArray, step: Index, tensor: AnyArray) -> None:
    await append_summary(context, writer, step, lambda: summaries.merge_summary(tensor))


@kernel("WriteGraphSummary", blocks=False)
async def write_graph(context: Context, writer: AnyArray, step: Index, tensor: AnyArray) -> None:
    await _append(context, writer, lambda: _event(scalar_int(step, "step"), _GRAPH, one_string(tensor, "tensor")))


@kernel("ImportEvent", blocks=False)
async def import_event(context: Context, writer: AnyArray, event: AnyArray) -> None:
    await _append(context, writer, lambda: one_string(event, "event"))
