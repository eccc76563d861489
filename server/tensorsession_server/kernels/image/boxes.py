"""Ops that draw boxes on images, and that pick a random box."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32, expect_loop, require_rank, require_shape
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.image.pixels import floats, require_boxes, scalar_float
from tensorsession_server.kernels.random.draws import from_seed, with_generator
from tensorsession_server.kernels.random.philox import Philox
from tensorsession_server.kernels.random.streams import Words
from tensorsession_server.kernels.registry import FLOAT, INTEGER, AnyArray, Array, Index, kernel

Crop: TypeAlias = tuple[Array, Array, Array]

# TensorFlow's ten colors, in its order, as halves of red, green and blue.
_HALVES = ("220", "002", "200", "020", "101", "110", "100", "001", "022", "202")
_PALETTE = np.array([[*map(int, halves), 2] for halves in _HALVES]) / 2
_CROP_OUTPUTS = ("begin", "size", "bboxes")
_MOST_ATTEMPTS = 100_000


@kernel("DrawBoundingBoxesV2", dtypes=FLOAT)
def draw_boxes_in_colors(images: Array, boxes: AnyArray, colors: AnyArray) -> Array:
    require_rank(images, 4, "images")
    require_boxes(floats(boxes, "boxes"), 3)
    batch, height, width, channels = images.shape
    if len(boxes) != batch or channels not in (1, 3, 4):
        raise InvalidArgument(
            f"images needs 1, 3 or 4 channels and a row of boxes each, but the shapes are {images.shape}, {boxes.shape}"
        )
    if floats(colors, "colors").ndim != 2 or colors.shape[1] < channels:
        raise InvalidArgument(f"colors needs a row of {channels} numbers for each, but has shape {colors.shape}")
    if not images.size or not boxes.size:
        return images
    if not colors.size:
        colors = np.ones((1, 1)) if channels == 1 else _PALETTE
    expect_loop(boxes.size, height + width)
    corners = np.nan_to_num(boxes * np.array([height - 1, width - 1] * 2, FLOAT32)).clip(-1, 2.0**40).astype(np.int64)
    result = images.copy()
    for image, own in zip(result, corners.tolist(), strict=True):
        for (top, left, bottom, right), color in zip(own, itertools.cycle(colors[:, :channels])):
            if top <= bottom and left <= right:
                rows, columns = slice(max(top, 0), bottom + 1), slice(max(left, 0), right + 1)
                for row in (top, bottom):
                    image[max(row, 0) : row + 1, columns] = color
                for column in (left, right):
                    image[rows, max(column, 0) : column + 1] = color
    return result


@kernel("DrawBoundingBoxes", dtypes=FLOAT)
def draw_boxes(images: Array, boxes: AnyArray) -> Array:
    return draw_boxes_in_colors(images, boxes, np.zeros((0, 4), FLOAT32))


def _propose(words: Words, height: int, width: int, areas: Array, aspects: Array) -> tuple[int, int, int, int] | None:
    """A random box's top, left, height and width, unless rounding leaves none of its aspect. It works in float32."""
    aspect = words.fraction() * (aspects[1] - aspects[0]) + aspects[0]
    least, most = areas * np.float32(width) * np.float32(height)
    if least > most or not 0 < aspect < np.inf:
        return None

    def columns_for(rows: int) -> int:
        return round(min(float(rows * aspect), 2.0**62))

    rows, most_rows = (round(min(float(np.sqrt(area / aspect)), 2.0**31)) for area in (least, most))
    if columns_for(most_rows) > width:
        most_rows = int((width + 0.5 - 1e-7) / float(aspect))
        most_rows -= columns_for(most_rows) > width
    most_rows = min(most_rows, height)
    rows = rows + words.below(most_rows - rows + 1) if rows < most_rows else most_rows
    rows += bool(rows * columns_for(rows) < least)
    rows -= bool(rows * columns_for(rows) > most)
    columns = columns_for(rows)
    if not (least <= rows * columns <= most and 0 < rows <= height and 0 < columns <= width):
        return None
    top = words.below(height - rows) if rows < height else 0
    return top, words.below(width - columns) if columns < width else 0, rows, columns


def _distorted_box(
    generator: Philox,
    image_size: Array,
    boxes: Array,
    least_covered: np.float32,
    aspect_ratio_range: Sequence[float],
    area_range: Sequence[float],
    max_attempts: int,
    use_image: bool,
) -> Crop:
    require_shape(image_size, (3,), "image_size")
    require_boxes(floats(boxes, "bounding_boxes"), 3)
    height, width, _ = image_size.tolist()
    aspects, areas = np.array(aspect_ratio_range, FLOAT32), np.array(area_range, FLOAT32)
    for holds, rule in (
        (0 <= height < 2**31 and 0 <= width < 2**31, "the height and width must be in [0, 2**31)"),
        (len(aspects) == 2 and (aspects > 0).all(), "aspect_ratio_range must be two positive numbers"),
        (len(areas) == 2 and ((areas > 0) & (areas <= 1)).all(), "area_range must be two numbers in (0, 1]"),
        (0 < max_attempts <= _MOST_ATTEMPTS, f"max_attempts must be from 1 to {_MOST_ATTEMPTS}"),
        (least_covered >= 0, "min_object_covered cannot be negative"),
        (((boxes >= 0) & (boxes <= 1)).all(), "every coordinate of bounding_boxes must be in [0, 1]"),
        (boxes.size or use_image, "bounding_boxes is empty; give one, or set use_image_if_no_bounding_boxes"),
    ):
        if not holds:
            raise InvalidArgument(rule)
    extent = np.array([height, width] * 2, FLOAT32)
    objects = np.trunc((boxes.reshape(-1, 4) if boxes.size else np.array([[0, 0, 1, 1]], FLOAT32)) * extent)
    sizes = (objects[:, 2:] - objects[:, :2]).prod(1)
    objects, sizes = objects[sizes >= 1], sizes[sizes >= 1]
    words, chosen = Words(generator), (0, 0, height, width)
    for attempt in range(max_attempts):
        expect_loop(2 * attempt, objects.size)
        if proposal := _propose(words, height, width, areas, aspects):
            start, size = np.array(proposal, FLOAT32).reshape(2, 2)
            shared = np.maximum(np.minimum(objects[:, 2:], start + size) - np.maximum(objects[:, :2], start), 0)
            if (shared.prod(1) / sizes >= least_covered).any():
                chosen = proposal
                break
    top, left, rows, columns = chosen
    begin, size = np.array([[top, left, 0], [rows, columns, -1]]).astype(image_size.dtype)
    return begin, size, np.array([[[top, left, top + rows, left + columns]]], FLOAT32) / extent


@kernel("StatelessSampleDistortedBoundingBox", dtypes=INTEGER, output_names=_CROP_OUTPUTS)
def distorted_box_from_seed(
    image_size: Array,
    bounding_boxes: AnyArray,
    min_object_covered: AnyArray,
    seed: Index,
    *,
    aspect_ratio_range: tuple[float, ...] = (0.75, 1.33),
    area_range: tuple[float, ...] = (0.05, 1),
    max_attempts: int = 100,
    use_image_if_no_bounding_boxes: bool = False,
) -> Crop:
    covered = scalar_float(min_object_covered, "min_object_covered")
    limits = aspect_ratio_range, area_range, max_attempts, use_image_if_no_bounding_boxes
    return _distorted_box(from_seed(seed), image_size, bounding_boxes, covered, *limits)


@kernel(
    "SampleDistortedBoundingBox",
    "SampleDistortedBoundingBoxV2",
    dtypes=INTEGER,
    output_names=_CROP_OUTPUTS,
    blocks=False,
)
async def distorted_box(
    context: Context,
    image_size: Array,
    bounding_boxes: AnyArray,
    *covered_as_input: AnyArray,
    node_name: str,
    min_object_covered: float = 0.1,
    aspect_ratio_range: tuple[float, ...] = (0.75, 1.33),
    area_range: tuple[float, ...] = (0.05, 1),
    max_attempts: int = 100,
    use_image_if_no_bounding_boxes: bool = False,
    seed: int = 0,
    seed2: int = 0,
) -> Crop:
    given = covered_as_input[0] if covered_as_input else np.array(min_object_covered, FLOAT32)
    covered = scalar_float(given, "min_object_covered")
    limits = aspect_ratio_range, area_range, max_attempts, use_image_if_no_bounding_boxes

    def make(generator: Philox) -> Crop:
        return _distorted_box(generator, image_size, bounding_boxes, covered, *limits)

    return await with_generator(context, node_name, seed, seed2, make, size=bounding_boxes.size, blocks=max_attempts)
