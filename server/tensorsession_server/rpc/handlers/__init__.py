"""The handler of each call. Importing this registers them."""

from tensorsession_server.rpc.handlers import (
    listing,
    maps,
    master,
    models,
    sessions,
    shard_calls,
    tensor_arrays,
    tensors,
)

__all__ = ["listing", "maps", "master", "models", "sessions", "shard_calls", "tensor_arrays", "tensors"]
