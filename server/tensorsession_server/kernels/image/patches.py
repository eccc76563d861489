"""Ops that copy windows out of images: patches and glimpses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32, expect_loop, require_rank, require_shape, zeros
from tensorsession_server.kernels.image.resizing import size_operand
from tensorsession_server.kernels.nn.sliding import spatial_windows, taps_of
from tensorsession_server.kernels.registry import BOOL, NUMERIC, Array, Index, kernel


@kernel("ExtractImagePatches", "ExtractVolumePatches", dtypes=NUMERIC | BOOL)
def extract_patches(
    images: Array,
    *,
    ksizes: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    rates: tuple[int, ...] | None = None,
) -> Array:
    windows = spatial_windows(images.shape, ksizes, strides, rates, padding)
    batch, channels, places = len(images), images.shape[-1], [window.places for window in windows]
    taps = math.prod(ksizes)
    patches = zeros((batch, *places, taps * channels), images.dtype)
    if patches.size:
        by_tap = patches.reshape(batch, *places, taps, channels)
        for tap, to, source in taps_of(windows, patches.size // taps):
            by_tap[..., tap, :][to] = images[source]
    return patches


def _noise(image: Array, shape: Sequence[int], kind: str) -> Array:
    """With the image's range, or with each channel's mean and deviation. It is the same in every run."""
    generator = np.random.default_rng(0)
    if kind == "uniform":
        return np.asarray(image.min() + generator.random(shape, FLOAT32) * np.ptp(image))
    values: Array = image.mean((0, 1)) + generator.standard_normal(shape, FLOAT32) * image.std((0, 1))
    return values.clip(image.min((0, 1)), image.max((0, 1)))


def _register_glimpse(op: str, always_centered_on_offset: bool) -> None:
    @kernel(op, dtypes={FLOAT32})
    def glimpse(
        images: Array,
        size: Index,
        offsets: Array,
        *,
        centered: bool = True,
        normalized: bool = True,
        uniform_noise: bool = True,
        noise: Literal["uniform", "gaussian", "zero", ""] = "uniform",
    ) -> Array:
        require_rank(images, 4, "input")
        require_shape(offsets, (len(images), 2), "offsets")
        if uniform_noise and noise not in ("", "uniform"):
            raise InvalidArgument(f"noise is {noise}, so uniform_noise must be false")
        kind = noise or ("uniform" if uniform_noise else "gaussian")
        lengths = size_operand(size)
        glimpses = zeros((len(images), *lengths, images.shape[3]), FLOAT32)
        if not glimpses.size or not images.size:
            return glimpses
        extent = np.array(images.shape[1:3], FLOAT32)
        corners = offsets * extent if normalized else offsets
        if centered:
            corners = (corners / 2 if normalized or always_centered_on_offset else corners) + extent / 2
        if always_centered_on_offset or (normalized and centered):
            corners = corners - np.array(lengths, FLOAT32) / 2
        expect_loop(16 * len(images), glimpses[0].size)
        whole = np.nan_to_num(corners).clip(-(2.0**40), 2.0**40).astype(np.int64).tolist()
        for image, target, (top, left) in zip(images, glimpses, whole, strict=True):
            seen = image[max(top, 0) : max(top + lengths[0], 0), max(left, 0) : max(left + lengths[1], 0)]
            if seen.shape != target.shape and kind != "zero":
                target[...] = _noise(image, target.shape, kind)
            target[max(-top, 0) :, max(-left, 0) :][: len(seen), : seen.shape[1]] = seen
        return glimpses


_register_glimpse("ExtractGlimpse", always_centered_on_offset=True)
_register_glimpse("ExtractGlimpseV2", always_centered_on_offset=False)
