"""A pruned graph or function body, as steps over numbered slots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from tensorsession._protocol.dtypes import DType, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.engine.nodes import Node
from tensorsession_server.engine.operations import Operation, Routing

if TYPE_CHECKING:
    from tensorsession_server.engine.fast.blocks import Block


@dataclass(slots=True, eq=False)
class Frame:
    """A loop made of Enter, Merge, Switch, NextIteration and Exit nodes, or the top level, which has no parent."""

    name: str = ""
    parent: Frame | None = None
    depth: int = 0
    parallel_iterations: int = 1
    # Its place in the order of its parent's steps.
    rank: int = 0
    enters: list[Step] = field(default_factory=list)
    exits: list[Step] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Step:
    node: Node
    operation: Operation
    outputs: Sequence[int]
    # The slot that control edges leave from. It is dead if the step is.
    done: int
    # The frame that its inputs are in.
    frame: Frame
    inputs: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    # The places among `inputs` where a reference may arrive that has to be read.
    reads: tuple[int, ...] = ()
    # Of the steps of a frame that are ready, dataflow takes the one of least rank.
    rank: int = -1


@dataclass(eq=False)
class Program:
    # Each after its sources, but for a Merge, which comes before its NextIteration.
    steps: list[Step]
    # The arguments fill the first slots.
    argument_count: int
    results: tuple[int, ...]
    # The `done` slots of the steps that must run though no result needs them.
    targets: tuple[int, ...]
    # The slots that may hold a reference.
    refs: set[int]
    # By the slot of each Enter's output, the frame that it leads into.
    entered_frames: dict[int, Frame]
    # How deep its functions and loops go.
    depth: int
    # Its steps in their fixed order, with each frame as one step, if it has such an order.
    ordered: Block | None = None
    run_count: int = 0
    was_optimized: bool = False
    # What `optimized` made of it, before and after it took out the loops of arithmetic.
    plain: Block | None = None
    block: Block | None = None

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
    def changes_state(self) -> bool:
        return any(step.operation.stateful and step.operation.changes_state for step in self.steps)

    @cached_property
    def writes(self) -> bool:
        return any(step.operation.writes for step in self.steps)

    @cached_property
    def routes(self) -> bool:
        return any(isinstance(step.operation, Routing) for step in self.steps)

    @cached_property
    def blocks(self) -> bool:
        return any(step.operation.blocks for step in self.steps)

    @cached_property
    def loops(self) -> bool:
        return bool(self.entered_frames) or any(step.operation.loops for step in self.steps)


@dataclass(frozen=True)
class Function:
    name: str
    program: Program
    # None where the signature leaves it open.
    argument_dtypes: tuple[DType | None, ...]

    def require_arity(self, arguments: int, results: int) -> None:
        for what, has, needed in (
            ("arguments", self.program.argument_count, arguments),
            ("results", len(self.program.results), results),
        ):
            if has != needed:
                raise InvalidArgument(
                    f"the number of {what} of function {quote(self.name)} must be {needed} here, but is {has}",
                    "MALFORMED_GRAPH",
                )

    def check(self, dtypes: Sequence[DType], places: Sequence[int] | None = None) -> None:
        """`places` are those of the arguments that have these dtypes, if they are not all."""
        for place, dtype in zip(places or range(len(dtypes)), dtypes, strict=False):
            wanted = self.argument_dtypes[place]
            if wanted is not None and dtype != wanted:
                raise InvalidArgument(
                    f"argument {place} of function {quote(self.name)} must be {dtype_name(wanted)}, but is "
                    f"{dtype_name(dtype)}",
                    "WRONG_DTYPE",
                )
