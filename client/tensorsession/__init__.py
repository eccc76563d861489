"""The client of tensorsession, a server that holds tensors, TensorArrays and staging maps, and runs graphs on them."""

from tensorsession import aio, errors, ops
from tensorsession._credentials import Tls
from tensorsession._graph.value import Value, keep, placeholder
from tensorsession._handle import Handle
from tensorsession._results import MapClearResult, MapStats, NodeStats, RunMetadata, RunResult, Stats, VersionedItem
from tensorsession._sync import Session, StagingMap, TensorArray, connect
from tensorsession._tensor import Tensor

__version__ = "0.1.0"

__all__ = [
    "Handle",
    "MapClearResult",
    "MapStats",
    "NodeStats",
    "RunMetadata",
    "RunResult",
    "Session",
    "StagingMap",
    "Stats",
    "Tensor",
    "TensorArray",
    "Tls",
    "Value",
    "VersionedItem",
    "aio",
    "connect",
    "errors",
    "keep",
    "ops",
    "placeholder",
]
