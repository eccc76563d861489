"""A run whose feeds and fetches come in several calls."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.text import quote
from tensorsession.errors import Cancelled, FailedPrecondition, InvalidArgument
from tensorsession_server import jobs
from tensorsession_server.engine.dataflow import Dataflow
from tensorsession_server.engine.nodes import Output, parse_output
from tensorsession_server.engine.operations import DEAD
from tensorsession_server.engine.plan import Plan, deliver
from tensorsession_server.engine.run import Run


def _claim(names: Sequence[str], left: Mapping[Output, int], verb: str) -> list[Output]:
    outputs = [parse_output(name) for name in names]
    for name, output in zip(names, outputs, strict=True):
        if output not in left:
            raise InvalidArgument(f"{quote(name)} was {verb} already, or was not named when the partial run was set up")
    return outputs


class PartialRun:
    """It is done when every feed has been given and every fetch taken, or when a step fails."""

    def __init__(self, plan: Plan, run: Run) -> None:
        self.done = False
        self._plan = plan
        self._run = run
        self._flow = Dataflow(plan.program, run)
        # The slot of each feed and fetch that is still to come.
        self._feeds = {output: slot for slot, output in enumerate(plan.fed)}
        self._fetches = dict(zip(plan.fetched, plan.program.results, strict=True))
        self._ending: asyncio.Future[None] | None = None

    async def run(self, feeds: Mapping[str, Array], fetches: Sequence[str]) -> list[Array]:
        if self.done:
            raise FailedPrecondition("the partial run has ended; set up another")
        fed = _claim(list(feeds), self._feeds, "fed")
        fetched = _claim(fetches, self._fetches, "fetched")
        given = {
            self._feeds[output]: self._plan.feeds[self._feeds[output]].accept(array, False)
            for output, array in zip(fed, feeds.values(), strict=True)
        }
        slots = [self._fetches[output] for output in fetched]
        self._require_feeds(slots, {slot: output for output, slot in self._feeds.items() if slot not in given})

        for output in fed:
            self._feeds.pop(output, None)
        for output in fetched:
            self._fetches.pop(output, None)
        last = not self._feeds and not self._fetches
        results = self._flow.results
        try:
            for slot, array in given.items():
                self._run.intermediates.charge(array, ())  # it may outlive its call
                self._flow.give(slot, array)
            await self._flow.advance(lambda: not last and all(slot in results for slot in slots))
            if self.done:
                raise Cancelled("the partial run was cancelled")
            outputs = deliver(self._run, fetched, [results.get(slot, DEAD) for slot in slots])
        except BaseException:
            self.cancel()
            raise
        if last:
            self.cancel()
        return outputs

    def cancel(self) -> None:
        """Ends the run: cancels its blocked steps and frees its values."""
        if not self.done:
            self.done = True
            self._ending = jobs.start(self._end())

    async def _end(self) -> None:
        try:
            await self._flow.abandon()
        finally:
            self._flow.results.clear()
            self._run.close()

    def _require_feeds(self, fetched: list[int], missing: Mapping[int, Output]) -> None:
        consumers = self._plan.program.consumers
        # By slot, a missing feed that it depends on.
        held_up = dict(missing)
        frontier = list(missing)
        while frontier:
            slot = frontier.pop()
            for step, _ in consumers.get(slot, ()):
                if step.done not in held_up:
                    frontier += [*step.outputs, step.done]
                    held_up.update(dict.fromkeys([*step.outputs, step.done], held_up[slot]))
        for slot in fetched:
            if slot in held_up:
                raise InvalidArgument(f"a fetch needs feed {quote(held_up[slot][0])}, not given yet", "MISSING_FEED")
