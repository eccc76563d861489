"""The ops that decode and encode images. As in TensorFlow, a file's first bytes decide its format, and not the op."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import STRING, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import (
    FLOAT32,
    INT32,
    require_index_dtype,
    require_min_rank,
    require_shape,
    scalar_int,
)
from tensorsession_server.kernels.image import jpeg, pillow, png
from tensorsession_server.kernels.image.pixels import UINT8, UINT16
from tensorsession_server.kernels.registry import AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.strings.texts import STRING_OVERHEAD, scalar_text, strings_of
from tensorsession_server.kernels.work import reserve_bytes

Channels: TypeAlias = Literal[0, 1, 3, 4]
Ratio: TypeAlias = Literal[1, 2, 4, 8]
Dct: TypeAlias = Literal["", "INTEGER_FAST", "INTEGER_ACCURATE"]

_SIGNATURES = {"Jpeg": b"\xff\xd8\xff", "Png": png.SIGNATURE, "Gif": b"GIF8", "Bmp": b"BM", "WebP": b"RIFF"}
_INTERCHANGEABLE = ("Jpeg", "Png", "Gif")
_LARGEST_JPEG = 65500
_BMP_DEPTH_AT = 28
_CENTIMETERS_PER_INCH = 2.54


def _classified(contents: Array, kinds: tuple[str, ...]) -> tuple[str, bytes]:
    text = scalar_text(contents, "contents")
    for kind in kinds:
        if text.startswith(_SIGNATURES[kind]):
            return kind, text
    raise InvalidArgument(f"the op decodes {', '.join(kinds).upper()}, but contents begins with {quote(text[:8])}")


def _frames(kind: str, contents: bytes, channels: int, most: int | None) -> Array:
    """Of a GIF or a WebP."""
    with pillow.opened(kind, contents) as image:
        mode = "RGBA" if kind == "WebP" and (image.is_animated or image.mode == "RGBA") else "RGB"
        if channels not in (0, len(mode)):
            raise InvalidArgument(f"the image has {len(mode)} channels, and cannot give {channels}")
        pillow.reserve_pixels(image)
        count = min(image.n_frames, most or image.n_frames)
        pillow.reserve_pixels(image, count)
        frames = np.zeros((count, image.height, image.width, len(mode)), UINT8)
        for at, frame in enumerate(frames):
            image.seek(at)
            if image.size != frame.shape[1::-1]:
                raise InvalidArgument(f"frame {at} lies outside the image")
            pixels = np.asarray(image.convert("RGBA"))
            # Through a GIF's transparent pixels, TensorFlow shows the frame before, or black.
            frame[...] = pixels if mode == "RGBA" else np.where(pixels[..., 3:], pixels[..., :3], frames[at - 1])
        return frames


def _bmp(contents: bytes, channels: int) -> Array:
    with pillow.opened("Bmp", contents) as image:
        pillow.reserve_pixels(image)
        depth = contents[_BMP_DEPTH_AT]
        if depth == 32:  # Pillow would take the fourth byte for padding
            image._mode, image.tile = "RGBA", [tile._replace(args=("BGRA", *tile.args[1:])) for tile in image.tile]
        stored = 1 if image.mode == "L" else 4 if depth == 32 else 3
        pixels = np.asarray(image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels or stored]))
        return pixels.reshape(image.height, image.width, -1)


def _decode(
    kind: str,
    contents: bytes,
    channels: int,
    dtype: DType = UINT8,
    options: jpeg.Options | None = None,
    most_frames: int | None = None,
) -> Array:
    """An animation has rank 4, and any other image rank 3."""
    if kind == "Png":
        pixels = png.decode(contents, channels, UINT8 if dtype == UINT8 else UINT16)
    elif kind == "Jpeg":
        pixels = jpeg.decode(contents, channels, options or jpeg.Options())
    else:
        pixels = _bmp(contents, channels) if kind == "Bmp" else _frames(kind, contents, channels, most_frames)
    if dtype == FLOAT32:
        return pixels * np.float32(1 / np.iinfo(pixels.dtype).max)
    return pixels if pixels.dtype == dtype else pixels.astype(UINT16) << 8


def _still(contents: Array, channels: int, dtype: DType = UINT8, options: jpeg.Options | None = None) -> Array:
    pixels = _decode(*_classified(contents, _INTERCHANGEABLE), channels, dtype, options, most_frames=2)
    if pixels.ndim == 4 and len(pixels) > 1:
        raise InvalidArgument("the GIF has several frames; use decode_gif or decode_image")
    return pixels.reshape(pixels.shape[-3:])


def _require_pixel_dtype(dtype: DType, *allowed: DType) -> None:
    if dtype not in allowed:
        raise InvalidArgument(f"dtype is {dtype_name(dtype)}, but must be {' or '.join(map(dtype_name, allowed))}")


@kernel("DecodeImage")
def decode_image(
    contents: AnyArray, *, channels: Channels = 0, dtype: DType = UINT8, expand_animations: bool = True
) -> Array:
    _require_pixel_dtype(dtype, UINT8, UINT16, FLOAT32)
    kind, text = _classified(contents, tuple(_SIGNATURES))
    pixels = _decode(kind, text, channels, dtype, most_frames=None if expand_animations else 1)
    return pixels if expand_animations else pixels.reshape(pixels.shape[-3:])


@kernel("DecodeJpeg")
def decode_jpeg(
    contents: AnyArray,
    *,
    channels: Channels = 0,
    ratio: Ratio = 1,
    fancy_upscaling: bool = True,
    try_recover_truncated: bool = False,
    dct_method: Dct = "",
) -> Array:
    options = jpeg.Options(ratio, fancy_upscaling, dct_method != "INTEGER_ACCURATE", try_recover_truncated)
    return _still(contents, channels, UINT8, options)


@kernel("DecodeAndCropJpeg")
def decode_and_crop_jpeg(
    contents: AnyArray,
    crop_window: Index,
    *,
    channels: Channels = 0,
    ratio: Ratio = 1,
    fancy_upscaling: bool = True,
    try_recover_truncated: bool = False,
    dct_method: Dct = "",
) -> Array:
    require_shape(crop_window, (4,), "crop_window")
    top, left, height, width = window = crop_window.tolist()
    fast, columns = dct_method != "INTEGER_ACCURATE", range(left, left + width)
    options = jpeg.Options(ratio, fancy_upscaling, fast, try_recover_truncated, columns)
    pixels = _decode(*_classified(contents, ("Jpeg",)), channels, UINT8, options)
    if not (0 <= top < top + height <= len(pixels) and 0 <= left < left + width <= pixels.shape[1]):
        raise InvalidArgument(f"crop_window {window} does not lie within the image, of shape {pixels.shape}")
    return pixels[top : top + height, left : left + width].copy()


@kernel("ExtractJpegShape")
def jpeg_shape(contents: AnyArray, *, output_type: DType = INT32) -> Array:
    require_index_dtype(output_type, "output_type")
    with pillow.opened(*_classified(contents, ("Jpeg",))) as image:
        return np.array([image.height, image.width, image.layers], output_type)


@kernel("DecodePng")
def decode_png(contents: AnyArray, *, channels: Channels = 0, dtype: DType = UINT8) -> Array:
    _require_pixel_dtype(dtype, UINT8, UINT16)
    return _still(contents, channels, dtype)


@kernel("DecodeGif")
def decode_gif(contents: AnyArray) -> Array:
    pixels = _decode(*_classified(contents, _INTERCHANGEABLE), 3)
    return pixels.reshape(-1, *pixels.shape[-3:])


@kernel("DecodeBmp")
def decode_bmp(contents: AnyArray, *, channels: Channels = 0) -> Array:
    return _decode(*_classified(contents, ("Bmp",)), channels)


@kernel("DecodeWebP")
def decode_webp(contents: AnyArray, *, channels: Channels = 0) -> Array:
    return _decode(*_classified(contents, ("WebP",)), channels)


@kernel("EncodePng", dtypes={UINT8, UINT16})
def encode_png(image: Array, *, compression: int = -1) -> Array:
    require_min_rank(image, 3, "image")
    if not image.size or not -1 <= compression <= 9:
        raise InvalidArgument(f"an image of shape {image.shape} cannot be encoded with compression {compression}")
    images = image.reshape(-1, *image.shape[-3:])
    reserve_bytes(2 * STRING_OVERHEAD * len(images))
    return strings_of((png.encode(pixels, compression) for pixels in images), image.shape[:-3])


@kernel("EncodeJpeg", dtypes={UINT8})
def encode_jpeg(
    image: Array,
    *,
    format: Literal["", "grayscale", "rgb"] = "",
    quality: int = 95,
    progressive: bool = False,
    optimize_size: bool = False,
    chroma_downsampling: bool = True,
    density_unit: Literal["in", "cm"] = "in",
    x_density: int = 300,
    y_density: int = 300,
    xmp_metadata: bytes = b"",
) -> Array:
    channels = {"": (1, 3), "grayscale": (1,), "rgb": (3,)}[format]
    if image.ndim != 3 or image.shape[2] not in channels or not image.size or max(image.shape) > _LARGEST_JPEG:
        raise InvalidArgument(
            f"a JPEG needs a height and a width from 1 to {_LARGEST_JPEG}, and {' or '.join(map(str, channels))} "
            f"channels, but the shape is {image.shape}"
        )
    if not 0 <= quality <= 100:
        raise InvalidArgument(f"quality is {quality}, but must be from 0 to 100")
    units_per_inch = _CENTIMETERS_PER_INCH if density_unit == "cm" else 1
    contents = pillow.encoded(
        "JPEG",
        image,
        quality=quality,
        progressive=progressive,
        optimize=optimize_size,
        subsampling="4:2:0" if chroma_downsampling and image.shape[2] == 3 else "4:4:4",
        dpi=(x_density * units_per_inch, y_density * units_per_inch),
        xmp=xmp_metadata,
    )
    return np.array(contents, STRING)


@kernel("EncodeJpegVariableQuality", dtypes={UINT8})
def encode_jpeg_at(images: Array, quality: Index) -> Array:
    return encode_jpeg(images, quality=scalar_int(quality, "quality"))
