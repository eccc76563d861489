"""Ops that only frozen graphs have: TensorFlow's tools fused them, or its early releases wrote them."""

from __future__ import annotations

import numpy as np

from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.array.padding import Mirror, mirror_pad
from tensorsession_server.kernels.arrays import require_rank, require_shape
from tensorsession_server.kernels.image.resizing import resize_bilinear
from tensorsession_server.kernels.nn.windows import Padding
from tensorsession_server.kernels.registry import FLOAT, Array, Index, kernel, kernels


@kernel("FusedPadConv2D", dtypes=FLOAT)
def pad_and_convolve(
    image: Array, paddings: Index, weights: Array, *, mode: Mirror, strides: tuple[int, ...], padding: Padding
) -> Array:
    convolve = kernels()["Conv2D"].function
    result: Array = convolve(mirror_pad(image, paddings, mode=mode), weights, strides=strides, padding=padding)
    return result


@kernel("FusedResizeAndPadConv2D", dtypes=FLOAT)
def resize_pad_and_convolve(
    image: Array,
    size: Index,
    paddings: Index,
    weights: Array,
    *,
    mode: Mirror,
    strides: tuple[int, ...],
    padding: Padding,
    resize_align_corners: bool = False,
) -> Array:
    resized = narrow(resize_bilinear(image, size, align_corners=resize_align_corners), image.dtype)
    return pad_and_convolve(resized, paddings, weights, mode=mode, strides=strides, padding=padding)


@kernel("BatchNormWithGlobalNormalization", dtypes=FLOAT)
def batch_norm(
    t: Array, m: Array, v: Array, beta: Array, gamma: Array, *, variance_epsilon: float, scale_after_normalization: bool
) -> Array:
    require_rank(t, 4, "t")
    for name, vector in {"m": m, "v": v, "beta": beta, "gamma": gamma}.items():
        require_shape(vector, t.shape[3:], name)
    scale = (gamma if scale_after_normalization else 1) / np.sqrt(v + variance_epsilon)
    return narrow((t - m) * scale + beta, t.dtype)
