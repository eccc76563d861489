"""The name under which a map, or another durable resource, is stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorsession_server.resources import fields
from tensorsession_server.resources.containers import check_names
from tensorsession_server.resources.fields import text
from tensorsession_server.resources.journaled import Journaled
from tensorsession_server.resources.registry import KINDS
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.sessions.host import Host


class MapName(NamedTuple):
    tenant: str
    kind: str
    container: str
    name: str

    @classmethod
    def read(cls, value: Any) -> MapName:
        name = cls(*fields.row(text, text, text, text)(value))
        fields.require(issubclass(KINDS[name.kind], StagingMap | Journaled), "a resource of an unknown kind")
        return name

    def create(self, host: Host) -> Any:
        containers = host.tenant(self.tenant).containers
        cls: Any = KINDS[self.kind]
        fields.require(containers.find(cls, self.container, self.name) is None, "a map that another has too")
        check_names(self.container, self.name)
        return containers.find_or_create(
            cls, self.container, self.name, lambda: cls.named(containers, self.container, self.name)
        )
