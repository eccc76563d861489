"""The fused LSTM and GRU cells, which graphs from `tf.contrib.rnn` hold."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import (
    FLOAT32,
    FLOAT64,
    expect_loop,
    require_rank,
    require_shape,
    scalar_int,
    zeros,
)
from tensorsession_server.kernels.registry import Array, Index, kernel
from tensorsession_server.kernels.work import reserve

Four: TypeAlias = tuple[Array, Array, Array, Array]
Seven: TypeAlias = tuple[Array, Array, Array, Array, Array, Array, Array]
Eight: TypeAlias = tuple[Array, Array, Array, Array, Array, Array, Array, Array]

_DTYPES = {FLOAT32, FLOAT64, np.dtype("float16")}
_LSTM_OUTPUTS = ("i", "cs", "f", "o", "ci", "co", "h")
_LSTM_GRADIENTS = ("x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b")


def _sigmoid(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def _require_shapes(shape: tuple[int, ...], **arrays: Array) -> None:
    for name, array in arrays.items():
        require_shape(array, shape, name)


def _sizes(x_shape: tuple[int, ...], h_prev: Array, gates: int, w: Array, b: Array) -> tuple[int, int]:
    """The batch and the units, once the weights of so many gates are found to fit."""
    require_rank(h_prev, 2, "h_prev")
    batch, units = h_prev.shape
    if len(x_shape) != 2 or x_shape[0] != batch or not units:
        raise InvalidArgument(f"an input of shape {x_shape} does not go with a state of shape {h_prev.shape}")
    require_shape(w, (x_shape[1] + units, gates * units), "the weights")
    require_shape(b, (gates * units,), "the bias")
    reserve((4, batch, gates * units), w.dtype)
    expect_loop(batch // 16, w.size)
    return batch, units


class _Lstm(NamedTuple):
    w: Array
    wci: Array
    wcf: Array
    wco: Array
    b: Array
    use_peephole: bool
    # Where the input, candidate, forget and output gates lie in the weights. Each order here is its own inverse.
    order: tuple[int, ...] = (0, 1, 2, 3)

    def check(self, x_shape: tuple[int, ...], cs_prev: Array, h_prev: Array) -> None:
        _, units = _sizes(x_shape, h_prev, 4, self.w, self.b)
        require_shape(cs_prev, h_prev.shape, "cs_prev")
        _require_shapes((units,), wci=self.wci, wcf=self.wcf, wco=self.wco)

    def step(self, x: Array, cs_prev: Array, h_prev: Array, forget_bias: float, cell_clip: float) -> Seven:
        gates = np.split(np.hstack([x, h_prev]) @ self.w + self.b, 4, 1)
        i, ci, f, o = (gates[at] for at in self.order)
        if self.use_peephole:
            i, f = i + cs_prev * self.wci, f + cs_prev * self.wcf
        i, ci, f = _sigmoid(i), np.tanh(ci), _sigmoid(f + forget_bias)
        cs = ci * i + cs_prev * f
        if cell_clip > 0:
            cs = cs.clip(-cell_clip, cell_clip)
        o, co = _sigmoid(o + cs * self.wco if self.use_peephole else o), np.tanh(cs)
        return i, cs, f, o, ci, co, co * o

    def step_back(
        self, cs_prev: Array, i: Array, cs: Array, f: Array, o: Array, ci: Array, co: Array, d_cs: Array, d_h: Array
    ) -> tuple[Array, Array, Array]:
        """The gradients of the last cell state, of the gates, and of the three peepholes."""
        d_o = (o - o * o) * d_h * co
        d_cs = d_cs + (o - co * co * o) * d_h
        if self.use_peephole:
            d_cs += d_o * self.wco
        d_i, d_ci, d_f = (i - i * i) * d_cs * ci, (i - ci * ci * i) * d_cs, (f - f * f) * d_cs * cs_prev
        d_gates = np.hstack([(d_i, d_ci, d_f, d_o)[at] for at in self.order])
        if not self.use_peephole:
            return d_cs * f, d_gates, np.zeros((3, len(self.wci)), cs.dtype)
        d_peepholes = np.stack([d_i * cs_prev, d_f * cs_prev, d_o * cs]).sum(1)
        return d_cs * f + d_i * self.wci + d_f * self.wcf, d_gates, d_peepholes


def _require_count(inputs: tuple[Array, ...], count: int) -> None:
    if len(inputs) != count:
        raise InvalidArgument(f"the op takes {count} weights, saved values and gradients, but has {len(inputs)}")


def _lstm(inputs: tuple[Array, ...], more: int, use_peephole: bool, order: tuple[int, ...] = (0, 1, 2, 3)) -> _Lstm:
    """From five weights, which so many `more` tensors follow."""
    _require_count(inputs, 5 + more)
    w, wci, wcf, wco, b = inputs[:5]
    return _Lstm(w, wci, wcf, wco, b, use_peephole, order)


@kernel("LSTMBlockCell", dtypes=_DTYPES, output_names=_LSTM_OUTPUTS)
def lstm_cell(
    x: Array,
    cs_prev: Array,
    h_prev: Array,
    *weights: Array,
    forget_bias: float = 1,
    cell_clip: float = 3,
    use_peephole: bool = False,
) -> Seven:
    cell = _lstm(weights, 0, use_peephole)
    cell.check(x.shape, cs_prev, h_prev)
    return cell.step(x, cs_prev, h_prev, forget_bias, cell_clip)


@kernel("LSTMBlockCellGrad", dtypes=_DTYPES, output_names=("cs_prev_grad", "dicfo", "wci_grad", "wcf_grad", "wco_grad"))
def lstm_cell_grad(
    x: Array, cs_prev: Array, h_prev: Array, *rest: Array, use_peephole: bool
) -> tuple[Array, Array, Array, Array, Array]:
    cell = _lstm(rest, 8, use_peephole)
    cell.check(x.shape, cs_prev, h_prev)
    for saved in rest[5:]:
        require_shape(saved, h_prev.shape, "each saved value and gradient")
    d_cs, d_gates, (d_wci, d_wcf, d_wco) = cell.step_back(cs_prev, *rest[5:])
    return d_cs, d_gates, d_wci, d_wcf, d_wco


def _steps(cell: _Lstm, seq_len_max: Array, x: Array, cs_prev: Array, h_prev: Array) -> int:
    cell.check(x.shape[1:], cs_prev, h_prev)
    steps = scalar_int(seq_len_max, "seq_len_max")
    if not 0 <= steps <= len(x):
        raise InvalidArgument(f"seq_len_max is {steps}, but must be from 0 to {len(x)}")
    expect_loop(steps, 16 * 8192 + len(h_prev) * cell.w.size // 16)
    return steps


def _register_sequence(version: str, order: tuple[int, ...], default_bias: float, default_clip: float) -> None:
    @kernel(f"BlockLSTM{version}", dtypes=_DTYPES, output_names=_LSTM_OUTPUTS)
    def forward(
        seq_len_max: Index,
        x: Array,
        cs_prev: Array,
        h_prev: Array,
        *weights: Array,
        forget_bias: float = default_bias,
        cell_clip: float = default_clip,
        use_peephole: bool = False,
    ) -> Seven:
        cell = _lstm(weights, 0, use_peephole, order)
        steps = _steps(cell, seq_len_max, x, cs_prev, h_prev)
        i, cs, f, o, ci, co, h = outputs = zeros((7, len(x), *h_prev.shape), x.dtype)
        for at in range(steps):
            outputs[:, at] = cell.step(x[at], cs_prev, h_prev, forget_bias, cell_clip)
            cs_prev, h_prev = cs[at], h[at]
        return i, cs, f, o, ci, co, h

    @kernel(f"BlockLSTMGrad{version}", dtypes=_DTYPES, output_names=tuple(f"{name}_grad" for name in _LSTM_GRADIENTS))
    def backward(
        seq_len_max: Index, x: Array, cs_prev: Array, h_prev: Array, *rest: Array, use_peephole: bool
    ) -> Eight:
        cell = _lstm(rest, 9, use_peephole, order)
        steps = _steps(cell, seq_len_max, x, cs_prev, h_prev)
        for saved in rest[5:]:
            require_shape(saved, (len(x), *h_prev.shape), "each saved value and gradient")
        i, cs, f, o, ci, co, h, cs_grad, h_grad = rest[5:]
        d_x, d_cs, d_h, d_w, d_b = (np.zeros_like(each) for each in (x, cs_prev, h_prev, cell.w, cell.b))
        d_wci, d_wcf, d_wco = d_peepholes = np.zeros((3, len(cell.wci)), x.dtype)
        for at in reversed(range(steps)):
            saved_now = (each[at] for each in (i, cs, f, o, ci, co))
            flowing = d_cs + cs_grad[at], d_h + h_grad[at]
            d_cs, d_gates, more = cell.step_back(cs[at - 1] if at else cs_prev, *(*saved_now, *flowing))
            d_x[at], d_h[...] = np.split(d_gates @ cell.w.T, [x.shape[2]], 1)
            d_w += np.hstack([x[at], h[at - 1] if at else h_prev]).T @ d_gates
            d_b += d_gates.sum(0)
            d_peepholes += more
        return d_x, d_cs, d_h, d_w, d_wci, d_wcf, d_wco, d_b


_register_sequence("", (0, 1, 2, 3), default_bias=1, default_clip=3)
_register_sequence("V2", (0, 2, 1, 3), default_bias=0, default_clip=0)


@kernel("GRUBlockCell", dtypes=_DTYPES, output_names=("r", "u", "c", "h"))
def gru_cell(x: Array, h_prev: Array, w_ru: Array, w_c: Array, b_ru: Array, b_c: Array) -> Four:
    _sizes(x.shape, h_prev, 2, w_ru, b_ru)
    _sizes(x.shape, h_prev, 1, w_c, b_c)
    r, u = np.split(_sigmoid(np.hstack([x, h_prev]) @ w_ru + b_ru), 2, 1)
    c = np.tanh(np.hstack([x, h_prev * r]) @ w_c + b_c)
    return r, u, c, u * (h_prev - c) + c


@kernel("GRUBlockCellGrad", dtypes=_DTYPES, output_names=("d_x", "d_h_prev", "d_c_bar", "d_r_bar_u_bar"))
def gru_cell_grad(
    x: Array, h_prev: Array, w_ru: Array, w_c: Array, b_ru: Array, b_c: Array, r: Array, u: Array, c: Array, d_h: Array
) -> Four:
    _sizes(x.shape, h_prev, 2, w_ru, b_ru)
    _sizes(x.shape, h_prev, 1, w_c, b_c)
    _require_shapes(h_prev.shape, r=r, u=u, c=c, d_h=d_h)
    d_c = d_h * (1 - u) * (1 - c * c)
    d_x, d_reset = np.split(d_c @ w_c.T, [x.shape[1]], 1)
    d_ru = np.hstack([d_reset * h_prev * r * (1 - r), d_h * (h_prev - c) * u * (1 - u)])
    more_x, more_h = np.split(d_ru @ w_ru.T, [x.shape[1]], 1)
    return d_x + more_x, d_reset * r + d_h * u + more_h, d_c, d_ru
