"""Non-max suppression: of boxes that overlap, only the one with the best score stays."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.arrays import (
    FLOAT32,
    INT32,
    expect_loop,
    require_rank,
    require_shape,
    scalar_int,
    zeros,
)
from tensorsession_server.kernels.image.pixels import require_boxes
from tensorsession_server.kernels.registry import FLOAT, AnyArray, Array, Index, kernel

# How much each of some boxes overlaps one box.
Overlap: TypeAlias = Callable[[Array, int], Array]

_CALLS_PER_PICK = 8
_NO_THRESHOLD = np.array(np.finfo(FLOAT32).min)


def _intersection_over_union(boxes: Array) -> Overlap:
    corners = narrow(boxes, FLOAT32).T
    low, high = np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])
    table = np.concatenate([low, high, (high - low).prod(0, keepdims=True)])

    def overlap(some: Array, one: int) -> Array:
        others, own = table.take(some, 1), table[:, one : one + 1]
        height, width = np.maximum(np.minimum(others[2:4], own[2:4]) - np.maximum(others[:2], own[:2]), 0)
        shared = height * width
        return np.where(shared > 0, shared / (others[4] + own[4] - shared), 0)

    return overlap


def _threshold(value: Array, name: str, *, is_share: bool = False) -> np.float32:
    require_rank(value, 0, name)
    if value.dtype not in FLOAT or (is_share and not 0 <= value <= 1):
        raise InvalidArgument(f"{name} must be a float{' in [0, 1]' * is_share}")
    return np.float32(value)


def _limit(max_output_size: Array) -> int:
    limit = scalar_int(max_output_size, "max_output_size")
    if limit < 0:
        raise InvalidArgument(f"max_output_size is {limit}, but cannot be negative")
    return limit


def _suppress(overlap: Overlap, scores: Array, limit: int, most_overlap: np.float32, least_score: np.float32) -> Array:
    left = np.flatnonzero(scores > least_score)
    left = left[np.argsort(-scores[left], kind="stable")]
    expect_loop(_CALLS_PER_PICK * min(limit, len(left)), len(left))
    kept: list[int] = []
    while left.size and len(kept) < limit:
        kept.append(int(left[0]))
        left = left[1:][~(overlap(left[1:], kept[-1]) > most_overlap)]
    return np.array(kept, INT32)


def _soften(overlap: Overlap, scores: Array, limit: int, sigma: np.float32, least: np.float32) -> tuple[Array, Array]:
    """Soft suppression: each box that is kept lowers the scores of those that it overlaps."""
    left = np.flatnonzero(scores > least)
    scores = narrow(scores[left], FLOAT32)
    expect_loop(_CALLS_PER_PICK * min(limit, len(left)), len(left))
    kept: dict[int, float] = {}
    while left.size and len(kept) < limit:
        best = scores.argmax()
        kept[int(left[best])] = scores[best]
        scores = scores * np.exp(-0.5 / sigma * overlap(left, left[best]) ** 2)
        staying = scores > least
        staying[best] = False
        left, scores = left[staying], scores[staying]
    return np.array(list(kept), INT32), np.array(list(kept.values()), FLOAT32)


def _padded(values: Array, length: int) -> Array:
    result = zeros((length,), values.dtype)
    result[: len(values)] = values
    return result


@kernel("NonMaxSuppressionV5", dtypes=FLOAT, output_names=("selected_indices", "selected_scores", "valid_outputs"))
def suppress_with_scores(
    boxes: Array,
    scores: Array,
    max_output_size: Index,
    iou_threshold: AnyArray,
    score_threshold: AnyArray,
    soft_nms_sigma: AnyArray,
    *,
    pad_to_max_output_size: bool = False,
) -> tuple[Array, Array, Array]:
    require_boxes(boxes, 2)
    require_shape(scores, boxes.shape[:1], "scores")
    limit, most_overlap = _limit(max_output_size), _threshold(iou_threshold, "iou_threshold", is_share=True)
    least_score, sigma = _threshold(score_threshold, "score_threshold"), _threshold(soft_nms_sigma, "soft_nms_sigma")
    if not sigma >= 0:
        raise InvalidArgument(f"soft_nms_sigma is {sigma}, but cannot be negative")
    overlap = _intersection_over_union(boxes)
    if sigma:
        kept, kept_scores = _soften(overlap, scores, limit, sigma, least_score)
    else:
        kept = _suppress(overlap, scores, limit, most_overlap, least_score)
        kept_scores = scores[kept]
    length = limit if pad_to_max_output_size else len(kept)
    return _padded(kept, length), _padded(narrow(kept_scores, scores.dtype), length), np.array(len(kept), INT32)


@kernel("NonMaxSuppressionV4", dtypes=FLOAT, output_names=("selected_indices", "valid_outputs"))
def suppress_and_count(
    boxes: Array,
    scores: Array,
    max_output_size: Index,
    iou_threshold: AnyArray,
    score_threshold: AnyArray,
    *,
    pad_to_max_output_size: bool = False,
) -> tuple[Array, Array]:
    operands = boxes, scores, max_output_size, iou_threshold, score_threshold, np.zeros(())
    kept, _, count = suppress_with_scores(*operands, pad_to_max_output_size=pad_to_max_output_size)
    return kept, count


@kernel("NonMaxSuppressionV3", dtypes=FLOAT)
def suppress_above(
    boxes: Array, scores: Array, max_output_size: Index, iou_threshold: AnyArray, score_threshold: AnyArray
) -> Array:
    return suppress_and_count(boxes, scores, max_output_size, iou_threshold, score_threshold)[0]


@kernel("NonMaxSuppressionV2", dtypes=FLOAT)
def suppress(boxes: Array, scores: Array, max_output_size: Index, iou_threshold: AnyArray) -> Array:
    return suppress_above(boxes, scores, max_output_size, iou_threshold, _NO_THRESHOLD)


@kernel("NonMaxSuppression", dtypes={FLOAT32})
def suppress_by_attribute(boxes: Array, scores: Array, max_output_size: Index, *, iou_threshold: float = 0.5) -> Array:
    return suppress(boxes, scores, max_output_size, np.array(iou_threshold))


@kernel("NonMaxSuppressionWithOverlaps", dtypes={FLOAT32})
def suppress_by_table(
    overlaps: Array, scores: Array, max_output_size: Index, overlap_threshold: Array, score_threshold: Array
) -> Array:
    require_rank(scores, 1, "scores")
    require_shape(overlaps, scores.shape * 2, "overlaps")
    most, least = _threshold(overlap_threshold, "overlap_threshold"), _threshold(score_threshold, "score_threshold")
    return _suppress(lambda some, one: overlaps[some, one], scores, _limit(max_output_size), most, least)


@kernel(
    "CombinedNonMaxSuppression",
    dtypes={FLOAT32},
    output_names=("nmsed_boxes", "nmsed_scores", "nmsed_classes", "valid_detections"),
)
def suppress_by_class(
    boxes: Array,
    scores: Array,
    max_output_size_per_class: Index,
    max_total_size: Index,
    iou_threshold: Array,
    score_threshold: Array,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> tuple[Array, Array, Array, Array]:
    require_rank(scores, 3, "scores")
    batch, count, classes = scores.shape
    if boxes.shape not in ((batch, count, 1, 4), (batch, count, classes, 4)):
        raise InvalidArgument(f"boxes needs shape ({batch}, {count}, 1 or {classes}, 4), but has shape {boxes.shape}")
    each = scalar_int(max_output_size_per_class, "max_output_size_per_class")
    total = scalar_int(max_total_size, "max_total_size")
    if min(each, total) < 1:
        raise InvalidArgument(f"the most boxes for a class and in all must be positive, but are {each} and {total}")
    most, least = (
        _threshold(iou_threshold, "iou_threshold", is_share=True),
        _threshold(score_threshold, "score_threshold"),
    )
    total = min(total, each * classes) if pad_per_class else total
    best_boxes, best_scores, best_classes = (zeros((batch, total, *tail), FLOAT32) for tail in [(4,), (), ()])
    found = zeros((batch,), INT32)
    if not scores.size:
        return best_boxes, best_scores, best_classes, found
    expect_loop(_CALLS_PER_PICK * batch * classes * min(each, count), count)
    for image in range(batch):
        overlaps = [_intersection_over_union(own) for own in boxes[image].swapaxes(0, 1)]
        kept = [
            _suppress(overlaps[kind % len(overlaps)], scores[image, :, kind], min(each, total), most, least)
            for kind in range(classes)
        ]
        places, kinds = np.concatenate(kept), np.repeat(np.arange(classes), [len(own) for own in kept])
        order = np.argsort(-scores[image, places, kinds], kind="stable")[:total]
        places, kinds, found[image] = places[order], kinds[order], len(order)
        best_boxes[image, : len(order)] = boxes[image, places, kinds % len(overlaps)]
        best_scores[image, : len(order)], best_classes[image, : len(order)] = scores[image, places, kinds], kinds
    return best_boxes.clip(0, 1) if clip_boxes else best_boxes, best_scores, best_classes, found
