"""What `tf.summary.create_file_writer` makes."""

from __future__ import annotations

from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources import fields
from tensorsession_server.resources.registry import Document, Resource, Source, Usage


class SummaryWriter(Resource, kind="summary writer"):
    """Only the name of an event file. Each event is appended at once, so there is no buffer and no open file."""

    def __init__(self, account: Account, path: bytes) -> None:
        account.charge(len(path))
        self.path = path
        self._account = account

    def usage(self) -> Usage:
        return Usage(0, 0)

    def capture(self) -> Document:
        return {"path": self.path.hex()}  # which need not be UTF-8

    @classmethod
    def restore(cls, document: Document, source: Source) -> SummaryWriter:
        return cls(source.account, bytes.fromhex(fields.text(document["path"])))

    def destroy(self) -> None:
        self._account.refund(len(self.path))
