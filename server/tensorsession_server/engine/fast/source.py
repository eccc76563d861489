"""Lines of Python over numbered variables, and the function that they make.

This decides when each value is freed, which results are written over an input, and which lines go to the pool. The
source holds only names that this file makes up: everything else is passed in by reference, so nothing that a client
wrote enters it.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import DType
from tensorsession_server.engine.memory import CHARGED_BYTES
from tensorsession_server.engine.run import Run
from tensorsession_server.kernels import work
from tensorsession_server.kernels.registry import BOOL, FLOAT, HALF, INTEGER

# On NumPy's scalars, an operator gives the same as its ufunc, in a twentieth of the time.
_OPERATORS: dict[np.ufunc, str] = {
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.divide: "{0} / {1}",
    np.negative: "-{0}",
    np.less: "{0} < {1}",
    np.less_equal: "{0} <= {1}",
    np.greater: "{0} > {1}",
    np.greater_equal: "{0} >= {1}",
    np.equal: "{0} == {1}",
    np.not_equal: "{0} != {1}",
    np.logical_and: "{0} & {1}",
    np.logical_or: "{0} | {1}",
    np.logical_not: "~{0}",
    np.bitwise_and: "{0} & {1}",
    np.bitwise_or: "{0} | {1}",
    np.bitwise_xor: "{0} ^ {1}",
}
_WITH_OPERATORS = BOOL | INTEGER | (FLOAT - HALF)

# In seconds. A run of pure steps goes to the pool if one of them would hold up the event loop, or if it is worth the
# trip. It is cut into sections, since a cancellation cannot stop a thread.
_LONGEST_ON_LOOP = 0.002
_WORTH_A_TRIP = 0.005
LONGEST_SECTION = 0.05
_BETWEEN_LOOKS_AT_THE_CLOCK = 0.0005


def scalar_operator(ufunc: np.ufunc, dtypes: Sequence[DType]) -> str | None:
    if dtypes[0] not in (BOOL if ufunc.__name__.startswith("logical") else _WITH_OPERATORS):
        return None
    return _OPERATORS.get(ufunc) if dtypes[0] == dtypes[-1] else None


@dataclass(slots=True, eq=False)
class Variable:
    # None until they are known.
    shape: tuple[int, ...] | None = None
    dtype: DType | None = None
    # It has a buffer that the compiled code made. Of rank 0, it may be a NumPy scalar.
    is_new: bool = False
    is_constant: bool = False
    value: Any = None
    # It is known not to be dead.
    is_live: bool = False
    # The constant that it has been checked to equal.
    equal_to: Variable | None = None
    # If it is not new: the new variables whose buffers it may share, and whether it is all of one, in the same order.
    bases: tuple[Variable, ...] = ()
    is_whole: bool = False
    may_be_scalar: bool = False
    # If it is new: whether nothing else keeps it, and a new array in its place would be laid out as it is.
    may_be_overwritten: bool = True
    name: str = ""

    def __post_init__(self) -> None:
        self.may_be_scalar = self.is_new and self.shape == ()

    @property
    def nbytes(self) -> int:
        return 0 if self.shape is None or self.dtype is None else math.prod(self.shape) * self.dtype.itemsize

    @property
    def buffers(self) -> tuple[Variable, ...]:
        return (self, *self.bases) if self.is_new else self.bases

    def make_view_of(self, others: Sequence[Variable], *, is_whole: bool) -> None:
        self.bases = tuple(dict.fromkeys(buffer for other in others for buffer in other.buffers))
        self.is_whole = is_whole and (others[0].is_new or others[0].is_whole)
        self.is_new = False


def constant(value: Any) -> Variable:
    if isinstance(value, np.ndarray):
        return Variable(value.shape, value.dtype, is_constant=True, value=value, is_live=True)
    return Variable(is_constant=True, value=value, is_live=value is not None)


@dataclass(slots=True, eq=False)
class Line:
    """In its text, {0} is the first input, {out} the outputs, and {into} the place for `overwrite`."""

    text: str
    inputs: Sequence[Variable]
    outputs: Sequence[Variable] = ()
    # If the result may be written over an input: the argument that says so.
    overwrite: str = ""
    # The place of its step in the block.
    step: int = 0
    # If it fails, the block can go on from the start of its step without compiled code.
    can_resume: bool = False
    is_check: bool = False
    needs_loop: bool = False
    # On the last line of a step: how long the step takes, and whether it is one for the pool.
    seconds: float = 0.0
    is_large: bool = False
    freed: list[Variable] = field(default_factory=list)


class Source:
    """Makes `async function(run, arguments)`, which empties `arguments` and returns the list of results."""

    def __init__(self, arguments: Sequence[Variable], lines: list[Line]) -> None:
        self.globals: dict[str, Any] = {
            "asarray": np.asarray,
            "ndarray": np.ndarray,
            "clock": perf_counter,
            "in_pool": _in_pool,
            "Changed": Changed,
        }
        self._names = itertools.count()
        self._constant_names: dict[int, str] = {}
        # The most bytes that its new buffers take at once.
        self.peak = self._plan_memory(arguments, lines)
        sections: list[tuple[str, Line | None]] = []
        main: list[tuple[str, Line | None]] = [("async def function(run, values):", None), *self._unpack(arguments)]
        elapsed = 0.0
        for section in _sections(lines):
            seconds = [line.seconds for line in section if line.is_large]
            is_long = sum(line.seconds for line in section) > _WORTH_A_TRIP
            if seconds and not section[0].needs_loop and (is_long or max(seconds) > _LONGEST_ON_LOOP):
                main += self._trip(section, sections)
                elapsed = 0.0
                continue
            for line in section:
                main += self._render(line)
                elapsed += line.seconds
                if elapsed > _BETWEEN_LOOKS_AT_THE_CLOCK:
                    main.append((" if clock() > run.turn_ends: await run.pause()", None))
                    elapsed = 0.0
        texts, origins = zip(*sections, *main, strict=True)
        # For each line of the source, counted from 1: its step, and `can_resume`.
        self.origins = [None, *(line and (line.step, line.can_resume) for line in origins)]
        exec(compile("\n".join(texts), "<plan>", "exec"), self.globals)
        self.function: Callable[..., Any] = self.globals.pop("function")

    def _plan_memory(self, arguments: Sequence[Variable], lines: list[Line]) -> int:
        last_lines = dict.fromkeys(arguments, lines[0])
        ends: dict[Variable, Line] = {}  # of each buffer, the last line that can see it
        for line in lines:
            for variable in (*line.inputs, *line.outputs):
                if not variable.is_constant:
                    last_lines[variable] = line
                    ends.update(dict.fromkeys(variable.buffers, line))
        for variable, line in last_lines.items():
            line.freed.append(variable)
        ending: dict[Line, int] = {}
        for buffer, line in ends.items():
            ending[line] = ending.get(line, 0) + buffer.nbytes
        live = peak = 0
        for line in lines:
            live += sum(output.nbytes for output in line.outputs if output.is_new)
            if line.overwrite:
                spare = _spare_input(line, ends)
                line.overwrite = "" if spare is None else f", {line.overwrite.format(self._name(spare))}"
            peak = max(peak, live - (line.outputs[0].nbytes if line.overwrite else 0))
            live -= ending.get(line, 0)
        return peak

    def _name(self, variable: Variable) -> str:
        if variable.is_constant:
            key = id(variable.value)
            if key not in self._constant_names:
                self._constant_names[key] = f"c{next(self._names)}"
                self.globals[self._constant_names[key]] = variable.value
            return self._constant_names[key]
        if not variable.name:
            variable.name = f"v{next(self._names)}"
        return variable.name

    def _listed(self, variables: Iterable[Variable]) -> str:
        return ", ".join(map(self._name, variables))

    def _unpack(self, variables: Sequence[Variable]) -> list[tuple[str, None]]:
        return [(f" [{self._listed(variables)}] = values; values.clear()", None)] if variables else []

    def _render(self, line: Line) -> list[tuple[str, Line]]:
        """A line of several statements frees its inputs after the first, and its outputs after the last."""
        text = line.text.format(*map(self._name, line.inputs), out=self._listed(line.outputs), into=line.overwrite)
        texts = text.splitlines()
        if len(texts) > 1 and (spent := [each for each in line.freed if each not in line.outputs]):
            texts.insert(1, f"del {self._listed(spent)}")
            line.freed = [each for each in line.freed if each in line.outputs]
        if line.freed and not text.startswith("return"):
            texts.append(f"del {self._listed(line.freed)}")
        return [(f" {text}", line) for text in texts]

    def _trip(self, section: list[Line], definitions: list[tuple[str, Line | None]]) -> list[tuple[str, None]]:
        """Defines a function for the section, and returns the lines that call it."""
        made = dict.fromkeys(output for line in section for output in line.outputs)
        freed = {variable for line in section for variable in line.freed}
        used = dict.fromkeys(each for line in section for each in (*line.inputs, *line.freed))
        taken = [variable for variable in used if variable not in made and not variable.is_constant]
        given = self._listed(variable for variable in made if variable not in freed)
        name = f"section{next(self._names)}"
        definitions += [(f"def {name}(values):", None), *self._unpack(taken)]
        definitions += [rendered for line in section for rendered in self._render(line)]
        definitions.append((f" return [{given}]", None))
        texts = [f" values = [{self._listed(taken)}]"]
        if spent := self._listed(variable for variable in taken if variable in freed):
            texts.append(f" del {spent}")
        texts.append(f" values = await in_pool(run, {name}, values); [{given}] = values; values.clear()")
        return [(text, None) for text in texts]


class Changed(Exception):
    """A value is not what compiled code assumed."""


async def _in_pool(run: Run, section: Callable[[list[Any]], list[Any]], values: list[Any]) -> list[Any]:
    run.settle()
    values = await work.in_pool(run.account, functools.partial(section, values))
    run.begin_turn()
    return values


def _spare_input(line: Line, ends: dict[Variable, Line]) -> Variable | None:
    (result,) = line.outputs
    if result.nbytes <= 16:  # writing over a single element is slower than making a new one
        return None
    for variable in line.inputs:
        if (variable.is_new or variable.is_whole) and (variable.shape, variable.dtype) == (result.shape, result.dtype):
            buffer, *others = variable.buffers
            if not others and buffer.may_be_overwritten and ends[buffer] is line:
                return variable
    return None


def _sections(lines: list[Line]) -> Iterator[list[Line]]:
    for _, run in itertools.groupby(lines, lambda line: line.needs_loop):
        section: list[Line] = []
        seconds = 0.0
        for line in run:
            section.append(line)
            seconds += line.seconds
            if seconds > LONGEST_SECTION:
                yield section
                section, seconds = [], 0.0
        if section:
            yield section


def is_charged(variable: Variable) -> bool:
    """Whether the run must count it, if it outlives the compiled code."""
    return any(buffer.nbytes >= CHARGED_BYTES for buffer in variable.buffers)
