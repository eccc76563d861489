"""Fourier transforms over the last one, two or three axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.arrays import FLOAT32, FLOAT64, require_min_rank, require_shape, zeros
from tensorsession_server.kernels.registry import COMPLEX, Array, DType, Index, kernel
from tensorsession_server.kernels.work import reserve


def _reserve_passes(shape: Sequence[int], dtype: DType) -> None:
    reserve((2, math.prod(shape)), np.result_type(dtype, np.complex64))


def _lengths(value: Array, fft_length: Array, rank: int, *, halved: bool) -> list[int]:
    """Checks that `value` has what the transform reads, which of a `halved` last axis is the first half."""
    require_min_rank(value, rank, "the input")
    require_shape(fft_length, (rank,), "fft_length")
    lengths: list[int] = fft_length.tolist()
    needed = _spectrum_shape(lengths) if halved else lengths
    if min(lengths) < 0 or any(0 < size < least for size, least in zip(value.shape[-rank:], needed, strict=True)):
        raise InvalidArgument(f"an input of shape {value.shape} does not have the values for fft_length {lengths}")
    return lengths


def _spectrum_shape(lengths: list[int]) -> list[int]:
    return [*lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1]


def _register_complex(op: str, transform: Callable[..., Array], rank: int) -> None:
    @kernel(op, dtypes=COMPLEX)
    def apply(value: Array) -> Array:
        require_min_rank(value, rank, "the input")
        _reserve_passes(value.shape, value.dtype)
        return narrow(transform(value, axes=range(-rank, 0)), value.dtype) if value.size else value


def _register_real(suffix: str, rank: int) -> None:
    axes = tuple(range(-rank, 0))

    @kernel(f"RFFT{suffix}", dtypes={FLOAT32, FLOAT64})
    def from_real(value: Array, fft_length: Index) -> Array:
        lengths = _lengths(value, fft_length, rank, halved=False)
        shape, dtype = (*value.shape[:-rank], *_spectrum_shape(lengths)), np.result_type(value.dtype, np.complex64)
        if not value.size or 0 in shape:
            return zeros(shape, dtype)
        _reserve_passes(shape, dtype)
        return narrow(np.fft.rfftn(value, lengths, axes), dtype)

    @kernel(f"IRFFT{suffix}", dtypes=COMPLEX)
    def to_real(value: Array, fft_length: Index) -> Array:
        lengths = _lengths(value, fft_length, rank, halved=True)
        shape, dtype = (*value.shape[:-rank], *lengths), value.real.dtype
        if not value.size or 0 in shape:
            return zeros(shape, dtype)
        _reserve_passes(shape, dtype)
        return narrow(np.fft.irfftn(value, lengths, axes), dtype)


for _suffix, _rank in (("", 1), ("2D", 2), ("3D", 3)):
    _register_complex(f"FFT{_suffix}", np.fft.fftn, _rank)
    _register_complex(f"IFFT{_suffix}", np.fft.ifftn, _rank)
    _register_real(_suffix, _rank)
