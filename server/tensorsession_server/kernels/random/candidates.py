"""Candidate samplers, for losses over many classes. Equal seeds give TensorFlow's candidates."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32, FLOAT64, INT32, INT64, require_rank, zeros
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.random.draws import with_generator
from tensorsession_server.kernels.random.philox import Philox, to_uniform
from tensorsession_server.kernels.random.streams import least_unbiased
from tensorsession_server.kernels.registry import Array, kernel
from tensorsession_server.kernels.stateful import updating
from tensorsession_server.kernels.work import compute, in_pool, reserve, reserve_bytes
from tensorsession_server.resources.variable import Variable

Candidates: TypeAlias = tuple[Array, Array, Array]

_OUTPUTS = ("sampled_candidates", "true_expected_count", "sampled_expected_count")
_BLOCKS_PER_CANDIDATE = 512
# A search for distinct classes gives up after so many draws, or this many for each candidate if that is more.
_MOST_TRIES, _MOST_TRIES_EACH = 2**22, 64
_MOST_LEARNED = 2**31 - 1
# What Python spends on a class while it pairs them up.
_BYTES_PER_CLASS = 128


@dataclass(frozen=True)
class _Classes:
    """A distribution over `range(count)`."""

    count: int
    # The classes that some words give, in order. More words give the same ones first.
    from_words: Callable[[Array], Array]
    probability: Callable[[Array], Array]


def _below(bound: int, words: Array) -> Array:
    return (words[words >= least_unbiased(bound, 8 * words.itemsize)] % bound).astype(INT64)


def _uniform(count: int) -> _Classes:
    return _Classes(count, lambda words: _below(count, words.view(np.uint64)), lambda at: np.full(at.shape, 1 / count))


def _log_uniform(count: int) -> _Classes:
    return _Classes(
        count,
        lambda words: (np.exp(to_uniform(words, FLOAT64) * math.log1p(count)).astype(INT64) - 1) % count,
        lambda at: np.log1p(1 / (at + 1.0)) / math.log1p(count),
    )


def _by_counts(counts: Array) -> _Classes:
    def from_words(words: Array) -> Array:
        totals = counts.cumsum()
        return totals.searchsorted(_below(int(totals[-1]), words), "right")

    return _Classes(len(counts), from_words, lambda at: counts[at] / counts.sum())


def _by_aliases(table: Array) -> _Classes:
    probabilities, thresholds, aliases = table

    def from_words(words: Array) -> Array:
        # A class takes two words, a fraction and a place. Where the place is thrown away, the next word stands in.
        dropped: list[int] = []
        for at in np.flatnonzero(words < least_unbiased(len(aliases), 32)).tolist():
            if (at - len(dropped)) % 2:
                dropped.append(at)
        words = np.delete(words, dropped)
        places = words[1::2] % len(aliases)
        kept = to_uniform(words[: 2 * len(places) : 2], FLOAT32) < thresholds[places]
        return np.asarray(np.where(kept, places, aliases[places]), INT64)

    return _Classes(len(aliases), from_words, lambda at: probabilities[at])


def _alias_table(weights: Array) -> Array:
    """Walker's method. For each class: its probability, the chance that it keeps a draw, and who gets the rest."""
    count, total = len(weights), weights.sum(dtype=FLOAT64)
    if not ((weights >= 0).all() and 0 < total < np.inf):
        raise InvalidArgument("the unigrams must be finite, none negative, and one at least positive")
    shares = ((weights * np.float32(count)).astype(FLOAT64) / total).tolist()
    aliases = list(range(count))
    poor, rich = [at for at in aliases if shares[at] < 1], [at for at in aliases if shares[at] >= 1]
    while poor and rich:
        giver, taker = poor.pop(), rich.pop()
        aliases[giver] = taker
        shares[taker] -= 1 - shares[giver]
        (poor if shares[taker] < 1 else rich).append(taker)
    # TensorFlow adds the weights up one by one in float32, which moves the probabilities of a large vocabulary.
    return np.stack([weights / weights.cumsum()[-1], np.array(shares, FLOAT32), aliases], dtype=FLOAT64)


def _require_true_classes(true_classes: Array, num_true: int) -> None:
    if true_classes.shape[1:] != (num_true,):
        raise InvalidArgument(f"true_classes needs shape (batch, {num_true}), but has shape {true_classes.shape}")


def _check(true_classes: Array, num_true: int, num_sampled: int, unique: bool, range_max: int) -> None:
    _require_true_classes(true_classes, num_true)
    if num_sampled < 1 or range_max < (num_sampled if unique else 1):
        raise InvalidArgument(f"{num_sampled} {'distinct ' * unique}classes cannot be drawn from {range_max}")
    outside = true_classes[(true_classes < 0) | (true_classes >= range_max)]
    if outside.size:
        raise InvalidArgument(f"true_classes holds {outside[0]}, which is not in [0, {range_max})")


def _pick(classes: _Classes, generator: Philox, wanted: int, unique: bool) -> tuple[Array, int]:
    """The candidates, and how many draws it took to find them."""
    most = max(_MOST_TRIES, _MOST_TRIES_EACH * wanted)
    tries = 2 * wanted
    while tries <= most:
        reserve((8, tries), INT64)
        drawn = classes.from_words(generator.words(2 * tries))
        firsts = np.sort(np.unique(drawn, return_index=True)[1]) if unique else np.arange(len(drawn))
        if len(firsts) >= wanted:
            return drawn[firsts[:wanted]], int(firsts[wanted - 1]) + 1
        tries *= 4
    raise InvalidArgument(
        f"{tries // 4} draws did not give {wanted} distinct classes; lower num_sampled, or set unique=False"
    )


async def _sample(
    context: Context,
    node: tuple[str, int, int],
    classes: _Classes,
    true_classes: Array,
    num_sampled: int,
    unique: bool,
    effort: int = 0,
) -> Candidates:
    def make(generator: Philox) -> Candidates:
        sampled, tries = _pick(classes, generator, num_sampled, unique)

        def expected_count(which: Array) -> Array:
            chance = classes.probability(which)
            count: Array = chance * tries if tries == num_sampled else -np.expm1(tries * np.log1p(-chance))
            return count.astype(FLOAT32)

        return sampled, expected_count(true_classes), expected_count(sampled)

    size = num_sampled + true_classes.size + effort
    return await with_generator(context, *node, make, size=size, blocks=num_sampled * _BLOCKS_PER_CANDIDATE)


def _register(op: str, distribution: Callable[[int], _Classes]) -> None:
    @kernel(op, dtypes={INT64}, output_names=_OUTPUTS, blocks=False)
    async def sample(
        context: Context,
        true_classes: Array,
        *,
        node_name: str,
        num_true: int,
        num_sampled: int,
        unique: bool,
        range_max: int,
        seed: int = 0,
        seed2: int = 0,
    ) -> Candidates:
        _check(true_classes, num_true, num_sampled, unique, range_max)
        node = node_name, seed, seed2
        return await _sample(context, node, distribution(range_max), true_classes, num_sampled, unique)


_register("UniformCandidateSampler", _uniform)
_register("LogUniformCandidateSampler", _log_uniform)


def _table_of(context: Context, node_name: str) -> Variable:
    """What a sampler keeps between runs. As a variable, it is on the ledger and in snapshots."""
    name = f"{node_name}:classes"  # no node's name has a colon
    table = context.session.private.get(name)
    if not isinstance(table, Variable):
        table = context.session.private[name] = Variable(context.session.account, name, FLOAT64)
    return table


@kernel(
    "LearnedUnigramCandidateSampler",
    "ThreadUnsafeUnigramCandidateSampler",
    dtypes={INT64},
    output_names=_OUTPUTS,
    blocks=False,
)
async def learned_unigram(
    context: Context,
    true_classes: Array,
    *,
    node_name: str,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    seed: int = 0,
    seed2: int = 0,
) -> Candidates:
    """Each class weighs 1, and 1 more for each time that it has been a true class."""
    _check(true_classes, num_true, num_sampled, unique, range_max)
    if range_max > _MOST_LEARNED // 2:
        raise InvalidArgument(f"range_max is {range_max}, and the most is {_MOST_LEARNED // 2}")
    table = _table_of(context, node_name)
    if table.value is None:
        ones = await compute(context.session.account, 0, lambda: zeros((range_max,), FLOAT64) + 1)
        if table.value is None:
            table.assign(ones)
    node = node_name, seed, seed2
    candidates = await _sample(
        context, node, _by_counts(table.read()), true_classes, num_sampled, unique, range_max // 8
    )

    def learn(counts: Array) -> list[Array]:
        room = _MOST_LEARNED - int(counts.sum())
        return [counts + np.bincount(true_classes.reshape(-1)[:room], minlength=len(counts))]

    await updating.replace(context, [table], learn, true_classes.nbytes)
    return candidates


def _weights_in(vocabulary: bytes) -> list[float]:
    """The last field of each line."""
    reserve_bytes(len(vocabulary) + vocabulary.count(b"\n") * _BYTES_PER_CLASS)
    weights = []
    for line in filter(None, vocabulary.splitlines()):
        try:
            weights.append(float(line.rpartition(b",")[2]))
        except ValueError:
            raise InvalidArgument(f"the line {quote(line)} of vocab_file does not end with a weight") from None
    return weights


@kernel("FixedUnigramCandidateSampler", dtypes={INT64}, output_names=_OUTPUTS, blocks=False)
async def fixed_unigram(
    context: Context,
    true_classes: Array,
    *,
    node_name: str,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    vocab_file: bytes = b"",
    distortion: float = 1.0,
    num_reserved_ids: int = 0,
    num_shards: int = 1,
    shard: int = 0,
    unigrams: tuple[float, ...] = (),
    seed: int = 0,
    seed2: int = 0,
) -> Candidates:
    _check(true_classes, num_true, num_sampled, unique, range_max)
    if bool(vocab_file) == bool(unigrams):
        raise InvalidArgument("give either vocab_file or unigrams")
    if not 0 <= shard < num_shards or num_reserved_ids < 0:
        raise InvalidArgument(f"shard {shard} of {num_shards}, with {num_reserved_ids} reserved ids, cannot be")

    def build() -> Array:
        given = np.array(unigrams or _weights_in(context.session.files.read(vocab_file)), FLOAT32)
        # Reserved ids go to the shards in turn, and the unigrams go on from however many this shard got.
        reserved = len(range(shard, num_reserved_ids, num_shards))
        own = given[(shard - reserved) % num_shards :: num_shards] ** np.float32(distortion)
        if reserved + len(own) != range_max:
            raise InvalidArgument(f"range_max is {range_max}, but there are {reserved + len(own)} weights")
        if unique and np.count_nonzero(own) < num_sampled:
            raise InvalidArgument(f"{num_sampled} distinct classes are wanted, but fewer have a weight above zero")
        reserve_bytes(range_max * _BYTES_PER_CLASS)
        return _alias_table(np.concatenate([np.zeros(reserved, FLOAT32), own]))

    table = _table_of(context, node_name)
    if table.value is None:
        table.assign(await in_pool(context.session.account, build))
    return await _sample(
        context, (node_name, seed, seed2), _by_aliases(table.read()), true_classes, num_sampled, unique
    )


@kernel("AllCandidateSampler", dtypes={INT64}, output_names=_OUTPUTS)
def all_candidates(true_classes: Array, *, num_true: int, num_sampled: int) -> Candidates:
    _check(true_classes, num_true, num_sampled, True, num_sampled)
    reserve((2, num_sampled), INT64)
    return np.arange(num_sampled, dtype=INT64), np.ones(true_classes.shape, FLOAT32), np.ones(num_sampled, FLOAT32)


@kernel("ComputeAccidentalHits", dtypes={INT64}, output_names=("indices", "ids", "weights"))
def accidental_hits(true_classes: Array, sampled_candidates: Array, *, num_true: int) -> Candidates:
    """For each true class that is a candidate too: its row, and its last place among the candidates."""
    _require_true_classes(true_classes, num_true)
    require_rank(sampled_candidates, 1, "sampled_candidates")
    hits = np.flatnonzero(np.isin(true_classes, sampled_candidates, kind="sort"))
    order = sampled_candidates.argsort(kind="stable")
    places = order[sampled_candidates[order].searchsorted(true_classes.flat[hits], "right") - 1]
    return (hits // max(num_true, 1)).astype(INT32), places, np.full(len(hits), np.finfo(FLOAT32).min)
