"""Makes a Block of a Program: orders it, simplifies it, and joins its runs of arithmetic into single steps."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from dataclasses import replace
from operator import attrgetter
from typing import Any

from tensorsession._protocol.dtypes import Array
from tensorsession_server.engine.fast.arithmetic import UNCHANGED, Compiled, compile_block
from tensorsession_server.engine.fast.blocks import NO_SLOT, Block, FrameLoop
from tensorsession_server.engine.fast.simplify import simplify
from tensorsession_server.engine.fast.structure import Irregular, structure
from tensorsession_server.engine.memory import CHARGED_BYTES
from tensorsession_server.engine.nodes import Kind
from tensorsession_server.engine.operations import KernelCall, Operation, Started, Value
from tensorsession_server.engine.program import Function, Program, Step
from tensorsession_server.engine.run import Run
from tensorsession_server.kernels import work

# Optimizing and compiling hold up the event loop, for some tens of microseconds a step.
_MAX_STEPS = 30_000
_MAX_FUSED_STEPS = 500
_MAX_VERSIONS = 8
# In bytes gone through: the most for the event loop, and the most for a thread, which a cancellation cannot stop.
_MAX_LOOP_WORK = 4 * work.LARGE_BYTES
_MAX_POOL_WORK = 1024**3
_type_of = attrgetter("dtype", "shape")


def optimized(program: Program) -> Block | None:
    """None if only the dataflow executor can run it."""
    if not program.was_optimized and len(program.steps) <= _MAX_STEPS:
        program.was_optimized = True
        with contextlib.suppress(Irregular):
            program.plain = simplify(structure(program))
            _mark_arithmetic(program.plain, program.refs)
            program.block = _fuse(program.plain, program.refs)
    return program.block


def _plain_block(function: Function) -> Block:
    assert function.program.plain
    return function.program.plain


def _mark_arithmetic(block: Block, refs: set[int]) -> None:
    for step in block.steps:
        if isinstance(step.operation, FrameLoop):
            _mark_arithmetic(step.operation.condition, refs)
            _mark_arithmetic(step.operation.body, refs)
    block.is_arithmetic = all(_is_arithmetic(step, refs) for step in block.steps)


def _is_arithmetic(step: Step, refs: set[int]) -> bool:
    operation = step.operation
    if step.after or operation.stateful or not refs.isdisjoint(step.inputs):
        return False
    if isinstance(operation, KernelCall):
        return operation.op in UNCHANGED or bool(operation.contract.kernel.ufuncs)
    if isinstance(operation, FrameLoop):
        return operation.condition.is_arithmetic and operation.body.is_arithmetic
    return bool(operation.functions) and all(
        optimized(function.program) and _plain_block(function).is_arithmetic for function in operation.functions
    )


def _fuse(block: Block, refs: set[int]) -> Block:
    uses = Counter([*block.results, *(slot for step in block.steps for slot in step.inputs)])
    steps: list[Step] = []
    group: list[Step] = []
    made: set[int] = set()

    def end_group() -> None:
        steps.extend(_fused(group, made, uses, block.constants, refs))
        group.clear()
        made.clear()

    for step in block.steps:
        if _is_arithmetic(step, refs):
            group.append(step)
            made.update(step.outputs)
            if len(group) == _MAX_FUSED_STEPS:
                end_group()
            continue
        # A pure step that needs nothing of the group can run before it, which lets the group grow.
        if group and (step.operation.stateful or not made.isdisjoint(step.inputs)):
            end_group()
        steps.append(_fuse_within(step, refs))
    end_group()
    used = {*block.results, *(slot for step in steps for slot in step.inputs)}
    return Block(block.arguments, steps, block.results, {s: v for s, v in block.constants.items() if s in used})


def _fuse_within(step: Step, refs: set[int]) -> Step:
    loop = step.operation
    if not isinstance(loop, FrameLoop):
        return step
    return replace(
        step, operation=FrameLoop(loop.name, loop.output_count, _fuse(loop.condition, refs), _fuse(loop.body, refs))
    )


def _fused(
    group: list[Step], made: set[int], uses: Counter[int], constants: dict[int, Value], refs: set[int]
) -> list[Step]:
    if not group or (len(group) == 1 and group[0].operation.op in UNCHANGED and group[0].operation.kind is Kind.KERNEL):
        return group.copy()
    read = Counter(slot for step in group for slot in step.inputs)
    inputs = tuple(slot for slot in read if slot not in made and slot not in constants)
    outputs = [slot for step in group for slot in step.outputs if uses[slot] > read[slot]]
    own = {slot: constants[slot] for slot in read if slot in constants}
    plain = Block(inputs, group.copy(), outputs, own)
    general = Block(inputs, [_fuse_within(step, refs) for step in group], outputs, own)
    return [Step(group[0].node, _Fused(plain, general), outputs, NO_SLOT, group[0].frame, inputs)]


class _Fused(Operation):
    """Steps of arithmetic. It compiles `plain` for each set of dtypes and shapes that it meets, or runs `general`."""

    def __init__(self, plain: Block, general: Block) -> None:
        first = plain.steps[0].operation
        super().__init__(first.name, first.op, Kind.KERNEL, len(plain.results))
        self._plain = plain
        self._general = general
        self._versions: dict[tuple[Any, ...], Compiled | None] = {}

    def start(self, run: Run, inputs: list[Value]) -> Started:
        key = tuple(map(_type_of, inputs))
        compiled = self._versions.get(key)
        if compiled is None and key not in self._versions and len(self._versions) < _MAX_VERSIONS:
            compiled = self._versions[key] = compile_block(self._plain, inputs, _plain_block)
        if compiled is not None:
            if compiled.loops:
                return compiled.function(run, *inputs)  # type: ignore[no-any-return]
            if compiled.largest < CHARGED_BYTES and compiled.work < _MAX_LOOP_WORK:
                return compiled.function(*inputs)  # type: ignore[no-any-return]
            # Compiled code frees nothing until it ends, so it may need more memory than the steps would one by one.
            room = min(run.account.available(), max(4 * compiled.largest, _MAX_LOOP_WORK))
            if compiled.work < _MAX_POOL_WORK and compiled.allocated <= room:
                return self._run_large(run, compiled, inputs)
        return self._general.run(run, inputs)

    @staticmethod
    async def _run_large(run: Run, compiled: Compiled, inputs: list[Value]) -> list[Value]:
        if compiled.work < _MAX_LOOP_WORK:
            outputs: list[Array] = compiled.function(*inputs)
        else:
            run.settle()
            outputs = await work.in_pool(run.account, functools.partial(_reserving, compiled, inputs))
        for output in outputs:
            if output.nbytes >= CHARGED_BYTES:
                run.intermediates.charge(output, inputs)
        return outputs


def _reserving(compiled: Compiled, inputs: list[Value]) -> Any:
    work.reserve_bytes(compiled.allocated)
    return compiled.function(*inputs)
