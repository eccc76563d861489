"""`Session.run`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensorsession._client import Attached, Client
from tensorsession._graph.lowering import Lowered, lower
from tensorsession._graph.value import Kept, Operand, Value
from tensorsession._handle import as_tensor, handle_for
from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import duration, text
from tensorsession._results import RunResult
from tensorsession._tensor_arrays import TensorArrayBase
from tensorsession._transport.drivers import Op
from tensorsession.errors import InvalidArgument, NotFound


def run(
    self: Attached,
    fetches: Iterable[object],
    feeds: Mapping[Any, object] | None = None,
    *,
    targets: Iterable[object] = (),
    trace: bool = False,
    timeout: float | None = None,
) -> Op[RunResult]:
    """Runs what `fetches` and `targets` need, each a graph value or a name such as "y:0".

    `feeds` maps values or names to arrays or handles. A fetch marked by `ts.keep` stays on the server, and its output
    is a `Handle`. With `trace`, the result's `metadata` has each node's time and output sizes.
    """
    client, timeout = self._client, duration(timeout)
    fetches, targets = _listed(fetches, "fetches"), _listed(targets, "targets")
    if feeds is not None and type(feeds) is not dict and not isinstance(feeds, Mapping):
        raise InvalidArgument(f"feeds must be a dict, such as {{x: array}}, not a {type(feeds).__name__}")
    kept: list[int] = []
    wanted: list[Any] = []
    values: list[Value] = []
    for each in (*fetches, *targets):
        if type(each) is Kept:
            kept += [len(wanted)] * (len(wanted) < len(fetches))
            each = each.fetch
        wanted.append(found := _resolve(client, each))
        if type(found) is not str:
            values.append(found)
    fed, by_name = [], len(values) < len(wanted)
    for place, value in feeds.items() if feeds else ():
        fed.append((found := _resolve(client, place), value))
        if by_name and type(found) is not str:  # a name may depend on any feed
            values.append(found)
    lowered = None
    if values:
        lowered = lower([value._node for value in values])
        wanted = [_name(lowered, each) or "" for each in wanted]
    sent_feeds: list[m.Feed] = []
    request = m.Run(sent_feeds, tuple(wanted[: len(fetches)]), (), kept, bool(trace))
    for place, value in fed:
        if (name := _name(lowered, place)) is not None:  # or else nothing that is wanted depends on it
            sent_feeds.append(_feed(name, value, place))
    for name, node in lowered.hidden_feeds if lowered else ():
        sent_feeds.append(_feed(name, getattr(node(), "feed", None), ""))
    if targets:
        request.targets = tuple([name.partition(":")[0] for name in wanted[len(fetches) :]])
    sent, lease, response = client.sent_nodes, client.lease, None
    while response is None:
        epoch = client.endpoint.info.epoch
        if sent.epoch != epoch:
            sent.forget(epoch)
        if lowered is not None:
            request.graph = sent.missing(lowered)
        if dropped := lease.dropped and lease.urgent():  # the run may need their room
            request.release = [each.name for each in dropped]
        try:
            response = yield client.call(request, timeout)
        except (NotFound, InvalidArgument) as error:
            # The server restarted under the call, from a snapshot that lacks nodes which it was thought to have.
            if lowered is None or client.endpoint.info.epoch == epoch or error.reason == "SERVER_RESTARTED":
                raise
    if dropped and response.released:
        lease.forget(list(dropped))
    if lowered is not None:
        sent.mark_sent(lowered, values)
    outputs = response.outputs[:]
    for position, output in enumerate(outputs):
        if type(output) is m.Reference:
            if output.kind == m.RESOURCE_HANDLE:
                output = (yield client.call(m.GetTensor(output.name, describe_only=True))).tensor
            outputs[position] = handle_for(client, output, owned=position in kept)
    return RunResult(outputs=outputs, metadata=response.metadata)


def _listed(things: Iterable[object], what: str) -> list[object] | tuple[object, ...]:
    if isinstance(things, (list, tuple)):
        return things
    if isinstance(things, str | Operand | Kept | Mapping) or not isinstance(things, Iterable):
        raise InvalidArgument(f"{what} must be a list, as in run([y]), not a {type(things).__name__}")
    return list(things)


def _resolve(client: Client, thing: object) -> Any:
    """A `Value`, or a name that only the server knows."""
    if isinstance(thing, str):
        return client.sent_nodes.resolve(
            thing if type(thing) is str and thing.isascii() else str.__str__(text(thing, "a name"))
        )
    if isinstance(thing, Operand):
        return thing._as_value()
    raise InvalidArgument(
        f"a fetch, target or feed is named by a graph value or a string, not a {type(thing).__name__}"
    )


def _name(lowered: Lowered | None, thing: Value | str) -> str | None:
    return thing if isinstance(thing, str) else lowered.name_of(thing) if lowered else None


def _feed(name: str, value: object, place: Value | str) -> m.Feed:
    if type(value) is not np.ndarray and isinstance(value, TensorArrayBase):
        return m.Feed(name, m.Reference(m.TENSOR_ARRAY, value._name))
    try:
        return m.Feed(name, as_tensor(value, None if isinstance(place, str) else place.dtype))
    except InvalidArgument as error:
        raise InvalidArgument(f"the feed for {place!r}: {error.message}", error.reason) from None
