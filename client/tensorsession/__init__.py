"""The client of tensorsession, a server that holds tensors, TensorArrays and staging maps, and runs graphs on them."""

from tensorsession import aio, errors, ops
from tensorsession._graph.value import Value, keep, placeholder
from tensorsession._handle import Handle
from tensorsession._maps import StagingMap
from tensorsession._models import Model, ModelOutputs
from tensorsession._protocol.credentials import Tls
from tensorsession._protocol.nests import register_item_type
from tensorsession._replay import ReplayBuffer
from tensorsession._replay_writer import ReplayWriter
from tensorsession._results import (
    Batch,
    ConsumerGroupStats,
    MapClearResult,
    MapStats,
    ModelStats,
    NodeStats,
    ReplayStats,
    RunMetadata,
    RunResult,
    Sample,
    Stats,
    TensorSpec,
    VersionedItem,
)
from tensorsession._session import Session, connect
from tensorsession._taken import TakenBatch, TakenItems
from tensorsession._tensor import Tensor
from tensorsession._tensor_arrays import TensorArray

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "ConsumerGroupStats",
    "Handle",
    "MapClearResult",
    "MapStats",
    "Model",
    "ModelOutputs",
    "ModelStats",
    "NodeStats",
    "ReplayBuffer",
    "ReplayStats",
    "ReplayWriter",
    "RunMetadata",
    "RunResult",
    "Sample",
    "Session",
    "StagingMap",
    "Stats",
    "TakenBatch",
    "TakenItems",
    "Tensor",
    "TensorArray",
    "TensorSpec",
    "Tls",
    "Value",
    "VersionedItem",
    "aio",
    "connect",
    "errors",
    "keep",
    "ops",
    "placeholder",
    "register_item_type",
]
