"""Compiles a block to Python, for the dtypes, shapes, small integers and branches that its watched runs had.

A step becomes the first of these that it can: a constant; the NumPy calls that its kernel makes; a call of its
kernel; or a start of its operation, as in any run. Each assumption is checked where it is first used. If one fails,
or a pure kernel does, the block goes on from that step without compiled code, so every error is a kernel's own.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession.errors import Error
from tensorsession_server.engine.fast.profile import ALWAYS_DEAD, ALWAYS_LIVE, UNKNOWN, Fact, History
from tensorsession_server.engine.fast.source import LONGEST_SECTION, Line, Source, Variable, constant, is_charged
from tensorsession_server.engine.fast.symbols import Symbol, Tracer, Untraceable, stand_in
from tensorsession_server.engine.memory import CHARGED_BYTES
from tensorsession_server.engine.nodes import KERNEL_ERRORS, Kind
from tensorsession_server.engine.operations import DEAD, KernelCall, Routing, Value
from tensorsession_server.engine.program import Step
from tensorsession_server.kernels.prepaid import prepaid
from tensorsession_server.kernels.work import LARGE_BYTES, TooLargeForLoop
from tensorsession_server.memory.values import Ref, buffer_of

if TYPE_CHECKING:
    from tensorsession_server.engine.fast.blocks import Block

# The families whose kernels take a time that their shapes decide.
_PREDICTABLE = re.compile(r".*\.kernels\.(array|math|nn)\.")
_READ_ONLY_SHAPES = frozenset({"Shape", "ShapeN", "Size", "Rank"})
# They give new arrays, and whether they fail depends only on what compiled code checks.
_PRODUCTS = re.compile(r"Conv[23]D|DepthwiseConv|(Batch)?MatMul")
# A plan keeps what is folded, so that gets only a share of what each of its steps is charged.
_FOLDED_BYTES_PER_STEP = 128
_LONGEST_FOLDED_SECONDS = 0.001
_LEAST_SCRATCH_BYTES = 16 * LARGE_BYTES


@dataclass(frozen=True, slots=True)
class Compiled:
    source: Source
    # What to charge while it runs.
    reserved: int
    # By slot: its variable's name, its value if that is known, and its shape and dtype if those are.
    slots: dict[int, tuple[str, Value, Any, Any]]

    def failure(self, error: BaseException) -> tuple[int, bool, dict[str, Value]] | None:
        """The step that raised `error`, whether the block can go on from there, and the variables at that time."""
        origin, variables, traceback = None, {}, error.__traceback__
        while traceback:
            if traceback.tb_frame.f_globals is self.source.globals:
                origin = self.source.origins[traceback.tb_lineno]
                variables.update(traceback.tb_frame.f_locals)
            traceback = traceback.tb_next
        return origin and (*origin, variables)

    def value(self, slot: int, variables: dict[str, Value]) -> Value:
        name, known, shape, dtype = self.slots[slot]
        if name in variables:
            value = variables[name]
            return np.asarray(value) if isinstance(value, np.generic) else value
        # What has been freed is needed only for its shape, or only as a sign that it was live.
        return known if shape is None or known is not True or dtype.hasobject else stand_in(shape, dtype)


def specialize(block: Block, histories: Sequence[History]) -> Compiled:
    return _Writer(block).compile(histories)


def _read(value: Value) -> Value:
    return value.read() if isinstance(value, Ref) else value


def _is_dead(variable: Variable) -> bool:
    return variable.is_constant and variable.value is DEAD


def _is_tensor(fact: Fact) -> bool:
    return type(fact) is tuple and not fact[1].hasobject


def _arrays(variables: Sequence[Variable], start: int = 0) -> list[str]:
    return [f"asarray({{{n}}})" if each.may_be_scalar else f"{{{n}}}" for n, each in enumerate(variables, start)]


class _Writer:
    def __init__(self, block: Block) -> None:
        self._block = block
        self._arguments = [Variable() for _ in block.arguments]
        self._slots = dict(zip(block.arguments, self._arguments, strict=True))
        self._slots.update({slot: constant(value) for slot, value in block.constants.items()})
        self._lines = [Line("", (), needs_loop=True)]
        self._step = 0
        self._room = CHARGED_BYTES // 16 + _FOLDED_BYTES_PER_STEP * len(block.steps)
        self._scratch = 0
        # The steps that cannot fail once their inputs have passed the checks.
        self._infallible: set[int] = set()
        # Only the event loop may read a reference, so reads move up to the last line that needs it. This is where
        # they go, the step that follows, and what has been read there.
        self._read_at, self._read_before = 1, 0
        self._reads: dict[Variable, Variable] = {}

    def compile(self, histories: Sequence[History]) -> Compiled:
        for index, (step, history) in enumerate(zip(self._block.steps, histories, strict=True)):
            self._step, first = index, len(self._lines)
            self._write_step(step, history)
            if any(line.outputs for line in self._lines[first:]):
                self._lines[-1].seconds = min(history.seconds, 1)
                self._lines[-1].is_large = history.is_large
        results = [self._variable(slot) for slot in self._block.results]
        self._charge(results)
        self._write(f"return [{', '.join(_arrays(results))}]", results, needs_loop=True)
        source = Source(self._arguments, self._needed_lines())
        slots = {}
        for slot, variable in self._slots.items():
            known = variable.equal_to or variable
            slots[slot] = variable.name, known.value if known.is_constant else True, variable.shape, variable.dtype
        reserved = source.peak + self._scratch
        return Compiled(source, reserved if reserved >= CHARGED_BYTES else 0, slots)

    def _needed_lines(self) -> list[Line]:
        """Drops what only control edges wait for and cannot fail, such as the gradient of a model's input."""
        slots, idle = set(self._block.results), set()
        for index, step in reversed(list(enumerate(self._block.steps))):
            if index in self._infallible and slots.isdisjoint(step.outputs):
                idle.add(index)
            elif not (index in self._infallible and step.operation.op in _READ_ONLY_SHAPES):
                slots.update(step.inputs)
        lines = []
        used: set[Variable] = set()
        for line in reversed(self._lines):
            is_optional = not (line.needs_loop or line.is_check) and line.step in self._infallible
            if not is_optional or not used.isdisjoint(line.outputs) or not (line.outputs or line.step in idle):
                used.update(line.inputs)
                lines.append(line)
        return lines[::-1]

    def _variable(self, slot: int) -> Variable:
        variable = self._slots[slot]
        return variable.equal_to or variable

    def _write(self, text: str, inputs: Sequence[Variable], outputs: Sequence[Variable] = (), **options: Any) -> None:
        self._lines.append(Line(text, inputs, outputs, step=self._step, **options))

    def _check(self, failure: str, *inputs: Variable) -> None:
        self._write(f"if {failure}: raise Changed", inputs, can_resume=True, is_check=True)

    def _assume_type(self, variable: Variable, fact: Fact) -> Variable:
        if variable.shape is None and not variable.is_constant:
            self._check("{0}.shape != {1} or {0}.dtype != {2}", variable, constant(fact[0]), constant(fact[1]))
            variable.shape, variable.dtype, variable.is_live = fact[0], fact[1], True
        return variable

    def _assume(self, variable: Variable, fact: Fact) -> Variable:
        """Its type, and its value if that has stayed the same."""
        self._assume_type(variable, fact)
        shape, dtype, content = fact
        if content is not None and not (variable.is_constant or variable.equal_to) and variable.shape == shape:
            self._check("{0}.tobytes() != {1}", variable, constant(content))
            variable.equal_to = constant(np.frombuffer(content, dtype).reshape(shape))
        return variable.equal_to or variable

    def _assume_liveness(self, variable: Variable, fact: Fact) -> Variable:
        if variable.is_constant or variable.is_live or variable.shape is not None or fact == UNKNOWN:
            return variable.equal_to or variable
        if fact == ALWAYS_DEAD:
            if not variable.equal_to:
                self._check("{0} is not None", variable)
                variable.equal_to = constant(DEAD)
            return variable.equal_to
        self._check("{0} is None", variable)
        variable.is_live = True
        return variable.equal_to or variable

    def _write_step(self, step: Step, history: History) -> None:
        guards = [self._variable(slot) for slot in step.after]
        if history.guards is not None:
            guards = list(map(self._assume_liveness, guards, history.guards))
        inputs = [self._variable(slot) for slot in step.inputs]
        unsure = [guard for guard in guards if not guard.is_live and guard.shape is None]
        done, outputs = constant(True), None
        if any(map(_is_dead, guards)):
            self._write("", [*inputs, *guards])
            done, outputs = constant(DEAD), [constant(DEAD)] * len(step.outputs)
        elif unsure:
            done = Variable()
        elif history.inputs is not None and history.outputs is not None:
            outputs = self._shortened(step, history, inputs)
        if outputs is None:
            outputs = self._start(step, unsure, done)
        self._slots.update(zip((*step.outputs, step.done), (*outputs, done), strict=True))

    def _shortened(self, step: Step, history: History, inputs: list[Variable]) -> list[Variable] | None:
        """The step's outputs, unless its operation has to be started."""
        operation, facts = step.operation, history.inputs
        assert facts is not None and history.outputs is not None
        if isinstance(operation, Routing):
            return None if step.reads else self._route(operation, inputs, facts)
        if not isinstance(operation, KernelCall) or operation.contract.ref_inputs or operation.contract.is_async:
            return None
        if operation.passes_refs and not _is_tensor(facts[0]) and facts[0] != UNKNOWN:
            return self._hand_on(operation, inputs[0], facts[0])
        if history.outgrew or history.seconds > LONGEST_SECTION or not all(type(fact) is tuple for fact in facts):
            return None
        is_predictable = (
            not operation.stateful
            and _PREDICTABLE.match(operation.contract.kernel.function.__module__)
            and all(map(_is_tensor, facts + history.outputs))
        )
        if not is_predictable and (history.is_large or sum(map(_bytes_in, facts)) >= CHARGED_BYTES):
            return None
        references = [inputs[place] for place in step.reads]
        for place in step.reads:
            inputs[place] = self._read(inputs[place])
        inputs = list(map(self._assume if is_predictable else self._assume_type, inputs, facts))
        if [(each.shape, each.dtype) for each in inputs] != [fact[:2] for fact in facts]:
            return None
        # A run that goes on without compiled code needs these, whether or not the lines below do.
        self._write("", references if operation.op in _READ_ONLY_SHAPES else [*references, *inputs])
        if not is_predictable:
            return self._call_on_loop(operation, inputs, references)
        outputs = self._trace(operation, inputs, history)
        if outputs is not None or _PRODUCTS.match(operation.op):
            self._infallible.add(self._step)
        return self._call(operation, inputs, history, references) if outputs is None else outputs

    def _route(self, operation: Routing, inputs: list[Variable], facts: list[Fact]) -> list[Variable] | None:
        routed: list[Value] = list(inputs)
        if operation.kind is Kind.SWITCH:
            if not _is_tensor(facts[1]) or not (predicate := self._assume(inputs[1], facts[1])).is_constant:
                return None
            routed[1] = predicate.value
        elif operation.kind is Kind.MERGE:
            inputs = list(map(self._assume_liveness, inputs, facts))
            if not all(each.is_constant or each.is_live or each.shape is not None for each in inputs):
                return None
            routed = [DEAD if _is_dead(each) else each for each in inputs]
        try:
            outputs = operation.route(routed)
        except Error:
            return None
        self._write("", inputs)
        return [output if isinstance(output, Variable) else constant(output) for output in outputs]

    def _hand_on(self, identity: KernelCall, variable: Variable, fact: Fact) -> list[Variable] | None:
        """An Identity of a reference, a resource or a variant."""
        if fact == ALWAYS_LIVE:
            value = self._read(variable)  # which fails if it has no value yet
            if identity.stated_dtype is not None:
                self._check("{0}.dtype != {1}", value, constant(identity.stated_dtype))
        elif type(fact) is tuple:
            self._assume_type(variable, fact)
        else:
            return None
        self._write("", [variable])
        return [variable]

    def _read(self, reference: Variable) -> Variable:
        if reference.is_constant or reference.shape is not None:
            return reference
        if reference not in self._reads:
            value = self._reads[reference] = Variable()
            line = Line(
                "{out} = {1}.read() if isinstance({1}, {0}) else {1}",
                [constant(Ref), reference],
                [value],
                step=self._read_before,
            )
            line.can_resume = line.needs_loop = True
            self._lines.insert(self._read_at, line)
            self._read_at += 1
        return self._reads[reference].equal_to or self._reads[reference]

    def _trace(self, operation: KernelCall, inputs: list[Variable], history: History) -> list[Variable] | None:
        assert history.outputs is not None
        if all(each.is_constant for each in inputs) and history.seconds > _LONGEST_FOLDED_SECONDS:
            return None
        tracer = Tracer()
        operands = [each.value if each.is_constant else Symbol(tracer, each) for each in inputs]
        try:
            returned = prepaid(_scratch_for(history), operation.function, *operands)
            values = operation.unpacked(returned)
        except (*KERNEL_ERRORS, AttributeError, Untraceable, TooLargeForLoop):
            return None
        outputs = [each.variable if isinstance(each, Symbol) else constant(np.asarray(each)) for each in values]
        if tracer.has_refused or [(each.shape, each.dtype) for each in outputs] != [f[:2] for f in history.outputs]:
            return None
        used = [*outputs, *(variable for line in tracer.lines for variable in line.inputs)]
        folded = {id(buffer_of(each.value)): each.value for each in used if type(each.value) is np.ndarray}
        for each in inputs:
            if each.is_constant:
                folded.pop(id(buffer_of(each.value)), None)
        size = sum(nbytes for array in folded.values() if (nbytes := _own_bytes(array)) > 64)
        if size > self._room:
            return None
        self._room -= size
        for array in folded.values():
            array.flags.writeable = False
        for line in tracer.lines:
            line.step = self._step
            line.outputs[0].may_be_overwritten = history.is_contiguous
        self._lines += tracer.lines
        return outputs

    def _call(
        self, operation: KernelCall, inputs: list[Variable], history: History, references: list[Variable]
    ) -> list[Variable]:
        assert history.outputs is not None
        called = [constant(operation.function)]
        if history.is_large:
            self._scratch = max(self._scratch, _scratch_for(history))
            called[:0] = constant(prepaid), constant(_scratch_for(history))
        call = f"{{0}}({', '.join([f'{{{n}}}' for n in range(1, len(called))] + _arrays(inputs, len(called)))})"
        outputs = [Variable(is_new=True) for _ in history.outputs]
        if operation.contract.returns_one and history.outputs[0][0]:
            self._write(f"{{out}} = {call}", [*called, *inputs], outputs, can_resume=True)
        else:
            text = f"[{{out}}] = {{{len(called) + len(inputs)}}}({call})"
            self._write(text, [*called, *inputs, constant(operation.listed)], outputs, can_resume=True)
        for output, fact in zip(outputs, history.outputs, strict=True):
            self._assume_type(output, fact)
            self._lines[-1].is_check = False  # it is of no use without the call
            output.may_be_overwritten = history.is_contiguous and bool(_PRODUCTS.match(operation.op))
        if not _PRODUCTS.match(operation.op):
            self._share(inputs)
        self._write("", [*inputs, *references, *outputs])
        return outputs

    def _call_on_loop(
        self, operation: KernelCall, inputs: list[Variable], references: list[Variable]
    ) -> list[Variable]:
        """A kernel with small inputs, and state or results that only the event loop can count."""
        self._share(inputs)
        if not operation.stateful:
            self._charge(inputs)
        outputs = [Variable() for _ in range(operation.output_count)]
        operands = "".join(f"{operand}, " for operand in _arrays(inputs, 2))
        call = f"{{0}}({'run.context, ' * operation.stateful}{operands})"
        if operation.contract.returns_one:
            text = f"{{out}} = {call}"
            if not operation.gives_refs:
                is_unusual = f"type({{out}} := {call}) is not ndarray or {{out}}.nbytes >= {CHARGED_BYTES}"
                text = f"if {is_unusual}: [{{out}}] = {{1}}(run, {{out}}, ({operands}))"
        else:
            text = f"[{{out}}] = {{1}}(run, {call}, ({operands}))"
        used = [constant(operation.function), constant(operation.charged), *inputs, *references]
        self._write(text, used, outputs, needs_loop=True, can_resume=not operation.stateful)
        self._read_again()
        return outputs

    def _share(self, variables: Sequence[Variable]) -> None:
        """Something else may keep these, or give views of them."""
        for variable in variables:
            for buffer in variable.buffers:
                buffer.may_be_overwritten = False

    def _read_again(self) -> None:
        self._read_at, self._read_before = len(self._lines), self._step + 1
        self._reads.clear()

    def _charge(self, variables: Sequence[Variable]) -> None:
        for variable in dict.fromkeys(variables):
            if is_charged(variable) and not variable.may_be_scalar:
                self._write("run.intermediates.charge({0}, (), force=True)", [variable], needs_loop=True)

    def _start(self, step: Step, unsure: list[Variable], done: Variable) -> list[Variable]:
        operation, inputs = step.operation, [self._variable(slot) for slot in step.inputs]
        self._share(inputs)
        if not (operation.stateful and isinstance(operation, KernelCall)):  # state counts what it keeps
            self._charge(inputs)
        operands = _arrays(inputs, 2)
        for place in step.reads:
            operands[place] = f"{{1}}({operands[place]})"
        outputs = [Variable() for _ in step.outputs]
        gathered = f"[{', '.join(operands)}]"
        text = ["values = {0}(run, values)", "if type(values) is not list: values = await values"]
        if unsure:
            is_dead = " or ".join(f"{{{n}}} is None" for n in range(len(inputs) + 2, len(inputs) + len(unsure) + 2))
            gathered = f"None if {is_dead} else {gathered}"
            text = ["if values is not None:", *(f" {each}" for each in text), " values = [*values, True]"]
            text.append(f"else: values = [None] * {len(outputs) + 1}")
        text = [f"values = {gathered}", *text, "[{out}] = values; values = None"]
        inputs = [constant(operation.start), constant(_read), *inputs, *unsure]
        self._write("\n".join(text), inputs, [*outputs, done] if unsure else outputs, needs_loop=True)
        self._read_again()
        return outputs


def _bytes_in(fact: Fact) -> int:
    return math.prod(fact[0]) * int(fact[1].itemsize)


def _own_bytes(array: Array) -> int:
    """Of its buffer, unless that is a constant which something else keeps."""
    buffer = buffer_of(array)
    return buffer.nbytes if buffer.flags.writeable else 0


def _scratch_for(history: History) -> int:
    """The most that a kernel may reserve at a time, if it is to run without a charge of its own."""
    facts = (history.inputs or []) + (history.outputs or [])
    return max([_LEAST_SCRATCH_BYTES, *(2 * _bytes_in(fact) for fact in facts)])
