"""A session's graph and its runs: all that the layers above see of the engine."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from tensorsession._protocol.dtypes import Array
from tensorsession.v1 import graph_pb2
from tensorsession_server.engine.execution import execute
from tensorsession_server.engine.graph import Graph
from tensorsession_server.engine.partial import PartialRun as PartialRun
from tensorsession_server.engine.plan import Plan, deliver
from tensorsession_server.engine.planner import Planner
from tensorsession_server.engine.run import Run
from tensorsession_server.engine.trace import Trace
from tensorsession_server.kernels.context import SessionState
from tensorsession_server.limits import Limits

Signature: TypeAlias = tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]

MAX_PLANS = 256
_MAX_PLAN_BYTES = 256 * 1024 * 1024
# What Python spends on a step of a plan, or on a name in its signature.
_STEP_BYTES = 2000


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
        self._empty = self._planner.checkpoint()

    @property
    def node_count(self) -> int:
        """The nodes of the graph, those of its functions included."""
        return self._graph.node_count

    def extend(self, graph: graph_pb2.GraphDef, *, skip_identical: bool = False) -> None:
        """Adds all of `graph`, or none. With `skip_identical`, a node equal to one that is there is no duplicate."""
        self._graph.extend(graph, skip_identical=skip_identical)

    def extension(
        self, graph: graph_pb2.GraphDef, feeds: dict[str, Array], fetches: Iterable[str], targets: Iterable[str]
    ) -> None:
        """Adds the nodes that a run brings with it, unless that run would be refused by its checks."""
        checkpoint = self._planner.checkpoint()
        addition = self._graph.extend(graph, skip_identical=True)
        signature = tuple(feeds), tuple(fetches), tuple(targets)
        try:
            for feed in self._plan(signature).feeds:
                feed.accept(feeds[feed.name], cast=True)
        except BaseException:
            if signature in self._plans:
                self._plans.move_to_end(signature, last=False)
                self._evict()
            self._graph.retract(addition)
            self._planner.roll_back(checkpoint)
            raise

    def graph_def(self) -> graph_pb2.GraphDef:
        return self._graph.proto()

    def encoded_graph(self) -> tuple[list[bytes], list[bytes], int]:
        """Its serialized nodes and functions, uncopied, and its producer's version."""
        graph = self._graph
        return [node.encoded for node in graph.nodes.values()], list(graph.functions.values()), graph.producer

    def check(self, feed_names: Iterable[str], fetches: Iterable[str], targets: Iterable[str]) -> bool:
        """Raises what a run would raise before it starts. Returns whether the run may change state."""
        return self._plan((tuple(feed_names), tuple(fetches), tuple(targets))).program.changes_state

    async def run(
        self,
        feeds: dict[str, Array],
        fetches: tuple[str, ...],
        targets: tuple[str, ...] = (),
        *,
        trace: bool = False,
        cast_feeds: bool = False,
    ) -> RunOutcome:
        """With `cast_feeds`, a feed is cast within its kind and must fit its placeholder's shape."""
        plan = self._plan((tuple(feeds), fetches, targets))
        arguments = []
        for feed in plan.feeds:
            arguments.append(feed.accept(feeds[feed.name], cast_feeds))
        run = Run(self._state, Trace(self._state.account) if trace else None)
        try:
            outputs = deliver(run, plan.fetched, await execute(plan.program, run, arguments))
        finally:
            run.close()
        return RunOutcome(outputs, run.trace.serialize() if run.trace else b"")

    def start_partial(self, feed_names: Iterable[str], fetches: Iterable[str], targets: Iterable[str]) -> PartialRun:
        return PartialRun(self._plan((tuple(feed_names), tuple(fetches), tuple(targets))), Run(self._state))

    def close(self) -> None:
        """Drops the graph and its plans, and refunds them."""
        while self._plans:
            self._evict()
        self._planner.roll_back(self._empty)
        self._graph.clear()

    def _plan(self, signature: Signature) -> Plan:
        entry = self._plans.get(signature)
        if entry is not None:
            self._plans.move_to_end(signature)
            return entry[0]
        checkpoint = self._planner.checkpoint()
        try:
            plan = Plan(self._graph, self._planner, *signature)
            size = _STEP_BYTES * (1 + len(plan.program.steps) + sum(map(len, signature)))
            room = _MAX_PLAN_BYTES - size
            while self._plans and (
                len(self._plans) >= MAX_PLANS or self._plan_bytes > room or self._state.account.available() < size
            ):
                self._evict()
            self._state.account.charge(size)
        except BaseException:
            self._planner.roll_back(checkpoint)
            raise
        self._plans[signature] = plan, size
        self._plan_bytes += size
        return plan

    def _evict(self) -> None:
        _, (_, size) = self._plans.popitem(last=False)
        self._plan_bytes -= size
        self._state.account.refund(size)
