"""How a window slides along an axis. Convolution and pooling share this geometry."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from tensorsession.errors import InvalidArgument

Padding: TypeAlias = Literal["SAME", "VALID", "EXPLICIT"]
Format2D: TypeAlias = Literal["NHWC", "NCHW"]
Format3D: TypeAlias = Literal["NDHWC", "NCDHW"]


class Window(NamedTuple):
    """A window of `size` taps, `dilation` apart, that stops at so many `places` along an axis of `length`."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    after: int
    places: int

    def taps(self) -> Iterator[tuple[int, slice, slice]]:
        """Each tap that ever falls on the input, not the padding: its number, at which places it does, and on what."""
        tap = 0
        while tap < self.size and self.places:
            shift = tap * self.dilation - self.before
            first = max(0, -(shift // self.stride))
            last = min(self.places - 1, (self.length - 1 - shift) // self.stride)
            if last < 0:
                return
            end = last * self.stride + shift
            if first <= last:
                yield tap, slice(first, last + 1), slice(first * self.stride + shift, end + 1, self.stride)
                tap += 1
            else:  # a window may be far wider than its input, so skip to the next tap that reaches it
                tap -= end // self.dilation


def channel_axis(data_format: str) -> int:
    return data_format.index("C")


def check_per_axis(name: str, numbers: Sequence[int], data_format: str) -> None:
    if len(numbers) != len(data_format):
        raise InvalidArgument(f"{name} needs a number for each axis of {data_format}, but has {len(numbers)}")
    if min(numbers) < 1:
        raise InvalidArgument(f"{name} must be positive, but is {list(numbers)}")


def slide(
    shape: Sequence[int],
    sizes: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: Padding,
    explicit_paddings: Sequence[int],
    data_format: str,
) -> list[Window]:
    """The window along each axis of `shape`, batch and channels too."""
    if len(shape) != len(data_format):
        raise InvalidArgument(f"the input needs rank {len(data_format)}, for {data_format}, but has shape {shape}")
    borders = _explicit_borders(padding, explicit_paddings, data_format)
    windows = []
    for length, size, stride, dilation, (before, after) in zip(shape, sizes, strides, dilations, borders, strict=True):
        span = (size - 1) * dilation + 1
        if padding == "SAME":
            places = -(-length // stride)
            total = max(0, (places - 1) * stride + span - length)
            before, after = total // 2, total - total // 2
        else:
            room = before + length + after - span + stride
            if room <= -stride:
                raise InvalidArgument(
                    f"a window that spans {span} does not fit in an axis of size {before + length + after}, "
                    f"padding included; the input has shape {shape}"
                )
            places = max(room, 0) // stride
        windows.append(Window(length, size, stride, dilation, before, after, places))
    return windows


def _explicit_borders(padding: Padding, widths: Sequence[int], data_format: str) -> list[tuple[int, int]]:
    if padding != "EXPLICIT":
        if widths:
            raise InvalidArgument(f"explicit_paddings must be empty when padding is {padding}")
        return [(0, 0)] * len(data_format)
    if len(widths) != 2 * len(data_format):
        raise InvalidArgument(
            f"explicit_paddings needs two numbers for each axis of {data_format}, but has {len(widths)}"
        )
    borders = list(zip(widths[::2], widths[1::2], strict=True))
    if min(widths) < 0 or any(borders[0] + borders[channel_axis(data_format)]):
        raise InvalidArgument(
            f"explicit_paddings cannot be negative, and must be 0 for the batch and channels, but is {list(widths)}"
        )
    return borders
