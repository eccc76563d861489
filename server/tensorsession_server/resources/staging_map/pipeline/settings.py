"""Checks the settings of a pipeline that a call states, before any map is made."""

from __future__ import annotations

from typing import Any

from tensorsession._protocol.messages import MapRef
from tensorsession._protocol.placement import ONE_SHARD
from tensorsession._protocol.text import quote
from tensorsession.errors import FailedPrecondition, InvalidArgument
from tensorsession.v1.staging_map_pb2 import MAP_ROUTE_WHOLE
from tensorsession_server.resources.containers import MAX_NAME_LENGTH, Containers, check_names
from tensorsession_server.resources.staging_map.map import label_of
from tensorsession_server.resources.staging_map.names import find_maps, is_whole_here, not_partitioned

MAX_GROUPS, MAX_ATTEMPTS = 64, 10_000


def rules_in(containers: Containers, ref: MapRef) -> dict[str, Any]:
    """For `state_settings`."""
    groups, name, letters = ref.consumer_groups, ref.shared_name, ref.dead_letter
    if not groups and ref.max_attempts is None and letters is None and ref.expire_after is None:
        return {}
    label = label_of(ref.container, name)
    if ref.route > MAP_ROUTE_WHOLE:
        raise not_partitioned(label, "consumer_groups, max_attempts and expire_after")
    if (
        len(groups) > MAX_GROUPS
        or len(set(groups)) < len(groups)
        or not all(0 < len(each) <= MAX_NAME_LENGTH for each in groups)
    ):
        raise InvalidArgument(
            f"consumer_groups needs at most {MAX_GROUPS} different names, of 1 to {MAX_NAME_LENGTH} characters"
        )
    if ref.expire_after == 0:
        raise InvalidArgument("expire_after must be more than 0; leave it out for items that never expire")
    if ref.max_attempts is not None and not 1 <= ref.max_attempts <= MAX_ATTEMPTS:
        raise InvalidArgument(f"max_attempts must be from 1 to {MAX_ATTEMPTS}, not {ref.max_attempts}")
    is_stated = any(found.dead_letter for found in find_maps(containers, ref.container, name))
    if (ref.max_attempts is None) != (letters is None) and not is_stated:
        raise InvalidArgument(
            "max_attempts and dead_letter are stated together: an item that has failed max_attempts times moves to "
            "the map whose shared_name is dead_letter"
        )
    if letters is not None:
        check_names(ref.container, letters)
        if not name or letters in ("", name):
            raise InvalidArgument("dead_letter must be the shared_name of another map, and its own map needs one too")
        if is_whole_here(containers, ref.container, name) and not is_whole_here(containers, ref.container, letters):
            raise FailedPrecondition(
                f"dead_letter={quote(letters)} is not on the shard of {label}; {ONE_SHARD}", "NOT_ON_ONE_SHARD"
            )
    stated = tuple(sorted(groups)) or None, ref.max_attempts, letters, ref.expire_after
    return dict(zip(("consumer_groups", "max_attempts", "dead_letter", "expire_after"), stated, strict=True))
