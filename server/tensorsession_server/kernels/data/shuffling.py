"""Shuffles and random numbers, which for a seed are TensorFlow's own in every epoch."""

from __future__ import annotations

import secrets
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorsession_server.kernels.arrays import INT64, scalar_int
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.data.dataset import (
    INFINITE,
    MOST_ITEMS,
    UNKNOWN,
    Cursor,
    Dataset,
    Item,
    at_least,
    chosen_from,
    dataset_in,
    derived,
    variant_of,
)
from tensorsession_server.kernels.data.ordering import repeated
from tensorsession_server.kernels.random.philox import Philox
from tensorsession_server.kernels.registry import AnyArray, Index, kernel


class _Words:
    """A generator's 32-bit words, in order."""

    def __init__(self, seed: int, seed2: int) -> None:
        self._generator = Philox(seed % 2**64, seed2 % 2**64 << 64)
        self._ready = np.empty(0, np.uint32)

    def draw(self, count: int) -> list[int]:
        if len(self._ready) < count:
            self._ready = np.concatenate([self._ready, self._generator.words(MOST_ITEMS)])
            self._generator = self._generator.skip(MOST_ITEMS // 4)
        words: list[int] = self._ready[:count].tolist()
        self._ready = self._ready[count:]
        return words


class _Seeds:
    """Gives each pass its generator. This is state, so the kernels that make one take a context and are not folded."""

    def __init__(self, seed: Index, seed2: Index, vary: bool) -> None:
        self._seeds = [scalar_int(seed, "seed"), scalar_int(seed2, "seed2")]
        if not any(self._seeds):
            self._seeds = [secrets.randbits(64), secrets.randbits(64)]
        self._source = _Words(*self._seeds) if vary else None

    def for_a_pass(self) -> _Words:
        return _Words(*(self._seeds if self._source is None else self._source.draw(2)))


# Of the words that a generator has ready.
_GENERATOR_BYTES = 8 * MOST_ITEMS


class _Shuffle(Cursor):
    """Each item is drawn from the `size` oldest, and the oldest of all takes its place."""

    def __init__(self, dataset: Dataset, size: int, seeds: _Seeds, parent: Cursor) -> None:
        super().__init__(parent)
        self.charge(_GENERATOR_BYTES)
        self._size = size
        self._words = seeds.for_a_pass()
        self._unopened: Dataset | None = dataset
        self._source: Cursor | None = None
        self._buffer: list[Any] = []
        self._start = 0

    async def _take(self, most: int) -> list[Item]:
        if self._unopened is not None:  # as late as in TensorFlow, for the sake of an earlier shuffle's seeds
            self._source, self._unopened = self._unopened.open(self), None
        buffer, size, start = self._buffer, self._size, self._start
        while self._source is not None and len(buffer) - start < size:
            items = await self._source.take(size + most - 1 - (len(buffer) - start))
            buffer += self.hold(items)
            if not items:
                self._source.close()
                self._source = None
        left = len(buffer) - start
        drawn = []
        for word in self._words.draw(min(most, left if self._source is None else left - size + 1)):
            place = start + word % (size if size < left else left)
            drawn.append(buffer[place])
            buffer[place] = buffer[start]
            buffer[start] = None
            start += 1
            left -= 1
        if start > left:
            del buffer[:start]
            start = 0
        self._start = start
        self.release(drawn)
        return drawn


def _shuffled(input_dataset: AnyArray, buffer_size: Index, seeds: _Seeds) -> Dataset:
    source = dataset_in(input_dataset)
    whole = scalar_int(buffer_size, "buffer_size") == UNKNOWN  # from `shuffle(dataset.cardinality())`
    size = 2**63 if whole else at_least(1, buffer_size, "buffer_size")
    return replace(chosen_from(source, partial(_Shuffle, source, size, seeds), source.cardinality), fuses="shuffle")


@kernel("ShuffleDataset", "ShuffleDatasetV3", changes_state=False)
def shuffle(
    context: Context,
    input_dataset: AnyArray,
    buffer_size: Index,
    seed: Index,
    seed2: Index,
    *seed_generator: AnyArray,
    reshuffle_each_iteration: bool = True,
) -> AnyArray:
    return variant_of(_shuffled(input_dataset, buffer_size, _Seeds(seed, seed2, reshuffle_each_iteration)))


@kernel("ShuffleAndRepeatDataset", "ShuffleAndRepeatDatasetV2", changes_state=False)
def shuffle_and_repeat(
    context: Context,
    input_dataset: AnyArray,
    buffer_size: Index,
    seed: Index,
    seed2: Index,
    count: Index,
    *seed_generator: AnyArray,
    reshuffle_each_iteration: bool = True,
) -> AnyArray:
    shuffled = _shuffled(input_dataset, buffer_size, _Seeds(seed, seed2, reshuffle_each_iteration))
    return variant_of(repeated(shuffled, at_least(-1, count, "count")))


class _Random(Cursor):
    def __init__(self, seeds: _Seeds, parent: Cursor) -> None:
        super().__init__(parent)
        self.charge(_GENERATOR_BYTES)
        self._words = seeds.for_a_pass()

    async def _take(self, most: int) -> list[Item]:
        return [(np.array(word, INT64),) for word in self._words.draw(most)]


@kernel("RandomDataset", "RandomDatasetV2", "ExperimentalRandomDataset", changes_state=False)
def random_numbers(
    context: Context, seed: Index, seed2: Index, *seed_generator: AnyArray, rerandomize_each_iteration: bool = False
) -> AnyArray:
    return variant_of(derived(partial(_Random, _Seeds(seed, seed2, rerandomize_each_iteration)), INFINITE))
