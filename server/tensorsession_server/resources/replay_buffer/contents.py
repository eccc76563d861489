"""A replay buffer's items: how they come, are drawn and leave. Nothing here waits."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from tensorsession._protocol.dtypes import Array
from tensorsession.errors import InvalidArgument
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.replay_buffer import choices, table
from tensorsession_server.resources.replay_buffer.choices import Choices
from tensorsession_server.resources.replay_buffer.pages import Page, Pages, Sources
from tensorsession_server.resources.replay_buffer.schema import Schema
from tensorsession_server.resources.replay_buffer.settings import MOST_TIMES_SAMPLED, Settings
from tensorsession_server.resources.replay_buffer.table import Table

_MOST_WINDOW_LENGTHS = 4
# So that the sum of any number of items' masses is finite.
_MOST_MASS = 1e290


class Counts(Struct):
    """All of a buffer's state that is one number."""

    created: float
    next_key: int = 0
    added: int = 0
    sampled: int = 0
    evicted: int = 0
    retired: int = 0
    # For the rate limit, since the last clear.
    paced_inserts: int = 0
    paced_draws: int = 0
    shuffle_pass: int = 0
    highest_priority: float = 0
    largest_item: int = 0
    closed: bool = False


class Insert(NamedTuple):
    """`pages` are on the ledger, and have yet to get their labels."""

    schema: Schema
    pages: Sequence[Page]
    rows: int
    priorities: Array | None
    # For steps: whether each row follows the one before it, and the key that the first follows.
    follows: Array | None = None
    after_key: int | None = None


class Drawn(NamedTuple):
    schema: Schema
    keys: Array
    probabilities: Array
    least_probabilities: Array
    times: Array
    sources: Sources


class Contents:
    def __init__(self, label: str, account: Account) -> None:
        self.label = label
        self.account = account
        self.settings = Settings()
        self.counts = Counts(time.time())
        self.schema: Schema | None = None
        self.table = Table()
        self.pages = Pages(account, self.table)
        self.random = np.random.default_rng()
        # While it is durable: the keys of the items that have come, gone or changed.
        self.changed_keys: list[Array] | None = None
        self._choices: dict[int, Choices] = {}
        self._charged = 0

    def choices(self, window: int) -> Choices:
        found = self._choices.pop(window, None)
        if found is None:
            if len(self._choices) >= _MOST_WINDOW_LENGTHS:
                del self._choices[next(iter(self._choices))]
            found = Choices(self.table, self.settings, window)
            self._recharge(self.table.length, len(self._choices) + 1)
        self._choices[window] = found
        return found

    def forget_choices(self) -> None:
        self._choices.clear()
        self._recharge(self.table.length, 0)

    def check_priorities(self, priorities: Array) -> float:
        """Returns the highest."""
        highest = float(priorities.max(initial=0))
        if not (priorities.min(initial=0) >= 0 and highest < np.inf):
            position = int(np.flatnonzero(~((priorities >= 0) & (priorities < np.inf)))[0])
            raise InvalidArgument(
                f"priority {position} is {priorities[position]}, but each must be finite and not negative; nothing "
                "was changed",
                "INVALID_PRIORITY",
            )
        if np.float64(highest) ** self.settings.priority_exponent > _MOST_MASS:
            message = f"a priority of {highest:g} is too large to add up; scale them down. Nothing was changed"
            raise InvalidArgument(message, "INVALID_PRIORITY")
        return highest

    def make_room(self, count: int) -> None:
        """In the table. It may be refused."""
        own = self.table
        if own.end + count > own.length:
            length = own.length_for(count, self.settings.capacity)
            self.account.require(max(0, length - own.length) * table.SLOT_BYTES)
            self._choices.clear()
            own.move(length)
            self._recharge(length, 0)

    def insert(self, insert: Insert) -> Array:
        """After `make_room`. Returns the keys."""
        counts, own = self.counts, self.table
        keys = np.arange(counts.next_key, counts.next_key + insert.rows)
        if insert.priorities is None:
            counts.highest_priority = counts.highest_priority or 1.0
        else:
            counts.highest_priority = max(counts.highest_priority, float(insert.priorities.max()))
        slots, start = own.append(keys, counts.highest_priority if insert.priorities is None else insert.priorities), 0
        self.schema = self.schema or insert.schema
        for page in insert.pages:
            page.label = counts.next_key + start
            self.pages.add(page, slots[start : (start := start + page.chunk.count)])
            counts.largest_item = max(counts.largest_item, page.chunk.largest_row)
        counts.next_key += insert.rows
        counts.added += insert.rows
        if insert.follows is not None:
            self._link(slots, insert.follows, insert.after_key)
        self._note(slots, windows_too=insert.follows is not None)
        self._evict()
        self.pages.tidy()
        return keys

    def set_priorities(self, keys: Array, priorities: Array) -> None:
        self.check_priorities(priorities)
        slots, there = self.table.find(keys)
        if not there.all():
            keys, slots, priorities = keys[there], slots[there], priorities[there]
        self.table.priorities[slots] = priorities
        self.counts.highest_priority = max(self.counts.highest_priority, float(priorities.max(initial=0)))
        for each in self._choices.values():
            each.reweighed(slots)
        if self.changed_keys is not None:
            self.changed_keys.append(keys)

    def draw(self, count: int, window: int) -> Drawn:
        """It has that many draws left."""
        assert self.schema is not None
        own, most, among = self.table, self.settings.max_times_sampled, self.choices(window)
        shuffles, rounds = self.settings.sampler == "shuffle", []
        while count:
            if shuffles and not among.undrawn:
                self.begin_pass(self.counts.shuffle_pass + 1)
            slots, probabilities, least = among.draw(count, self.random)
            times = own.times[slots] + _occurrences(slots)
            if most:  # a draw of an item that has just retired is made again
                slots, probabilities, times = (each[times <= most] for each in (slots, probabilities, times))
            own.times[slots] = np.minimum(times, MOST_TIMES_SAMPLED)
            if shuffles:
                own.drawn[slots] = True
            if most or shuffles:
                for each in self._choices.values():
                    each.changed(slots)
            rounds.append((slots, probabilities, np.full(len(slots), least), times))
            count -= len(slots)
        slots, probabilities, leasts, times = (
            map(np.concatenate, zip(*rounds, strict=True)) if rounds[1:] else rounds[0]
        )
        sources = self.pages.sources(slots if window == 1 else own.windows(slots, window).ravel())
        drawn = Drawn(self.schema, own.keys[slots], probabilities, leasts, times, sources)
        self.counts.sampled += len(slots)
        if self.changed_keys is not None:
            self.changed_keys.append(drawn.keys)
        if most:
            self._retire(slots[times == most])
        return drawn

    def begin_pass(self, number: int) -> None:
        self.counts.shuffle_pass = number
        self.table.drawn[:] = False
        for each in self._choices.values():
            each.begin_pass()

    def apply_settings(self) -> None:
        """To the items that came before they were stated."""
        self.forget_choices()
        if most := self.settings.max_times_sampled:
            self._retire((live := self.table.live())[self.table.times[live] >= most])
        self._evict()

    def remove_all(self) -> None:
        self.pages.release_all()
        old, self.table, self.schema = self.pages, Table(), None
        self.pages = Pages(self.account, self.table)
        self.pages.shelf, self.pages.on_change, self.pages.may_copy = old.shelf, old.on_change, old.may_copy
        self._choices.clear()
        self._recharge(0, 0)

    def _link(self, slots: Array, follows: Array, after_key: int | None) -> None:
        own, later = self.table, slots[1:][follows[1:]]
        had_links = own.ahead is not None
        own.link(later - 1, later)
        if after_key is not None and follows[0]:
            assert own.ahead is not None
            earlier, there = own.find(np.array([after_key]))
            if there[0] and earlier[0] < slots[0] and not own.ahead[earlier[0]]:
                own.link(earlier, slots[:1])
        if not had_links:
            self._recharge(own.length, len(self._choices))

    def _retire(self, slots: Array) -> None:
        if len(slots):
            self.counts.retired += len(slots)
            self._remove(slots, in_order=self.settings.sampler == "fifo")
            self.pages.tidy()

    def _evict(self) -> None:
        settings, own = self.settings, self.table
        while True:
            over = own.size - settings.capacity if settings.capacity else 0
            if settings.memory_limit and (excess := self.pages.nbytes - settings.memory_limit) > 0:
                over = max(over, excess // self.counts.largest_item, 1)
            if over <= 0:
                return
            oldest = settings.evict == "oldest"
            self.counts.evicted += over
            self._remove(own.oldest(over) if oldest else self.choices(1).to_evict(over, self.random), in_order=oldest)

    def _remove(self, slots: Array, *, in_order: bool) -> None:
        reached = [(each, self.table.reaching(slots, each.window)) for each in self._choices.values()]
        self.pages.remove(slots, in_order=in_order)
        self.table.remove(slots)
        for each, starts in reached:
            each.changed(starts)
        if self.changed_keys is not None:
            self.changed_keys.append(self.table.keys[slots])

    def _note(self, slots: Array, *, windows_too: bool) -> None:
        for each in self._choices.values():
            each.changed(self.table.reaching(slots, each.window) if windows_too else slots)
        if self.changed_keys is not None:
            self.changed_keys.append(self.table.keys[slots])

    def _recharge(self, length: int, choice_count: int) -> None:
        links = table.LINK_BYTES * (self.table.ahead is not None)
        size = length * (table.SLOT_BYTES + links + choice_count * choices.SLOT_BYTES)
        self.account.charge(size - self._charged, force=True)
        self._charged = size


def _occurrences(slots: Array) -> Array:
    """For each, how often it has come up to there."""
    order = np.argsort(slots, kind="stable")
    ordered = slots[order]
    numbers = np.empty(len(slots), np.int64)
    numbers[order] = np.arange(1, len(slots) + 1) - ordered.searchsorted(ordered)
    return numbers
