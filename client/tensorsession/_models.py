"""`ts.Model`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorsession._client import Attached, Client
from tensorsession._graph.value import Node, Operand, Value, hidden_feed
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import duration, text
from tensorsession._protocol.arrays import as_array
from tensorsession._protocol.dtypes import STRING, Array
from tensorsession._protocol.text import quote, quote_all
from tensorsession._results import TensorSpec, specs_of
from tensorsession._transport.drivers import Op, awaitable, blocking
from tensorsession.errors import InvalidArgument, NotFound

Source: TypeAlias = "bytes | bytearray | memoryview | str | os.PathLike[str]"


class _Loaded:
    """What a call of the model feeds, so that the model stays loaded for as long as an expression uses it."""

    def __init__(self, handle: str, client: Client) -> None:
        self.handle = handle
        self.closed = False
        self._client = client
        client.lease.own(self, handle, 2**30)  # it may be large, so the next call frees it first

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return np.array(self.handle.encode(), STRING)


class ModelBase(Attached):
    def __init__(self, client: Client, response: m.LoadedModel) -> None:
        super().__init__(client)
        self._loaded = _Loaded(response.model, client)
        self._pid = os.getpid()
        self._inputs, self._outputs = _specs(response.inputs), _specs(response.outputs)

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """What each call must give, by name, in the model's order."""
        return self._inputs

    @property
    def outputs(self) -> Mapping[str, TensorSpec]:
        """What a call gives, by name, in the model's order."""
        return self._outputs

    def __call__(self, inputs: Mapping[str, object] | None = None, /, **named: object) -> dict[str, Value]:
        if not isinstance(inputs, Mapping | None):
            raise InvalidArgument(
                f"a model takes its inputs by name, in a dict or as keywords: {quote_all(self.inputs)}"
            )
        given = {**(inputs or {}), **named}
        for name in given:
            if name not in self._inputs:
                message = f"the model has no input {quote(str(name))}; it has {quote_all(self._inputs)}"
                raise InvalidArgument(message, "UNKNOWN_MODEL_TENSOR")
        if missing := [name for name in self._inputs if name not in given]:
            raise InvalidArgument(f"the model also needs {quote_all(missing)}", "MISSING_FEED")
        values = [_as_input(name, given[name], spec) for name, spec in self._inputs.items()]
        attrs = {"input_names": list(self._inputs), "output_names": list(self._outputs)}
        node = Node("CallModel", [hidden_feed(self._loaded, STRING), *values], attrs)
        return {name: Value(node, spec.dtype, place) for place, (name, spec) in enumerate(self._outputs.items())}

    def __repr__(self) -> str:
        closed = ", closed" if self._loaded.closed else ""
        return (
            f"<ts.Model from {quote_all(self._inputs)} to {quote_all(self._outputs)} on {self._client.target}{closed}>"
        )


M = TypeVar("M", bound=ModelBase)


def _specs(tensors: Iterable[m.ModelTensor]) -> Mapping[str, TensorSpec]:
    return MappingProxyType(specs_of(tensors))


def _as_input(name: str, given: object, spec: TensorSpec) -> Value:
    if isinstance(given, Operand):
        return given._as_value()
    try:
        # Fed however small it is: as a constant, each new token would add nodes to the graph.
        return hidden_feed(as_array(given, spec.dtype).copy(), spec.dtype)
    except InvalidArgument as error:
        raise InvalidArgument(f"input {quote(name)}: {error.message}", "WRONG_DTYPE") from None


def read_source(source: Any) -> Array | None:
    if source is None:
        return None
    if isinstance(source, bytes | bytearray | memoryview):
        return np.frombuffer(source, np.uint8)
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgument(
            f"a model is a path or bytes, not a {type(source).__name__}; for a ModelProto, pass its SerializeToString()"
        )
    try:
        with open(source, "rb") as file:
            return np.frombuffer(file.read(), np.uint8)
    except (OSError, ValueError) as error:
        raise (NotFound if isinstance(error, FileNotFoundError) else InvalidArgument)(
            f"cannot read {os.fspath(source)!r} here: {getattr(error, 'strerror', error)}; for a file or a "
            "SavedModel in the server's --model-dir, pass name="
        ) from None


def load(
    kind: type[M], client: Client, content: Array | None, name: str | None, signature: str, timeout: float | None
) -> Op[M]:
    if (content is None) == (name is None):
        raise InvalidArgument("load_model takes either a path or bytes to send, or name= for a file of the server's")
    yield from client.freeing_first()
    request = m.LoadModel(content, None if name is None else text(name, "name"), text(signature, "signature"))
    return kind(client, (yield client.call(request, duration(timeout))))


def close(self: ModelBase) -> Op[None]:
    """Unloads it from this session. Calls in progress finish, and its outputs stay. Harmless when repeated."""
    if not self._loaded.closed:
        with contextlib.suppress(InvalidArgument, NotFound):  # it has gone already, or its session has
            yield self._client.call(m.UnloadModel(self._loaded.handle))
        self._loaded.closed = True
        self._client.lease.owned.pop(self._loaded.handle, None)


class Model(ModelBase):
    """A model on the server, from `Session.load_model`.

    Calling it, as in `model({"past.0": handle}, input_ids=ids)`, runs nothing: it gives a dict with a graph value for
    each output. An input is an array, a handle or a graph value. The model is unloaded by `close`, at the end of a
    `with` block, with its session, or once it and those values have been collected.
    """

    close = blocking(close)

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pid == os.getpid():  # a forked child that leaves the block frees nothing of its parent's
            self.close()


class AsyncModel(ModelBase):
    """As `tensorsession.Model`. Calling it only builds values, so that is not awaited."""

    close = awaitable(close)

    async def __aenter__(self) -> AsyncModel:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._pid == os.getpid():
            await self.close()
