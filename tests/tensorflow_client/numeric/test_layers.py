"""The rarer ops of tf.nn, with their gradients, beside TensorFlow."""

import itertools

import numpy as np
import pytest

from support.state_ops import fetch

tf = pytest.importorskip("tensorflow").compat.v1

from support.beside_tensorflow import hidden  # noqa: E402
from support.numeric import noise, with_gradients  # noqa: E402

nn, raw = tf.nn, tf.raw_ops
IMAGES = noise(2, 9, 11, 2)
TIED = np.round(IMAGES)


def sparse(*rows):
    indices = [(row, at) for row, labels in enumerate(rows) for at in range(len(labels))]
    return tf.SparseTensor(indices, list(itertools.chain(*rows)), [len(rows), max(map(len, rows))])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ctc_loss(both, dtype):
    logits, lengths = noise(8, 5, 4, dtype=dtype), [8, 5, 3, 2, 8]
    # The fourth has no room for the blank between its labels, and the last is ended by a blank.
    labels = sparse([0, 1, 1, 2], [2], [0, 1, 0], [1, 1], [2, 0, 3])
    both.same(
        [
            with_gradients(lambda x, flags=flags: nn.ctc_loss(labels, x, lengths, *flags), logits)
            for flags in itertools.product([False, True], repeat=2)
        ],
        with_gradients(
            lambda x: nn.ctc_loss(labels, x, [3, 0, 3, 8, 4], ignore_longer_outputs_than_inputs=True), logits
        ),
    )
    both.refused(
        nn.ctc_loss(labels, logits, [3, 5, 3, 2, 8]),
        nn.ctc_loss(labels, logits, [9, 5, 3, 2, 8]),
        nn.ctc_loss(sparse([0], [], [0], [0], [0]), logits, lengths),
        nn.ctc_loss(sparse([0], [3, 0], [0], [0], [0]), logits, lengths),
    )


@pytest.mark.parametrize("seed", range(3))
def test_ctc_decoders(both, seed):
    logits, lengths = noise(20, 6, 5, seed=seed) * (1 + seed), [20, 11, 2, 20, 19, 7]
    both.same(
        [nn.ctc_greedy_decoder(logits, lengths, merge, blank) for merge in (True, False) for blank in (None, 0)],
        [nn.ctc_beam_search_decoder(logits, lengths, *how) for how in [(1, 1), (4, 3, False), (10, 2), (100, 5)]],
        nn.ctc_beam_search_decoder(logits, [0] * 6),
    )
    both.refused(nn.ctc_beam_search_decoder(logits, lengths, 2, 3), nn.ctc_greedy_decoder(logits, [21] * 6))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_dilation_and_the_places_of_maxima(both, padding):
    window = [1, 3, 2, 1], [1, 2, 3, 1], padding

    def twice(pool):
        return lambda x: tf.gradients(tf.sin(pool(x)), x)[0]

    both.same(
        [
            (
                with_gradients(lambda x, w: nn.dilation2d(x, w, [1, 2, 1, 1], [1, 1, 2, 1], padding), images, weights),
                with_gradients(lambda x, w: nn.erosion2d(x, w, [1] * 4, [1] * 4, padding), images, weights),
                with_gradients(lambda x: nn.max_pool_with_argmax(x, *window), images),
                with_gradients(lambda x: nn.max_pool_with_argmax(x, *window, include_batch_in_index=True), images),
            )
            for images, weights in [(IMAGES, noise(2, 3, 2)), (TIED, np.zeros((2, 2, 2), "float32"))]
        ],
        with_gradients(twice(lambda x: nn.max_pool(x, *window)), IMAGES),
        with_gradients(
            twice(lambda x: raw.MaxPoolV2(input=x, ksize=window[0], strides=window[1], padding=padding)), IMAGES
        ),
        with_gradients(twice(lambda x: nn.max_pool3d(x, 2, 2, padding)), IMAGES[None]),
        with_gradients(twice(lambda x: nn.avg_pool(x, *window)), IMAGES),
    )
    both.refused(nn.dilation2d(IMAGES, hidden(noise(2, 2, 3)), [1] * 4, [1] * 4, padding))


@pytest.mark.parametrize("name", ["fractional_max_pool", "fractional_avg_pool"])
def test_fractional_pooling(both, name):
    pool, ratios = getattr(tf.compat.v2.nn, name), [1, 1.44, 2.3, 1]
    pooled = [
        with_gradients(lambda x, flags=flags: pool(x, ratios, *flags, seed=3), TIED)
        for flags in itertools.product([False, True], repeat=2)
    ]
    for _ in range(2):
        both.same(pooled, pool(TIED.astype("int32") * 5, ratios, seed=4))
    unseeded = pool(noise(1, 50, 50, 1), ratios)[1]
    assert len({tuple(both.remote.run(unseeded)) for _ in range(3)}) > 1


@pytest.mark.parametrize("peephole", [True, False])
def test_fused_recurrent_cells(both, peephole):
    x, (cs, h), (wci, wcf, wco) = noise(5, 2, 3), noise(2, 2, 4), noise(3, 4)
    weights = {"cs_prev": cs, "h_prev": h, "w": noise(7, 16), "wci": wci, "wcf": wcf, "wco": wco, "b": noise(16)}

    def sequence(op):
        def run(x, *values):
            named = dict(zip(weights, values, strict=True))
            return op(seq_len_max=5, x=x, cell_clip=1.5, use_peephole=peephole, **named)

        return with_gradients(run, x, *weights.values())

    cell = raw.LSTMBlockCell(x=x[0], use_peephole=peephole, **weights)
    saved = {name: value for name, value in cell._asdict().items() if name != "h"}
    gru = {"x": x[0], "h_prev": h, "w_ru": noise(7, 8), "w_c": noise(7, 4), "b_ru": noise(8), "b_c": noise(4)}
    r, u, c, _ = gated = raw.GRUBlockCell(**gru)
    both.same(
        sequence(raw.BlockLSTM),
        sequence(raw.BlockLSTMV2),
        raw.BlockLSTM(seq_len_max=3, x=x, **weights).h,
        cell,
        raw.LSTMBlockCellGrad(x=x[0], cs_grad=h, h_grad=cs, use_peephole=peephole, **weights, **saved),
        gated,
        raw.GRUBlockCellGrad(r=r, u=u, c=c, d_h=cs, **gru),
    )


def test_the_ops_of_frozen_graphs(both):
    images, weights, paddings = noise(1, 5, 6, 3), noise(3, 3, 3, 2), [[0, 0], [1, 2], [2, 1], [0, 0]]
    options = {"paddings": paddings, "filter": weights, "mode": "REFLECT", "strides": [1, 2, 1, 1], "padding": "SAME"}
    both.same(
        tf.raw_ops.FusedPadConv2D(input=images, **options),
        tf.raw_ops.FusedResizeAndPadConv2D(input=images, size=[8, 9], resize_align_corners=True, **options),
    )


def test_the_batch_norm_of_early_releases(session, remote):
    inputs = [noise(2, 5, 6, 3), *(np.exp(noise(3, seed=seed)) for seed in range(4))]
    for scales in (False, True):
        options = {"variance_epsilon": 0.01, "scale_after_normalization": scales}
        want = remote.run(tf.nn.batch_norm_with_global_normalization(*inputs, **options))  # now made of other ops
        np.testing.assert_allclose(
            fetch(session, "BatchNormWithGlobalNormalization", *inputs, **options), want, atol=1e-5
        )


def test_approximate_top_k(both):
    scores = noise(3, 20, 4)
    both.same(tf.math.approx_max_k(scores, 2))
    least, places = both.remote.run(tf.math.approx_min_k(scores, 5, reduction_dimension=1))  # TensorFlow needs XLA
    assert (least == np.sort(scores, 1)[:, :5]).all() and (places == scores.argsort(1)[:, :5]).all()
