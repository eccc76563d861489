"""Items of every kind, and a strict comparison of them."""

import collections
import dataclasses

import numpy as np

Step = collections.namedtuple("Step", ["obs", "reward"])


@dataclasses.dataclass(frozen=True)
class Sample:
    obs: object
    info: object = None


def described(value):
    """Equal for two values only if their types, their order and their bits are the same."""
    if isinstance(value, np.ndarray | np.generic):
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        return type(value).__name__, value.dtype.name, value.shape, content
    if dataclasses.is_dataclass(value):
        return type(value).__name__, described(vars(value))
    if isinstance(value, dict):
        return type(value).__name__, [(repr(key), described(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, getattr(value, "_fields", ()), [*map(described, value)]
    return type(value).__name__, repr(value)
