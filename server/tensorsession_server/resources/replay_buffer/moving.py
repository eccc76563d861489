"""How a resize joins the partitions of a replay buffer. No call is served meanwhile."""

from __future__ import annotations

from tensorsession_server.resources.replay_buffer import images
from tensorsession_server.resources.replay_buffer.buffer import ReplayBuffer


class ArrivingBuffer(ReplayBuffer, kind="arriving replay buffer", noun="replay buffer"):
    """Has the items of partitions whose shards are leaving, until it is decided that they do."""


def check_alike(buffer: ReplayBuffer, other: ReplayBuffer) -> None:
    if buffer.contents.schema is not None and other.contents.schema is not None:
        buffer.contents.schema.require_same(buffer.label, other.contents.schema)


def take_pace(buffer: ReplayBuffer, other: ReplayBuffer) -> None:
    """The rate limit is the owner's to keep."""
    _all_change(buffer)
    counts, theirs = buffer.contents.counts, other.contents.counts
    counts.paced_inserts, counts.paced_draws = theirs.paced_inserts, theirs.paced_draws


def join(buffer: ReplayBuffer, other: ReplayBuffer) -> None:
    """Adds the other's items under new keys, with their priorities, draws and episodes. None of them has spilled."""
    check_alike(buffer, other)
    _all_change(buffer)
    contents, counts, theirs = buffer.contents, buffer.contents.counts, other.contents.counts
    for name in ("added", "sampled", "evicted", "retired"):
        setattr(counts, name, getattr(counts, name) + getattr(theirs, name))
    counts.highest_priority = max(counts.highest_priority, theirs.highest_priority)
    counts.largest_item = max(counts.largest_item, theirs.largest_item)
    if pages := list(other.contents.pages):
        shift = counts.next_key - min([int(page.keys.min()) for page in pages])
        document = images.document_of(other.contents, other.stated, None)
        for name in document["arrays"].keys() & {"keys", "after"}:
            document["arrays"][name] = document["arrays"][name] + shift
        contents.schema, counts.next_key = contents.schema or other.contents.schema, theirs.next_key + shift
        images.append(contents, [document], [(page.chunk.twin(), page.label + shift) for page in pages])
        contents.apply_settings()


def _all_change(buffer: ReplayBuffer) -> None:
    if buffer.journal is not None:
        buffer.journal.before_change(urgent=True)
        buffer.journal.on_all_change()
        buffer.contents.changed_keys = None
