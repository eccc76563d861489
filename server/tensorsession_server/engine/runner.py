"""A session's graph and its runs: all that the layers above see of the engine."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tensorsession._protocol.dtypes import Array
from tensorsession.v1 import graph_pb2
from tensorsession_server.engine.execution import execute
from tensorsession_server.engine.graph import Addition, Graph
from tensorsession_server.engine.partial import PartialRun as PartialRun
from tensorsession_server.engine.plan import Connections as Connections
from tensorsession_server.engine.plan import Plan, deliver
from tensorsession_server.engine.planner import Planner
from tensorsession_server.engine.run import Run
from tensorsession_server.engine.trace import Trace
from tensorsession_server.kernels import work
from tensorsession_server.kernels.context import SessionState
from tensorsession_server.kernels.pool import until_done
from tensorsession_server.limits import Limits

T = TypeVar("T")
Signature: TypeAlias = tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...], Connections]

MAX_PLANS = 256
_MAX_PLAN_BYTES = 256 * 1024 * 1024
# What Python spends on a step of a plan, or on a name in its signature.
_STEP_BYTES = 2000
# A graph with more is read and planned off the event loop.
_MANY_NODES, _MANY_BYTES = 300, 1024**2


@dataclass(slots=True)
class RunOutcome:
    outputs: list[Array]
    # A serialized RunMetadata. Empty unless the run was traced.
    metadata: bytes


class Runner:
    def __init__(self, state: SessionState, limits: Limits) -> None:
        self._state = state
        self._graph = Graph(state.account, limits)
        self._planner = Planner(self._graph, limits)
        # With what each is charged, the least recently used first. Nodes never change, so no plan goes stale.
        self._plans: OrderedDict[Signature, tuple[Plan, int]] = OrderedDict()
        self._plan_bytes = 0
        # Calls that change the graph or make a plan take turns, since large ones do that on a thread.
        self._turn, self._queued = asyncio.Lock(), 0
        self._closed = False
        self._empty = self._planner.checkpoint()

    @property
    def node_count(self) -> int:
        """The nodes of the graph, those of its functions included."""
        return self._graph.node_count

    async def extend(self, graph: graph_pb2.GraphDef) -> None:
        """Adds all of `graph`, or none."""
        await self._in_turn(lambda: self.restore(graph), _is_large(graph), may_cancel=False)

    def restore(self, graph: graph_pb2.GraphDef) -> None:
        """`extend`, for a session that has no calls yet."""
        self._graph.extend(graph, skip_identical=False)

    async def extension(
        self, graph: graph_pb2.GraphDef, feeds: dict[str, Array], fetches: Iterable[str], targets: Iterable[str]
    ) -> None:
        """Adds the nodes that a run brings with it, unless that run would be refused by its checks."""
        signature = tuple(feeds), tuple(fetches), tuple(targets), ()

        def undo(addition: Addition) -> None:
            if signature in self._plans:
                self._plans.move_to_end(signature, last=False)
                self._evict()
            self._graph.retract(addition)

        def extend() -> None:
            checkpoint = self._planner.checkpoint()
            addition = self._graph.extend(graph, skip_identical=True)
            try:
                for feed in self._plan(signature).feeds:
                    feed.accept(feeds[feed.name], cast=True)
            except BaseException:
                work.on_loop(lambda: undo(addition))
                self._planner.roll_back(checkpoint)
                raise

        await self._in_turn(extend, _is_large(graph) or self._is_slow_to_plan(signature))

    def graph_def(self) -> graph_pb2.GraphDef:
        return self._graph.proto()

    def encoded_graph(self) -> tuple[list[bytes], list[bytes], int]:
        """Its serialized nodes and functions, uncopied, and its producer's version."""
        graph = self._graph
        return [node.encoded for node in graph.nodes.values()], list(graph.functions.values()), graph.producer

    async def check(
        self, feed_names: Iterable[str], fetches: Iterable[str], targets: Iterable[str], connections: Connections = ()
    ) -> bool:
        """Raises what a run would raise before it starts. Returns whether the run may change state."""
        signature = tuple(feed_names), tuple(fetches), tuple(targets), connections
        kept = None if self._queued else self._kept_plan(signature)
        return (kept or await self._planned(signature)).program.changes_state

    async def run(
        self,
        feeds: dict[str, Array],
        fetches: tuple[str, ...],
        targets: tuple[str, ...] = (),
        *,
        trace: bool = False,
        cast_feeds: bool = False,
        connections: Connections = (),
    ) -> RunOutcome:
        """With `cast_feeds`, a feed is cast within its kind and must fit its placeholder's shape."""
        signature = tuple(feeds), fetches, targets, connections
        plan = self._kept_plan(signature) or await self._planned(signature)
        arguments = []
        for feed in plan.feeds:
            arguments.append(feed.accept(feeds[feed.name], cast_feeds))
        run = Run(self._state, Trace(self._state.account) if trace else None)
        work.run_began.set(run.turn_ends)
        try:
            outputs = deliver(run, plan.fetched, await execute(plan.program, run, arguments))
        finally:
            run.close()
        return RunOutcome(outputs, run.trace.serialize() if run.trace else b"")

    async def start_partial(
        self, feed_names: Iterable[str], fetches: Iterable[str], targets: Iterable[str]
    ) -> PartialRun:
        signature = tuple(feed_names), tuple(fetches), tuple(targets), ()
        return PartialRun(await self._planned(signature), Run(self._state))

    def close(self) -> None:
        """Drops the graph and its plans, and refunds them."""
        self._closed = True
        if self._queued:  # the last of them does it
            return
        while self._plans:
            self._evict()
        self._planner.roll_back(self._empty)
        self._graph.clear()

    async def _in_turn(self, function: Callable[[], T], large: bool, *, may_cancel: bool = True) -> T:
        self._queued += 1
        try:
            async with self._turn:
                if not large:
                    return function()
                outcome = work.off_loop(self._state.account, function)
                if await until_done(outcome) and may_cancel:
                    outcome.exception()
                    raise asyncio.CancelledError
                return outcome.result()
        finally:
            self._queued -= 1
            if not self._turn.locked():
                self._graph.settle()
            if self._closed:
                self.close()

    def _is_slow_to_plan(self, signature: Signature) -> bool:
        if signature in self._plans:
            return False
        names = self._graph.node_count + sum(map(len, signature))
        return bool(self._queued) or names > _MANY_NODES or self._graph.size > _MANY_BYTES

    async def _planned(self, signature: Signature) -> Plan:
        return await self._in_turn(lambda: self._plan(signature), self._is_slow_to_plan(signature))

    def _kept_plan(self, signature: Signature) -> Plan | None:
        entry = self._plans.get(signature)
        if entry is None:
            return None
        self._plans.move_to_end(signature)
        return entry[0]

    def _plan(self, signature: Signature) -> Plan:
        """In its turn, on the loop or a thread."""
        if entry := self._plans.get(signature):
            return entry[0]
        checkpoint = self._planner.checkpoint()
        try:
            plan = Plan(self._graph, self._planner, *signature)
            work.on_loop(lambda: self._keep(signature, plan))
        except BaseException:
            self._planner.roll_back(checkpoint)
            raise
        return plan

    def _keep(self, signature: Signature, plan: Plan) -> None:
        self._graph.settle()
        size = _STEP_BYTES * (1 + len(plan.program.steps) + sum(map(len, signature)))
        room = _MAX_PLAN_BYTES - size
        while self._plans and (
            len(self._plans) >= MAX_PLANS or self._plan_bytes > room or self._state.account.available() < size
        ):
            self._evict()
        self._state.account.charge(size)
        self._plans[signature] = plan, size
        self._plan_bytes += size

    def _evict(self) -> None:
        _, (_, size) = self._plans.popitem(last=False)
        self._plan_bytes -= size
        self._state.account.refund(size)


def _is_large(graph: graph_pb2.GraphDef) -> bool:
    functions = graph.library.function
    if len(graph.node) + len(functions) > _MANY_NODES:
        return True
    return len(graph.node) + sum([len(function.node_def) for function in functions]) > _MANY_NODES
