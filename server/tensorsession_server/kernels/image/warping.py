"""Ops that read images between their pixels: resized crops and projective transforms. Positions are float32."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import dtype_name
from tensorsession.errors import InvalidArgument, OutOfRange
from tensorsession_server.kernels.arithmetic import narrow, sum_dtype
from tensorsession_server.kernels.arrays import (
    FLOAT32,
    INT64,
    empty,
    expect_loop,
    require_rank,
    require_shape,
    shape_operand,
    zeros,
)
from tensorsession_server.kernels.image.pixels import floats, require_boxes, rounded, scalar_float
from tensorsession_server.kernels.image.resizing import size_operand
from tensorsession_server.kernels.registry import FLOAT, REAL, AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.work import reserve

Method: TypeAlias = Literal["bilinear", "nearest"]
Fill: TypeAlias = Literal["CONSTANT", "NEAREST", "REFLECT", "WRAP"]


class _Axis:
    """Where each crop's pixels fall along one axis of the image. Each array has a row for each box."""

    def __init__(self, starts: Array, ends: Array, length: int, count: int, method: Method) -> None:
        reserve((4, len(starts), count), INT64)
        if count > 1:
            step = (ends - starts) * (length - 1) / (count - 1)
            at = starts[:, None] * (length - 1) + np.arange(count, dtype=FLOAT32) * step[:, None]
        else:
            at = (starts + ends)[:, None] / 2 * (length - 1)
        self.inside = (at >= 0) & (at <= length - 1)
        at = np.where(self.inside, rounded(at) if method == "nearest" else at, 0)
        self.sides = [np.minimum(side(at).astype(np.intp), length - 1) for side in (np.floor, np.ceil)]
        self.fraction = at - np.floor(at)
        # How far a pixel moves with the box's end. It moves with the start by the rest of `length - 1`.
        self.pull = (np.linspace(0, 1, count) if count > 1 else np.array([0.5])) * (length - 1)


class _Crops:
    def __init__(
        self, image_shape: tuple[int, ...], boxes: Array, box_ind: Array, size: list[int], method: Method
    ) -> None:
        if len(image_shape) != 4 or min(*image_shape[1:3], *size) < 1:
            raise InvalidArgument(f"crops of size {size} cannot be cut from images of shape {image_shape}")
        if not boxes.size and not box_ind.size:
            boxes, box_ind = boxes.reshape(0, 4), box_ind.reshape(0)
        require_boxes(floats(boxes, "boxes"), 2)
        require_shape(box_ind, boxes.shape[:1], "box_ind")
        if not np.isfinite(boxes).all():
            raise InvalidArgument("boxes holds a NaN or an infinity")
        if ((box_ind < 0) | (box_ind >= image_shape[0])).any():
            raise OutOfRange(f"box_ind has values outside [0, {image_shape[0]})")
        self.shape = (len(boxes), *size, image_shape[3])
        reserve((4, *self.shape[:3], self.shape[3] + 2), FLOAT32)
        self._images, self._image_shape = box_ind.astype(np.intp), image_shape
        self.rows = _Axis(boxes[:, 0], boxes[:, 2], image_shape[1], size[0], method)
        self.columns = _Axis(boxes[:, 1], boxes[:, 3], image_shape[2], size[1], method)
        self.inside = (self.rows.inside[:, :, None] & self.columns.inside[:, None])[..., None]
        self.down, self.across = self.rows.fraction[:, :, None, None], self.columns.fraction[:, None, :, None]

    def corners(self) -> Iterator[Array]:
        """The number of the pixel to the upper left of each position, then upper right, lower left, lower right."""
        _, height, width, _ = self._image_shape
        for rows in self.rows.sides:
            for columns in self.columns.sides:
                yield (self._images[:, None, None] * height + rows[:, :, None]) * width + columns[:, None]

    def read(self, image: Array) -> Iterator[Array]:
        pixels = image.reshape(int(np.prod(image.shape[:3])), image.shape[3])
        return (narrow(pixels.take(corner, 0), FLOAT32) for corner in self.corners())


def _between(start: Array, end: Array, fraction: Array) -> Array:
    """It writes over `end`."""
    end -= start
    end *= fraction
    end += start
    return end


@kernel("CropAndResize", dtypes=REAL)
def crop_and_resize(
    image: Array,
    boxes: AnyArray,
    box_ind: Index,
    crop_size: Index,
    *,
    method: Method = "bilinear",
    extrapolation_value: float = 0,
) -> Array:
    crops = _Crops(image.shape, boxes, box_ind, size_operand(crop_size), method)
    corners = crops.read(image)
    if method == "nearest":
        values = next(corners)
    else:
        upper, lower = (_between(next(corners), next(corners), crops.across) for _ in range(2))
        values = _between(upper, lower, crops.down)
    np.copyto(values, extrapolation_value, where=~crops.inside)
    return values


@kernel("CropAndResizeGradImage")
def crop_and_resize_grad_image(
    grads: AnyArray, boxes: AnyArray, box_ind: Index, image_size: Index, *, T: DType, method: Method = "bilinear"
) -> Array:
    if T not in FLOAT:
        raise InvalidArgument(f"the gradient cannot be {dtype_name(T)}")
    require_rank(floats(grads, "grads"), 4, "grads")
    shape = shape_operand(image_size, "image_size")
    crops = _Crops(shape, boxes, box_ind, list(grads.shape[1:3]), method)
    require_shape(grads, crops.shape, "grads")
    result, grads = zeros(shape, sum_dtype(T)), np.where(crops.inside, grads, 0)
    weights = (row * column for row in (1 - crops.down, crops.down) for column in (1 - crops.across, crops.across))
    for corner, weight in zip(crops.corners(), weights, strict=True):
        # `add.at` is quick only on vectors.
        places = corner[..., None] * shape[3] + np.arange(shape[3])
        np.add.at(result.reshape(-1), places.reshape(-1), narrow(grads * weight, result.dtype).reshape(-1))
    return narrow(result, T)


@kernel("CropAndResizeGradBoxes", dtypes=REAL)
def crop_and_resize_grad_boxes(grads: AnyArray, image: Array, boxes: AnyArray, box_ind: Index) -> Array:
    require_rank(floats(grads, "grads"), 4, "grads")
    crops = _Crops(image.shape, boxes, box_ind, list(grads.shape[1:3]), "bilinear")
    require_shape(grads, crops.shape, "grads")
    upper_left, upper_right, lower_left, lower_right = crops.read(image)
    grads = np.where(crops.inside, grads, 0)
    down = (_between(lower_left - upper_left, lower_right - upper_right, crops.across) * grads).sum((2, 3))
    across = (_between(upper_right - upper_left, lower_right - lower_left, crops.down) * grads).sum((1, 3))
    rows, columns = crops.rows.pull, crops.columns.pull
    return np.stack([down @ rows[::-1], across @ columns[::-1], down @ rows, across @ columns], -1).astype(FLOAT32)


def _brought_inside(at: Array, length: int, fill: Fill) -> Array:
    if fill == "CONSTANT":
        return at
    if fill == "REFLECT" and length > 1:
        folded = np.fmod(np.abs(at), 2 * length)
        from_before = np.where(folded > length, 2 * length - folded, folded - 1)
        at = np.where(at < 0, from_before, np.where(folded >= length, 2 * length - folded - 1, folded))
    elif fill == "WRAP" and length > 1:
        # TensorFlow counts the turns by one pixel less than it moves for each.
        turns = np.trunc(at / (length - 1))
        at = np.where(at < 0, at + length * (1 - turns), np.where(at > length - 1, at - length * turns, at))
    inside: Array = at.clip(0, length - 1)
    return inside


def _project(bordered: Array, transform: Array, size: tuple[int, ...], nearest: bool, fill: Fill) -> Array:
    """`bordered` is an image with a frame of fill values, one pixel wide."""
    height, width = bordered.shape[0] - 2, bordered.shape[1] - 2
    pixels = bordered.reshape(-1, bordered.shape[2])
    y, x = np.arange(size[0], dtype=FLOAT32)[:, None], np.arange(size[1], dtype=FLOAT32)
    depth = transform[6] * x + transform[7] * y + 1
    columns = _brought_inside((transform[0] * x + transform[1] * y + transform[2]) / depth, width, fill)
    rows = _brought_inside((transform[3] * x + transform[4] * y + transform[5]) / depth, height, fill)
    rows, columns = (np.where(depth == 0, -2, np.fmin(np.fmax(at, -2), 2**31)) for at in (rows, columns))

    def index(at: Array, length: int) -> Array:
        return np.asarray((at.astype(np.intp) + 1).clip(0, length + 1))

    if nearest:
        places: Array = index(rounded(rows), height) * (width + 2) + index(rounded(columns), width)
        return pixels.take(places, 0)
    top, left = np.floor(rows), np.floor(columns)
    sides = index(left, width), index(left + 1, width)

    def blend(first: Array, second: Array, fraction: Array) -> Array:
        blended: Array = (1 - fraction)[..., None] * first + fraction[..., None] * second
        return blended

    def along_row(row: Array) -> Array:
        start = index(row, height) * (width + 2)
        first, second = (narrow(pixels.take(start + side, 0), FLOAT32) for side in sides)
        return blend(first, second, columns - left)

    return blend(along_row(top), along_row(top + 1), rows - top)


@kernel("ImageProjectiveTransformV3", dtypes=REAL)
def projective_transform(
    images: Array,
    transforms: AnyArray,
    output_shape: Index,
    fill_value: AnyArray,
    *,
    interpolation: Literal["NEAREST", "BILINEAR"],
    fill_mode: Fill = "CONSTANT",
) -> Array:
    require_rank(images, 4, "images")
    batch, height, width, channels = images.shape
    if floats(transforms, "transforms").shape not in ((1, 8), (batch, 8)):
        raise InvalidArgument(f"transforms needs shape (1, 8) or ({batch}, 8), but has shape {transforms.shape}")
    size, filler = tuple(size_operand(output_shape)), scalar_float(fill_value, "fill_value")
    if min(size) < 1:
        raise InvalidArgument(f"output_shape must be positive, but is {list(size)}")
    result = empty((batch, *size, channels), images.dtype)
    if not result.size:
        return result
    reserve((4, *size, channels + 4), FLOAT32)
    expect_loop(40 * batch, size[0] * size[1])
    bordered = empty((height + 2, width + 2, channels), images.dtype)
    bordered[...] = filler.astype(images.dtype)
    for at, transform in enumerate(np.broadcast_to(transforms, (batch, 8))):
        bordered[1:-1, 1:-1] = images[at]
        result[at] = _project(bordered, transform, size, interpolation == "NEAREST", fill_mode)
    return result


@kernel("ImageProjectiveTransformV2", dtypes=REAL)
def projective_transform_on_zeros(
    images: Array,
    transforms: AnyArray,
    output_shape: Index,
    *,
    interpolation: Literal["NEAREST", "BILINEAR"],
    fill_mode: Fill = "CONSTANT",
) -> Array:
    zero = np.zeros((), FLOAT32)
    return projective_transform(
        images, transforms, output_shape, zero, interpolation=interpolation, fill_mode=fill_mode
    )
