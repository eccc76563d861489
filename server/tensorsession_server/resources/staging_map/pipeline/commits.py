"""A commit with its outputs, which takes effect in one step of the event loop or not at all."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence

import numpy as np

from tensorsession._protocol.stacks import Stack
from tensorsession.errors import Aborted, AlreadyExists, DeadlineExceeded, Error, InvalidArgument, ResourceExhausted
from tensorsession_server.resources.staging_map.map import Outputs, StagingMap
from tensorsession_server.resources.staging_map.pipeline import additions
from tensorsession_server.resources.staging_map.pipeline.loans import Ending, Loan, take_ended
from tensorsession_server.resources.staging_map.puts import Put, check, check_size
from tensorsession_server.resources.staging_map.store import Part, count_of, key_array
from tensorsession_server.resources.waiting import Waiter

# Commits that wait for each other may yet be freed by a consumer that is about to come.
DEADLOCK_SECONDS = 3.0


class Commit:
    def __init__(
        self, loan: Loan, ending: Ending, outputs: dict[StagingMap, list[Put]], added: Sequence[Stack]
    ) -> None:
        self._loan = loan
        self._ending = ending
        self._outputs = outputs
        self._added = added
        self._source = loan.staging
        self._full: StagingMap = loan.staging  # the map that it waits for
        self._waiter: Waiter[Outputs, None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, timeout: float | None) -> None:
        """If it raises, the take is as it was."""
        started, held = time.monotonic(), []
        try:
            self._check_keys()
            self._check()
            for staging, puts in self._outputs.items():
                for put in puts:
                    staging.hold(put.entries)
                    held.append((staging, put))
            while full := [staging for staging in self._outputs if not self.fits(staging)]:
                self._full = full[0]
                if (cycle := self._cycle()) and self._can_turn(cycle):
                    break
                await self._wait(timeout and max(0.0, started + timeout - time.monotonic()), timeout, bool(cycle))
                self._check()
            self._apply()
            held = []
        finally:
            for staging, put in held:
                staging.release(put.entries)
            for staging in dict.fromkeys([self._source, *self._outputs]):
                staging.settle()

    def fits(self, staging: StagingMap, freed: Sequence[Part] | None = None) -> bool:
        """Once those items have left it, which by default are those of this take."""
        if not (staging.capacity or staging.memory_limit):
            return True
        gone = self._leaving(staging) if freed is None else freed
        count, size, keys = -count_of(gone), -sum([part.nbytes for part in gone]), set(key_array(gone).tolist())
        for put in self._outputs[staging]:
            count, size = count + put.count * (not put.in_parts), size + put.nbytes
            for key in put.keys if put.replace else ():
                if key not in keys and (old := staging.store.find(key)) is not None:
                    count, size = count - 1, size - old.nbytes
        if staging.memory_limit and size > 0 and staging.nbytes + size > staging.memory_limit:
            return False
        return (
            not staging.capacity or count <= 0 or staging.store.size + staging.store.taken + count <= staging.capacity
        )

    def _leaving(self, staging: StagingMap) -> list[Part]:
        return self._loan.leaving(self._ending) if staging is self._source else []

    def _check_keys(self) -> None:
        for staging, puts in self._outputs.items():
            keys = np.sort(np.concatenate([np.asarray(put.keys, np.int64) for put in puts]))
            if len(twice := keys[1:][keys[1:] == keys[:-1]]):
                raise AlreadyExists(
                    f"the commit puts key {twice[0]} into {staging.label} twice; give all of its fields in one put",
                    "KEY_EXISTS",
                )
        if self._added and self._loan.group is None:
            raise InvalidArgument(
                f"{self._source.label} has no consumer groups, so the commit removes its items and their new fields "
                "would be lost; state consumer_groups, or put the result into another map",
                "CONSUMER_GROUP",
            )
        for stack in self._added:
            if len(stray := stack.keys[np.isin(stack.keys, self._loan.all_keys(), invert=True)]):
                raise InvalidArgument(f"add_fields has key {stray[0]}, which is not among the taken items")
            if len(np.unique(stack.keys)) < len(stack.keys):
                raise InvalidArgument("add_fields has the same fields twice for one key", "FIELD_ALREADY_PUT")

    def _check(self) -> None:
        if self._loan.ended:
            raise take_ended()
        self._loan.check(self._ending, all_its_own=False)
        for staging, puts in self._outputs.items():
            if staging.deleted:
                raise Aborted(f"{staging.label} was deleted while this call waited", "MAP_DELETED")
            freed = key_array(self._leaving(staging))
            for put in puts:
                keys = np.setdiff1d(put.keys, freed).tolist() if len(freed) and not put.in_parts else put.keys
                reborn = put.in_parts and put.keys[0] in freed
                check(staging, Put(put.entries, put.count, put.nbytes, keys, put.in_parts, put.replace or reborn))
            wholes = [put for put in puts if not put.in_parts]
            check_size(staging, Put((), sum([put.count for put in wholes]), sum([put.nbytes for put in puts]), ()))

    def _apply(self) -> None:
        source, added = self._source, []
        if self._added:
            kept = key_array(self._loan.kept(self._ending))
            for stack in self._added:
                if (own := np.isin(stack.keys, kept)).any():
                    added.append(stack if own.all() else stack.select(np.flatnonzero(own)))
            source.account.require(size := additions.check(source, added))
            if source.journal is not None:
                source.journal.require_room(size)
        for staging, puts in self._outputs.items():
            if staging.journal is not None:
                staging.journal.require_room(sum([put.stored_bytes for put in puts]))
        # Nothing fails from here on.
        if added and source.journal is not None:
            source.journal.before_change()
        for stack in added:
            additions.add(source, stack)
        self._loan.commit(self._ending, self._admit)

    def _admit(self) -> None:
        for staging, puts in self._outputs.items():
            if staging.journal is not None:
                staging.journal.before_change()
            for put in puts:  # before any is chosen
                staging.note_keys(put.keys)
            for put in puts:
                staging.admit(put)

    async def _wait(self, left: float | None, timeout: float | None, in_cycle: bool) -> None:
        full, source = self._full, self._source
        waiter = self._waiter = full.commits.park(self)
        full.reserved += 1
        source.blocked_commits[self] = None
        self._loan.on_end = lambda: None if waiter.done() else waiter.fail(take_ended())

        def expired() -> Error:
            return DeadlineExceeded(f"{full.label} had no room for the commit within the timeout of {timeout:.3g} s")

        try:
            if in_cycle:
                self._look_for_deadlock(None)
            for staging in self._outputs:  # one has a consumer that this starves, and another has room to spare
                staging.settle()
            await waiter.outcome(left, expired, lambda _: None)
        finally:
            full.reserved -= 1
            del source.blocked_commits[self]
            self._loan.on_end = None
            if self._timer is not None:
                self._timer.cancel()

    def _cycle(self) -> list[Commit]:
        """Commits from this one on, of which each waits for the map that the next has taken from. Empty if none."""
        paths, seen = [[self]], {self}
        while paths:
            path = paths.pop()
            if path[-1]._full is self._source:
                return path
            following = [each for each in path[-1]._full.blocked_commits if each not in seen]
            seen.update(following)
            paths += [[*path, each] for each in following]
        return []

    @staticmethod
    def _can_turn(cycle: list[Commit]) -> bool:
        """Whether they would all fit if they all ran. Then the first runs, past the limits for a moment."""
        return len(cycle) > 1 and all(
            commit.fits(staging, following._leaving(staging) if staging is commit._full else None)
            for commit, following in zip(cycle, [*cycle[1:], cycle[0]], strict=True)
            for staging in commit._outputs
        )

    def _look_for_deadlock(self, popped_before: int | None) -> None:
        waiter, cycle = self._waiter, self._cycle()
        if waiter is None or waiter.done() or not cycle:
            return
        maps = [commit._source for commit in cycle]
        popped = sum([staging.total_popped for staging in maps])
        if popped != popped_before or any(map(_has_takes_at_work, maps)):
            self._timer = waiter.get_loop().call_later(DEADLOCK_SECONDS, self._look_for_deadlock, popped)
        elif self._can_turn(cycle):
            waiter.serve(None)
        else:
            route = " to ".join([staging.label for staging in (*maps, maps[0])])
            waiter.fail(
                ResourceExhausted(
                    f"commits that put items from {route} wait for room that only they could free, and nothing has "
                    f"left for {DEADLOCK_SECONDS:g} s; raise a capacity or memory_limit, or put fewer items",
                    "COMMIT_DEADLOCK",
                )
            )
            self._full.settle()


def _has_takes_at_work(staging: StagingMap) -> bool:
    taken = staging.store.taken + sum([group.taken for group in staging.pipeline.describe()])
    return bool(taken > sum([commit._loan.count for commit in staging.blocked_commits]))
