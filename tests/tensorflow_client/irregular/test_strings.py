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


def test_splitting(both):
    texts = random_texts(3, (40,))
    both.same(
        [tf.string_split(texts, delimiter, skip) for delimiter in ["", " ", ",. ", "é"] for skip in (False, True)],
        [tf.strings.split(texts, sep, most) for sep in [None, ",", "<>", "aa"] for most in (-1, 0, 1, 2)],
        tf.strings.split(tf.reshape(texts, [4, 10]), result_type="RaggedTensor"),
        tf.strings.bytes_split(texts),
        tf.string_split(texts[:0]),
    )
    both.refused(tf.string_split(hidden([["a"]])), tf.strings.split(["a"], hidden([",", "."])))


def test_editing(both):
    texts = random_texts(4, (10, 4), pieces=[piece for piece in PIECES if piece != "\0"])
    long = tf.strings.join([texts, "aé中b"])
    places = np.random.default_rng(0).integers(-4, 5, (2, 10, 4))
    both.same(
        [change(texts, encoding) for change in (tf.strings.lower, tf.strings.upper) for encoding in ("", "utf-8")],
        tf.strings.strip(texts),
        [
            [
                tf.strings.length(texts, unit=unit),
                [tf.strings.substr(long, pos, size, unit=unit) for pos in (0, 3, -2) for size in (0, 2, 99)],
                tf.strings.substr(long, 1, -1, unit=unit),
                tf.strings.substr(long, places[0], abs(places[1]), unit=unit),
                tf.strings.substr(long, places[0, 0], abs(places[1, 0]), unit=unit),
                tf.strings.substr("aé中bc", [0, 1, 2], [2, 2, 2], unit=unit),
            ]
            for unit in ("BYTE", "UTF8_CHAR")
        ],
        [[coded := tf.io.encode_base64(texts, pad), tf.io.decode_base64(coded)] for pad in (False, True)],
    )
    both.refused(
        *(tf.strings.substr("abc", pos, 1, unit=unit) for pos in (4, -4) for unit in ("BYTE", "UTF8_CHAR")),
        *map(tf.io.decode_base64, ["a", "ab+/", "a b=", "ab=c"]),
    )


def test_numbers(both):
    floats = [0.0, -1.5, 1e-7, 123456.789, 3e20, np.inf, -np.inf, np.nan]
    layouts = [{}, {"width": 9}, *({"width": 12, "fill": fill} for fill in " +-0")]
    styles = [{}, {"precision": 2}, {"scientific": True}, {"shortest": True, "precision": 3}]
    words = ["1", " -2.5e3 ", "+.5", "7.", "inf", "-Infinity", "nan", "1e999", "0x1F", "1e-60", "0.1"]
    both.same(
        [
            tf.as_string(tf.constant(floats, dtype), **layout, **style)
            for dtype, layout, style in itertools.product([tf.float32, tf.float64], layouts, styles)
        ],
        [tf.as_string(tf.cast([0, -7, 120], dtype), **layout) for dtype in (tf.int64, tf.uint8) for layout in layouts],
        [tf.as_string(value) for value in ([True, False], 1 - 2j, np.float16(0.1), tf.cast(0.1, tf.bfloat16))],
        tf.as_string(["a", "bc"], width=3),
        [tf.strings.to_number(words, dtype) for dtype in (tf.float32, tf.float64)],
        [tf.strings.to_number([["0", " 12 ", "-007", "+3", "2147483647"]], dtype) for dtype in (tf.int32, tf.int64)],
        tf.strings.to_number("18446744073709551615", tf.uint64),
    )
    both.refused(
        *map(tf.strings.to_number, ["", "a", "1 2", "1_0", "1e", "."]),
        *(tf.strings.to_number(word, tf.int32) for word in ["", "-", "1.0", "2147483648", "1_0", "9" * 5000]),
    )


def test_hashes_are_tensorflows_bit_for_bit(both):
    texts = tf.concat([random_texts(5, (40, 2), longest) for longest in (3, 20, 200)], 0)
    both.same(
        [
            [
                tf.strings.to_hash_bucket(texts, buckets),
                tf.strings.to_hash_bucket_fast(texts, buckets),
                tf.strings.to_hash_bucket_strong(texts, buckets, [123, -456]),
            ]
            for buckets in (7, 2**63 - 1)
        ],
        tf.strings.to_hash_bucket_fast("one", 10),
        [tf.fingerprint(data) for data in (texts, texts[:, 0], texts[:0], np.arange(24.0).reshape(2, 3, 4), [1, 2])],
    )


def test_unicode(both):
    valid = random_texts(6, (4, 5))
    broken = random_texts(7, (30,), pieces=[*PIECES, b"\xff", b"\xe4\xb8", b"\x80", b"\xed\xa0\x80"])
    encodings = ["UTF-8", "UTF-16-BE", "UTF-32-BE"]
    codes = tf.ragged.constant([[65, 0x4E2D, -1], [], [0x1F600, 0x110000, 0xD800, 0xFFFF]])
    both.same(
        [
            [
                tf.strings.unicode_decode_with_offsets(broken, "UTF-8", errors, 63, controls),
                tf.strings.unicode_transcode(broken, "utf8", "UTF-16-BE", errors, 63, controls),
            ]
            for errors in ("replace", "ignore")
            for controls in (False, True)
        ],
        [
            [
                coded := tf.strings.unicode_transcode(valid, "UTF-8", encoding),
                tf.strings.unicode_decode_with_offsets(coded, encoding),
                tf.strings.unicode_split(coded, encoding),
                tf.strings.unicode_encode(codes, encoding, replacement_char=63),
            ]
            for encoding in encodings
        ],
        [
            tf.strings.unicode_decode_with_offsets(text, "UTF-16")
            for text in (b"\xff\xfea\0b\0", b"\xfe\xff\0a", b"\0a\0")
        ],
        tf.strings.unicode_transcode(broken, "ISO-8859-1", "UTF-8"),
        tf.strings.unicode_script([-1, 0x378, 0xD800, 0x110000, *map(ord, "a1 é\u0301Σж中かカ한אبक😀𐰀")]),
        tf.strings.unicode_decode("é", "US-ASCII"),
        tf.strings.unicode_encode([65, -1, 0x110000], "UTF-8", "ignore"),
    )
    both.refused(
        tf.strings.unicode_decode(broken, "UTF-8", "strict"),
        tf.strings.unicode_decode(valid, "punycode"),
        tf.strings.unicode_encode(codes, "UTF-8", "strict"),
    )


def test_many_strings_and_large_results(both):
    words = tf.as_string(tf.range(20_000))
    both.same(tf.strings.to_hash_bucket_fast(tf.string_split([tf.strings.reduce_join(words, 0, False, " ")]).values, 9))
    with pytest.raises(tf.errors.ResourceExhaustedError):
        both.remote.run(tf.strings.reduce_join(tf.fill([2**20], hidden("a" * 2**20)), 0))
