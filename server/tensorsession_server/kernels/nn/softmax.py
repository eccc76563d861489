"""Softmax, and the cross-entropy losses that are built on it."""

from __future__ import annotations

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow, reserve_broadcast, sum_over
from tensorsession_server.kernels.array.gathering import check_indices
from tensorsession_server.kernels.arrays import require_min_rank, require_rank, require_shape, widened, zeros
from tensorsession_server.kernels.registry import FLOAT, Array, Index, kernel


def _exponentials(logits: Array) -> tuple[Array, Array, Array]:
    """The logits less their row's largest, so that none overflows; their exponentials; and each row's sum of those."""
    logits = widened(logits)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    powers = np.exp(shifted)
    return shifted, powers, sum_over(powers, [powers.ndim - 1])[..., None]


@kernel("Softmax", dtypes=FLOAT)
def softmax(logits: Array) -> Array:
    require_min_rank(logits, 1, "logits")
    if not logits.size:
        return logits
    _, powers, totals = _exponentials(logits)
    return narrow(powers / totals, logits.dtype)


@kernel("LogSoftmax", dtypes=FLOAT)
def log_softmax(logits: Array) -> Array:
    require_min_rank(logits, 1, "logits")
    if not logits.size:
        return logits
    shifted, _, totals = _exponentials(logits)
    shifted -= np.log(totals)
    return narrow(shifted, logits.dtype)


@kernel("SoftmaxCrossEntropyWithLogits", dtypes=FLOAT, output_names=("loss", "backprop"))
def softmax_cross_entropy(features: Array, labels: Array) -> tuple[Array, Array]:
    dtype = features.dtype
    shape = reserve_broadcast(features.shape, labels.shape, dtype)
    if len(shape) != 2:
        raise InvalidArgument(f"features and labels must broadcast to a matrix, not to shape {shape}")
    if 0 in shape:
        return zeros(shape[:1], dtype), zeros(shape, dtype)
    shifted, powers, totals = _exponentials(features if features.shape == shape else np.broadcast_to(features, shape))
    labels = widened(labels)
    loss = (labels * (np.log(totals) - shifted)).sum(axis=1)
    return narrow(loss, dtype), narrow(powers / totals - labels, dtype)


@kernel("SparseSoftmaxCrossEntropyWithLogits", dtypes=FLOAT, output_names=("loss", "backprop"))
def sparse_softmax_cross_entropy(features: Array, labels: Index) -> tuple[Array, Array]:
    require_rank(features, 2, "features")
    require_shape(labels, features.shape[:1], "labels")
    if not features.shape[1]:
        raise InvalidArgument(f"there must be a class or more, but features has shape {features.shape}")
    check_indices(labels, features.shape[1], "labels")
    shifted, backprop, totals = _exponentials(features)
    labelled = np.arange(len(labels)), labels
    backprop /= totals
    backprop[labelled] -= 1
    return narrow(np.log(totals[:, 0]) - shifted[labelled], features.dtype), narrow(backprop, features.dtype)
