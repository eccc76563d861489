"""Connectionist temporal classification: its loss and its decoders. Logits have shape (time, batch, classes)."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Sequence

import numpy as np

from tensorsession.errors import Error, FailedPrecondition, InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.arrays import FLOAT32, FLOAT64, INT64, expect_loop, require_rank, require_shape, zeros
from tensorsession_server.kernels.registry import Array, Index, kernel
from tensorsession_server.kernels.strings.texts import Meter
from tensorsession_server.kernels.work import reserve

_DTYPES = {FLOAT32, FLOAT64}
_DECODED = ("decoded_indices", "decoded_values", "decoded_shape", "log_probability")
_BYTES_PER_PREFIX = 400


def _check(logits: Array, lengths: Array, refusal: type[Error] = FailedPrecondition) -> None:
    require_rank(logits, 3, "inputs")
    if not logits.size:
        raise InvalidArgument(f"inputs cannot be empty, but has shape {logits.shape}")
    if lengths.shape != logits.shape[1:2]:
        raise refusal(f"sequence_length needs shape {logits.shape[1:2]}, but has shape {lengths.shape}")
    if lengths.min() < 0:
        raise InvalidArgument("a sequence_length is negative")
    if lengths.max() > len(logits):
        raise refusal(f"a sequence_length is {lengths.max()}, but inputs has only {len(logits)} steps")


def _log_softmax(logits: Array) -> Array:
    reserve((3, *logits.shape), FLOAT64)
    shifted = logits.astype(FLOAT64) - logits.max(-1, keepdims=True)
    logs: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return logs


def _label_rows(indices: Array, values: Array, batch: int) -> list[Array]:
    require_rank(values, 1, "labels_values")
    require_shape(indices, (len(values), 2), "labels_indices")
    rows, columns = indices.T
    in_order = (np.diff(rows) > 0) | ((np.diff(rows) == 0) & (np.diff(columns) > 0))
    if not in_order.all() or indices.min(initial=0) < 0 or rows.max(initial=0) >= batch:
        raise InvalidArgument(f"labels_indices must be in row-major order, and name only the {batch} rows of the batch")
    expect_loop(8 * batch, 0)
    return np.split(values, rows.searchsorted(np.arange(1, batch)))


def _target(labels: Array, row: int, blank: int, collapse: bool) -> Array:
    """A label of `blank` or more ends the row."""
    if not labels.size:
        raise InvalidArgument(f"row {row} of the batch has no labels")
    if collapse:
        labels = labels[np.append(True, labels[1:] != labels[:-1])]
    target: Array = labels[: np.count_nonzero(labels < blank)]
    if ((target < 0) | (target >= blank)).any():
        raise InvalidArgument(f"the labels of row {row} must be in [0, {blank}), since class {blank} is the blank")
    return target


def _arrivals(emissions: Array, states: Array, blank: int, merge: bool) -> Array:
    """The log of the chance to enter each state at each time, before it emits. Its states alternate blank and label."""
    stay = np.where(merge | (states == blank), 0, -np.inf)
    skip = np.where((states[:, 2:] != blank) & ~(merge & (states[:, 2:] == states[:, :-2])), 0, -np.inf)
    arrivals = np.full_like(emissions, -np.inf)
    arrivals[0, :, :2] = 0
    for before, emitted, now in zip(arrivals, emissions, arrivals[1:], strict=False):
        there = before + emitted
        now[...] = there + stay
        np.logaddexp(now[:, 1:], there[:, :-1], out=now[:, 1:])
        np.logaddexp(now[:, 2:], there[:, :-2] + skip, out=now[:, 2:])
    return arrivals


@kernel("CTCLoss", dtypes=_DTYPES, output_names=("loss", "gradient"))
def ctc_loss(
    inputs: Array,
    labels_indices: Index,
    labels_values: Index,
    sequence_length: Index,
    *,
    preprocess_collapse_repeated: bool = False,
    ctc_merge_repeated: bool = True,
    ignore_longer_outputs_than_inputs: bool = False,
) -> tuple[Array, Array]:
    _check(inputs, sequence_length, InvalidArgument)
    steps, batch, classes = inputs.shape
    blank, rows = classes - 1, _label_rows(labels_indices, labels_values, batch)
    targets = [_target(labels, row, blank, preprocess_collapse_repeated) for row, labels in enumerate(rows)]
    too_long = np.array([len(labels) for labels in rows]) > sequence_length
    if too_long.any() and not ignore_longer_outputs_than_inputs:
        raise InvalidArgument(
            f"row {too_long.argmax()} has more labels than steps; set ignore_longer_outputs_than_inputs to skip it"
        )
    counts = np.array([2 * len(target) + 1 for target in targets])
    reserve((8, steps, batch, counts.max()), FLOAT64)
    expect_loop(16 * steps, batch * int(counts.max()))
    states = np.full((batch, counts.max()), blank)
    for own, target in zip(states, targets, strict=True):
        own[1 : 2 * len(target) : 2] = target

    # The backward pass is the forward one, with each row's own steps and states in reverse.
    each, times, places = np.arange(batch)[:, None], np.arange(steps)[:, None, None], np.arange(states.shape[1])
    lengths = np.where(too_long, 0, sequence_length)[:, None]
    used = (times < lengths) & (places < counts[:, None])
    mirror = np.maximum(lengths - 1 - times, 0), each, np.maximum(counts[:, None] - 1 - places, 0)
    logs = _log_softmax(inputs)
    emissions = np.where(used, logs[times, each, states], -np.inf)
    forward = _arrivals(emissions, states, blank, ctc_merge_repeated)
    backward = _arrivals(emissions[mirror], states[mirror[1:]], blank, ctc_merge_repeated)[mirror]
    through = np.where(used, forward + emissions + backward, -np.inf)
    total = np.logaddexp.reduce(through[0], -1, keepdims=True)

    shares = np.where(total == -np.inf, 0, np.exp(through - total))
    spent = np.bincount(((times * batch + each) * classes + states).reshape(-1), shares.reshape(-1), inputs.size)
    gradient = np.where(times < lengths, np.exp(logs) - spent.reshape(inputs.shape), 0)
    return narrow(np.where(lengths, -total, 0)[:, 0], inputs.dtype), narrow(gradient, inputs.dtype)


def _sparse(rows: Sequence[Sequence[int]]) -> tuple[Array, Array, Array]:
    indices = np.array([(row, at) for row, own in enumerate(rows) for at in range(len(own))], INT64).reshape(-1, 2)
    return indices, np.fromiter(itertools.chain(*rows), INT64), np.array([len(rows), max(map(len, rows))], INT64)


@kernel("CTCGreedyDecoder", dtypes=_DTYPES, output_names=_DECODED)
def greedy_decoder(
    inputs: Array, sequence_length: Index, *, merge_repeated: bool = False, blank_index: int = -1
) -> tuple[Array, Array, Array, Array]:
    _check(inputs, sequence_length)
    steps, batch, classes = inputs.shape
    if not -classes <= blank_index < classes:
        raise InvalidArgument(f"blank_index is {blank_index}, but must be in [{-classes}, {classes})")
    reserve((6, steps, batch), INT64)
    best, used = inputs.argmax(-1).T, np.arange(steps) < sequence_length[:, None]
    kept = used & (best != blank_index % classes)
    if merge_repeated:
        kept[:, 1:] &= best[:, 1:] != best[:, :-1]
    counts = kept.cumsum(1)
    indices = np.stack([kept.nonzero()[0], counts[kept] - 1], 1)
    return indices, best[kept], np.array([batch, counts.max()]), -inputs.max(-1).T.sum(1, where=used, keepdims=True)


def _log_add(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(-abs(a - b))) if min(a, b) > -math.inf else max(a, b)


class _Prefix:
    """A sequence of labels, and the logs of the chances of the paths that spell it."""

    __slots__ = ("children", "ends_in_blank", "ends_in_label", "label", "parent", "total")

    def __init__(self, parent: _Prefix | None, label: int) -> None:
        self.parent, self.label = parent, label
        self.children: dict[int, _Prefix] = {}
        # A total of -inf says that it is not in the beam.
        self.total = self.ends_in_blank = self.ends_in_label = -math.inf

    def labels(self) -> list[int]:
        labels, prefix = [], self
        while prefix.parent:
            labels.append(prefix.label)
            prefix = prefix.parent
        return labels[::-1]


def _advance(beam: list[_Prefix], logs: Array, width: int, meter: Meter) -> list[_Prefix]:
    """One step. Prefixes grow best first, and push out the worst as they go, which decides results in TensorFlow."""
    chances: list[float] = logs.tolist()
    before = {prefix: (prefix.total, prefix.ends_in_blank) for prefix in beam}
    for prefix in beam:
        if prefix.parent in before:
            entry = before[prefix.parent][prefix.label == prefix.parent.label]  # a repeat needs a blank between
            prefix.ends_in_label = _log_add(prefix.ends_in_label, entry)
        prefix.ends_in_label += chances[prefix.label]
        prefix.ends_in_blank = prefix.total + chances[-1]
        prefix.total = _log_add(prefix.ends_in_blank, prefix.ends_in_label)
    serial = itertools.count()
    heap = sorted((prefix.total, next(serial), prefix) for prefix in beam)

    def floor() -> float:
        return heap[0][0] if len(heap) == width else -math.inf

    for prefix in beam:
        if prefix not in before or not before[prefix][0] > floor():
            continue
        hopeful = np.flatnonzero(logs[:-1] > floor() - before[prefix][0]).tolist()
        for label in sorted({*hopeful, *prefix.children}):
            child = prefix.children.get(label)
            if child and child.total > -math.inf:
                continue
            total = before[prefix][label == prefix.label] + chances[label]
            if not total > floor():
                if child:
                    before.pop(child, None)
                continue
            if not child:
                meter.add(_BYTES_PER_PREFIX)
                child = prefix.children[label] = _Prefix(prefix, label)
            child.total, child.ends_in_label, child.ends_in_blank = total, total, -math.inf
            if len(heap) == width:
                heapq.heappop(heap)[2].total = -math.inf
            heapq.heappush(heap, (total, next(serial), child))
    return [prefix for *_, prefix in sorted(heap, reverse=True)]


@kernel("CTCBeamSearchDecoder", dtypes=_DTYPES, outputs=("top_paths",) * 3 + (None,), output_names=_DECODED)
def beam_search_decoder(
    inputs: Array, sequence_length: Index, *, beam_width: int, top_paths: int, merge_repeated: bool = True
) -> list[Array]:
    _check(inputs, sequence_length)
    if not 1 <= top_paths <= beam_width:
        raise InvalidArgument(f"top_paths is {top_paths}, but must be from 1 to beam_width, which is {beam_width}")
    expect_loop(4 * beam_width * int(sequence_length.sum() + len(sequence_length)), inputs.shape[2])
    logs, totals = _log_softmax(inputs), zeros((inputs.shape[1], top_paths), inputs.dtype)
    paths: list[list[list[int]]] = [[] for _ in range(top_paths)]
    meter = Meter()
    for row, length in enumerate(sequence_length.tolist()):
        beam = [_Prefix(None, -1)]
        beam[0].total = beam[0].ends_in_blank = 0
        for step in logs[:length, row]:
            beam = _advance(beam, step, beam_width, meter)
        if len(beam) < top_paths:
            raise InvalidArgument(f"top_paths is {top_paths}, but row {row} of the batch has only {len(beam)} paths")
        for rank, prefix in enumerate(beam[:top_paths]):
            labels, totals[row, rank] = prefix.labels(), prefix.total
            paths[rank].append([label for label, _ in itertools.groupby(labels)] if merge_repeated else labels)
    return [*itertools.chain(*zip(*map(_sparse, paths), strict=True)), totals]
