"""`Session.run`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensorsession._arguments import duration, text
from tensorsession._codec import Payloads
from tensorsession._graph.lowering import Lowered, lower
from tensorsession._graph.value import Kept, Operand, Value
from tensorsession._operations.client import Attached, Client
from tensorsession._operations.drivers import Op
from tensorsession._operations.session import handle
from tensorsession._operations.tensor_array import TensorArrayBase
from tensorsession._operations.tensors import read_handle, read_tensor, write_tensor
from tensorsession._results import RunResult
from tensorsession._transport.calls import Call
from tensorsession.errors import InvalidArgument, NotFound
from tensorsession.v1 import session_pb2 as pb
from tensorsession.v1.tensor_pb2 import DT_RESOURCE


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
    kept = [position for position, fetch in enumerate(fetches) if isinstance(fetch, Kept)]
    if feeds is not None and not isinstance(feeds, Mapping):
        raise InvalidArgument(f"feeds must be a dict, such as {{x: array}}, not a {type(feeds).__name__}")
    values, lowered, names, fed = name_values(client, (*fetches, *targets), feeds or {})

    request = pb.RunRequest(session_id=client.session_id, fetches=names[: len(fetches)])
    if targets:
        request.targets.extend([name.partition(":")[0] for name in names[len(fetches) :]])
    if kept or trace:
        request.keep.extend(kept)
        request.trace = bool(trace)
    payloads = client.new_payloads()
    for name, place, value in fed:
        _feed(request, payloads, name, value, place)
    for name, node in lowered.hidden_feeds if lowered else ():
        _feed(request, payloads, name, getattr(node(), "feed", None), "")

    def orphaned(response: pb.RunResponse) -> None:
        for position in kept:
            client.keeper.release_later(response.outputs[position].handle)

    sent, answer = client.sent_nodes, None
    while answer is None:
        epoch = client.connection.epoch
        if sent.epoch != epoch:
            sent.forget(epoch)
        if lowered is not None:
            sent.add_missing(lowered, request)
        try:
            if client.keeper.urgent:
                answer = yield from client.keeper.free_with(
                    request, lambda: Call(request, payloads, timeout, orphaned=orphaned)
                )
            else:
                answer = yield Call(request, payloads, timeout, orphaned=orphaned)
        except (NotFound, InvalidArgument) as error:
            # The server restarted under the call, from a snapshot that lacks nodes which it was thought to have.
            if lowered is None or client.connection.epoch == epoch or error.reason == "SERVER_RESTARTED":
                raise
            request.ClearField("graph")
    if lowered is not None:
        sent.mark_sent(lowered, values)

    outputs: list[Any] = []
    for proto in answer.message.outputs[:]:
        if kept and proto.handle:
            outputs.append(read_handle(client, proto, owned=True))
        elif proto.dtype == DT_RESOURCE:
            outputs.append((yield from handle(self, proto.resource_handle_val[0].name)))
        else:
            outputs.append(read_tensor(proto, answer))
    return RunResult(outputs=outputs, metadata=answer.message.metadata)


def name_values(
    client: Client, wanted: Iterable[object], feeds: Mapping[Any, object]
) -> tuple[list[Value], Lowered | None, list[str], list[tuple[str | None, Value | str, object]]]:
    """The values that a run needs and their nodes, the name of each thing wanted, and each feed's name and place."""
    things = [_resolve(client, each.fetch if isinstance(each, Kept) else each) for each in wanted]
    fed = [(_resolve(client, place), value) for place, value in feeds.items()]
    values = [each for each in things if isinstance(each, Value)]
    if len(values) < len(things):  # a name may depend on any feed
        values += [place for place, _ in fed if isinstance(place, Value)]
    lowered = lower([value._node for value in values]) if values else None
    names = [_name(lowered, each) or "" for each in things]
    return values, lowered, names, [(_name(lowered, place), place, value) for place, value in fed]


def _listed(things: Iterable[object], what: str) -> list[object] | tuple[object, ...]:
    if isinstance(things, list | tuple):
        return things
    if isinstance(things, str | Operand | Kept | Mapping) or not isinstance(things, Iterable):
        raise InvalidArgument(f"{what} must be a list, as in run([y]), not a {type(things).__name__}")
    return list(things)


def _resolve(client: Client, thing: object) -> Value | str:
    if isinstance(thing, str):
        return client.sent_nodes.resolve(text(thing, "a name"))
    if isinstance(thing, Operand):
        return thing._as_value()
    raise InvalidArgument(
        f"a fetch, target or feed is named by a graph value or a string, not a {type(thing).__name__}"
    )


def _name(lowered: Lowered | None, thing: Value | str) -> str | None:
    return thing if isinstance(thing, str) else lowered.name_of(thing) if lowered else None


def _feed(
    request: pb.RunRequest, payloads: Payloads | None, name: str | None, value: object, place: Value | str
) -> None:
    if name is None:  # nothing that is wanted depends on it
        return
    proto = request.feeds.add(name=name).tensor
    if isinstance(value, TensorArrayBase):
        proto.tensor_array = value._name
        return
    try:
        write_tensor(value, proto, payloads, place.dtype if isinstance(place, Value) else None)
    except InvalidArgument as error:
        raise InvalidArgument(f"the feed for {place!r}: {error.message}", error.reason) from None
