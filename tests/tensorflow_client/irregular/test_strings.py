"""The string ops give TensorFlow's bytes."""

import itertools
import random

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from support.beside_tensorflow import hidden  # noqa: E402

PIECES = [*"aaabbcAZ019  ,,.-\t\n\0", "é", "Σ", "ß", "İ", "中", "😀", "\u00a0", "<>"]


def random_texts(seed, shape, longest=8, pieces=PIECES):
    rng = random.Random(seed)
    pieces = [piece if isinstance(piece, bytes) else piece.encode() for piece in pieces]
    texts = [b"".join(rng.choices(pieces, k=rng.randint(0, longest))) for _ in range(int(np.prod(shape)))]
    return tf.constant(np.array(texts, object).reshape(shape), tf.string)


def test_joining(both):
    cube = random_texts(0, (2, 3, 4))
    both.same(
        tf.strings.join([cube, "x\0", cube], ", "),
        tf.strings.join(["a", "b"]),
        [tf.strings.reduce_join(cube, axes, keep_dims=keep, separator="|")
         for axes in (0, -1, [0, 2], [2, 0], [], None) for keep in (False, True)],
        tf.strings.reduce_join(random_texts(0, (2, 0)), 1),
        tf.strings.unsorted_segment_join(cube, [[2, 0, 2], [0, 0, 3]], 5, "-"),
        tf.raw_ops.ShardedFilename(basename="model", shard=3, num_shards=123456),
        tf.raw_ops.ShardedFilespec(basename="model", num_shards=7),
    )  # fmt: skip
    both.refused(
        tf.strings.join([hidden(["a"]), hidden(["a", "b"])]),
        tf.strings.reduce_join(cube, hidden([0, 0])),
        tf.strings.reduce_join(cube, hidden(3)),
        tf.strings.unsorted_segment_join(cube, [0, 5], 5),
    )


def test_ngrams(both):
    rows = tf.RaggedTensor.from_row_lengths(random_texts(1, (10,)), [0, 1, 2, 7, 0])
    for widths, (pads, width), short in itertools.product(
        [1, 3, [2, 5]], [(None, None), ("_", None), (("<", ">"), 1), ("", 2)], [False, True]
    ):
        both.same(tf.strings.ngrams(rows, widths, "+", pads, width, short))


def test_regular_expressions(both):
    texts = random_texts(2, (20, 3), pieces=[*PIECES, b"\xff"])
    patterns = ["", "a*", "a|b+", r"(\w)(\d)?", r"^.", r"\b", r"\s+$", "(?i)[az]", r"\pL+", "[[:punct:]]", "(?s).*"]
    rewrites = ["", "-", r"<\0\\>", r"\2\1", r"\5"]
    both.same(
        [tf.strings.regex_full_match(texts, given) for pattern in patterns for given in (pattern, hidden(pattern))],
        [
            tf.strings.regex_replace(texts, pattern, rewrite, every)
            for pattern, rewrite, every in itertools.product(patterns, rewrites, [False, True])
        ],
        tf.strings.regex_replace(texts, hidden("a(.)"), hidden(r"\1\1")),
    )
    both.refused(*(tf.strings.regex_full_match(texts, hidden(bad)) for bad in ["(", r"(a)\1", "(?=a)", ["a"]]))


def test_a_pattern_cannot_hang_the_server(remote):
    assert not remote.run(tf.strings.regex_full_match("a" * 10_000, "(a+)+b"))
    with pytest.raises(tf.errors.ResourceExhaustedError, match="simpler"):
        remote.run(tf.strings.regex_full_match("a" * 3_000_000, "(.*a){900}"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="split it"):
        remote.run(tf.strings.regex_full_match("a", r"\pL" * 1000))
