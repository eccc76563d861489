"""Finds the map or replay buffer that a user has named, without making one."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from typing import Any, NamedTuple

import click

from tensorsession._protocol import messages as m
from tensorsession._protocol.arguments import text
from tensorsession._protocol.placement import DEFAULT_CONTAINER
from tensorsession._protocol.text import quote
from tensorsession_server.monitoring.names import place_name, place_path, shell_word, spellings

_MOST_LISTED = 1000


class Found(NamedTuple):
    name: str
    container: str
    is_map: bool = True


class Lookup:
    """`call` is what `Remote.without_session` gives."""

    def __init__(self, call: Callable[[Any], Any], name: str, container: str) -> None:
        self._call, self._name, self._container = call, text(name, "the name"), text(container, "--container")
        self._missing_shards: list[int] = []

    def find(self) -> list[Found]:
        """What has that name, maps first. Without --container, it may be written as `ls` prints it."""
        typed = f"{self._container}/{self._name}" if self._container else self._name
        listed = self._listed(typed)
        literal = self._name, self._container or DEFAULT_CONTAINER
        found = [each for each in listed if each[:2] == literal]
        if not (found or self._container):
            found = [each for each in listed if typed in spellings(each.container, each.name)]
        if len(places := dict.fromkeys(each[:2] for each in found)) > 1:
            ways = " or ".join(f"{shell_word(name)} --container {shell_word(container)}" for name, container in places)
            raise click.UsageError(f"{quote(typed)} could mean several; write {ways}")
        return found

    def near_names(self) -> list[str]:
        typed, scores = place_path(self._container, self._name).casefold(), {}
        for name, container, _ in self._listed(self._name) + self._listed(""):
            forms = name.casefold(), place_path(container, name).casefold()
            scores[place_name(container, name)] = max(
                difflib.SequenceMatcher(None, typed, each).ratio() for each in forms
            )
        return [name for name in sorted(scores, key=lambda name: -scores[name])[:3] if scores[name] >= 0.6]

    def absence(self, what: str = "map") -> str:
        near = self.near_names()
        advice = f"did you mean {' or '.join(near)}?" if near else "`tensorsession ls` shows those that there are"
        if self._missing_shards:
            advice = f"it may be on shard {self._missing_shards[0]}, which did not answer"
        return f"no such {what}: {quote(place_path(self._container, self._name))}; {advice}"

    def _listed(self, with_text: str) -> list[Found]:
        listing: m.Listing = self._call(m.ListResources(_MOST_LISTED, filter=with_text))
        self._missing_shards = listing.missing_shards
        maps = [Found(each.stats.shared_name, each.stats.container) for each in listing.maps if not each.session]
        return maps + [Found(each.buffer.name, each.buffer.container, False) for each in listing.replay_buffers]
