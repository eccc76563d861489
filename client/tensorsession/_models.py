"""`ts.Model`."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tensorsession._client import Attached, Client
from tensorsession._graph.value import Node, Operand, Value, hidden_feed
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import INT32_MAX, duration, integer, text
from tensorsession._protocol.arrays import as_array
from tensorsession._protocol.dtypes import STRING, Array
from tensorsession._protocol.text import quote, quote_all
from tensorsession._results import ModelStats, TensorSpec, from_fields, specs_of
from tensorsession._transport.drivers import Execution, Op, awaitable, blocking
from tensorsession.errors import InvalidArgument, NotFound

Source: TypeAlias = "bytes | bytearray | memoryview | str | os.PathLike[str]"

_INT64 = np.dtype("int64")
# How an ONNX file begins to name another file: a protobuf field that holds "location", and the tag of the next.
_NAMES_A_FILE = b"\n\x08location\x12"


class _Loaded:
    """What a call of the model feeds, so that the model stays loaded for as long as an expression uses it."""

    def __init__(self, handle: str, client: Client) -> None:
        self.handle = handle
        self.closed = False
        self._client = client
        client.lease.own(self, handle, 2**30)  # it may be large, so the next call frees it first

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return np.array(self.handle.encode(), STRING)


class ModelOutputs(dict[str, Value]):
    """What calling a `Model` gives: a dict with a graph value for each output."""

    def __init__(self, node: Node, outputs: Mapping[str, TensorSpec]) -> None:
        super().__init__({name: Value(node, spec.dtype, place) for place, (name, spec) in enumerate(outputs.items())})
        self._version = Value(node, _INT64, len(outputs))

    @property
    def version(self) -> Value:
        """An int64 scalar: the number of the model's version that makes the outputs of the same run."""
        return self._version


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

    def __call__(self, inputs: Mapping[str, object] | None = None, /, **named: object) -> ModelOutputs:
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
        attrs = {"input_names": list(self._inputs), "output_names": [*self._outputs, m.MODEL_VERSION]}
        node = Node("CallModel", [hidden_feed(self._loaded, STRING), *values], attrs)
        return ModelOutputs(node, self._outputs)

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
            content = file.read()
    except (OSError, ValueError) as error:
        raise (NotFound if isinstance(error, FileNotFoundError) else InvalidArgument)(
            f"cannot read {os.fspath(source)!r} here: {getattr(error, 'strerror', error)}; for a file or a "
            "SavedModel in the server's --model-dir, pass name="
        ) from None
    return np.frombuffer(
        _with_external_data(os.fspath(source), content) if _NAMES_A_FILE in content else content, np.uint8
    )


def _with_external_data(path: str, content: bytes) -> bytes:
    """PyTorch writes the weights in a file beside the model. Whoever exported one has the package that reads both."""
    try:
        import onnx
    except ImportError:
        return content  # which the server refuses, and says why
    try:
        return bytes(onnx.load_model(path, format="protobuf").SerializeToString())
    except Exception as error:
        raise InvalidArgument(
            f"cannot send {path!r} with its external data: {error}; a model of 2 GiB or more must be in the server's "
            "--model-dir",
            "MALFORMED_MODEL",
        ) from None


def load(kind: type[M], client: Client, content: Array | None, arguments: Mapping[str, Any]) -> Op[M]:
    """`arguments` are those of `load_model`."""
    name, shared_name, max_batch = arguments["name"], arguments["shared_name"], arguments["max_batch"]
    if not (content is None and name is None and shared_name):
        _require_one_source("load_model", content, name)
    max_delay = duration(arguments["max_delay"], "max_delay")
    if max_delay is None and arguments["max_delay"] is not None:
        raise InvalidArgument("max_delay must be finite, or a call could wait for ever for its batch to fill")
    request = m.LoadModel(
        content,
        None if name is None else text(name, "name"),
        text(arguments["signature"], "signature"),
        text(shared_name, "shared_name"),
        None if max_batch is None else integer(max_batch, "max_batch", 1, INT32_MAX),
        max_delay,
    )
    yield from client.freeing_first()
    return kind(client, (yield client.call(request, duration(arguments["timeout"]))))


def update(
    self: ModelBase, source: Source | None = None, *, name: str | None = None, timeout: float | None = None
) -> Op[int]:
    """Replaces the model for all its users, between two batches, and returns the number of the new version.

    `source` or `name` is as for `Session.load_model`. The new version must take the same inputs and give the same
    outputs. Calls go on while it loads, and if the update fails they keep the old version.
    """
    content = read_source(source)
    _require_one_source("update", content, name)
    yield from self._client.freeing_first()
    request = m.UpdateModel(self._loaded.handle, content, None if name is None else text(name, "name"))
    version: int = (yield self._client.call(request, duration(timeout))).version
    return version


def _require_one_source(function: str, content: Array | None, name: str | None) -> None:
    if (content is None) == (name is None):
        raise InvalidArgument(f"{function} takes either a path or bytes to send, or name= for a file of the server's")


def stats(self: ModelBase) -> Op[ModelStats]:
    """Its version and settings, and how its calls have been batched."""
    response = yield self._client.call(m.GetModelStats(self._loaded.handle))
    return from_fields(ModelStats, response.stats)  # type: ignore[no-any-return]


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
    stats = blocking(stats)
    update = blocking(update)

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pid == os.getpid():  # a forked child that leaves the block frees nothing of its parent's
            self.close()


class AsyncModel(ModelBase):
    """As `tensorsession.Model`. Calling it only builds values, so that is not awaited."""

    close = awaitable(close)
    stats = awaitable(stats)

    async def update(
        self, source: Source | None = None, *, name: str | None = None, timeout: float | None = None
    ) -> int:
        """As `tensorsession.Model.update`."""
        content = await asyncio.to_thread(read_source, source)
        return await Execution(self._pending).run(
            update(self, None if content is None else content.data, name=name, timeout=timeout)
        )

    async def __aenter__(self) -> AsyncModel:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._pid == os.getpid():
            await self.close()
