"""Windows over all the spatial axes at once, for the ops that cannot take one axis at a time. Channels come last."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tensorsession.errors import InvalidArgument, Unimplemented
from tensorsession_server.kernels.arrays import expect_loop
from tensorsession_server.kernels.nn.windows import Padding, Window, check_per_axis, slide

Slices: TypeAlias = tuple[slice, ...]

_FORMATS = {4: "NHWC", 5: "NDHWC"}


def spatial_windows(
    shape: Sequence[int], sizes: Sequence[int], strides: Sequence[int], rates: Sequence[int] | None, padding: Padding
) -> list[Window]:
    if len(sizes) not in _FORMATS:
        raise InvalidArgument(f"the window needs 4 or 5 sizes, but has {len(sizes)}")
    data_format, rates = _FORMATS[len(sizes)], [1] * len(sizes) if rates is None else rates
    for name, numbers in (("the window's sizes", sizes), ("strides", strides), ("rates", rates)):
        check_per_axis(name, numbers, data_format)
        if numbers[0] != 1 or numbers[-1] != 1:
            raise Unimplemented(f"{name} must be 1 for the batch and the channels, but are {list(numbers)}")
    return slide(shape, sizes, strides, rates, padding, (), data_format)[1:-1]


def taps_of(windows: Sequence[Window], size: int) -> Iterator[tuple[int, Slices, Slices]]:
    """Each tap that ever falls on the input: its number in row-major order, at which places it does, and on what.

    The slices begin with the batch axis. `size` is how many elements the caller handles for each tap.
    """
    expect_loop(math.prod(min(window.size, window.length * window.places) for window in windows), size)
    for combination in itertools.product(*(window.taps() for window in windows)):
        taps, places, elements = zip(*combination, strict=True)
        number = 0
        for tap, window in zip(taps, windows, strict=True):
            number = number * window.size + tap
        yield number, (slice(None), *places), (slice(None), *elements)
