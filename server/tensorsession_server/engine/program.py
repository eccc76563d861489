"""A pruned graph or function body, as steps over numbered slots."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from tensorsession_server.engine.nodes import Node
from tensorsession_server.engine.operations import Operation, Value
from tensorsession_server.engine.run import Run

# Takes the run and the arguments, and gives the results.
Executable: TypeAlias = Callable[[Run, list[Value]], Coroutine[Any, Any, list[Value]]]


@dataclass(slots=True, eq=False)
class Frame:
    """A loop made of Enter, Merge, Switch, NextIteration and Exit nodes, or the top level, which has no parent."""

    name: str = ""
    parent: Frame | None = None
    depth: int = 0
    parallel_iterations: int = 1
    enters: list[Step] = field(default_factory=list)
    exits: list[Step] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Step:
    node: Node
    operation: Operation
    outputs: range
    # The slot that control edges leave from. It is dead if the step is.
    done: int
    # The frame that its inputs are in.
    frame: Frame
    inputs: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    # The places among `inputs` where a reference may arrive that has to be read.
    reads: tuple[int, ...] = ()


@dataclass(eq=False)
class Program:
    # Each after its sources, but for a Merge, which comes before its NextIteration.
    steps: list[Step]
    # The arguments fill the first slots.
    argument_count: int
    results: tuple[int, ...]
    # The slots that may hold a reference.
    refs: set[int]
    # By the slot of each Enter's output, the frame that it leads into.
    entered_frames: dict[int, Frame]
    run_count: int = 0
    compiled: Executable | None = None

    @cached_property
    def consumers(self) -> dict[int, list[tuple[Step, int]]]:
        """By slot, each step that it goes to, and its place among that step's inputs: -1 for a control edge."""
        consumers: dict[int, list[tuple[Step, int]]] = {}
        for step in self.steps:
            for place, slot in enumerate(step.inputs):
                consumers.setdefault(slot, []).append((step, place))
            for slot in step.after:
                consumers.setdefault(slot, []).append((step, -1))
        return consumers

    @cached_property
    def sources(self) -> list[Step]:
        return [step for step in self.steps if not step.inputs and not step.after]

    @cached_property
    def stateful(self) -> bool:
        return any(step.operation.stateful for step in self.steps)

    @cached_property
    def blocks(self) -> bool:
        return any(step.operation.blocks for step in self.steps)

    @cached_property
    def loops(self) -> bool:
        return bool(self.entered_frames) or any(step.operation.loops for step in self.steps)
