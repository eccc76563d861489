"""Spectrograms and mel cepstra, as speech models take them."""

from __future__ import annotations

import math

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32, FLOAT64, require_rank, scalar_int, zeros
from tensorsession_server.kernels.registry import Array, Index, kernel
from tensorsession_server.kernels.work import reserve

_LEAST_ENERGY = 1e-12


@kernel("AudioSpectrogram", dtypes={FLOAT32})
def spectrogram(sound: Array, *, window_size: int, stride: int, magnitude_squared: bool = False) -> Array:
    require_rank(sound, 2, "input")
    if window_size < 2 or stride < 1:
        raise InvalidArgument(f"window_size must be 2 or more and stride 1 or more, but are {window_size} and {stride}")
    length = 1 << (window_size - 1).bit_length()
    shape = (sound.shape[1], max(0, (len(sound) - window_size) // stride + 1), length // 2 + 1)
    if 0 in shape:
        return zeros(shape, FLOAT32)
    reserve((6, *shape), FLOAT64)
    frames = np.lib.stride_tricks.sliding_window_view(sound.T, window_size, 1)[:, ::stride]
    magnitude = np.abs(np.fft.rfft(frames * np.hanning(window_size + 1)[:-1], length))
    result: Array = (magnitude**2 if magnitude_squared else magnitude).astype(FLOAT32)
    return result


def _mel(frequency: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(frequency / 700))


@kernel("Mfcc", dtypes={FLOAT32})
def mel_cepstrum(
    spectrogram: Array,
    sample_rate: Index,
    *,
    upper_frequency_limit: float = 4000,
    lower_frequency_limit: float = 20,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Array:
    """From squared magnitudes."""
    require_rank(spectrogram, 3, "spectrogram")
    rate, bins, bands = scalar_int(sample_rate, "sample_rate"), spectrogram.shape[2], filterbank_channel_count
    if rate < 1 or bins < 2 or not 0 <= lower_frequency_limit < upper_frequency_limit < np.inf:
        raise InvalidArgument("the op needs a positive rate, 2 or more bins, and frequency limits that rise from 0 up")
    if not 1 <= dct_coefficient_count <= bands:
        raise InvalidArgument(f"dct_coefficient_count is {dct_coefficient_count}, but must be from 1 to {bands}")
    reserve((3, bins + dct_coefficient_count + math.prod(spectrogram.shape[:2]), bands), FLOAT64)
    width = rate / 2 / (bins - 1)
    low, high = _mel(lower_frequency_limit), _mel(upper_frequency_limit)
    at = np.arange(bins)
    used = (at >= int(1.5 + lower_frequency_limit / width)) & (at <= upper_frequency_limit / width)
    place = (_mel(at * width) - low) / (high - low) * (bands + 1)
    triangles = np.maximum(1 - np.abs(place[:, None] - np.arange(1, bands + 1)), 0) * used[:, None]
    energies = np.log(np.maximum(np.sqrt(spectrogram, dtype=FLOAT64) @ triangles, _LEAST_ENERGY))
    cosines = np.cos(math.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(dct_coefficient_count)))
    cepstrum: Array = (energies @ cosines * math.sqrt(2 / bands)).astype(FLOAT32)
    return cepstrum
