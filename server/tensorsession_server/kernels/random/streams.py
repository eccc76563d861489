"""Ways to spend a generator for draws that retry, and so use a number of words that is not known beforehand."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorsession_server.kernels.arrays import FLOAT64
from tensorsession_server.kernels.random.philox import Philox, to_normal, to_uniform
from tensorsession_server.kernels.registry import Array


def least_unbiased(bound: int, bits: int) -> int:
    """A word gives a number below `bound` by its remainder. One that is under this is thrown away."""
    return (1 << bits) % bound


class Words:
    """One number at a time."""

    def __init__(self, generator: Philox) -> None:
        self._words = self._all_of(generator)

    @staticmethod
    def _all_of(generator: Philox) -> Iterator[int]:
        while True:
            yield from generator.words(256).tolist()
            generator = generator.skip(64)

    def below(self, bound: int) -> int:
        least = least_unbiased(bound, 32)
        return next(word for word in self._words if word >= least) % bound

    def fraction(self) -> np.float32:
        return np.float32(next(self._words) % 2**23 / 2**23)


class Lanes:
    """A stretch of the stream for each value, so that all can retry side by side."""

    def __init__(self, generator: Philox, starts: Array) -> None:
        self._generator, self._next = generator, starts.astype(np.uint64)
        self.uniform, self.normal = self._source(to_uniform), self._source(to_normal)

    def _source(self, convert: Callable[[Array, Any], Array]) -> Callable[[Array], Array]:
        """Gives a float64 for each of some lanes. A block makes two, and TensorFlow spends the second one first."""
        spare, has_spare = np.empty(len(self._next)), np.zeros(len(self._next), bool)

        def take(lanes: Array) -> Array:
            values, dry = spare[lanes], ~has_spare[lanes]
            if dry.any():
                refilled = lanes[dry]
                pairs = convert(self._generator.blocks_at(self._next[refilled]).reshape(-1), FLOAT64)
                spare[refilled], values[dry] = pairs[0::2], pairs[1::2]
                self._next[refilled] += 1
            has_spare[lanes] = dry
            return values

        return take
