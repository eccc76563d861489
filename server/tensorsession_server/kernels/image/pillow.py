"""Pillow, which is optional and is imported on first use."""

from __future__ import annotations

import contextlib
import importlib
import io
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from tensorsession.errors import Error, FailedPrecondition, InvalidArgument
from tensorsession_server.kernels.registry import Array
from tensorsession_server.kernels.work import LARGE_BYTES, reserve_bytes

# TensorFlow's limit on an image, in values.
_MOST_VALUES = 2**29
# A decoded pixel in Pillow, which keeps four bytes for one, and the arrays that are made from it.
_BYTES_PER_PIXEL = 16


def _module(name: str) -> ModuleType:
    # A few bytes can take long to decode, and the first import is slow too, so a codec never runs on the event loop.
    reserve_bytes(LARGE_BYTES)
    try:
        return importlib.import_module(f"PIL.{name}")
    except ImportError:
        raise FailedPrecondition(
            "the server needs Pillow to decode and encode images: pip install 'tensorsession[images]'", "MISSING_EXTRA"
        ) from None


@contextlib.contextmanager
def opened(kind: str, contents: bytes) -> Iterator[Any]:
    """An image of which only the header has been read, by the decoder of `kind` and no other."""
    decoder = getattr(_module(f"{kind}ImagePlugin"), f"{kind}ImageFile")
    try:
        with decoder(io.BytesIO(contents)) as image:
            yield image
    except (Error, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidArgument(f"the {kind.upper()} image cannot be decoded: {str(error)[:200]}") from None


def reserve_pixels(image: Any, frames: int = 1) -> None:
    width, height = image.size
    if frames * height * width >= _MOST_VALUES:
        raise InvalidArgument(f"the image claims {frames * height * width} pixels, and the most is {_MOST_VALUES - 1}")
    reserve_bytes(frames * height * width * _BYTES_PER_PIXEL)


def encoded(kind: str, pixels: Array, **options: object) -> bytes:
    """From uint8 of shape (height, width, channels)."""
    reserve_bytes(pixels.size // pixels.shape[2] * _BYTES_PER_PIXEL)
    file = io.BytesIO()
    try:
        _module("Image").fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, kind, **options)
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"an image of shape {pixels.shape} cannot be encoded as {kind}: {error}") from None
    return file.getvalue()
