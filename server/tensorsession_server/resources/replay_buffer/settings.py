"""A replay buffer's settings: which may be stated, and what holds while one is unset."""

from __future__ import annotations

import math
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from tensorsession._protocol.messages import ReplayRef
from tensorsession._protocol.text import quote
from tensorsession.errors import FailedPrecondition, InvalidArgument

RANDOM_SAMPLERS = "uniform", "prioritized", "shuffle"
_CHOICES = {
    "sampler": (*RANDOM_SAMPLERS, "fifo", "lifo", "max_priority", "min_priority"),
    "evict": ("oldest", "random", "min_priority"),
    "compression": ("none", "lz4"),
}
MOST_TIMES_SAMPLED = 2**32 - 1


class Settings(Struct, frozen=True):
    capacity: int = 0
    memory_limit: int = 0
    sampler: str = "uniform"
    evict: str = "oldest"
    priority_exponent: float = 0.6
    max_times_sampled: int = 0
    min_size: int = 1
    samples_per_insert: float = 0
    tolerance: float = 0
    seed: int | None = None
    compression: str = "none"
    durable: bool = False
    spill: bool = False
    partitioned: bool = False


def stated_in(ref: ReplayRef) -> dict[str, Any]:
    return {name: value for name in Settings.__struct_fields__ if (value := getattr(ref, name)) is not None}


def merged(label: str, known: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    for name, value in stated.items():
        if known.get(name, value) != value:
            raise FailedPrecondition(
                f"{label} has {name}={known[name]!r}, but this call states {name}={value!r}; state the same or "
                "nothing, or delete the buffer first",
                "REPLAY_SETTINGS_DIFFER",
            )
    return known | stated


def in_force(stated: dict[str, Any]) -> Settings:
    """Refuses settings that are out of range, or that could never work together."""
    settings = Settings(**stated)
    for name, value in asdict(settings).items():
        if name in _CHOICES and value not in _CHOICES[name]:
            raise InvalidArgument(f"{name} must be one of {', '.join(map(repr, _CHOICES[name]))}; not {quote(value)}")
        if isinstance(value, float) and not 0 <= value < math.inf:
            raise InvalidArgument(f"{name} must be finite and not negative, not {value}")
    ratio = settings.samples_per_insert
    if "samples_per_insert" in stated and not ratio:
        raise InvalidArgument("samples_per_insert must be more than 0; leave it out for no rate limit")
    if settings.max_times_sampled >= MOST_TIMES_SAMPLED:
        raise InvalidArgument(f"max_times_sampled must be under {MOST_TIMES_SAMPLED}; leave it out for no limit")
    if settings.partitioned and settings.sampler not in RANDOM_SAMPLERS:
        raise InvalidArgument(
            f"sampler={settings.sampler!r} needs one order over all items, which shards do not have; leave "
            "`partitioned` out, or choose a sampler that draws at random"
        )
    if "tolerance" not in stated:
        settings = replace(settings, tolerance=1024 * max(1.0, ratio))
    if settings.min_size > settings.capacity > 0 and not settings.partitioned:
        raise deadlock(f"min_size={settings.min_size} is over capacity={settings.capacity}", "lower min_size")
    if ratio and settings.tolerance < max(1, ratio):
        cause = (
            f"tolerance={settings.tolerance:g} has no room for one insert and one draw at samples_per_insert={ratio:g}"
        )
        raise deadlock(cause, f"raise tolerance to at least {max(1, ratio):g}")
    if ratio > settings.max_times_sampled > 0:
        cause = (
            f"samples_per_insert={ratio:g} needs more draws than max_times_sampled={settings.max_times_sampled} allows"
        )
        raise deadlock(cause, "lower samples_per_insert")
    return settings


def deadlock(cause: str, way_out: str) -> InvalidArgument:
    return InvalidArgument(f"{cause}, so calls would wait for ever; {way_out}", "REPLAY_DEADLOCK")
