"""The name under which a map is stored."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorsession_server.resources import fields
from tensorsession_server.resources.fields import text
from tensorsession_server.resources.registry import KINDS
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.names import create_map
from tensorsession_server.sessions.host import Host


class MapName(NamedTuple):
    tenant: str
    kind: str
    container: str
    name: str

    @classmethod
    def read(cls, value: Any) -> MapName:
        name = cls(*fields.row(text, text, text, text)(value))
        fields.require(issubclass(KINDS[name.kind], StagingMap), "a map of an unknown kind")
        return name

    def create(self, host: Host) -> StagingMap:
        containers = host.tenant(self.tenant).containers
        cls: Any = KINDS[self.kind]
        fields.require(containers.find(cls, self.container, self.name) is None, "a map that another has too")
        staging: StagingMap = create_map(containers, cls, self.container, self.name)
        return staging
