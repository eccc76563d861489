"""The summaries that hold a file for each of a batch's first items: images and sounds."""

from __future__ import annotations

import struct
from collections.abc import Callable

import numpy as np

from tensorsession._protocol.strings import varint
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.arrays import FLOAT32, expect_loop
from tensorsession_server.kernels.audio.wav import wav_file
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.image import png
from tensorsession_server.kernels.image.pixels import UINT8, scalar_float
from tensorsession_server.kernels.io.event_files import append_summary
from tensorsession_server.kernels.io.summaries import delimited_field, summary_of
from tensorsession_server.kernels.registry import FLOAT, AnyArray, Array, Index, kernel
from tensorsession_server.kernels.strings.texts import scalar_text
from tensorsession_server.kernels.work import reserve, reserve_bytes

# TensorFlow's field numbers.
_TAG, _IMAGE, _AUDIO = 1, 4, 6
_HEIGHT, _WIDTH, _COLORSPACE, _PNG = 1, 2, 3, 4
_SAMPLE_RATE, _CHANNELS, _FRAMES, _WAV, _CONTENT_TYPE = 1, 2, 3, 4, 5
_FIXED_32 = 5
_RED = np.array([255, 0, 0, 255], UINT8)


def _integer_field(number: int, value: int) -> bytes:
    return bytes([number << 3]) + varint(value) if value else b""


def _first_of(
    batch: Array, most: int, tag: Array, noun: bytes, field: int, describe: Callable[[Array], bytes]
) -> Array:
    if most < 1:
        raise InvalidArgument(f"the most outputs must be 1 or more, but is {most}")
    name, items = b"%s/%s" % (scalar_text(tag, "tag"), noun), batch[:most]
    expect_loop(8 * len(items), 0)
    reserve_bytes(3 * (len(items) * (len(name) + 200) + items.nbytes))
    return summary_of(
        [
            delimited_field(_TAG, b"%s/%d" % (name, at) if most > 1 else name) + delimited_field(field, describe(item))
            for at, item in enumerate(items)
        ]
    )


def _to_bytes(image: Array, bad_color: Array) -> Array:
    """The largest value becomes 255. If any is negative, 0 becomes 128 instead, and the largest size 127."""
    if bad_color.dtype != UINT8 or bad_color.ndim != 1 or len(bad_color) < image.shape[2]:
        raise InvalidArgument(f"bad_color must be a vector of {image.shape[2]} or more uint8")
    reserve((3, image.size), FLOAT32)
    image = narrow(image, FLOAT32)
    finite = np.isfinite(image).all(-1, keepdims=True)
    low, high = image.min(where=finite, initial=0), image.max(where=finite, initial=0)
    largest, span, zero = (max(-low, high), 127, 128) if low < 0 else (high, 255, 0)
    scaled = image * (span / largest if largest >= 1e-6 else 0) + zero
    return np.where(finite, scaled, bad_color[: image.shape[2]]).astype(UINT8)


@kernel("ImageSummary", dtypes=FLOAT | {UINT8})
def image_summary(tag: AnyArray, tensor: Array, *, max_images: int = 3, bad_color: Array | None = None) -> AnyArray:
    if tensor.ndim != 4 or tensor.shape[3] not in (1, 3, 4):
        raise InvalidArgument(f"the images need rank 4 and 1, 3 or 4 channels, but have shape {tensor.shape}")

    def describe(image: Array) -> bytes:
        pixels = image if image.dtype == UINT8 else _to_bytes(image, _RED if bad_color is None else bad_color)
        return b"".join(map(_integer_field, (_HEIGHT, _WIDTH, _COLORSPACE), image.shape)) + delimited_field(
            _PNG, png.encode(pixels)
        )

    return _first_of(tensor, max_images, tag, b"image", _IMAGE, describe)


@kernel("AudioSummaryV2", dtypes={FLOAT32})
def audio_summary(tag: AnyArray, tensor: Array, sample_rate: Array, *, max_outputs: int = 3) -> AnyArray:
    rate = scalar_float(sample_rate, "sample_rate")
    if tensor.ndim not in (2, 3) or not 0 < rate < np.inf:
        raise InvalidArgument(f"the sounds need rank 2 or 3 and a positive rate, but have {tensor.shape} and {rate}")

    def describe(sound: Array) -> bytes:
        return (
            struct.pack("<Bf", _SAMPLE_RATE << 3 | _FIXED_32, rate)
            + b"".join(map(_integer_field, (_CHANNELS, _FRAMES), sound.shape[::-1]))
            + delimited_field(_WAV, wav_file(sound, max(round(float(rate)), 1)))
            + delimited_field(_CONTENT_TYPE, b"audio/wav")
        )

    return _first_of(tensor if tensor.ndim == 3 else tensor[..., None], max_outputs, tag, b"audio", _AUDIO, describe)


@kernel("WriteImageSummary", dtypes=FLOAT | {UINT8}, blocks=False)
async def write_images(
    context: Context,
    writer: AnyArray,
    step: Index,
    tag: AnyArray,
    tensor: Array,
    bad_color: AnyArray,
    *,
    max_images: int = 3,
) -> None:
    await append_summary(
        context, writer, step, lambda: image_summary(tag, tensor, max_images=max_images, bad_color=bad_color)
    )


@kernel("WriteAudioSummary", dtypes={FLOAT32}, blocks=False)
async def write_sounds(
    context: Context,
    writer: AnyArray,
    step: Index,
    tag: AnyArray,
    tensor: Array,
    sample_rate: Array,
    *,
    max_outputs: int = 3,
) -> None:
    await append_summary(
        context, writer, step, lambda: audio_summary(tag, tensor, sample_rate, max_outputs=max_outputs)
    )
