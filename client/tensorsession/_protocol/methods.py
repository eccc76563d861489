"""The method table. Dispatch, retries, routing, snapshots and metrics read it, and know no call by its name."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from tensorsession._protocol import messages as m

SERVICE = "tensorsession.v1.SessionService"
ERROR_DOMAIN = "tensorsession"
# The reason of an UNAVAILABLE call that had no effect, so that the next server can have it as a new call.
DRAINING = "SERVER_DRAINING"
# The largest message that protobuf can hold, less room for its envelope.
MAX_MESSAGE_BYTES = 2**31 - 2**20


class Route(enum.Enum):
    """Which shards of a cluster a call is for."""

    HERE = enum.auto()
    SESSION = enum.auto()
    # The session's shard, and those that have lent it the items.
    TAKE = enum.auto()
    # The session's shard, which adds the others' answers to its own.
    CLUSTER = enum.auto()
    # The map's owner. If the map is partitioned: ...
    PUT = enum.auto()  # ... the key's shard, or any
    PUT_MANY = enum.auto()  # ... each key's shard
    CONSUME = enum.auto()  # ... the key's shard, or those that have items
    PEEK = enum.auto()  # ... the key's shard
    KEYS = enum.auto()  # ... the shards of the keys that it names, or else all
    PARTITIONS = enum.auto()  # ... all of them
    EMPTY = enum.auto()  # ... all of them, whatever settings the call states
    GRAPH_OP = enum.auto()  # ... as for the call that the op is like
    # The buffer's owner, or else its partitions.
    REPLAY = enum.auto()


class Undo(NamedTuple):
    request: m.Message
    session_id: str | None = None  # if not that of the call


@dataclass(frozen=True, slots=True, eq=False)
class Method:
    name: str
    request: Any
    response: Any
    route: Route = Route.SESSION
    _: KW_ONLY
    # It takes a call id, and its reply is kept for a retry. Any other call is safe to repeat.
    changes_state: bool = False
    # It takes a timeout.
    waits: bool = False
    # It adds items to a map or a buffer. Any other call that waits on one is a consumer.
    produces: bool = False
    # It only ends what was begun, so a server that is stopping still serves it, and a shard never cuts it short.
    ends_work: bool = False
    # A client makes it by itself or ignores its errors, so it cannot bring the user news of a restart.
    unattended: bool = False
    # With a state directory, it waits for the disk even if it touches no durable map, and a full disk is no error.
    syncs: bool = False
    # From a request and its response: what leaves no trace of a call whose caller gave up on it.
    undo: Callable[[Any, Any], Undo | None] | None = None
    # Its undo needs no response, and is due even if the server says that the call was cancelled.
    lends: bool = False


def _close(request: m.CreateSession, response: m.NewSession) -> Undo:
    return Undo(m.CloseSession(), response.session_id)


def _release(names: Callable[[Any], list[str]]) -> Callable[[Any, Any], Undo | None]:
    return lambda _, response: Undo(m.RenewSession(names(response))) if names(response) else None


def _kept(response: m.Outputs) -> list[str]:
    return [output.name for output in response.outputs if isinstance(output, m.Reference)]


def put_back(request: m.OnMap, response: m.Popped | m.Items) -> Undo:
    items, stack = ([response.item], None) if isinstance(response, m.Popped) else (response.items, response.stack)
    return Undo(m.MapPutMany(request.map, items, stack, put_back=True))


def _give_back(request: m.MapTake | m.MapOp, response: object) -> Undo | None:
    return Undo(m.MapGiveBack(request.take_id, unused=True)) if request.take_id else None


# fmt: off
HELLO = Method("Hello", m.Hello, m.ServerInfo, Route.HERE)
# The framed socket names a method by its place here.
METHODS = (
    HELLO,
    Method("GetServerInfo", m.GetServerInfo, m.ServerInfo, Route.HERE),
    Method("CreateSession", m.CreateSession, m.NewSession, Route.HERE, changes_state=True, syncs=True, undo=_close),
    Method("RenewSession", m.RenewSession, m.Lease, ends_work=True, unattended=True),
    Method("CloseSession", m.CloseSession, m.Done, changes_state=True, ends_work=True, unattended=True, syncs=True),
    Method("ExtendSession", m.ExtendSession, m.Done, changes_state=True),
    Method("Run", m.Run, m.Outputs, changes_state=True, waits=True, undo=_release(_kept)),
    Method("PutTensor", m.PutTensor, m.NewHandle, changes_state=True, undo=_release(lambda made: [made.handle])),
    Method("GetTensor", m.GetTensor, m.StoredTensor),
    Method("DeleteSessionTensor", m.DeleteSessionTensor, m.Done, changes_state=True, ends_work=True),
    Method("GetStats", m.GetStats, m.Stats, Route.CLUSTER, syncs=True),
    Method("ListResources", m.ListResources, m.Listing, Route.CLUSTER),
    Method("Snapshot", m.Snapshot, m.Done, Route.CLUSTER),
    Method("LoadModel", m.LoadModel, m.LoadedModel, changes_state=True, waits=True,
           undo=_release(lambda made: [made.model])),
    Method("UnloadModel", m.UnloadModel, m.Done, changes_state=True, ends_work=True),

    Method("TensorArrayCreate", m.TensorArrayCreate, m.NewTensorArray, changes_state=True,
           undo=_release(lambda made: [made.tensor_array])),
    Method("TensorArrayWrite", m.TensorArrayWrite, m.Done, changes_state=True),
    Method("TensorArrayRead", m.TensorArrayRead, m.Elements, changes_state=True),
    Method("TensorArraySize", m.TensorArraySize, m.Size),
    Method("TensorArrayStack", m.TensorArrayStack, m.Elements, changes_state=True),
    Method("TensorArrayGather", m.TensorArrayGather, m.Elements, changes_state=True),
    Method("TensorArrayScatter", m.TensorArrayScatter, m.Done, changes_state=True),
    Method("TensorArrayConcat", m.TensorArrayConcat, m.JoinedElements, changes_state=True),
    Method("TensorArraySplit", m.TensorArraySplit, m.Done, changes_state=True),
    Method("TensorArrayGradient", m.TensorArrayGradient, m.NewTensorArray),
    Method("TensorArrayClose", m.TensorArrayClose, m.Done, changes_state=True, ends_work=True),

    Method("MapPut", m.MapPut, m.Key, Route.PUT, changes_state=True, waits=True, produces=True),
    Method("MapPutMany", m.MapPutMany, m.PutKeys, Route.PUT_MANY, changes_state=True, waits=True, produces=True),
    Method("MapPeek", m.MapPeek, m.Peeked, Route.PEEK, waits=True),
    Method("MapPeekMany", m.MapPeekMany, m.Items, Route.KEYS, waits=True),
    Method("MapKeys", m.MapKeys, m.Keys, Route.KEYS),
    Method("MapPop", m.MapPop, m.Popped, Route.CONSUME, changes_state=True, waits=True, undo=put_back),
    Method("MapPopMany", m.MapPopMany, m.Items, Route.CONSUME, changes_state=True, waits=True, undo=put_back),
    Method("MapTake", m.MapTake, m.Taken, Route.CONSUME, changes_state=True, waits=True, undo=_give_back, lends=True),
    Method("MapCommit", m.MapCommit, m.Done, Route.TAKE, changes_state=True, waits=True, ends_work=True),
    Method("MapGiveBack", m.MapGiveBack, m.Done, Route.TAKE, ends_work=True, unattended=True),
    Method("MapRenewTake", m.MapRenewTake, m.Done, Route.TAKE, ends_work=True),
    Method("MapDropBelow", m.MapDropBelow, m.Dropped, Route.PARTITIONS, changes_state=True),
    Method("MapStats", m.GetMapStats, m.DescribedMap, Route.PARTITIONS),
    Method("MapClear", m.MapClear, m.Cleared, Route.EMPTY, changes_state=True),
    Method("MapClose", m.MapClose, m.Done, Route.PARTITIONS, changes_state=True),
    Method("MapDelete", m.MapDelete, m.Deleted, Route.EMPTY, changes_state=True),
    Method("MapWatch", m.MapWatch, m.PartitionState, Route.HERE, waits=True),
    Method("MapOp", m.MapOp, m.MapOpResult, Route.GRAPH_OP, changes_state=True, undo=_give_back, lends=True),

    Method("ReplayAdd", m.ReplayAdd, m.Added, Route.REPLAY, changes_state=True, waits=True, produces=True),
    Method("ReplaySample", m.ReplaySample, m.Sampled, Route.REPLAY, changes_state=True, waits=True),
    Method("ReplaySetPriorities", m.ReplaySetPriorities, m.Done, Route.REPLAY, changes_state=True),
    Method("ReplayStats", m.GetReplayStats, m.DescribedReplay, Route.REPLAY),
    Method("ReplayClear", m.ReplayClear, m.Cleared, Route.EMPTY, changes_state=True),
    Method("ReplayClose", m.ReplayClose, m.Done, Route.REPLAY, changes_state=True),
    Method("ReplayDelete", m.ReplayDelete, m.Deleted, Route.EMPTY, changes_state=True),
    Method("ReplayWeigh", m.ReplayWeigh, m.Weight, Route.REPLAY, waits=True),
    Method("ReplayPace", m.ReplayPace, m.Done, Route.REPLAY, changes_state=True, waits=True),

    Method("UpdateModel", m.UpdateModel, m.UpdatedModel, changes_state=True, waits=True),
    Method("ModelStats", m.GetModelStats, m.DescribedModel),
    Method("ModelStep", m.ModelStep, m.ModelCopy, Route.HERE, changes_state=True),

    Method("MoveResources", m.MoveResources, m.Done, Route.HERE, changes_state=True),
)
# fmt: on
METHOD_OF: dict[type, Method] = {method.request: method for method in METHODS}
