"""Ops that change some rows of a tensor. TensorFlow does that in place, and here the result is a new tensor."""

from __future__ import annotations

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.array.gathering import scatter_nd_into
from tensorsession_server.kernels.arrays import require_min_rank, require_rank
from tensorsession_server.kernels.registry import NUMERIC, PLAIN, Array, Index, kernel


def _register(op: str, combine: np.ufunc | None) -> None:
    @kernel(op, dtypes=NUMERIC if combine else PLAIN)
    def change_rows(x: Array, i: Index, v: Array) -> Array:
        require_min_rank(x, 1, "x")
        require_rank(i, 1, "i")
        if i.size and not len(x):
            raise InvalidArgument(f"x has shape {x.shape}, with no rows to change")
        result = x.copy()
        scatter_nd_into(result, i % max(len(x), 1), v, combine)
        return result


_register("InplaceUpdate", None)
_register("InplaceAdd", np.add)
_register("InplaceSub", np.subtract)
