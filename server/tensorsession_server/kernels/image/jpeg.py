"""Decodes a JPEG to the very pixels that TensorFlow gets.

Both use libjpeg, which has a choice of inverse DCT (fast or accurate) and of how it enlarges the color planes (smoothly
or by repetition). Pillow offers accurate with smooth, and fast with repetition, but TensorFlow's default is fast with
smooth. For that, Pillow gives the repeated planes, and libjpeg's last two steps are done here.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.image import pillow
from tensorsession_server.kernels.image.pixels import UINT8
from tensorsession_server.kernels.registry import Array

_END_OF_IMAGE = b"\xff\xd9"


@dataclass(frozen=True)
class Options:
    ratio: int = 1
    smooth: bool = True
    fast: bool = True
    recover_truncated: bool = False
    # If only these columns are wanted, libjpeg smooths as if the image had no others.
    columns: range | None = None


def decode(contents: bytes, channels: int, options: Options) -> Array:
    if channels == 4:
        raise InvalidArgument("a JPEG cannot give 4 channels")
    with pillow.opened("Jpeg", contents + _END_OF_IMAGE * options.recover_truncated) as image:
        pillow.reserve_pixels(image)
        factors = _enlargements(image, options.ratio) if options.fast and options.smooth and channels != 1 else []
        in_planes = any(factor != (1, 1) for factor in factors)
        mode = "L" if channels == 1 else "YCbCr" if in_planes else None
        image.draft(mode, (image.width / options.ratio, image.height / options.ratio))
        image.decoderconfig = (options.ratio, options.fast)
        if in_planes:
            planes = [np.asarray(plane) for plane in image.split()]
            if options.columns:
                block = 8 * max(across for _, across, _, _ in image.layer) // options.ratio
                first, last = options.columns[0], options.columns[-1]
                nearest = np.arange(image.width).clip(first - first % block, last)
                planes = [plane.take(nearest, 1, mode="clip") for plane in planes]
            return _to_rgb(*(_smoothed(plane, *factor) for plane, factor in zip(planes, factors, strict=True)))
        pixels = np.asarray(image).reshape(image.height, image.width, -1)
        if image.mode == "CMYK":
            if channels == 1:
                raise InvalidArgument("a CMYK JPEG cannot give 1 channel; decode 3")
            # Adobe's files store what is left of white. Pillow takes every file for one of those, and inverts it.
            light = (~pixels if "adobe" in image.info else pixels).astype(np.uint16)
            return (light[..., :3] * light[..., 3:] // 255).astype(UINT8)
        return pixels.repeat(3, -1) if channels == 3 and pixels.shape[2] == 1 else pixels


def _enlargements(image: Any, ratio: int) -> list[tuple[int, int]]:
    """How many times libjpeg would smoothly enlarge each plane, down and across."""
    names = bytes(name for name, *_ in image.layer)
    is_rgb = "jfif" not in image.info and image.info.get("adobe_transform", names != b"RGB") == 0
    if image.mode != "RGB" or is_rgb or ratio == 8:
        return []
    most_across, most_down = (max(layer[at] for layer in image.layer) for at in (1, 2))
    factors = []
    for _, across, down, _ in image.layer:
        down, across, spare = most_down // down, most_across // across, ratio
        while spare > 1 and down % 2 == across % 2 == 0:  # the inverse DCT shrinks this plane less instead
            down, across, spare = down // 2, across // 2, spare // 2
        too_narrow = across == 2 and image.width <= 4 * ratio
        factors.append((1, 1) if max(down, across) > 2 or too_narrow else (down, across))
    return factors


def _doubled(plane: Array) -> Array:
    """Twice the rows, each 3 parts of the nearest old row and 1 part of the next nearest."""
    result = np.empty((2 * len(plane), plane.shape[1]), plane.dtype, order="C" if plane.flags.c_contiguous else "F")
    thrice = plane * 3
    np.add(thrice[1:], plane[:-1], out=result[2::2])
    np.add(thrice[:-1], plane[1:], out=result[1:-1:2])
    result[0], result[-1] = plane[0] * 4, plane[-1] * 4
    return result


def _smoothed(repeated: Array, down: int, across: int) -> Array:
    """libjpeg's triangle filter, with its rounding, which alternates from pixel to pixel."""
    plane = repeated[::down, ::across].astype(np.int16)
    if down == 2:
        plane = _doubled(plane)
    if across == 2:
        plane = _doubled(plane.T).T
        plane[:, 0::2] += 8 if down == 2 else 1
        plane[:, 1::2] += 7 if down == 2 else 2
    elif down == 2:
        plane[0::2] += 1
        plane[1::2] += 2
    plane >>= 2 * (down + across - 2)
    return plane[: len(repeated), : repeated.shape[1]]


def _to_rgb(luma: Array, blueness: Array, redness: Array) -> Array:
    """JFIF's conversion, in libjpeg's fixed point of 16 bits."""
    blue, red = np.subtract(blueness, 128, dtype=np.int32), np.subtract(redness, 128, dtype=np.int32)
    pixels = np.empty((*luma.shape, 3), UINT8)
    for channel, shift in enumerate((91881 * red, -22554 * blue - 46802 * red, 116130 * blue)):
        shift += 1 << 15
        shift >>= 16
        shift += luma
        pixels[..., channel] = shift.clip(0, 255, out=shift)
    return pixels
