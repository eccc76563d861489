"""A replay buffer: items that samplers draw from, with inserters and samplers that wait for each other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.placement import REPLAY_KEY_BITS, REROUTE
from tensorsession._protocol.text import format_bytes, format_count, quote
from tensorsession.errors import (
    Aborted,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    OutOfRange,
    ResourceExhausted,
)
from tensorsession_server.memory.chunks import Chunk, Shelf
from tensorsession_server.resources import fields
from tensorsession_server.resources.containers import DEFAULT_CONTAINER, Containers
from tensorsession_server.resources.journaled import Journaled, with_arrays
from tensorsession_server.resources.registry import Document, Source, Usage, Wait
from tensorsession_server.resources.replay_buffer import images, pace
from tensorsession_server.resources.replay_buffer.contents import Contents, Drawn, Insert
from tensorsession_server.resources.replay_buffer.pages import Page
from tensorsession_server.resources.replay_buffer.schema import lz4
from tensorsession_server.resources.replay_buffer.settings import deadlock, in_force, merged
from tensorsession_server.resources.waiting import Waiter, WaitQueue

_MOST_UNLOGGED_SAMPLES = 256


class Add(NamedTuple):
    """With no `insert`, only the rate limit is asked: the items go to another shard."""

    rows: int
    insert: Insert | None = None


class Sample(NamedTuple):
    """With no `window`, only the rate limit is asked. `require_room` may refuse the reply before it is drawn."""

    draws: int
    window: int = 0
    require_room: Callable[[], None] = lambda: None


class ReplayBuffer(Journaled, kind="replay buffer"):
    """A partition leaves `min_size` and the rate limit to whoever routes its calls."""

    def __init__(self, containers: Containers, container: str, name: str) -> None:
        where = "" if container in ("", DEFAULT_CONTAINER) else f" of container {quote(container)}"
        self.label = f"replay buffer {quote(name)}{where}"
        self.stated: dict[str, Any] = {}
        self.contents = Contents(self.label, containers.account)
        self.deleted = False
        self.revision = 0
        self._in_cluster = containers.shard is not None
        self._inserters: WaitQueue[Add, Array | None] = WaitQueue(containers.waiting_room, self.settle)
        self._samplers: WaitQueue[Sample, Drawn | None] = WaitQueue(containers.waiting_room, self.settle)
        self._watchers: WaitQueue[None, None] = WaitQueue(containers.waiting_room, lambda: None)

    @classmethod
    def named(cls, containers: Containers, container: str, name: str) -> ReplayBuffer:
        return cls(containers, container, name)

    @classmethod
    def restore(cls, document: Document, source: Source) -> ReplayBuffer:
        buffer = cls(source.containers, source.container, source.name)
        pages = (
            (source.chunk(chunk), label[0] if type(label) is list else source.tensor(label))
            for chunk, label in document["entries"]
        )
        buffer.load([with_arrays(document, source.tensor)], pages)
        return buffer

    def capture(self) -> Document | None:
        if self.journal is not None:
            return None
        entries = [(chunk, [label] if isinstance(label, int) else label) for chunk, label in self.chunks()]
        return {**images.document_of(self.contents, self.stated, None), "entries": entries}

    def chunks(self) -> Iterator[tuple[Chunk, int | Array]]:
        return ((page.chunk, page.label) for page in self.contents.pages)

    def changes(self, *, whole: bool) -> Document:
        contents, changed = self.contents, self.contents.changed_keys
        contents.changed_keys = []
        keys = None if whole or changed is None else np.unique(np.concatenate([np.zeros(0, np.int64), *changed]))
        return images.document_of(contents, self.stated, keys)

    def load(self, documents: Sequence[Document], chunks: Iterable[tuple[Chunk, Any]]) -> None:
        contents, next_key = self.contents, self.contents.counts.next_key
        contents.remove_all()
        self.deleted, self.stated = False, dict(documents[-1]["settings"])
        try:
            contents.settings = in_force(self.stated)
        except (Error, TypeError):
            fields.require(False, "settings that cannot be")
        self._apply_spill()
        images.fill(contents, documents, chunks)
        contents.counts.next_key = max(contents.counts.next_key, next_key)  # a sampler may have seen what was undone
        contents.changed_keys = [] if self.journal is not None else None
        self.revision += 1

    @property
    def was_used(self) -> bool:
        return bool(self.contents.counts.added or self.contents.counts.closed)

    def on_journal(self) -> None:
        journal, pages = self.journal, self.contents.pages
        assert journal is not None

        def on_change(page: Page) -> None:
            journal.on_chunk(page.chunk, page.label if page.number >= 0 else None)

        self.contents.changed_keys, pages.on_change, pages.may_copy = [], on_change, journal.may_copy

    def usage(self) -> Usage:
        return Usage(self.contents.table.size, self.contents.pages.nbytes)

    def waits(self) -> Iterator[Wait]:
        yield from (Wait(waiter, True) for waiter in self._inserters.waiters())
        yield from (Wait(waiter, False) for waiter in self._samplers.waiters())
        yield from (Wait(waiter, False) for waiter in self._watchers.waiters())

    def cause_of(self, wait: Wait) -> str:
        settings, counts, want = self.contents.settings, self.contents.counts, wait.waiter.want
        if want is None:
            return "a sampler waits for items on any shard"
        if not wait.producing and (lack := self._lack(want)):
            return lack
        ahead, side = (
            pace.lead(settings, counts) * (1 if wait.producing else -1),
            "inserters" if wait.producing else "samplers",
        )
        return (
            f"the rate limit holds {side} back: they are {ahead:,.0f} draws ahead of samples_per_insert="
            f"{settings.samples_per_insert:g}, with tolerance={settings.tolerance:g}; "
            f"{'samplers' if wait.producing else 'inserters'} must catch up"
        )

    def state_settings(self, stated: dict[str, Any]) -> bool:
        """Fixes those that were unset, and returns whether there were any."""
        contents, both = self.contents, merged(self.label, self.stated, stated)
        if len(both) == len(self.stated):
            return False
        settings = in_force(both)
        if settings.compression == "lz4":
            lz4()
        if np.float64(contents.counts.highest_priority) ** settings.priority_exponent == np.inf:
            raise FailedPrecondition(
                f"{self.label} has priorities too large for that priority_exponent; clear it first"
            )
        self._changing()
        if settings.seed != contents.settings.seed:
            contents.random = np.random.default_rng([settings.seed or 0, contents.counts.next_key >> REPLAY_KEY_BITS])
        if self._in_cluster and settings.partitioned:
            for wait in list(self.waits()):
                wait.waiter.fail(self.rerouted())
        self.stated, contents.settings = both, settings
        self._apply_spill()
        contents.apply_settings()
        self.settle()
        return True

    async def add(self, want: Add, timeout: float | None) -> Array | None:
        """Returns the keys. It takes the pages off the ledger if it fails."""
        try:
            self._check_add(want)
            if (not self._inserters and self._may_add(want)) or (want.insert and self._is_partition):
                keys = self._add(want)
                self.settle()
                return keys
            waiter = self._inserters.park(want)
            self.settle()
            return await waiter.outcome(timeout, lambda: self._timed_out(timeout, Wait(waiter, True)))
        except BaseException:
            for page in want.insert.pages if want.insert else ():
                if page.number < 0 and page.chunk.account is not None:
                    page.chunk.release(page.overhead)
            raise

    async def sample(self, want: Sample, timeout: float | None) -> Drawn | None:
        """A partition gives what it has at once, and None if that is nothing."""
        if want.window and self._is_partition:
            draws = min(want.draws, self.contents.choices(want.window).draws_left(want.draws))
            return self._sample(want._replace(draws=draws)) if draws else None
        self._check_sample(want)
        contents = self.contents
        if (
            not self._samplers
            and not self._lack(want)
            and pace.may_draw(contents.settings, contents.counts, want.draws)
        ):
            drawn = self._sample(want)
            self.settle()
            return drawn
        waiter = self._samplers.park(want)
        self.settle()
        return await waiter.outcome(timeout, lambda: self._timed_out(timeout, Wait(waiter, False)))

    def take_back(self, inserts: int, draws: int) -> None:
        """Of what the rate limit let pass."""
        self._changing()
        counts = self.contents.counts
        counts.paced_inserts = max(0, counts.paced_inserts - inserts)
        counts.paced_draws = max(0, counts.paced_draws - draws)
        self.settle()

    async def revised(self, timeout: float | None) -> None:
        waiter = self._watchers.park(None)
        await waiter.outcome(timeout, lambda: self._timed_out(timeout, Wait(waiter, False)))

    def set_priorities(self, keys: Array, priorities: Array) -> None:
        if self.journal is not None:
            self.journal.require_room(64 * len(keys))
        self._changing()
        self.contents.set_priorities(keys, priorities)

    def close(self) -> None:
        self._changing()
        self.contents.counts.closed = True
        self._revise()
        self.settle()

    def clear(self) -> None:
        """It reopens the buffer, which then takes any layout."""
        self._changing()
        contents, counts = self.contents, self.contents.counts
        contents.remove_all()
        contents.changed_keys = None
        if self.journal is not None:
            self.journal.on_all_change()
        counts.paced_inserts = counts.paced_draws = counts.largest_item = 0
        counts.highest_priority, counts.closed = 0, False
        self.settle()

    def destroy(self) -> None:
        if self.journal is not None:
            self.journal.before_destroy()
        self.deleted = True
        self.contents.remove_all()
        for wait in list(self.waits()):
            wait.waiter.fail(self.was_deleted())

    def was_deleted(self) -> Error:
        return Aborted(f"{self.label} was deleted while this call waited", "REPLAY_DELETED")

    def rerouted(self) -> Error:
        return FailedPrecondition(f"{self.label} is partitioned, or has settings that the caller lacks", REROUTE)

    def settle(self) -> None:
        """Serves every waiter that can be served. Each one served may make way for another."""
        if not (self._inserters or self._samplers):
            return
        if self.journal is not None:
            self.journal.before_serving()
        while self._serve_sampler() or self._serve_inserter() or self._end_mutual_wait():
            pass

    @property
    def _is_partition(self) -> bool:
        return self._in_cluster and self.contents.settings.partitioned

    def _changing(self, *, urgent: bool = True) -> None:
        if self.journal is not None:
            self.journal.before_change(urgent=urgent or len(self.contents.changed_keys or ()) > _MOST_UNLOGGED_SAMPLES)

    def _apply_spill(self) -> None:
        pages, settings = self.contents.pages, self.contents.settings
        if settings.spill and pages.shelf is None and (spiller := self.contents.account.root.spiller) is not None:
            shelf = Shelf(spiller)
            shelf.logged = settings.durable
            pages.start_spilling(shelf)
        elif pages.shelf is not None:
            pages.shelf.logged = settings.durable

    def _revise(self) -> None:
        self.revision += 1
        for waiter in self._watchers.waiters() if self._watchers else ():
            waiter.serve(None)

    def _check_add(self, want: Add) -> None:
        contents, insert = self.contents, want.insert
        settings, limit = contents.settings, contents.settings.memory_limit
        if contents.counts.closed:
            raise FailedPrecondition(f"{self.label} is closed, and takes no items until it is cleared", "REPLAY_CLOSED")
        if not (insert and self._is_partition):
            pace.check_insert(settings, contents.counts, want.rows)
        if insert is None:
            return
        if contents.schema is not None and contents.schema is not insert.schema:
            contents.schema.require_same(self.label, insert.schema)
        if limit and (largest := max([page.chunk.largest_row for page in insert.pages])) > limit:
            raise ResourceExhausted(
                f"an item of {format_bytes(largest)} can never fit in {self.label}, whose memory_limit is "
                f"{format_bytes(limit)}; use a buffer with a higher limit",
                "REPLAY_LIMIT",
            )

    def _check_sample(self, want: Sample) -> None:
        contents = self.contents
        settings, most = contents.settings, contents.settings.capacity
        pace.check_draws(settings, contents.counts, want.draws)
        if not want.window:
            return
        if settings.memory_limit and contents.counts.evicted and contents.table.size < settings.min_size:
            largest = contents.counts.largest_item
            if contents.pages.nbytes + largest > settings.memory_limit:
                cause = f"{self.label} is at its memory_limit with fewer items than min_size={settings.min_size}"
                raise deadlock(cause, "use a buffer with a higher limit, or a lower min_size")
        if most and want.window > most:
            raise deadlock(f"a window of {want.window} is over capacity={most}", "ask for a shorter one")
        if most and settings.max_times_sampled and want.draws > (most - want.window + 1) * settings.max_times_sampled:
            limits = f"capacity={most} and max_times_sampled={settings.max_times_sampled}"
            raise deadlock(f"a sample of {want.draws} is more than {limits} allow", "ask for fewer")

    def _lack(self, want: Sample) -> str:
        """What the buffer's items lack for it, in words. Empty if nothing."""
        contents, least = self.contents, self.contents.settings.min_size
        size = contents.table.size if want.window else contents.counts.paced_inserts
        if size < max(1, least):
            if not contents.counts.added and want.window:
                return "nothing has ever been added to this buffer; check its name, and that an actor is running"
            return f"the buffer has {format_count(size, 'item')}, and min_size is {max(1, least):,}"
        if not want.window or (left := contents.choices(want.window).draws_left(want.draws)) >= want.draws:
            return ""
        if want.window > 1 and not left:
            return f"no episode has {want.window} consecutive steps in the buffer; only a writer adds steps"
        return f"it wants {want.draws:,} draws, and max_times_sampled leaves {left:,}"

    def _may_add(self, want: Add) -> bool:
        """The rate limit holds no inserter back from samplers that cannot go on without it."""
        contents = self.contents
        if pace.may_insert(contents.settings, contents.counts, want.rows):
            return True
        size = contents.table.size if want.insert else contents.counts.paced_inserts
        starved = bool(self._samplers) and all(self._lack(waiter.want) for waiter in self._samplers)
        return size < contents.settings.min_size or starved

    def _add(self, want: Add) -> Array | None:
        contents, insert = self.contents, want.insert
        if insert is not None:
            if self.journal is not None:
                self.journal.require_room(sum([page.chunk.nbytes + 512 for page in insert.pages]) + 64 * want.rows)
            contents.make_room(want.rows)
        self._changing()
        if not (insert and self._is_partition):
            contents.counts.paced_inserts += want.rows
        if insert is None:
            return None
        self._revise()
        return contents.insert(insert)

    def _sample(self, want: Sample) -> Drawn | None:
        contents = self.contents
        want.require_room()
        self._changing(urgent=bool(contents.settings.max_times_sampled))
        if not (want.window and self._is_partition):
            contents.counts.paced_draws += want.draws
        return contents.draw(want.draws, want.window) if want.window else None

    def _serve_sampler(self) -> bool:
        """One that lacks items holds up nobody behind it."""
        contents, lacking = self.contents, set[tuple[int, int]]()
        for waiter in self._samplers:
            want, closed = waiter.want, contents.counts.closed
            if (want.draws, want.window) in lacking:
                continue
            if closed and want.window and contents.settings.max_times_sampled:
                want = want._replace(
                    draws=max(1, min(want.draws, contents.choices(want.window).draws_left(want.draws)))
                )
            lack = self._lack(want)
            if not lack and pace.may_draw(contents.settings, contents.counts, want.draws):
                try:
                    waiter.serve(self._sample(want))
                except Error as error:
                    waiter.fail(error)
                return True
            if self._fail_if_hopeless(waiter):
                return True
            if not lack:
                break
            lacking.add((want.draws, want.window))
        return False

    def _fail_if_hopeless(self, waiter: Waiter[Sample, Drawn | None]) -> bool:
        try:
            self._check_sample(waiter.want)
            if self.contents.counts.closed:
                raise OutOfRange(f"{self.label} is closed, and {self.cause_of(Wait(waiter, False))}", "REPLAY_CLOSED")
        except Error as error:
            waiter.fail(error)
        return waiter.done()

    def _serve_inserter(self) -> bool:
        if not self._inserters:
            return False
        waiter = self._inserters.first
        try:
            self._check_add(waiter.want)
            if not self._may_add(waiter.want):
                return False
            keys = self._add(waiter.want)
        except Error as error:
            waiter.fail(error)
        else:
            waiter.serve(keys)
        return True

    def _end_mutual_wait(self) -> bool:
        """The rate limit holds back the first of each side, and only the other could free it."""
        sampler = (
            next((waiter for waiter in self._samplers if not self._lack(waiter.want)), None)
            if self._inserters
            else None
        )
        if sampler is None:
            return False
        inserter = self._inserters.first
        error = pace.mutual_wait(self.contents.settings, inserter.want.rows, sampler.want.draws)
        (inserter if inserter.since > sampler.since else sampler).fail(error)
        return True

    def _timed_out(self, timeout: float | None, wait: Wait) -> Error:
        what = "took no items" if wait.producing else "gave no sample"
        return DeadlineExceeded(f"{self.label} {what} within the timeout of {timeout:.3g} s: {self.cause_of(wait)}")
