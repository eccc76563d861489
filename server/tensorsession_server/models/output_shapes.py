"""Foresees the shapes of a model's outputs, so that it can compute them straight into shared memory.

A model states only names for the sizes that vary. But most are linear in the sizes of the inputs, as the length of a
key-value cache is the old length plus the new tokens, so a few calls tell the rest. A wrong guess costs one more run.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import Array

Shapes: TypeAlias = dict[str, tuple[int, ...]]

_MOST_FORMS = 64


class _Fit:
    """For calls whose inputs have the same ranks, and that want the same outputs."""

    def __init__(self, outputs: Shapes) -> None:
        # Calls whose sizes of inputs are linearly independent, and the shapes of the outputs that keep to the rule.
        self._sizes: list[list[int]] = []
        self._shapes: dict[str, list[tuple[int, ...]]] = {name: [] for name in outputs}

    def expect(self, sizes: list[int]) -> Shapes | None:
        """None unless `sizes` is a linear combination of those that have been seen."""
        if not self._sizes:
            return None
        combined = (np.array(sizes, float) @ self._projection).round(3)
        if combined[: len(sizes)].tolist() != sizes:
            return None
        rest = iter(combined[len(sizes) :].astype(int).tolist())
        return {name: tuple([next(rest) for _ in seen[0]]) for name, seen in self._shapes.items()}

    def learn(self, sizes: list[int], expected: Shapes | None, outputs: Shapes) -> None:
        if expected is None:
            self._sizes.append(sizes)
            for name, seen in self._shapes.items():
                seen.append(outputs[name])
            irregular = [name for name, seen in self._shapes.items() if len(seen[0]) != len(seen[-1])]
        elif not (irregular := [name for name, shape in expected.items() if shape != outputs[name]]):
            return
        for name in irregular:
            del self._shapes[name]
        if len(self._sizes) > len(sizes):  # only rounding can make so many seem independent
            self._sizes, self._shapes = self._sizes[:1], {}
        known = np.array(self._sizes, float)
        self._projection = np.linalg.pinv(known) @ np.hstack([known, *map(np.array, self._shapes.values())])


class Guess:
    """For one call."""

    def __init__(self, fits: dict[object, _Fit], feeds: Mapping[str, Array], outputs: Sequence[str]) -> None:
        self._fits = fits
        self._form = tuple([(name, feed.ndim) for name, feed in feeds.items()]), tuple(outputs)
        self._sizes = [1, *[size for feed in feeds.values() for size in feed.shape]]
        fit = fits.get(self._form)
        self.shapes: Shapes = (fit and fit.expect(self._sizes)) or {}

    def compare(self, outputs: Shapes) -> None:
        if self.shapes and self.shapes.items() <= outputs.items():
            return
        if self._form not in self._fits:
            if len(self._fits) >= _MOST_FORMS:
                del self._fits[next(iter(self._fits))]
            self._fits[self._form] = _Fit(outputs)
        fit = self._fits[self._form]
        fit.learn(self._sizes, fit.expect(self._sizes), outputs)  # anew, as other calls may have taught it meanwhile


class OutputShapes:
    def __init__(self) -> None:
        self._fits: dict[object, _Fit] = {}

    def guess(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> Guess:
        return Guess(self._fits, feeds, outputs)
