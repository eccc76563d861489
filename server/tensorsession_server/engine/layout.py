"""Turns nodes into a Program: prunes them, numbers their outputs, finds the loop that each is in, and orders them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument, ResourceExhausted
from tensorsession_server.engine.fast.structure import arrange
from tensorsession_server.engine.graph import check_port
from tensorsession_server.engine.nodes import PLACEHOLDERS, Kind, Node, Output, in_order, malformed
from tensorsession_server.engine.operations import Operation, Routing
from tensorsession_server.engine.program import Frame, Program, Step
from tensorsession_server.limits import DEEPEST_NESTING


def too_deep(limit: int) -> ResourceExhausted:
    way_out = "or raise --max-nesting" if limit < DEEPEST_NESTING else "as --max-nesting can allow no more"
    return ResourceExhausted(
        f"functions and loops are nested over {limit} deep; flatten them, {way_out}", "NESTING_LIMIT"
    )


class Layout:
    """The nodes that `results` and `targets` need, when `arguments` are given."""

    def __init__(
        self, nodes: Mapping[str, Node], arguments: Sequence[Output], results: Sequence[Output], targets: Iterable[str]
    ) -> None:
        self._nodes = nodes
        self._arguments = {output: slot for slot, output in enumerate(arguments)}
        self._results = results
        # A control edge from a placeholder that is fed, or from a function's argument, waits for just that value.
        self._given = {name for name, _ in arguments if name not in nodes or nodes[name].op in PLACEHOLDERS}
        self._targets = [name for name in targets if name not in self._given]
        roots = [output[0] for output in results if output not in self._arguments] + self._targets
        self.needed = [nodes[name] for name in in_order(roots, self._sources_of, nodes)]
        self._steps: dict[str, Step] = {}
        self._top = Frame()
        self._frames: dict[tuple[Frame, str], Frame] = {}
        # The frame of each slot that is not at the top level.
        self._slot_frames: dict[int, Frame] = {}
        self._refs: set[int] = set()

    def _sources_of(self, name: str) -> list[str]:
        node = self._nodes[name]
        sources = [output[0] for output in node.inputs if output not in self._arguments]
        if node.controls:
            sources += [control for control in node.controls if control not in self._given]
        return sources

    def used_ports(self, name: str) -> tuple[int, ...] | None:
        """The outputs of a node that others read. None if a control edge, a target or a fetch needs it whole."""
        ports = self._used_ports[name]
        return None if -1 in ports else tuple(sorted(ports))

    @cached_property
    def _used_ports(self) -> dict[str, set[int]]:
        used: dict[str, set[int]] = defaultdict(set)
        for node in self.needed:
            for name, port in (*node.inputs, *((control, -1) for control in node.controls)):
                used[name].add(port)
        for name in (*self._targets, *(name for name, _ in self._results)):
            used[name].add(-1)
        return used

    def program(self, operations: Mapping[str, Operation], max_depth: int) -> Program:
        slot = len(self._arguments)
        for node in self.needed:
            operation = operations[node.name]
            done = slot + operation.output_count
            self._steps[node.name] = Step(node, operation, range(slot, done), done, self._top)
            slot = done + 1
        steps = list(self._steps.values())
        for step in steps:
            self._connect(step)
        if any(isinstance(step.operation, Routing) for step in steps):
            self._assign_frames(steps)
        depth = max((step.frame.depth + step.operation.depth for step in steps), default=0)
        if max([depth, *(frame.depth for frame in self._frames.values())]) > max_depth:
            raise too_deep(max_depth)
        for name in self._targets:
            self._require_top_level(name, self._steps[name].done)
        results = tuple(map(self._result_slot, self._results))
        entered = {step.outputs[0]: frame for frame in self._frames.values() for step in frame.enters}
        targets = tuple(self._steps[name].done for name in self._targets)
        program = Program(steps, len(self._arguments), results, targets, self._refs, entered, depth)
        arrange(program, self._nodes)
        return program

    def _connect(self, step: Step) -> None:
        node, operation = step.node, step.operation
        inputs = []
        for output in node.inputs:
            slot = self._arguments.get(output)
            if slot is None:
                source = self._steps[output[0]]
                ports = source.operation.ports
                port = output[1] if ports is None else ports.index(output[1])
                check_port(node, output[0], port, len(source.outputs))
                slot = source.outputs[port]
                if source.operation.gives_refs:  # marked already, unless this edge leads back to a loop's start
                    self._refs.add(slot)
            inputs.append(slot)
        step.inputs = tuple(inputs)
        if node.controls:
            step.after = tuple(
                self._arguments[name, 0] if name in self._given else self._steps[name].done
                for name in dict.fromkeys(node.controls)
            )
        refs = [place for place, slot in enumerate(inputs) if slot in self._refs] if self._refs else ()
        if refs:
            step.reads = tuple(filter(operation.reads_ref, refs))
        if operation.gives_refs or (operation.passes_refs and len(step.reads) < len(refs)):
            self._refs.update(step.outputs)

    def _assign_frames(self, steps: list[Step]) -> None:
        back_edges = {step.outputs[0] for step in steps if step.operation.kind is Kind.NEXT_ITERATION}
        for step in steps:
            slots = [*step.inputs, *step.after]
            if step.operation.kind is Kind.MERGE:
                slots = [slot for slot in slots if slot not in back_edges]
            if slots:
                step.frame = self._slot_frames.get(slots[0], self._top)
            frame = self._frame_of_outputs(step)
            if frame is not self._top:
                self._slot_frames.update(dict.fromkeys([*step.outputs, step.done], frame))
        for step in steps:
            for slot in (*step.inputs, *step.after):
                frame = self._slot_frames.get(slot, self._top)
                if frame is not step.frame:
                    names = " and ".join(quote(f.name) if f.parent else "the top level" for f in (step.frame, frame))
                    raise malformed(step.node, f"its inputs come from different loop frames: {names}")

    def _frame_of_outputs(self, step: Step) -> Frame:
        operation, frame = step.operation, step.frame
        if operation.kind is Kind.ENTER:
            assert isinstance(operation, Routing)
            key = frame, operation.frame_name
            if key not in self._frames:
                self._frames[key] = Frame(operation.frame_name, frame, frame.depth + 1, operation.parallel_iterations)
            self._frames[key].enters.append(step)
            return self._frames[key]
        if operation.kind is Kind.EXIT or operation.kind is Kind.NEXT_ITERATION:
            if frame.parent is None:
                raise malformed(step.node, "it is not in a loop, as no Enter leads to it")
            if operation.kind is Kind.EXIT:
                frame.exits.append(step)
                return frame.parent
        return frame

    def _result_slot(self, output: Output) -> int:
        if output in self._arguments:
            return self._arguments[output]
        name, port = output
        outputs = self._steps[name].outputs
        if port >= len(outputs):
            hint = "" if outputs else "; run it as a target"
            raise InvalidArgument(f"node {quote(name)} has no output {port}: its output count is {len(outputs)}{hint}")
        self._require_top_level(name, outputs[port])
        return outputs[port]

    def _require_top_level(self, name: str, slot: int) -> None:
        if slot in self._slot_frames:
            raise InvalidArgument(
                f"node {quote(name)} is inside loop {quote(self._slot_frames[slot].name)}, where it runs once in each "
                "iteration; ask for one of the loop's results"
            )
