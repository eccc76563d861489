"""tf.linalg and tf.signal, beside TensorFlow."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from support.beside_tensorflow import hidden  # noqa: E402
from support.numeric import noise, with_gradients  # noqa: E402

la = tf.compat.v2.linalg
DTYPES = ["float32", "float64", "complex128"]


def dominant(*shape, dtype="float64"):
    return noise(*shape, dtype=dtype) / 2 + 3 * np.eye(*shape[-2:], dtype=dtype)


def positive(*shape, dtype="float64"):
    root = dominant(*shape, dtype=dtype) / 3
    return root @ root.conj().mT


@pytest.mark.parametrize("dtype", DTYPES)
def test_factorizations_and_their_gradients(both, dtype):
    square, tall, wide = (dominant(2, *shape, dtype=dtype) for shape in [(4, 4), (5, 3), (3, 5)])
    both.same(
        with_gradients(la.cholesky, positive(2, 4, 4, dtype=dtype)),
        with_gradients(la.logdet, positive(3, 3, dtype=dtype)),
        la.slogdet(noise(3, 4, 4, dtype=dtype)),
        [with_gradients(la.qr, matrix) for matrix in (square, tall)],
        la.qr(tall, full_matrices=True),
        la.lu(noise(3, 5, 5, dtype=dtype), tf.int64),
        la.lu_solve(*la.lu(square), noise(2, 4, 2, dtype=dtype)),
        [with_gradients(lambda a: la.svd(a, compute_uv=False), matrix) for matrix in (tall, wide)],
        with_gradients(la.eigvalsh, positive(2, 4, 4, dtype=dtype)),
        with_gradients(la.sqrtm, square),
        la.expm(square / 4),
    )


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_vectors_agree_up_to_their_signs(both, dtype):
    def projector(vectors):
        return vectors[..., :, None, :] * tf.math.conj(vectors[..., None, :, :])

    def singular(a):
        s, u, v = la.svd(a)
        return s, u[..., :, None, :] * tf.math.conj(v[..., None, :, :])

    def self_adjoint(a):
        values, vectors = la.eigh(a)
        return values, projector(vectors)

    _, u, v = la.svd(noise(2, 5, 3, dtype=dtype), full_matrices=True)
    values, vectors = la.eig(positive(2, 4, 4, dtype=dtype) + np.triu(noise(4, 4, dtype=dtype), 1) / 20)
    order = tf.argsort(tf.abs(values))
    both.same(
        [with_gradients(singular, noise(*shape, dtype=dtype)) for shape in [(2, 5, 3), (3, 5), (20, 18)]],
        with_gradients(self_adjoint, positive(2, 4, 4, dtype=dtype)),
        [la.matmul(each, each, adjoint_b=True) for each in (u, v)],
        tf.gather(values, order, batch_dims=1),
        tf.gather(projector(vectors), order, axis=3, batch_dims=1),
        tf.sort(tf.abs(la.eigvals(noise(6, 6, dtype=dtype)))),
        la.eigvals(noise(6, 6, dtype="complex128")),
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_solves_and_their_gradients(both, dtype):
    square, right = dominant(2, 4, 4, dtype=dtype), noise(2, 4, 3, dtype=dtype)
    bands = np.stack([noise(4, dtype=dtype), noise(4, dtype=dtype, seed=1) + 5, noise(4, dtype=dtype, seed=2)])
    both.same(
        with_gradients(la.solve, square, right),
        with_gradients(la.inv, square),
        with_gradients(lambda a, b: la.cholesky_solve(la.cholesky(a), b), positive(2, 4, 4, dtype=dtype), right),
        [
            with_gradients(lambda a, b, flags=flags: la.triangular_solve(a, b, *flags), square[0], right)
            for flags in [(True, False), (True, True), (False, False), (False, True)]
        ],
        la.triangular_solve(
            dominant(110, 110, dtype=dtype) + 20 * np.eye(110, dtype=dtype), noise(110, 2, dtype=dtype)
        ),
        with_gradients(la.banded_triangular_solve, bands[1:], right[0]),
        la.banded_triangular_solve(bands[:2], right, lower=False, adjoint=True),
        with_gradients(la.tridiagonal_solve, bands, right[0]),
        la.tridiagonal_solve(tf.constant(bands), tf.constant(right[0]), partial_pivoting=False),
        la.tridiagonal_solve(tf.constant(noise(2, 3, 4, dtype=dtype)), tf.constant(right)),
        with_gradients(la.tridiagonal_matmul, bands, right[0]),
        [
            (
                tf.raw_ops.MatrixSolveLs(matrix=matrix, rhs=right, l2_regularizer=0.5),
                la.lstsq(matrix, right),
                la.lstsq(matrix, right, fast=False),
            )
            for matrix in (dominant(2, 4, 2, dtype=dtype), dominant(2, 4, 6, dtype=dtype))
        ],
    )


def test_what_is_built_on_the_factorizations(both):
    matrix, low_rank = dominant(4, 4), noise(5, 2, dtype="float64") @ noise(2, 4, dtype="float64")
    jordan = np.array([[2.0, 1], [0, 2]])
    both.same(
        la.pinv(low_rank),
        la.matrix_rank(low_rank),
        la.lstsq(low_rank, noise(5, 1, dtype="float64"), fast=False),
        tf.norm(matrix, 2, axis=[0, 1]),
        [la.logm(each.astype("complex128")) for each in (matrix, jordan)],
        la.sqrtm(jordan),
        with_gradients(la.cross, noise(5, 3), noise(5, 3, seed=1)),
        la.eigh_tridiagonal(noise(5), noise(4)),
        la.LinearOperatorCirculant(noise(6, dtype="complex64")).to_dense(),
    )


def test_empty_and_degenerate_matrices(both):
    empty, infinite = np.zeros((2, 0, 0)), np.array([[[1, np.inf], [0, 1]], [[1, 0], [0, 2]]])
    both.same(
        [function(empty) for function in (la.cholesky, la.eigh, la.eig, la.lu, la.sqrtm, la.svd)],
        la.svd(np.zeros((3, 0)), full_matrices=True),
        # Where it fails, TensorFlow leaves the upper triangle uninitialized.
        la.band_part(la.cholesky(np.array([[[1.0, 2], [2, 1]], [[2, 1], [1, 2]]])), -1, 0),
        la.svd(infinite, compute_uv=False),
        la.slogdet(np.zeros((2, 2))),
        la.tridiagonal_solve(tf.zeros((3, 3)), tf.ones((3, 1))),
        tf.is_finite(la.triangular_solve(np.array([[1.0, 0], [1, 0]]), np.ones((2, 1)) * [[1], [2]])),
    )
    oblong = hidden(noise(2, 3))
    both.refused(
        *(function(oblong) for function in (la.cholesky, la.eigh, la.eig, la.lu, la.slogdet, la.sqrtm)),
        la.svd(hidden(noise(3))),
        la.lu(np.ones((2, 2))),
        la.eigh(np.full((3, 3), np.nan)),
        la.triangular_solve(hidden(noise(2, 3, 3)), hidden(noise(3, 3, 1))),
        tf.raw_ops.MatrixSolveLs(matrix=np.zeros((3, 2)), rhs=np.ones((3, 1)), l2_regularizer=0),
        la.cross(hidden(noise(4)), hidden(noise(4))),
    )


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("real", "complex_"), [("float32", "complex64"), ("float64", "complex128")])
def test_fourier_transforms_and_their_gradients(both, rank, real, complex_):
    fft, ifft, rfft, irfft = (
        getattr(tf.signal, name + ["", "2d", "3d"][rank - 1]) for name in ("fft", "ifft", "rfft", "irfft")
    )
    values, spectrum = noise(2, 3, 4, 6, dtype=real) / 8, noise(2, 3, 4, 5, dtype=complex_) / 8
    both.same(
        with_gradients(fft, spectrum),
        with_gradients(ifft, spectrum),
        rfft(values),
        [rfft(values, lengths[-rank:]) for lengths in ([2, 3, 5], [4, 5, 9])],
        [irfft(rfft(values, lengths[-rank:]), lengths[-rank:]) for lengths in ([2, 3, 5], [4, 5, 8])],
        irfft(spectrum),
        fft(spectrum[:0]),
        rfft(values[:0]),
    )
    if rank < 3:  # TensorFlow has no gradient for the rest
        both.same(with_gradients(rfft, values), with_gradients(irfft, spectrum))


def test_signal_processing(both):
    sound, signal = noise(2, 400) / 8, tf.signal
    spectrum = signal.stft(sound, 64, 16)
    mel = tf.tensordot(tf.abs(spectrum), signal.linear_to_mel_weight_matrix(8, 33), 1)
    both.same(
        with_gradients(lambda x: tf.abs(signal.stft(x, 64, 32)) / 8, sound),
        signal.inverse_stft(spectrum, 64, 16, window_fn=signal.inverse_stft_window_fn(16)),
        signal.mfccs_from_log_mel_spectrograms(tf.log(mel + 1)),
        [with_gradients(lambda x, kind=kind: signal.dct(x, kind) / 8, sound[:, :12]) for kind in (1, 2, 3, 4)],
        signal.idct(sound[:, :12], norm="ortho"),
        signal.mdct(sound, 32),
        signal.kaiser_window(9),
    )
    both.refused(
        tf.raw_ops.RFFT(input=hidden(sound), fft_length=[500]),
        tf.raw_ops.RFFT(input=sound, fft_length=hidden([-1])),
        signal.fft2d(hidden(noise(3, dtype="complex64"))),
    )


def test_the_vectors_of_small_matrices_have_tensorflows_signs(both):
    both.same(
        [la.svd(noise(*shape, dtype="float64")) for shape in [(2, 2), (3, 4, 4), (40, 6), (4, 9), (15, 15)]],
        [la.eigh(positive(*shape, dtype="float64")) for shape in [(2, 2), (3, 3, 3), (12, 12)]],
    )
