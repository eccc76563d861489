"""Takes that name a consumer group, fields or whole groups: what each waits for, and when it never can have that."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from typing import TYPE_CHECKING

from tensorsession._protocol.messages import ConsumerGroupStats
from tensorsession._protocol.text import format_count, quote
from tensorsession.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    OutOfRange,
    ResourceExhausted,
)
from tensorsession_server.resources.staging_map.contents import MapContents
from tensorsession_server.resources.staging_map.pipeline.groups import ConsumerGroup
from tensorsession_server.resources.staging_map.pipeline.selection import EVERYTHING, Selection
from tensorsession_server.resources.staging_map.pipeline.stale import TURN_SECONDS, Expiry
from tensorsession_server.resources.staging_map.pipeline.views import InGroups, InOrder, View
from tensorsession_server.resources.staging_map.puts import check_count
from tensorsession_server.resources.staging_map.store import Part, key_array
from tensorsession_server.resources.staging_map.wants import Batch
from tensorsession_server.resources.waiting import Waiter, WaitQueue

if TYPE_CHECKING:
    from tensorsession_server.resources.staging_map.map import StagingMap

# Each makes every change to the map a little slower.
MAX_SELECTIONS = 32
# A full map whose items expire as soon as this frees itself, so its consumers wait for that.
_PATIENCE_SECONDS = 30


def group_needed(contents: MapContents) -> Error:
    return FailedPrecondition(
        f"{contents.label} has the consumer groups {_listed(contents.consumer_groups)}, so its items can only be taken "
        "by one of them; use take or take_batch with consumer_group",
        "CONSUMER_GROUP",
    )


class Line:
    """The takes of one group that want the same, first come first served."""

    def __init__(self, staging: StagingMap, group: ConsumerGroup | None, selection: Selection) -> None:
        self.group = group
        self.waiters: WaitQueue[Batch, list[Part]] = WaitQueue(staging.room, staging.settle)
        self.was_used = False
        kind = InGroups if selection.group_by else InOrder
        self.new_view = functools.partial(kind, staging, group.index if group else None, selection)
        self.view: View = self.new_view()

    @property
    def is_blocked(self) -> bool:
        return bool(self.waiters) and self.view.size < self.waiters.first.want.least and not self.view.has_suspect


class Pipeline:
    def __init__(self, staging: StagingMap) -> None:
        self.expiry = Expiry(staging)
        self._staging = staging
        self._groups: dict[str, ConsumerGroup] = {}
        # A group's line for everything is its backlog, and always there.
        self._lines: dict[tuple[ConsumerGroup | None, Selection], Line] = {}
        self._built_for = staging.max_attempts, bool(staging.ordered)

    def configure(self) -> None:
        """The map's settings may have changed."""
        staging = self._staging
        if tuple(self._groups) != staging.consumer_groups:
            for key in list(self._lines):
                self._remove_line(key)
            self._groups = {name: ConsumerGroup(staging, name, at) for at, name in enumerate(staging.consumer_groups)}
            for group in self._groups.values():
                self._line(group, EVERYTHING).view.build(math.inf)
        elif self._built_for != (staging.max_attempts, bool(staging.ordered)):
            self._rebuild()
        self._built_for = staging.max_attempts, bool(staging.ordered)
        self.expiry.sweep_in(0 if staging.expire_after else None)

    def clear(self) -> None:
        """Every item has gone."""
        self._rebuild()
        self.expiry.sweep_in(None)
        for group in self._groups.values():
            group.takers.clear()

    def group(self, name: str) -> ConsumerGroup | None:
        staging = self._staging
        if name and name not in self._groups:
            has = f"has {_listed(staging.consumer_groups)}" if self._groups else "has none; state consumer_groups first"
            raise InvalidArgument(
                f"{quote(name)} is no consumer group of {staging.label}, which {has}", "CONSUMER_GROUP"
            )
        if self._groups and not name:
            raise group_needed(staging)
        return self._groups.get(name)

    def waiters(self) -> list[Waiter[Batch, list[Part]]]:
        return [waiter for line in self._lines.values() for waiter in line.waiters]

    def describe(self) -> list[ConsumerGroupStats]:
        described = []
        for group in self._groups.values():
            backlog = self._backlog(group)
            waiting = sum([len(line.waiters) for line in self._lines.values() if line.group is group])
            wait = max(0.0, time.time() - oldest / 1e6) if (oldest := backlog.oldest_version()) else 0.0
            described.append(ConsumerGroupStats(group.name, backlog.size, len(group.takers), waiting, wait))
        return described

    async def claim(self, name: str, selection: Selection, want: Batch, timeout: float | None) -> list[Part]:
        """The list is their taker. Without a consumer group, they are claimed as a pop's are."""
        staging = self._staging
        check_count(staging, want.least)
        while not (line := self._line(self.group(name), selection)).view.build(TURN_SECONDS):
            await asyncio.sleep(0)
        line.was_used = True
        if not line.waiters and line.view.size >= want.most:
            return self._lend(line, want.most)
        want.cause = functools.partial(self._cause, line, want)
        waiter = line.waiters.park(want)
        staging.settle()

        def expired() -> Error:
            cause = self._cause(line, want)
            return DeadlineExceeded(
                f"{staging.label} had nothing to give within the timeout of {timeout:.3g} s: {cause}"
            )

        return await want.outcome(waiter, timeout, expired, staging.settle, functools.partial(self._undo, line.group))

    def serve(self) -> bool:
        self.expiry.watch()
        return any(line.waiters and self._serve(line) for line in self._lines.values())

    def fail_starved(self) -> bool:
        """Fails a take that waits at a full map, where nothing can change any more."""
        staging = self._staging
        full = staging.capacity and staging.store.size >= staging.capacity
        if not (full or staging.is_blocked) or staging.closed or staging.store.taken or staging.incomplete:
            return False
        if staging.expire_after and staging.expire_after <= _PATIENCE_SECONDS:
            return False
        for line in self._lines.values():
            if line.is_blocked and self._is_stuck(line):
                waiter = line.waiters.first
                message = (
                    f"{staging.label} is full, and can never serve this take: {self._cause(line, waiter.want)}; use a "
                    "map with higher limits, or drop what is stale with expire_after or drop_below"
                )
                if line.view.matching > line.view.size:
                    waiter.fail(ResourceExhausted(message, "INCOMPLETE_GROUPS"))
                else:
                    waiter.fail(ResourceExhausted(message, "MAP_LIMIT"))
                return True
        return False

    def _serve(self, line: Line) -> bool:
        staging, view, waiter = self._staging, line.view, line.waiters.first
        want = waiter.want
        coming = (staging.closed or want.linger) and self._lacks_fields(line) and self._others_go_on(line)
        ending = staging.closed and not coming
        if view.has_suspect or view.size >= (1 if ending else want.least):
            if want.linger and view.size < want.most and not view.has_suspect and (coming or staging.may_grow()):
                want.start_lingering(staging.settle)
                return False
            waiter.serve(self._lend(line, want.most))
            return True
        if not ending or staging.store.taken or (line.group and line.group.takers):  # those may yet come back
            return False
        if self._lacks_fields(line) and any(other.waiters and other.view.size for other in self._lines.values()):
            return False  # which is about to get its last, short batch
        rest = f"; {self._cause(line, want)}" if view.matching or self._lacks_fields(line) else ""
        waiter.fail(OutOfRange(f"{staging.label} is closed, and has nothing more for this take{rest}", "MAP_CLOSED"))
        return True

    def _lend(self, line: Line, most: int) -> list[Part]:
        parts = line.view.hand_out(most, line.group.lend if line.group else self._staging.store.claim)
        if line.group is not None:
            line.group.sign(parts)
        return parts

    def _undo(self, group: ConsumerGroup | None, parts: list[Part]) -> None:
        if group is not None:
            group.give_back(group.held_by(parts, keys := key_array(parts)))
            group.forget(parts, keys)
        self._staging.give_back(() if group else parts)

    def _backlog(self, group: ConsumerGroup) -> InOrder:
        view = self._lines[group, EVERYTHING].view
        assert isinstance(view, InOrder)
        return view

    def _lacks_fields(self, line: Line) -> int:
        """How many items its group has yet to take lack fields that the line wants. Incomplete ones count if any do."""
        waiting = self._backlog(line.group).size if line.group else self._staging.store.size
        return max(0, waiting + len(self._staging.incomplete) * bool(line.group) - line.view.matching)

    def _others_go_on(self, line: Line) -> bool:
        """Whether another group is at work, or could be."""
        for group in self._groups.values():
            used = [each for each in self._lines.values() if each.group is group and each.was_used]
            could = any(each.view.size and not each.is_blocked for each in used)
            unused = not used and (self._backlog(group).size or self._staging.incomplete)
            if group is not line.group and (group.takers or could or unused):
                return True
        return False

    def _is_stuck(self, line: Line) -> bool:
        if line.group is None:
            return not self._lacks_fields(line)  # or else they are for other consumers
        others_matter = self._lacks_fields(line) or self._backlog(line.group).size < self._staging.store.size
        return not line.group.takers and not (others_matter and self._others_go_on(line))

    def _cause(self, line: Line, want: Batch) -> str:
        view, causes = line.view, []
        if view.size >= want.least:
            return f"it lingers for {want.most} items" if want.lingering else "an earlier consumer waits for more items"
        if view.size:
            causes.append(f"it wants {want.least} items, and {view.size} are ready")
        if isinstance(view, InGroups) and view.matching > view.size:
            _, name, size = view.selection
            value, members = next(pair for pair in view.members.items() if len(pair[1]) % size)
            causes.append(
                f"incomplete groups hold {format_count(view.matching - view.size, 'item')}, such as "
                f"{quote(name)}={str(value)[:60]} with {len(members) % size} of {size}"
            )
        if lacking := self._lacks_fields(line):
            wanted = _listed((*view.selection.fields, *filter(None, [view.selection.group_by]))) or "their fields"
            causes.append(f"some of {wanted} are missing from {format_count(lacking, 'item')}")
        return "; ".join(causes) or (
            f"consumer group {quote(line.group.name)} has no backlog" if line.group else "the map is empty"
        )

    def _line(self, group: ConsumerGroup | None, selection: Selection) -> Line:
        if (line := self._lines.pop((group, selection), None)) is None:
            optional = [key for key in self._lines if key[0] is None or key[1] != EVERYTHING]
            if len(optional) >= MAX_SELECTIONS and (group is None or selection != EVERYTHING):
                if (idle := next((key for key in optional if not self._lines[key].waiters), None)) is None:
                    raise ResourceExhausted(
                        f"takes wait at {self._staging.label} for {MAX_SELECTIONS} different choices of fields and "
                        "groups, which is the most; use fewer, or more maps",
                        "COUNT_LIMIT",
                    )
                self._remove_line(idle)
            line, self._staging.store.on_rows = Line(self._staging, group, selection), self._update
        self._lines[group, selection] = line  # last, as the latest used
        return line

    def _remove_line(self, key: tuple[ConsumerGroup | None, Selection]) -> None:
        line = self._lines.pop(key)
        line.view.close()
        for waiter in line.waiters.waiters():
            waiter.fail(FailedPrecondition(f"the consumer groups of {self._staging.label} changed", "CONSUMER_GROUP"))

    def _rebuild(self) -> None:
        for line in self._lines.values():
            line.view.close()
            line.view = line.new_view()
            line.view.build(math.inf)

    def _update(self, part: Part) -> None:
        for line in self._lines.values():
            line.view.update(part)


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(quote, names[:8])) + ", ..." * (len(names) > 8)
