"""The general executor: a step runs when its inputs have arrived, so a blocked one holds up only its consumers."""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from time import perf_counter
from typing import Any

from tensorsession_server import jobs
from tensorsession_server.engine.nodes import KERNEL_ERRORS, Kind, blame
from tensorsession_server.engine.operations import DEAD, Routing, Value
from tensorsession_server.engine.program import Frame, Program, Step
from tensorsession_server.engine.run import Run
from tensorsession_server.memory.values import Ref

_MERGE, _ENTER, _EXIT, _NEXT = Kind.MERGE, Kind.ENTER, Kind.EXIT, Kind.NEXT_ITERATION
# Bounds the memory of a loop whose counter runs ahead of its work, whatever its `parallel_iterations` say.
_MAX_PARALLEL_ITERATIONS = 1024


class _Loop:
    """One execution of a frame."""

    __slots__ = ("constants", "exited", "frame", "held_back", "iterations", "missing_enters", "outer", "started")

    def __init__(self, frame: Frame, outer: _Iteration) -> None:
        self.frame = frame
        self.outer = outer
        self.missing_enters = len(frame.enters)
        self.started = 0
        self.iterations = deque([_Iteration(self)])  # those that have not ended, oldest first
        self.constants: list[tuple[Step, Value]] = []
        self.held_back: list[tuple[Step, Value]] = []  # for an iteration that has no room to start yet
        self.exited: set[Step] = set()


class _Iteration:
    __slots__ = ("active", "arriving", "inner", "loop", "next", "place")

    def __init__(self, loop: _Loop | None) -> None:
        self.loop = loop
        # What its steps' places in the run's order start with.
        self.place: tuple[int, ...] = ()
        if loop:
            self.place = (*loop.outer.place, loop.frame.rank, loop.started)
            loop.started += 1
        self.next: _Iteration | None = None
        self.active = 0  # its steps that are ready or running, and its inner loops
        self.arriving: dict[Step, _Arrivals] = {}
        self.inner: dict[Frame, _Loop] = {}


class _Arrivals:
    """The inputs that a step has so far."""

    __slots__ = ("dead", "inputs", "missing", "missing_data")

    def __init__(self, step: Step) -> None:
        self.inputs: list[Value] = [DEAD] * len(step.inputs)
        self.missing_data = len(step.inputs)
        self.missing = self.missing_data + len(step.after)
        self.dead = False


class Dataflow:
    """One execution of a program. Arguments may be given at any time."""

    def __init__(self, program: Program, run: Run) -> None:
        self.results: dict[int, Value] = {}  # by slot, those that have arrived
        self._wanted = frozenset(program.results)
        self._consumers = program.consumers
        self._frames = program.entered_frames
        self._run = run
        self._top = _Iteration(None)
        self._ready: list[tuple[tuple[int, ...], Step, _Iteration, list[Value], bool]] = []  # a heap
        self._serial_numbers = itertools.count()
        for step in program.sources:
            self._make_ready(step, self._top, [], False)
        # A step is away on the pool. Nothing passes it, or the order would depend on how long it takes.
        self._is_busy = False
        self._waiting: set[asyncio.Future[list[Value]]] = set()
        self._ended: deque[tuple[Step, _Iteration, int, asyncio.Future[list[Value]]]] = deque()
        self._sleepers: list[asyncio.Future[None]] = []
        self._abandoned = False

    def give(self, slot: int, value: Value) -> None:
        self._send(slot, value, self._top)
        self._wake()

    async def advance(self, enough: Callable[[], bool] | None = None) -> None:
        """Runs until nothing is left that can run, or, when it would have to wait, until `enough()`."""
        run, ready, ended = self._run, self._ready, self._ended
        while True:
            while (ended or (ready and not self._is_busy)) and not self._abandoned:
                if ended:
                    self._collect(*ended.popleft())
                else:
                    self._execute(*heappop(ready)[1:])
                if perf_counter() > run.turn_ends:
                    await run.pause()
            if self._abandoned or not self._waiting or (enough is not None and not self._is_busy and enough()):
                return
            run.settle()
            await self._sleep()

    async def abandon(self) -> None:
        """Cancels the steps that are waiting, and lets them unwind, so that none outlives the run's context."""
        self._abandoned = True
        self._wake()
        self._ready.clear()
        self._top.arriving.clear()
        self._top.inner.clear()
        for job in self._waiting:
            job.cancel()
        for job in self._waiting:
            while not job.done():
                await self._sleep()

    def _make_ready(self, step: Step, iteration: _Iteration, inputs: list[Value], dead: bool) -> None:
        place = (*iteration.place, step.rank, next(self._serial_numbers))
        heappush(self._ready, (place, step, iteration, inputs, dead))
        iteration.active += 1

    def _wake(self) -> None:
        while self._sleepers:
            if not (sleeper := self._sleepers.pop()).done():
                sleeper.set_result(None)

    def _sleep(self) -> asyncio.Future[None]:
        self._sleepers.append(asyncio.Future())
        return self._sleepers[-1]

    def _execute(self, step: Step, iteration: _Iteration, inputs: list[Value], dead: bool) -> None:
        operation = step.operation
        if dead and operation.op != "ControlTrigger":
            self._finish(step, iteration, [DEAD] * operation.output_count, DEAD)
            return
        started_ns = time.time_ns() if self._run.trace else 0
        try:
            for place in step.reads:
                if isinstance(inputs[place], Ref):
                    inputs[place] = inputs[place].read()
            started = operation.start(self._run, inputs)
            if isinstance(started, list):
                outputs = started
                if operation.kind is _MERGE:
                    inputs.clear()
            else:
                job = jobs.Job(started, started.send(None))
                self._waiting.add(job)
                self._is_busy = not operation.blocks
                job.add_done_callback(functools.partial(self._job_ended, step, iteration, started_ns))
                return
        except StopIteration as finished:  # it did not have to wait
            outputs = finished.value
        except KERNEL_ERRORS as error:
            raise blame(error, operation.name, operation.op) from None
        if started_ns:
            self._record(step, started_ns, outputs)
        self._finish(step, iteration, outputs, True)

    def _job_ended(self, step: Step, iteration: _Iteration, started_ns: int, job: asyncio.Future[Any]) -> None:
        if not job.cancelled():
            job.exception()  # or asyncio would log it, if the run has failed already
        self._ended.append((step, iteration, started_ns, job))
        self._wake()

    def _collect(self, step: Step, iteration: _Iteration, started_ns: int, job: asyncio.Future[list[Value]]) -> None:
        self._waiting.remove(job)
        self._is_busy = self._is_busy and step.operation.blocks
        try:
            outputs = job.result()
        except KERNEL_ERRORS as error:
            raise blame(error, step.operation.name, step.operation.op) from None
        if started_ns:
            self._record(step, started_ns, outputs)
        self._finish(step, iteration, outputs, True)
        outputs.clear()  # the job may outlive this turn of the event loop

    def _record(self, step: Step, started_ns: int, outputs: list[Value]) -> None:
        assert self._run.trace
        name = step.operation.name
        scope = name.removesuffix(step.node.name)
        sources = [f"{scope}{source}:{port}" if port else scope + source for source, port in step.node.inputs]
        self._run.trace.record(name, step.operation.op, sources, started_ns, outputs, self._run.context)

    def _finish(self, step: Step, iteration: _Iteration, outputs: list[Value], done: Value) -> None:
        kind = step.operation.kind
        if kind is _ENTER:
            self._enter(step, iteration, outputs[0])
        elif kind is _EXIT:
            assert iteration.loop
            if done and step not in iteration.loop.exited:  # a dead Exit counts only when its loop ends
                iteration.loop.exited.add(step)
                self._pass(step, outputs[0], iteration.loop.outer)
        elif kind is _NEXT:
            if done:
                self._continue(step, iteration, outputs[0])
        else:
            for slot, value in zip(step.outputs, outputs, strict=False):
                self._send(slot, value, iteration)
            if step.done in self._consumers:
                self._send(step.done, done, iteration)
        iteration.active -= 1
        if not iteration.active and iteration.loop:
            self._retire(iteration.loop)

    def _pass(self, step: Step, value: Value, iteration: _Iteration) -> None:
        """Sends the one output of an Enter, Exit or NextIteration, into the iteration where it belongs."""
        self._send(step.outputs[0], value, iteration)
        if step.done in self._consumers:
            self._send(step.done, DEAD if value is DEAD else True, iteration)

    def _send(self, slot: int, value: Value, iteration: _Iteration) -> None:
        if slot in self._wanted:
            self.results[slot] = value
        for step, place in self._consumers.get(slot, ()):
            if step.operation.kind is _MERGE:
                self._send_to_merge(step, place, value, iteration)
                continue
            if len(step.inputs) + len(step.after) == 1:
                self._make_ready(step, iteration, [] if place < 0 else [value], value is DEAD)
                continue
            arrivals = iteration.arriving.get(step)
            if arrivals is None:
                arrivals = iteration.arriving[step] = _Arrivals(step)
            if value is DEAD:
                arrivals.dead = True
            elif place >= 0:
                arrivals.inputs[place] = value
            arrivals.missing -= 1
            if not arrivals.missing:
                del iteration.arriving[step]
                self._make_ready(step, iteration, arrivals.inputs, arrivals.dead)

    def _send_to_merge(self, step: Step, place: int, value: Value, iteration: _Iteration) -> None:
        """A Merge runs once, when it has all its control inputs, and either one live input or only dead ones."""
        arrivals = iteration.arriving.get(step)
        if arrivals is None:
            arrivals = iteration.arriving[step] = _Arrivals(step)
            arrivals.missing = len(step.after) + 1
        if place >= 0:
            if not arrivals.missing_data:
                if arrivals.inputs:  # it has yet to run, and takes the first of the inputs that are live by then
                    arrivals.inputs[place] = value
                return
            # At a loop's start, nothing follows a dead Enter.
            decided = value is not DEAD or step.inputs[place] in self._frames
            arrivals.missing_data = 0 if decided else arrivals.missing_data - 1
            if arrivals.missing_data:
                return
            arrivals.inputs[place], arrivals.dead = value, value is DEAD
        arrivals.missing -= 1
        if not arrivals.missing:
            self._make_ready(step, iteration, arrivals.inputs, arrivals.dead)

    def _enter(self, step: Step, outer: _Iteration, value: Value) -> None:
        assert isinstance(step.operation, Routing)
        frame = self._frames[step.outputs[0]]
        loop = outer.inner.get(frame)
        if loop is None:
            loop = outer.inner[frame] = _Loop(frame, outer)
            outer.active += 1
        if step.operation.is_constant:
            loop.constants.append((step, value))
            for iteration in loop.iterations:
                self._pass(step, value, iteration)
        else:
            self._pass(step, value, loop.iterations[0])  # the first: it cannot end while an Enter is missing
        loop.missing_enters -= 1
        self._retire(loop)

    def _continue(self, step: Step, iteration: _Iteration, value: Value) -> None:
        loop = iteration.loop
        assert loop
        if iteration.next is None:
            if len(loop.iterations) >= min(loop.frame.parallel_iterations, _MAX_PARALLEL_ITERATIONS):
                loop.held_back.append((step, value))
                return
            iteration.next = self._begin_iteration(loop)
        self._pass(step, value, iteration.next)

    def _begin_iteration(self, loop: _Loop) -> _Iteration:
        iteration = _Iteration(loop)
        if loop.iterations:
            loop.iterations[-1].next = iteration
        loop.iterations.append(iteration)
        for step, value in (*loop.constants, *loop.held_back):
            self._pass(step, value, iteration)
        loop.held_back.clear()
        return iteration

    def _retire(self, loop: _Loop | None) -> None:
        """Drops the iterations that have ended, oldest first, and then each loop that has."""
        while loop is not None and not loop.missing_enters:
            iterations = loop.iterations
            while iterations and not iterations[0].active:
                iterations.popleft()
                if loop.held_back:
                    self._begin_iteration(loop)
            if iterations:
                return
            outer = loop.outer
            for step in loop.frame.exits:
                if step not in loop.exited:
                    self._pass(step, DEAD, outer)
            del outer.inner[loop.frame]
            outer.active -= 1
            loop = None if outer.active else outer.loop


async def interpret(program: Program, run: Run, arguments: list[Value]) -> list[Value]:
    """The program's results. One that never arrived is dead."""
    flow = Dataflow(program, run)
    for slot in range(len(arguments)):
        flow.give(slot, arguments[slot])
    arguments.clear()
    try:
        await flow.advance()
    except (Exception, asyncio.CancelledError):
        await flow.abandon()
        raise
    return [flow.results.get(slot, DEAD) for slot in program.results]
