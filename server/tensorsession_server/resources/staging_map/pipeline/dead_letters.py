"""Where items go that have failed too often."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import STRING
from tensorsession._protocol.layouts import Hint, Nest, Node, layout_of_nest, paths, rebuilt
from tensorsession.errors import Error, InvalidArgument
from tensorsession_server.resources.containers import Containers
from tensorsession_server.resources.staging_map.blocks import Span
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.names import open_map, require_whole_here
from tensorsession_server.resources.staging_map.pipeline.selection import readable
from tensorsession_server.resources.staging_map.puts import Put

log = logging.getLogger(__name__)

MAX_ERROR_LENGTH = 4096
_ABOUT: dict[str, Hint] = {"key": "int", "error": "str", "attempts": "int", "consumer_group": "str"}


def open_dead_letters(containers: Containers, container: str, name: str, *, durable: bool) -> StagingMap:
    """That of a durable map is durable too, unless someone has stated otherwise."""
    require_whole_here(containers, container, name)
    letters = open_map(containers, container, name, None)
    if durable and letters.durable is None and containers.make_durable is not None:
        letters.state_settings(None, None, None, True)
        containers.make_durable(container, name, letters)
    return letters


def condemn(staging: StagingMap, key: int, error: str, attempts: int, group: str) -> None:
    """Moves the item, whatever the limits of its new map. If there can be no such map, it stays. The caller settles."""
    assert staging.home is not None and staging.dead_letter is not None
    try:
        letters = open_dead_letters(*staging.home, staging.dead_letter, durable=staging.journal is not None)
        part = staging.store.find(key) or staging.incomplete[key]
        item = readable(part).item() if isinstance(part, Span) else part
        letter = _letter(item, [key, error[:MAX_ERROR_LENGTH].encode(), attempts, group.encode()])
    except (Error, OSError) as failure:
        log.warning("item %d of %s cannot move to its dead_letter map, and stays: %s", key, staging.label, failure)
        return
    if letters.store.find(key) is None and key not in letters.incomplete:
        letter.key = key
    letter.hold(letters.account, force=True)
    staging.drop(part)
    staging.total_dead_lettered += 1
    letters.admit(Put([letter], 1, letter.nbytes, [] if letter.key is None else [key]))
    letters.settle()


def _letter(item: Item, about: list[Any]) -> Item:
    """A dict, with the item under "item". Its tensors are copies, which keep no chunk."""
    layout, tensors = item.layout, item.tensors()
    used = {position: path for position, path in paths(layout.nest).items() if position in tensors}
    places = dict(zip(used, range(len(used)), strict=True))
    columns = [tensors[position].copy() for position in used]
    columns += [np.array(value, STRING if isinstance(value, bytes) else np.int64) for value in about]
    hints = (*[layout.hints[position] for position in used], *_ABOUT.values())

    def wrapped(nest: Nest) -> Item:
        whole = Node("dict", (nest, *range(len(used), len(columns))), ("item", *_ABOUT))
        return Item.of(None, layout_of_nest(whole, hints), dict(enumerate(columns)))

    if item.whole:
        try:
            return wrapped(rebuilt(layout.nest, [places.get(position, 0) for position in range(len(layout.names))]))
        except InvalidArgument:  # it nests as deep as an item may
            pass
    return wrapped(Node("dict", tuple(places.values()), tuple(used.values())))
