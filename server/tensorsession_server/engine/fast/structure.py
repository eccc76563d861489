"""Finds an order for a program's steps, with each frame as one step, if running them in it changes nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tensorsession_server.engine.fast.blocks import NO_SLOT, Block, Loop
from tensorsession_server.engine.nodes import Kind
from tensorsession_server.engine.operations import Routing
from tensorsession_server.engine.order import schedule
from tensorsession_server.engine.program import Frame, Program, Step


class _Irregular(Exception):
    """Only the dataflow executor can run this program."""


def _require(condition: object) -> None:
    if not condition:
        raise _Irregular


def arrange(program: Program, names: Iterable[str]) -> None:
    """Gives the program its fixed order if it has one, and its steps the ranks by which dataflow keeps to that."""
    try:
        program.ordered = _structure(program, names)
        order = list(_flattened(program.ordered))
    except _Irregular:
        back_edges = [step.outputs[0] for step in program.steps if step.operation.kind is Kind.NEXT_ITERATION]
        order, _ = schedule(program.steps, [*range(program.argument_count), *back_edges], names)
        for frame in program.entered_frames.values():  # last, so that a loop cannot starve what it is waiting for
            frame.rank = len(order)
    steps = {step.done: step for step in program.steps}
    for rank, step in enumerate(order):
        if step.done == NO_SLOT:
            program.entered_frames[step.inputs[0]].rank = rank
        else:
            steps[step.done].rank = rank


def _flattened(block: Block) -> Iterator[Step]:
    for step in block.steps:
        yield step
        if isinstance(step.operation, Loop):
            yield from _flattened(step.operation.condition)
            yield from _flattened(step.operation.body)


def _structure(program: Program, names: Iterable[str]) -> Block:
    by_frame: dict[Frame | None, list[Step]] = {}
    for step in program.steps:
        by_frame.setdefault(_key(step.frame), []).append(step)
    for frame in sorted(dict.fromkeys(program.entered_frames.values()), key=lambda frame: -frame.depth):
        assert frame.parent
        loop = _LoopShape(frame, by_frame.pop(frame, [])).as_step()
        # In a frame, a step need not wait for all the Enters, so it might be the one to release a blocked op.
        _require(not (program.blocks and loop.operation.stateful))
        by_frame[_key(frame.parent)] += [loop, *frame.exits]
    steps = by_frame.get(None, [])
    # Nor does a Merge wait for all its inputs.
    _require(not (program.blocks and any(step.operation.kind is Kind.MERGE for step in steps)))
    arguments = range(program.argument_count)
    return Block(arguments, _schedule(steps, list(arguments), names), program.results)


def _key(frame: Frame) -> Frame | None:
    return frame if frame.parent else None


def _schedule(steps: list[Step], given: list[int], names: Iterable[str] = ()) -> list[Step]:
    order, contested = schedule(steps, given, names)
    # Some are left if a loop needs one of its own results, or if a step reads an edge that `_LoopShape` took away.
    _require(len(order) == len(steps))
    _require(not contested)  # or one might be waiting for another
    return order


class _LoopShape:
    """Matches a frame against what `tf.while_loop` builds: for each variable an Enter, a Merge, a Switch on the one
    LoopCond, a NextIteration, and perhaps an Exit."""

    def __init__(self, frame: Frame, steps: list[Step]) -> None:
        self._frame = frame
        inner_exits = {step for step in steps if step.operation.kind is Kind.EXIT and step.frame is not frame}
        steps = [step for step in steps if step.operation.kind is not Kind.EXIT or step in inner_exits]
        _require(not any(step.operation.blocks for step in steps))  # it might wait for a later iteration
        conditions = [step for step in steps if step.operation.op == "LoopCond" and step.operation.kind is Kind.KERNEL]
        _require(len(conditions) == 1)
        self._loop_cond = conditions[0]

        self._back_edges = {step.outputs[0] for step in steps if step.operation.kind is Kind.NEXT_ITERATION}
        self._merges = [
            step for step in steps if step.operation.kind is Kind.MERGE and not self._back_edges.isdisjoint(step.inputs)
        ]
        variables = {merge.outputs[0] for merge in self._merges}
        self._switches: dict[int, Step] = {}  # by the slot of their variable
        for step in steps:
            is_switch = step.operation.kind is Kind.SWITCH and step.inputs[1] == self._loop_cond.outputs[0]
            if is_switch and step.inputs[0] in variables:
                _require(not step.after and not step.reads and step.inputs[0] not in self._switches)
                self._switches[step.inputs[0]] = step
        finals = {switch.outputs[0] for switch in self._switches.values()}
        _require(finals and all(step.inputs[0] in finals and not step.after for step in frame.exits))

        self._constants = [step.outputs[0] for step in frame.enters if _is_constant(step)]
        # The steps that the loop replaces are live if these values are, so control edges can leave from those.
        values = {step.done: step.outputs[:1] for step in (*frame.enters, *self._merges)}
        values.update({switch.done: switch.inputs for switch in self._switches.values()})
        taken = {*self._merges, *self._switches.values()}
        self._steps = [
            replace(step, after=tuple(value for slot in step.after for value in values.get(slot, [slot])))
            for step in steps
            if step not in taken
        ]

    def as_step(self) -> Step:
        first_values = {step.outputs[0] for step in self._frame.enters if not _is_constant(step)}
        initial, following, reads, at_start, in_body, at_end = [], [], [], [], [], []
        for place, merge in enumerate(self._merges):
            _require(len(merge.inputs) == 2 and not merge.after)
            back = int(merge.inputs[1] in self._back_edges)
            _require(merge.inputs[1 - back] in first_values and back not in merge.reads)
            initial.append(merge.inputs[1 - back])
            following.append(merge.inputs[back])
            reads += [place] * len(merge.reads)
            at_start.append(merge.outputs[0])
            switch = self._switches.get(merge.outputs[0])
            in_body.append(switch.outputs[1] if switch else merge.done)  # with no Switch, a slot that nothing reads
            at_end.append(switch.outputs[0] if switch else merge.done)

        _require(not any(slot in self._back_edges for step in self._steps for slot in (*step.inputs, *step.after)))
        condition, body = self._split(_schedule(self._steps, at_start + self._constants + in_body), in_body)
        made = {*at_start, *(slot for step in condition for slot in (*step.outputs, step.done))}
        carried = sorted({slot for step in body for slot in (*step.inputs, *step.after)} & made)
        predicate = self._loop_cond.outputs[0]
        _require(predicate in made and made.isdisjoint(following))
        operation = Loop(
            self._loop_cond.operation.name,
            "LoopCond",
            len(initial),
            Block(at_start + self._constants, condition, [predicate, *carried]),
            Block(in_body + self._constants + carried, body, following),
        )
        assert self._frame.parent
        # It also waits for the Enters that nothing reads, as the frame would.
        inputs, after = (*initial, *self._constants), tuple(first_values.difference(initial))
        return Step(self._loop_cond.node, operation, at_end, NO_SLOT, self._frame.parent, inputs, after, tuple(reads))

    @staticmethod
    def _split(steps: list[Step], body_arguments: list[int]) -> tuple[list[Step], list[Step]]:
        """The steps that run in every iteration, and those that are dead in the last."""
        condition: list[Step] = []
        body: list[Step] = []
        in_body, dead_at_end = set(body_arguments), set(body_arguments)
        for step in steps:
            if in_body.isdisjoint(step.inputs) and in_body.isdisjoint(step.after):
                condition.append(step)
                continue
            body.append(step)
            in_body.update([*step.outputs, step.done])
            if step.operation.op == "ControlTrigger":
                continue
            if step.operation.kind is Kind.MERGE:
                _require(dead_at_end.issuperset(step.inputs))
            elif step.operation.kind is Kind.FRAME:
                _require(dead_at_end.issuperset(step.inputs[: len(step.outputs)]))
            else:
                _require(not dead_at_end.isdisjoint([*step.inputs, *step.after]))
            dead_at_end.update([*step.outputs, step.done])
        return condition, body


def _is_constant(enter: Step) -> bool:
    return isinstance(enter.operation, Routing) and enter.operation.is_constant
