"""The order of steps that no edge orders. Every executor keeps to it, so a run gives the same answer each time.

Whatever can run without a write to a variable runs first, then the writes that are ready, and so on in turn. A step
that may block comes when nothing else is left. The one exception is a step counter: see `_counter_steps`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from typing import TYPE_CHECKING

from tensorsession_server.engine.operations import KernelCall
from tensorsession_server.kernels.arrays import INT32

if TYPE_CHECKING:
    from tensorsession_server.engine.program import Step

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
# The ops that may advance a counter, each with its input that must then come from the counter.
_COUNTING = {"Assign": 1, "AssignAdd": 0, "AssignSub": 0, "AssignVariableOp": 1}


def schedule(steps: Sequence[Step], given: Iterable[int], names: Iterable[str]) -> tuple[list[Step], bool]:
    """The steps that the `given` slots let run, in order, and whether two of them may be blocked at once.

    `names` are those of the graph's nodes, in the order in which they were built.
    """
    consumers: dict[int, list[int]] = {}
    missing = []
    for place, step in enumerate(steps):
        missing.append(len(step.inputs) + len(step.after))
        for slot in (*step.inputs, *step.after):
            consumers.setdefault(slot, []).append(place)
    counting = _counter_steps(steps, names)
    # Heaps of places. Reads go before arithmetic, which then forms long runs that a thread can take whole.
    early: list[int] = []
    reads: list[int] = []
    pure: list[int] = []
    writes: list[int] = []
    blocking: list[int] = []

    def make_ready(place: int) -> None:
        operation = steps[place].operation
        if counting and steps[place] in counting:
            heappush(early, place)
        elif not operation.stateful:
            heappush(pure, place)
        else:
            heappush(blocking if operation.blocks else writes if operation.writes else reads, place)

    def arrive(slots: Iterable[int]) -> None:
        for slot in slots:
            for place in consumers.get(slot, ()):
                missing[place] -= 1
                if not missing[place]:
                    make_ready(place)

    for place, count in enumerate(missing):
        if not count:
            make_ready(place)
    arrive(given)
    order: list[Step] = []
    contested = False
    queue = early
    while queue := (queue is writes and writes) or early or reads or pure or writes or blocking:
        contested = contested or (queue is blocking and len(queue) > 1)
        step = steps[heappop(queue)]
        order.append(step)
        arrive((*step.outputs, step.done))
    return order, contested


def _counter_steps(steps: Sequence[Step], names: Iterable[str]) -> set[Step]:
    """The steps that advance a scalar variable from itself and constants, if another write depends on that variable.

    In TensorFlow such a short chain usually wins its race with the variable's other readers. BERT's optimizer has one,
    so its learning rate is that of the step after. That of a resource variable, or of an int32 one, wins only if it
    reads the variable with a node that was built after them.
    """
    if not any(step.operation.op in _COUNTING for step in steps):
        return set()
    # By slot, the variable that it comes from, or None if it is constant. Any other slot is left out.
    origins: dict[int, Step | None] = {}
    updates: dict[Step, Step] = {}
    for step in steps:
        op, slots = step.operation.op, (*step.inputs, *step.after)
        if not isinstance(step.operation, KernelCall) or not all(slot in origins for slot in slots):
            continue
        counters = {counter for slot in slots if (counter := origins[slot])}
        if not slots and op in _VARIABLES:
            if not step.node.proto().attr["shape"].shape.dim:
                origins[step.outputs[0]] = step
        elif len(counters) < 2 and (not step.operation.stateful or op == "ReadVariableOp"):
            origins.update(dict.fromkeys((*step.outputs, step.done), counters.pop() if counters else None))
        elif len(counters) == 1 and op in _COUNTING and origins[step.inputs[0]] and origins[step.inputs[_COUNTING[op]]]:
            updates[step] = counters.pop()
    if not updates:
        return set()
    written_from = _ancestors(steps, {step for step in steps if step.operation.writes} - updates.keys(), updates)
    counting = _ancestors(steps, {update for update, counter in updates.items() if counter in written_from}, ())
    if not counting:
        return set()
    last_readers = _last_readers(steps, set(updates.values()), names)
    winners = {
        update
        for update in counting.intersection(updates)
        if _always_wins(updates[update]) or last_readers.get(updates[update]) in counting
    }
    return _ancestors(steps, winners, ())


def _always_wins(counter: Step) -> bool:
    assert isinstance(counter.operation, KernelCall)
    return counter.operation.op != "VarHandleOp" and counter.operation.keywords["dtype"] != INT32


def _last_readers(steps: Sequence[Step], counters: set[Step], names: Iterable[str]) -> dict[Step, Step]:
    """For each counter, the last to be built of the steps that read it and wait for nothing."""
    sources = {counter.outputs[0]: counter for counter in counters}
    readers: dict[str, list[tuple[Step, Step]]] = {}
    for step in steps:
        read = [sources[slot] for slot in step.inputs if slot in sources]
        if read and step.operation.op == "Identity":
            sources[step.outputs[0]] = read[0]
        elif read and not (step.after or step.operation.writes):
            readers[step.node.name] = [(counter, step) for counter in read]
    return dict(pair for name in names for pair in readers.get(name, ()))


def _ancestors(steps: Sequence[Step], found: set[Step], barriers: Iterable[Step]) -> set[Step]:
    """Adds to `found` what its steps need, other than through `barriers`."""
    skipped = set(barriers)
    makers = {slot: step for step in steps if step not in skipped for slot in (*step.outputs, step.done)}
    frontier = list(found)
    while frontier:
        step = frontier.pop()
        for slot in (*step.inputs, *step.after):
            if (maker := makers.get(slot)) and maker not in found:
                found.add(maker)
                frontier.append(maker)
    return found
