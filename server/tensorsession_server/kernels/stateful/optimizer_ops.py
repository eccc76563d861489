"""Turns an optimizer's formula into its kernels: dense and sparse, on reference and on resource variables."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar, get_type_hints

from numpy.typing import NDArray

from tensorsession.errors import Internal
from tensorsession_server.kernels.arrays import require_rank, require_shape
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import INEXACT, AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.stateful import updating
from tensorsession_server.kernels.stateful.resources import lookup, name_in
from tensorsession_server.kernels.stateful.variable_scatter import rounds
from tensorsession_server.resources.variable import ResourceVariable, Variable

# An input that is a variable. A formula takes these first, and returns their new values in the same order.
Slot: TypeAlias = Annotated[NDArray[Any], "slot"]
Formula: TypeAlias = Callable[..., Sequence[Array]]
F = TypeVar("F", bound=Formula)


def optimizer(
    name: str, *, sparse: bool = True, reference: bool = True, dtypes: frozenset[DType] = INEXACT
) -> Callable[[F], F]:
    """Registers `[Resource][Sparse]Apply<name>`. The formula's inputs are the dense op's: slots, `grad` and scalars."""

    def register(formula: F) -> F:
        for on_resources in (True, False) if reference else (True,):
            for by_rows in (False, True) if sparse else (False,):
                op = f"{'Resource' * on_resources}{'Sparse' * by_rows}Apply{name}"
                kernel(op, dtypes=dtypes, blocks=False)(_kernel_for(formula, on_resources, by_rows))
        return formula

    return register


def _kernel_for(formula: Formula, on_resources: bool, by_rows: bool) -> Callable[..., Any]:
    hints = get_type_hints(formula, include_extras=True)
    parameters = inspect.signature(formula).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]
    slot_names = [name for name in names if hints[name] == Slot]
    operand_names = names[len(slot_names) :]
    grad_at = operand_names.index("grad")
    scalar_places = [place for place in range(len(operand_names)) if place != grad_at]

    async def apply(context: Context, *inputs: Any, **attributes: bool) -> Variable | None:
        slots, operands = inputs[: len(slot_names)], list(inputs[len(slot_names) :])
        variables = [_resource_variable(context, slot) for slot in slots] if on_resources else slots
        indices = operands.pop(grad_at + 1) if by_rows else None
        grad = operands[grad_at]
        for variable in variables:
            variable.read()
            variable.require_dtype(grad.dtype)
        for place in scalar_places:
            if operands[place].ndim:
                require_rank(operands[place], 0, operand_names[place])
            operands[place] = operands[place][()]  # arithmetic among NumPy's scalars is ten times as quick

        def step(values: Sequence[Array], gradient: Array) -> Sequence[Array]:
            return formula(*values, *operands[:grad_at], gradient, *operands[grad_at + 1 :], **attributes)

        def dense(*values: Array) -> Sequence[Array]:
            _require_shapes(slot_names, values, grad, values[0].shape)
            return step(values, grad)

        def check_sparse(*values: Array) -> None:
            assert indices is not None
            require_rank(indices, 1, "indices")
            _require_shapes(slot_names, values, grad, indices.shape + values[0].shape[1:])

        def sparse(all_rows: Array, *values: Array) -> None:
            for positions in rounds(all_rows):
                rows = all_rows[positions]
                stepped = step([value[rows] for value in values], grad[positions])
                for value, new_rows in zip(values, stepped, strict=True):
                    value[rows] = new_rows

        if indices is None:
            await updating.replace(context, variables, dense)
        else:
            await updating.edit_rows(context, variables, indices, check_sparse, sparse)
        return None if on_resources else variables[0]

    inputs: list[tuple[str, object]] = [(name, hints[name]) for name in operand_names]
    if by_rows:
        inputs.insert(grad_at + 1, ("indices", Index))
    inputs[:0] = [("context", Context), *((name, AnyArray if on_resources else Variable) for name in slot_names)]
    attributes = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    # The engine goes by a kernel's signature, so each form states its own.
    apply.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name, _ in inputs] + attributes
    )
    apply.__annotations__ = {
        **dict(inputs),
        **{attribute.name: hints[attribute.name] for attribute in attributes},
        "return": None if on_resources else Variable,
    }
    return apply


def _resource_variable(context: Context, handle: AnyArray) -> Variable:
    name = name_in(handle, ResourceVariable)
    variable = lookup(context, ResourceVariable, name)
    if variable is None:
        raise Internal(f"{name} is uninitialized; run its initializer first")  # TensorFlow's status
    return variable


def _require_shapes(names: Sequence[str], values: Sequence[Array], grad: Array, grad_shape: tuple[int, ...]) -> None:
    shape = values[0].shape
    for place, value in enumerate(values):
        if value.shape != shape:
            require_shape(value, shape, names[place])
    require_shape(grad, grad_shape, "grad")
