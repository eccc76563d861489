"""What has stayed the same in every run of a block that was watched. Compiled code assumes it, and checks it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorsession_server.engine.operations import DEAD, Value

# A tensor's (shape, dtype, bytes if they are few integers or None), or one of the three below.
Fact: TypeAlias = Any
ALWAYS_DEAD, ALWAYS_LIVE, UNKNOWN = "dead", "live", "unknown"
# Enough for a shape, a permutation or paddings.
_MOST_INTEGERS = 12


def facts_of(values: Sequence[Value]) -> list[Fact]:
    facts: list[Fact] = []
    for value in values:
        if type(value) is np.ndarray:
            is_few = value.size <= _MOST_INTEGERS and value.dtype.kind in "iub"
            facts.append((value.shape, value.dtype, value.tobytes() if is_few else None))
        else:
            facts.append(ALWAYS_DEAD if value is DEAD else ALWAYS_LIVE)
    return facts


def merged(facts: list[Fact], earlier: list[Fact] | None) -> list[Fact]:
    if earlier is None:
        return facts
    return earlier if facts == earlier else list(map(_common, facts, earlier))


def _common(one: Fact, other: Fact) -> Fact:
    if one == other:
        return one
    if type(one) is type(other) is tuple and one[:2] == other[:2]:
        return (*one[:2], None)
    return UNKNOWN if {one, other} & {ALWAYS_DEAD, UNKNOWN} else ALWAYS_LIVE


@dataclass(slots=True)
class History:
    """Of one step. Its inputs and outputs are None until it has been live."""

    guards: list[Fact] | None = None
    inputs: list[Fact] | None = None
    outputs: list[Fact] | None = None
    # The least that it took.
    seconds: float = float("inf")
    # It has gone to the pool.
    is_large: bool = False
    # Its outputs have all been in C's order.
    is_contiguous: bool = True
    # Its kernel has wanted more memory than compiled code had charged for.
    outgrew: bool = False

    def add(self, inputs: list[Fact], outputs: Sequence[Value], seconds: float, waited: bool) -> None:
        self.inputs = merged(inputs, self.inputs)
        self.outputs = merged(facts_of(outputs), self.outputs)
        self.seconds = min(self.seconds, seconds)
        self.is_large |= waited
        for output in outputs:
            if type(output) is np.ndarray and not output.flags.c_contiguous:
                self.is_contiguous = False
