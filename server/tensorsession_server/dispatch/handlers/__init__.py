"""The handlers, by resource. Importing this registers them."""

from tensorsession_server.dispatch.handlers import (
    maps,
    models,
    replay,
    runs,
    sessions,
    shard_calls,
    takes,
    tensor_arrays,
    tensors,
)

__all__ = ["maps", "models", "replay", "runs", "sessions", "shard_calls", "takes", "tensor_arrays", "tensors"]
