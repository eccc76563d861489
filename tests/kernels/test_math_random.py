"""Random ops, which the conformance cases leave out."""

import numpy as np
import pytest

import tensorsession as ts
from support.graphs import const, graph, node, run_op
from tensorsession import errors

F32, I32, U64 = np.float32, np.int32, np.uint64
FLOAT = np.dtype(F32)
SEED = I32([1, 2])


def draws_of_a_new_session(server, **seeds):
    with ts.connect(server.target) as session:
        shape = const("shape", I32([8]))
        session.extend(graph(shape, node("noise", "RandomUniform", "shape", dtype=FLOAT, **seeds)))
        return [session.run(["noise:0"]).outputs[0].tolist() for _ in range(2)]


def test_a_seeded_node_moves_on_and_starts_again_in_a_new_session(server):
    first, second = draws_of_a_new_session(server, seed=7, seed2=11)
    assert first != second
    assert draws_of_a_new_session(server, seed=7, seed2=11) == [first, second]


def test_an_unseeded_node_differs_between_sessions(server):
    assert draws_of_a_new_session(server) != draws_of_a_new_session(server)


def test_the_generator_is_philox_and_its_counter_carries(session):
    """The expected words are the test vectors that Philox's authors give for all zeros and all ones."""

    def words(key, counter):
        state = U64([key]), U64([counter, counter]), I32(1)
        return run_op(
            session, "StatelessRandomUniformFullIntV2", I32([2, 4]), *state, dtype=np.dtype("uint32")
        ).tolist()

    assert words(0, 0)[0] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    last, wrapped = words(2**64 - 1, 2**64 - 1)
    assert last == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    assert wrapped == words(2**64 - 1, 0)[0]


@pytest.mark.parametrize(
    ("op", "mean", "deviation", "bound"),
    [("RandomUniform", 0.5, 12**-0.5, 1), ("RandomStandardNormal", 0, 1, 6), ("TruncatedNormal", 0, 0.8796, 2)],
)
def test_a_large_draw_has_its_distribution(session, op, mean, deviation, bound):
    values = run_op(session, op, I32([500, 401]), dtype=FLOAT, seed=3)
    assert values.shape == (500, 401)
    assert (values.mean(), values.std()) == pytest.approx((mean, deviation), abs=0.01)
    assert np.abs(values).max() < bound


def test_multinomial_follows_the_logits(session):
    logits = F32([[0, -np.inf, np.log(3)]]) + 1000
    classes = run_op(session, "Multinomial", logits, I32(20_000), seed=3)
    assert np.bincount(classes[0]) / 20_000 == pytest.approx([0.25, 0, 0.75], abs=0.01)


def test_a_seeded_tensorflow_program_gets_tensorflows_numbers(server):
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default():
        tf.compat.v1.set_random_seed(-5)
        logits, rows = np.linspace(-1, 1, 12).reshape(3, 4), np.arange(40).reshape(20, 2)
        exact = [
            tf.random.shuffle(rows),
            tf.random.experimental.stateless_shuffle(rows, SEED),
            tf.random.categorical(logits, 7),
            tf.random.stateless_categorical(logits, 7, SEED),
            tf.random.experimental.stateless_split(SEED, 3),
        ]
        for dtype, high in ((tf.int32, 9), (tf.int64, 2**62), (tf.half, 1), (tf.float32, 1), (tf.float64, 1)):
            exact.append(tf.random.uniform([3, 5], -high, high, dtype))
            exact.append(tf.random.stateless_uniform([3, 5], [-1, 2], -high, high, dtype))
        close = []
        for dtype in (tf.float32, tf.float64):
            close += [draw([40_001], dtype=dtype) for draw in (tf.random.normal, tf.random.truncated_normal)]
            close += [
                draw([99], SEED, dtype=dtype)
                for draw in (tf.random.stateless_normal, tf.random.stateless_truncated_normal)
            ]
        with tf.compat.v1.Session() as theirs, tf.compat.v1.Session(f"grpc://{server.target}") as ours:
            for _ in range(2):
                for actual, expected in zip(ours.run(exact), theirs.run(exact), strict=True):
                    np.testing.assert_array_equal(actual, expected, strict=True)
                for actual, expected in zip(ours.run(close), theirs.run(close), strict=True):
                    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "error", "message"),
    [
        ("RandomUniform", [I32([2, -1])], {"dtype": FLOAT}, errors.InvalidArgument, "negative"),
        ("RandomUniform", [I32([2])], {"dtype": np.dtype(I32)}, errors.InvalidArgument, "cannot draw int32"),
        ("RandomUniformInt", [I32([2]), I32(3), I32(3)], {}, errors.InvalidArgument, "they are 3 and 3"),
        ("Multinomial", [np.ones((2, 0)), I32(1)], {}, errors.InvalidArgument, "at least one column"),
        ("StatelessRandomNormal", [I32([2]), I32([1])], {}, errors.InvalidArgument, "seed must be two integers"),
        ("StatelessRandomNormalV2", [I32([2]), U64([1]), U64([1, 2]), I32(2)], {}, errors.Unimplemented, "Philox"),
        ("TruncatedNormal", [I32([2**20, 2**20])], {"dtype": FLOAT}, errors.ResourceExhausted, "4 TiB"),
        ("StatelessRandomUniform", [I32([2**20, 2**20]), SEED], {}, errors.ResourceExhausted, "4 TiB"),
    ],
)
def test_bad_input_names_its_cause(session, op, inputs, attrs, error, message):
    with pytest.raises(error, match=message):
        run_op(session, op, *inputs, **attrs)
