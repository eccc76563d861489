"""A replay buffer's rate limit: draws keep to `samples_per_insert` times the inserts after the first `min_size`."""

from __future__ import annotations

from tensorsession.errors import InvalidArgument
from tensorsession_server.resources.replay_buffer.contents import Counts
from tensorsession_server.resources.replay_buffer.settings import Settings, deadlock


def lead(settings: Settings, counts: Counts) -> float:
    """The draws that are due. It is negative while samplers are ahead."""
    return (counts.paced_inserts - settings.min_size) * settings.samples_per_insert - counts.paced_draws


def may_insert(settings: Settings, counts: Counts, rows: int) -> bool:
    ratio = settings.samples_per_insert
    return not ratio or lead(settings, counts) + rows * ratio <= settings.tolerance


def may_draw(settings: Settings, counts: Counts, draws: int) -> bool:
    return not settings.samples_per_insert or lead(settings, counts) - draws >= -settings.tolerance


def batch_hint(settings: Settings) -> int:
    ratio = settings.samples_per_insert
    return max(1, int(min(2**32, settings.tolerance / ratio / 2))) if ratio else 0


def check_insert(settings: Settings, counts: Counts, rows: int) -> None:
    if rows * settings.samples_per_insert > 2 * settings.tolerance and not may_insert(settings, counts, rows):
        raise _too_large(settings, f"a batch of {rows} items")


def check_draws(settings: Settings, counts: Counts, draws: int) -> None:
    if draws > 2 * settings.tolerance and not may_draw(settings, counts, draws):
        raise _too_large(settings, f"a sample of {draws}")


def mutual_wait(settings: Settings, rows: int, draws: int) -> InvalidArgument:
    return _too_large(settings, f"a batch of {rows} items beside a sample of {draws}")


def _too_large(settings: Settings, what: str) -> InvalidArgument:
    limits = f"tolerance={settings.tolerance:g} at samples_per_insert={settings.samples_per_insert:g}"
    return deadlock(f"{what} does not fit within {limits}", "use smaller batches, or a buffer with more tolerance")
