"""Graham's fractional pooling, over cells whose edges are drawn at random. Equal seeds give TensorFlow's edges."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tensorsession.errors import InvalidArgument, Unimplemented
from tensorsession_server.kernels.arithmetic import divide_toward_zero, narrow
from tensorsession_server.kernels.arrays import (
    FLOAT64,
    INT64,
    expect_loop,
    require_rank,
    require_shape,
    shape_operand,
    zeros,
)
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.nn.maxima import added_at
from tensorsession_server.kernels.random import philox
from tensorsession_server.kernels.random.draws import with_generator
from tensorsession_server.kernels.random.philox import Philox
from tensorsession_server.kernels.registry import HALF, REAL, Array, Index, kernel
from tensorsession_server.kernels.work import reserve

_DTYPES = REAL - HALF


class _Cells:
    def __init__(self, shape: tuple[int, ...], rows: Array, columns: Array, overlapping: bool) -> None:
        if len(shape) != 4:
            raise InvalidArgument(f"the input needs rank 4, but has shape {shape}")
        for edges, length in zip((rows, columns), shape[1:3], strict=True):
            if edges.ndim != 1 or len(edges) < 2 or edges[0] < 0 or edges[-1] > length or (np.diff(edges) < 1).any():
                raise InvalidArgument(f"a pooling sequence must be a vector that rises within [0, {length}]")
        self._input_shape, self.shape = shape, (shape[0], len(rows) - 1, len(columns) - 1, shape[3])
        self._tops, self._lefts = rows[:-1, None, None], columns[:-1, None]
        self._heights = np.minimum(rows[1:, None, None] + overlapping, shape[1]) - self._tops
        self._widths = np.minimum(columns[1:, None] + overlapping, shape[2]) - self._lefts
        self.areas = self._heights * self._widths

    def taps(self) -> Iterator[tuple[Array, Array]]:
        """For each place within a cell: its element's number in every cell, and which cells are large enough for it."""
        batch, height, width, channels = self._input_shape
        reserve((4, *self.shape), INT64)
        if 0 in self.shape:
            return
        expect_loop(8 * int(self._heights.max()) * int(self._widths.max()), int(np.prod(self.shape)))
        firsts = np.arange(batch).reshape(-1, 1, 1, 1) * height * width * channels + np.arange(channels)
        for down in range(self._heights.max()):
            for across in range(self._widths.max()):
                rows = self._tops + np.minimum(down, self._heights - 1)
                columns = self._lefts + np.minimum(across, self._widths - 1)
                yield firsts + (rows * width + columns) * channels, (down < self._heights) & (across < self._widths)

    def winners(self, value: Array) -> Array:
        value, taps = value.reshape(-1), self.taps()
        best, _ = next(taps, (zeros(self.shape, INT64), None))
        for places, _ in taps:
            best = np.where(value[places] > value[best], places, best)
        return best

    def maximum(self, value: Array) -> Array:
        return value.take(self.winners(value))

    def average(self, value: Array) -> Array:
        value, total = value.reshape(-1), zeros(self.shape, value.dtype)
        for places, inside in self.taps():
            total += np.where(inside, value[places], 0)
        areas = narrow(self.areas, value.dtype)
        return total / areas if value.dtype.kind == "f" else divide_toward_zero(total, areas)


def _edges(generator: Philox, length: int, cells: int, pseudo_random: bool) -> Array:
    least, spare = divmod(length, cells)
    if not pseudo_random:
        return np.cumsum([0, *(least + (philox.permutation(generator, cells) < spare))], dtype=INT64)
    ratio = length / cells
    # The largest shift that leaves the first and the last cell of a size with the rest.
    most = min((least + 2) / ratio - 1, (length + 1 - least) / ratio - (cells - 1))
    edges: Array = (
        np.ceil(ratio * (np.arange(cells + 1) + philox.uniform(generator, 1, FLOAT64) * most)).astype(INT64) - 1
    )
    edges[0], edges[-1] = 0, length
    return edges


def _cell_counts(value: Array, ratios: Sequence[float]) -> list[int]:
    require_rank(value, 4, "value")
    if len(ratios) != 4 or not all(1 <= ratio <= size for ratio, size in zip(ratios, value.shape, strict=True)):
        raise InvalidArgument(f"pooling_ratio needs a number from 1 to the size of each axis of {value.shape}")
    if ratios[0] != 1 or ratios[3] != 1:
        raise Unimplemented("pooling_ratio must be 1 for the batch and the channels")
    return [int(value.shape[axis] / np.float32(ratios[axis])) for axis in (1, 2)]


def _register(op: str, pool: Callable[[_Cells, Array], Array]) -> None:
    @kernel(op, dtypes=_DTYPES, output_names=("output", "row_pooling_sequence", "col_pooling_sequence"), blocks=False)
    async def apply(
        context: Context,
        value: Array,
        *,
        node_name: str,
        pooling_ratio: tuple[float, ...],
        pseudo_random: bool = False,
        overlapping: bool = False,
        deterministic: bool = False,
        seed: int = 0,
        seed2: int = 0,
    ) -> tuple[Array, Array, Array]:
        counts = _cell_counts(value, pooling_ratio)
        if (seed or seed2) and not deterministic:
            raise InvalidArgument("seed and seed2 must be 0 unless deterministic is set")

        def make(generator: Philox) -> tuple[Array, Array, Array]:
            rows = _edges(generator, value.shape[1], counts[0], pseudo_random)
            further = generator.skip(1 if pseudo_random else (counts[0] + 3) // 4)
            columns = _edges(further, value.shape[2], counts[1], pseudo_random)
            return pool(_Cells(value.shape, rows, columns, overlapping), value), rows, columns

        blocks = 0 if deterministic else sum(counts)
        return await with_generator(context, node_name, seed, seed2, make, size=value.size, blocks=blocks)


_register("FractionalMaxPool", _Cells.maximum)
_register("FractionalAvgPool", _Cells.average)


@kernel("FractionalMaxPoolGrad", dtypes=_DTYPES)
def max_grad(
    orig_input: Array, orig_output: Array, grad: Array, rows: Index, columns: Index, *, overlapping: bool = False
) -> Array:
    cells = _Cells(orig_input.shape, rows, columns, overlapping)
    require_shape(grad, cells.shape, "out_backprop")
    return added_at(cells.winners(orig_input), grad, orig_input.shape)


@kernel("FractionalAvgPoolGrad", dtypes=_DTYPES)
def average_grad(orig_shape: Index, grad: Array, rows: Index, columns: Index, *, overlapping: bool = False) -> Array:
    shape = shape_operand(orig_shape, "orig_input_tensor_shape")
    cells = _Cells(shape, rows, columns, overlapping)
    require_shape(grad, cells.shape, "out_backprop")
    totals, shares = zeros(shape, FLOAT64), grad / cells.areas
    for places, inside in cells.taps():
        np.add.at(totals.reshape(-1), places.reshape(-1), np.where(inside, shares, 0).reshape(-1))
    return narrow(totals, grad.dtype)
