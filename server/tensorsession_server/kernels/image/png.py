"""PNG, with the channels and depths that TensorFlow gives and takes."""

from __future__ import annotations

import struct
import zlib

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.image import pillow
from tensorsession_server.kernels.image.pixels import UINT8, UINT16
from tensorsession_server.kernels.registry import Array, DType
from tensorsession_server.kernels.work import LARGE_BYTES, reserve_bytes

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_DEPTH_AT, _COLOR_TYPE_AT = 24, 25
# By the number of channels.
_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
# libpng's shares of red, green and blue in gray, out of 2**15.
_GRAY_SHARES = np.array([9797, 19234, 3737], np.uint32)


def _unpacked(contents: bytes, layout: str | None = None) -> tuple[Array, object]:
    """The pixels, read as `layout` if that is given, and the one color that stands for transparent, if any."""
    with pillow.opened("Png", contents) as image:
        pillow.reserve_pixels(image)
        if layout:
            image.tile = [tile._replace(args=layout) for tile in image.tile]
        transparent = image.info.get("transparency")
        if image.mode == "P":
            return np.asarray(image.convert("RGB" if transparent is None else "RGBA")), None
        pixels = np.asarray(image.convert("L") if image.mode == "1" else image)
        return pixels.reshape(image.height, image.width, -1), transparent


def _stored(contents: bytes) -> tuple[Array, object]:
    """The file's own channels, as uint8 or uint16."""
    pixels, transparent = _unpacked(contents)
    depth, color_type = contents[_DEPTH_AT], contents[_COLOR_TYPE_AT]
    if depth in (2, 4) and isinstance(transparent, int):
        transparent *= 255 // (2**depth - 1)
    if depth != 16 or pixels.dtype != UINT8:
        return pixels, transparent
    # With several channels Pillow keeps only the high bytes. The low ones come from reading the file as something else.
    if color_type == _COLOR_TYPES[2]:
        return _unpacked(contents, "RGBA")[0].view(">u2").astype(UINT16), transparent
    low, _ = _unpacked(contents, f"{'RGBA'[: pixels.shape[2]]};16L")
    return pixels.astype(UINT16) << 8 | low, transparent


def decode(contents: bytes, channels: int, dtype: DType) -> Array:
    pixels, transparent = _stored(contents)
    if channels and channels != pixels.shape[2]:
        pixels = _with_channels(pixels, channels, transparent)
    if pixels.dtype == dtype:
        return pixels
    return (pixels >> 8).astype(UINT8) if dtype == UINT8 else pixels.astype(UINT16) * 257


def _with_channels(pixels: Array, channels: int, transparent: object) -> Array:
    has_alpha = pixels.shape[2] in (2, 4)
    color = pixels[..., :-1] if has_alpha else pixels
    if channels == 1 and color.shape[2] == 3:
        color = ((color @ _GRAY_SHARES + (pixels.dtype == UINT16) * 2**14) >> 15)[..., None]
    result = np.empty((*pixels.shape[:2], channels), pixels.dtype)
    result[..., :3] = color
    if channels == 4:
        result[..., 3] = pixels[..., -1] if has_alpha else np.iinfo(pixels.dtype).max
        if transparent is not None:
            result[(color == transparent).all(-1), 3] = 0
    return result


def encode(pixels: Array, level: int = -1) -> bytes:
    if pixels.ndim != 3 or not pixels.size or pixels.shape[2] > 4:
        raise InvalidArgument(f"a PNG needs a height, a width and 1 to 4 channels, but the shape is {pixels.shape}")
    if pixels.dtype == UINT8:
        return pillow.encoded("PNG", pixels, compress_level=level)
    # Pillow cannot write 16 bits in several channels.
    height, width, channels = pixels.shape
    reserve_bytes(max(4 * pixels.nbytes, LARGE_BYTES))
    rows = pixels.astype(">u2", order="C").reshape(height, -1).view(UINT8)
    chunks = [
        b"IHDR" + struct.pack(">IIBBxxx", width, height, 16, _COLOR_TYPES[channels]),
        b"IDAT" + zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes(), level),  # a row starts with 0, for no filter
        b"IEND",
    ]
    return SIGNATURE + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
