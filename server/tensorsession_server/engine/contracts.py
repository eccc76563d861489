"""What a kernel's signature says about its op, worked out once. `kernels/registry.py` gives the rules."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, get_args, get_origin

from tensorsession._protocol.dtypes import DType, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.engine.attributes import INT, Attributes, Reader
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import BOOL, INDEX, GraphFunction, Kernel, kernels
from tensorsession_server.memory.values import Ref

MAX_OUTPUTS = 100_000


def _is_ref(annotation: Any) -> bool:
    return get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Ref)


def _role(annotation: Any) -> str | type:
    """ "data", "index", "mask", "any", or the class of a reference."""
    if _is_ref(annotation):
        return annotation  # type: ignore[no-any-return]
    return str(annotation.__metadata__[0]) if get_origin(annotation) is Annotated else "any"


def _listed(dtypes: Any) -> str:
    return ", ".join(sorted(map(dtype_name, dtypes)))


class Contract:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        hints = kernel.annotations
        parameters = list(kernel.signature.parameters.values())
        self.stateful = bool(parameters) and hints[parameters[0].name] is Context
        self.is_async = inspect.iscoroutinefunction(kernel.function)
        inputs = [parameter for parameter in parameters[self.stateful :] if parameter.kind != parameter.KEYWORD_ONLY]
        keywords = [parameter for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]

        self._inputs = [(parameter.name, _role(hints[parameter.name])) for parameter in inputs]
        self.variadic = bool(inputs) and inputs[-1].kind == inputs[-1].VAR_POSITIONAL
        self.fixed_inputs = len(inputs) - self.variadic
        self.ref_inputs = {place: role for place, (_, role) in enumerate(self._inputs) if isinstance(role, type)}
        self.has_data_inputs = any(role == "data" for _, role in self._inputs)

        self.supplied = {word.name for word in keywords} & {"node_name", "graph_version", "definition"}
        self.function_attributes = [word.name for word in keywords if hints[word.name] is GraphFunction]
        unread = {*self.supplied, *self.function_attributes}
        self.readers = {word.name: Reader.of(hints[word.name]) for word in keywords if word.name not in unread}
        self.defaults = {word.name: word.default for word in keywords if word.default is not word.empty}

        returned = hints["return"]
        parts = get_args(returned) if get_origin(returned) is tuple else () if returned is type(None) else (returned,)
        self.returns_one = len(parts) == 1 and get_origin(returned) not in (tuple, list)
        self.returns_list = bool(parts) and get_origin(parts[-1]) is list
        # A tuple that ends in a list, whose items follow the other outputs.
        self.returns_nested = self.returns_list and get_origin(returned) is tuple
        self.fixed_outputs = len(parts) - self.returns_list
        self.gives_refs = any(map(_is_ref, parts))
        self._accepted: dict[DType | None, set[tuple[DType | None, ...]]] = {}

    def accepted(self, stated: DType | None) -> set[tuple[DType | None, ...]]:
        """Where the nodes with this attribute T remember the dtypes that have passed `check_dtypes`."""
        return self._accepted.setdefault(stated, set())

    def output_count(self, attributes: Attributes, input_count: int) -> int:
        names = self.kernel.outputs
        if not self.returns_list or names is None:
            return self.fixed_outputs
        if isinstance(names, str):
            return self.fixed_outputs + self._length(names, attributes, input_count)
        return sum(self._length(name, attributes, input_count) for name in names)

    def first_port(self, output_name: str, attributes: Attributes, input_count: int) -> int:
        """Where the outputs of that name begin."""
        place, names = self.kernel.output_names.index(output_name), self.kernel.outputs
        if not isinstance(names, tuple):
            return place
        return sum(self._length(name, attributes, input_count) for name in names[:place])

    def _length(self, name: str | None, attributes: Attributes, input_count: int) -> int:
        """Of the list of outputs that this attribute counts."""
        if name is None:
            return 1
        if name in attributes and attributes[name].WhichOneof("value") in ("list", None):
            count = len(attributes[name].list.type) or len(attributes[name].list.s)
        elif name not in attributes and name in ("N", "T"):  # they only repeat the inputs
            count = input_count - self.fixed_inputs
        elif name not in attributes and isinstance(default := self.defaults.get(name), int | tuple):
            count = default if isinstance(default, int) else len(default)
        else:
            count = INT.read(attributes, name)
        if not 0 <= count <= MAX_OUTPUTS:
            raise InvalidArgument(f"attribute {name} must be from 0 to {MAX_OUTPUTS}, but is {count}", "BAD_ATTRIBUTE")
        return count

    def check_dtypes(self, dtypes: Sequence[DType | None], stated: DType | None) -> None:
        """Checks the inputs' dtypes, in which None stands for a reference. `stated` is attribute T."""
        shared, shared_by = stated, "attribute T"
        for place, dtype in enumerate(dtypes):
            name, role = self._inputs[min(place, len(self._inputs) - 1)]
            if dtype is None:
                continue
            subject = f"input {place} ({name})"
            allowed = {"data": self.kernel.dtypes, "index": INDEX, "mask": BOOL}.get(str(role))
            if allowed is not None and dtype not in allowed:
                raise InvalidArgument(
                    f"{subject} is {dtype_name(dtype)}, but the op takes {_listed(allowed)}", "WRONG_DTYPE"
                )
            if role == "data" and shared is None:
                shared, shared_by = dtype, subject
            elif role == "data" and shared is not None and dtype != shared:
                raise InvalidArgument(
                    f"{subject} is {dtype_name(dtype)}, but {shared_by} is {dtype_name(shared)}; cast one of them",
                    "WRONG_DTYPE",
                )


@cache
def _contract(op: str) -> Contract:
    return Contract(kernels()[op])


def contract_of(op: str) -> Contract | None:
    return _contract(op) if op in kernels() else None
