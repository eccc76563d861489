"""tf.image's geometry, color and boxes, beside TensorFlow."""

import itertools

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from support.beside_tensorflow import hidden  # noqa: E402
from support.numeric import fractions, noise, with_gradients  # noqa: E402

image, raw = tf.compat.v2.image, tf.raw_ops
IMAGES = fractions(2, 7, 9, 3)
BYTES = (IMAGES * 255).astype("uint8")
SIZES = [[3, 4], [11, 5], [7, 9], [1, 20]]


def test_color(both):
    # Grays, ties between channels, and values outside [0, 1].
    edges = np.array([list(itertools.product([-0.5, 0, 0.5, 1, 2], repeat=3))], "float32")
    both.same(
        with_gradients(image.rgb_to_hsv, IMAGES[0].astype("float64")[None]),
        [
            (
                image.rgb_to_hsv(pixels),
                image.hsv_to_rgb(pixels),
                [image.adjust_hue(pixels, delta) for delta in (-0.8, 0.3)],
                [image.adjust_saturation(pixels, scale) for scale in (0, 0.4, 3)],
                image.adjust_contrast(pixels, 1.7),
            )
            for pixels in (IMAGES, edges, IMAGES[:0])
        ],
        image.random_hue(IMAGES, 0.2, seed=1),
        image.stateless_random_saturation(IMAGES, 0.5, 1.5, [1, 2]),
        image.rgb_to_grayscale(IMAGES),
        image.rgb_to_yuv(tf.constant(IMAGES)),
        image.per_image_standardization(BYTES),
    )
    both.refused(
        image.rgb_to_hsv(hidden(noise(2, 4))), raw.AdjustContrastv2(images=IMAGES, contrast_factor=hidden([1.0]))
    )


@pytest.mark.parametrize("antialias", [True, False])
def test_resizing_by_filters(both, antialias):
    def moved(images, name):
        return raw.ScaleAndTranslate(
            images=images, size=[8, 6], scale=[1.3, 0.6], translation=[2.2, -1], kernel_type=name, antialias=antialias
        )

    methods = ["bilinear", "bicubic", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"]
    both.same(
        [
            with_gradients(lambda x, how=how: image.resize(x, *how, antialias=antialias), IMAGES)
            for how in itertools.product(SIZES[:2], methods)
        ],
        [with_gradients(lambda x, name=name: moved(x, name), IMAGES) for name in ("lanczos1", "box", "triangle")],
        image.resize(BYTES, SIZES[3], "lanczos3", antialias=antialias) / 255,
    )


def test_bicubic_and_area_resizing(both):
    both.same(
        [
            with_gradients(lambda x, how=(size, corners): tf.image.resize_bicubic(x, *how), IMAGES)
            for size in SIZES
            for corners in (True, False)
        ],
        [tf.image.resize_area(BYTES, size, corners) / 255 for size in SIZES for corners in (True, False)],
    )
    both.refused(
        tf.image.resize_area(IMAGES, hidden([0, 2])),
        raw.ScaleAndTranslate(images=IMAGES, size=[2, 2], scale=[0.0, 1], translation=[0.0, 0]),
    )


def test_crops_and_their_gradients(both):
    boxes = np.concatenate([fractions(5, 4) * 1.4 - 0.2, [[0, 0, 1, 1]]], dtype="float32")
    owners = [0, 1, 1, 0, 1, 0]
    both.same(
        [
            with_gradients(lambda x, b, how=how: image.crop_and_resize(x, b, owners, *how, 0.5) / 4, IMAGES, boxes)
            for how in itertools.product([[4, 3], [1, 1]], ["bilinear", "nearest"])
        ],
        image.crop_and_resize(BYTES, boxes, owners, [3, 3]) / 255,
        image.crop_and_resize(IMAGES, boxes[:0], np.zeros(0, "int32"), [3, 3]),
    )
    both.refused(
        image.crop_and_resize(IMAGES, boxes, [0, 1, 2, 0, 0, 0], [2, 2]),
        image.crop_and_resize(IMAGES, boxes, owners, hidden([0, 2])),
        image.crop_and_resize(IMAGES, boxes * np.nan, owners, [2, 2]),
    )


@pytest.mark.parametrize("fill", ["CONSTANT", "NEAREST", "REFLECT", "WRAP"])
def test_projective_transforms(both, fill):
    transforms = np.array(
        [[0.9, -0.53, 3.1, 0.41, 1.1, -2.3, 0.01, 0], [2.7, 0.2, -19.3, 0, -1.9, 7.2, 0, 0]], "float32"
    )

    def transformed(images, how, rows=transforms):
        return raw.ImageProjectiveTransformV3(
            images=images, transforms=rows, output_shape=[10, 14], fill_value=3.0, interpolation=how, fill_mode=fill
        )

    both.same(
        with_gradients(lambda x: transformed(x, "BILINEAR"), IMAGES),
        transformed(BYTES, "NEAREST"),
        transformed(BYTES, "NEAREST", [[1, 0, 0.5, 0, 1, -1.5, -0.25, 0]]),
        raw.ImageProjectiveTransformV2(
            images=IMAGES[:, :1],
            transforms=transforms[:1],
            output_shape=[3, 3],
            interpolation="BILINEAR",
            fill_mode=fill,
        ),
    )
    both.refused(transformed(IMAGES, "NEAREST", hidden(noise(3, 8))))


def test_patches_and_glimpses(both):
    geometries = [([1, 3, 2, 1], [1, 2, 3, 1], [1, 1, 1, 1]), ([1, 2, 3, 1], [1, 1, 2, 1], [1, 3, 2, 1])]
    offsets = np.array([[0.3, -0.2], [0.9, 0.6]], "float32")
    both.same(
        [
            (
                [image.extract_patches(BYTES, *geometry, padding) for geometry in geometries],
                tf.extract_volume_patches(IMAGES[..., None], [1, 2, 3, 2, 1], [1, 2, 2, 1, 1], padding),
            )
            for padding in ("SAME", "VALID")
        ],
        [
            op(
                input=IMAGES,
                size=[3, 4],
                offsets=offsets * (1 if normalized else 5),
                centered=centered,
                normalized=normalized,
                uniform_noise=False,
                noise="zero",
            )
            for op in (raw.ExtractGlimpse, raw.ExtractGlimpseV2)
            for centered, normalized in itertools.product([True, False], repeat=2)
        ],
    )
    for kind in ("uniform", "gaussian"):
        noisy = both.remote.run(image.extract_glimpse(IMAGES + 5, [6, 6], [[4, 6]] * 2, False, False, kind))
        np.testing.assert_array_equal(noisy[:, :3, :3], IMAGES[:, 4:, 6:] + 5)
        assert noisy[:, 3:].min() >= 5 and noisy.max() <= 6 and noisy[:, 3:].std() > 0.2


def test_distorted_boxes_are_tensorflows_for_a_seed(both):
    objects, none = [[[0.1, 0.2, 0.5, 0.9], [0.6, 0.6, 0.6, 0.8]]], np.zeros((1, 0, 4), "float32")
    crops = [
        image.sample_distorted_bounding_box([375, 500, 3], objects, seed=1),
        image.sample_distorted_bounding_box([30, 9, 3], objects, 2, 0.9, [0.5, 2], [0.3, 0.6], 5),
        image.sample_distorted_bounding_box(np.int64([64, 48, 1]), none, 3, use_image_if_no_bounding_boxes=True),
        raw.SampleDistortedBoundingBox(image_size=[99, 70, 3], bounding_boxes=objects, seed=4, min_object_covered=0.7),
        image.stateless_sample_distorted_bounding_box([375, 500, 3], objects, [5, 6]),
    ]
    for _ in range(30):
        both.same(crops)
    both.refused(
        image.sample_distorted_bounding_box([9, 9, 3], none),
        image.sample_distorted_bounding_box([9, 9, 3], [[[0, 0, 2, 1.0]]]),
    )


def test_drawing_boxes(both):
    boxes = np.sort(fractions(2, 12, 2, 2) * 1.8 - 0.4, 2).reshape(2, 12, 4)
    boxes[0, 0] = boxes[0, 0, ::-1]
    canvas = fractions(2, 20, 30, 4)
    both.same(
        [tf.image.draw_bounding_boxes(canvas[..., :channels], boxes) for channels in (1, 3, 4)],
        image.draw_bounding_boxes(canvas, boxes, fractions(3, 4)),
    )


@pytest.mark.parametrize("seed", range(2))
def test_non_max_suppression(both, seed):
    boxes = fractions(60, 4, seed=seed)
    boxes[5, 2] = boxes[5, 0]
    scores, by_class = fractions(60, seed=seed), fractions(2, 15, 2, seed=seed)
    tied = np.round(scores, 1)
    both.same(
        raw.NonMaxSuppression(boxes=boxes, scores=tied, max_output_size=50),
        raw.NonMaxSuppressionV2(boxes=boxes, scores=tied, max_output_size=7, iou_threshold=0.0),
        image.non_max_suppression(boxes, scores, 50, 0.3, 0.2),
        image.non_max_suppression(boxes[:0], scores[:0], 5),
        raw.NonMaxSuppressionV4(
            boxes=boxes,
            scores=tied,
            max_output_size=70,
            iou_threshold=0.2,
            score_threshold=0.5,
            pad_to_max_output_size=True,
        ),
        [image.non_max_suppression_with_scores(boxes, scores, 40, 0.4, 0.1, sigma) for sigma in (0.0, 0.3)],
        image.non_max_suppression_overlaps(fractions(60, 60), scores, 20, 0.8, 0.1),
        [
            image.combined_non_max_suppression(own * 1.2, by_class, 4, total, 0.3, 0.2, pad, clip_boxes=pad)
            for own in (boxes.reshape(2, 15, 2, 4), boxes[:30].reshape(2, 15, 1, 4))
            for total, pad in [(5, False), (12, False), (12, True)]
        ],
    )
    both.refused(
        image.non_max_suppression(boxes, hidden(scores[1:]), 5),
        image.non_max_suppression(boxes, scores, 5, 1.5),
        image.non_max_suppression(boxes, scores, hidden(-1)),
    )
