"""Puts the state of a snapshot into a host that serves nobody yet."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.messages import ClientInfo
from tensorsession.v1.graph_pb2 import GraphDef
from tensorsession_server.kernels.random import philox  # noqa: F401  (a kind that is not among the resources)
from tensorsession_server.memory.chunks import Chunk, decode_chunk
from tensorsession_server.models.signature import DEFAULT_SIGNATURE
from tensorsession_server.models.version import Source as ModelSource
from tensorsession_server.resources import fields
from tensorsession_server.resources.fields import dtype, flag, integer, length, many, maybe, partial_shape, row, text
from tensorsession_server.resources.registry import KINDS, Document, Source
from tensorsession_server.resources.tensor_array import MAX_SIZE, Slot, TensorArray
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.session import Session
from tensorsession_server.storage import maps
from tensorsession_server.storage.documents import TensorTable, parse
from tensorsession_server.storage.snapshot_file import SnapshotFile
from tensorsession_server.storage.sqlite_file import SQLITE_MAGIC, SqliteFile

_index = fields.between(0, MAX_SIZE + 1)


class SnapshotHeader(NamedTuple):
    # Counts the snapshots of a directory.
    serial: int = 0
    # The epoch that ended with this snapshot, and so lost nothing. 0 if it went on.
    ended_epoch: int = 0


def restore_session(host: Host, document: Document) -> Session:
    """An empty session. It promises no renewals yet, so that loading the rest cannot evict it."""
    tenant, session_id = host.tenant(text(document["tenant"])), text(document["session"])
    lease = fields.seconds(document["lease"])
    fields.require(lease and session_id not in tenant.sessions, "a session that cannot be")
    session = Session(session_id, tenant.containers, tenant.files, host.limits, lease, None)
    session.created = fields.seconds(document["created"])
    if "client" in document:
        session.client = ClientInfo(*fields.row(text, text, fields.between(0, 2**32), text)(document["client"]))
    tenant.add_session(session)
    return session


class SnapshotLoader:
    """Leaves out the sessions that are not among `alive`, if that is known, and the maps that are `outdated`."""

    def __init__(
        self,
        host: Host,
        alive: Collection[str] | None,
        outdated: Callable[[maps.MapName, int], bool],
        shared: dict[int, Array],
    ) -> None:
        self.header = SnapshotHeader()
        # Each session, with its tenant and its renew interval.
        self.sessions: dict[str, tuple[Session, str, float | None]] = {}
        self._host = host
        self._alive = alive
        self._outdated = outdated
        self._shared_buffers = shared
        self._tensor = TensorTable(shared)
        self._room = host.account.limit
        self._arrays: list[TensorArray] = []

    def load(self, file: SnapshotFile) -> None:
        with file.path.open("rb") as start:
            is_old = start.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC
        self._file = file
        documents = self._documents(self._old_records(file) if is_old else self._records(file))
        header = next(documents)
        self.header = SnapshotHeader(length(header["serial"]), length(header["ended_epoch"]))
        for document in documents:
            if "session" not in document:
                self._shared(document)
            elif self._alive is None or document["session"] in self._alive:
                self._of_session(document)
        self._tensor, self._shared_buffers = TensorTable({}), {}

    def _old_records(self, file: SnapshotFile) -> Iterator[Document]:
        with contextlib.closing(SqliteFile(file.path)) as old:
            for record in old:
                definitions, document = parse(record.text)
                self._take_room(sum(record.blob_sizes))
                self._tensor.read(definitions, record.read_blobs())
                yield document

    def _records(self, file: SnapshotFile) -> Iterator[Document]:
        def buffer(token: int) -> Array:
            if token not in self._shared_buffers:
                self._take_room(file.places[token].size)
                return file.places[token].read().blobs[0]
            return self._shared_buffers[token]

        for place in file.load():
            self._take_room(place.size // 2)  # some of it is text
            about, small = place.read()
            definitions, document = parse(about["text"])
            inline = list(reversed(small))
            self._tensor.read(
                definitions, [buffer(token) if token else inline.pop() for token in about["tokens"]], about["tokens"]
            )
            yield document

    def _take_room(self, size: int) -> None:
        """The buffers are all read before most of them are on the ledger."""
        self._room -= size
        if self._room < 0 and not (account := self._host.account).lenient:
            raise account.refusal(account.available() - self._room)

    def _chunk(self, token: Any) -> Chunk:
        place = self._file.places[token]
        self._host.account.require(place.size)
        chunk = decode_chunk(*place.read())
        chunk.token = token
        return chunk

    def _documents(self, records: Iterator[Document]) -> Iterator[Document]:
        """Each with all of its entries."""
        whole = None
        for document in records:
            fields.require(type(document["entries"]) is list, "no entries")
            if whole is not None and document["kind"] == "more":
                whole["entries"] += document["entries"]
                continue
            if whole is not None:
                yield whole
            whole = document
        fields.require(whole, "no header before it")
        yield whole or {}

    def _shared(self, document: Document) -> None:
        name = maps.MapName(*(text(document[key]) for key in ("tenant", "kind", "container", "name")))
        containers, cls = self._host.tenant(name.tenant).containers, KINDS[name.kind]
        if not self._outdated(name, self.header.serial):
            fields.require(containers.find(cls, name.container, name.name) is None, "a name that another has too")
            source = Source(containers, containers.account, name.container, name.name, self._tensor, self._chunk)
            containers.find_or_create(cls, name.container, name.name, lambda: cls.restore(document, source))

    def _of_session(self, document: Document) -> None:
        kind = document["kind"]
        if kind == "session":
            session, self._arrays = restore_session(self._host, document), []
            session.restored = flag(document["restored"])
            self.sessions[session.id] = session, document["tenant"], maybe(fields.seconds)(document["renew_interval"])
            return
        session = self.sessions[document["session"]][0]
        source = Source(
            session.state.containers, session.account, "", text(document.get("name", "")), self._tensor, self._chunk
        )
        if kind == "graph":
            session.runner.restore(self._graph(document))
        elif kind == "handles":
            for handle, tensor, created in many(row(text, self._tensor, fields.seconds))(document["entries"]):
                session.handles.add_all({handle: tensor}, created)
        elif kind == "model":
            self._model(session, document)
        elif kind == "tensor array":
            self._tensor_array(session, document)
        elif kind == "private map":
            session.open_private_map().fill(document, source)
        else:
            session.state.private[source.name] = KINDS[kind].restore(document, source)

    def _graph(self, document: Document) -> GraphDef:
        graph = GraphDef()
        graph.versions.producer = integer(document["producer"])
        try:
            for node in many(self._tensor)(document["entries"]):
                graph.node.add().MergeFromString(node.tobytes())
            for function in many(self._tensor)(document["functions"]):
                graph.library.function.add().MergeFromString(function.tobytes())
        except DecodeError:
            fields.require(False, "a graph that cannot be parsed")
        return graph

    def _model(self, session: Session, document: Document) -> None:
        """It is loaded at its first call, so that a server which can no longer load it still starts."""
        name, content = text(document["name"]), maybe(self._tensor)(document["content"])
        is_bytes = content is not None and content.dtype == "uint8" and content.ndim == 1 and content.flags.c_contiguous
        fields.require(content is None if name else is_bytes, "a model with no source")
        library, key = self._host.tenant(self.sessions[session.id][1]).models, text(document["key"])
        model_id, shared_name = text(document.get("id", key)), text(document.get("shared_name", ""))
        model = library.with_id(model_id) or library.add(
            ModelSource(key, name, content), shared_name, length(document.get("version", 1)), model_id
        )
        signature = text(document.get("signature", DEFAULT_SIGNATURE))
        batching = (
            maybe(fields.between(1, 2**32))(document.get("max_batch")),
            maybe(fields.seconds)(document.get("max_delay")),
        )
        model.configure(signature, *batching)
        session.state.models.add(text(document["handle"]), model, signature)
        model.release()

    def _tensor_array(self, session: Session, document: Document) -> None:
        size, split_size, has_sums = row(_index, maybe(_index), flag)(document["progress"])
        array = TensorArray(
            session.account,
            dtype(document["dtype"]),
            size,
            name=text(document["label"]),
            element_shape=partial_shape(document["element_shape"]),
            dynamic_size=flag(document["dynamic_size"]),
            clear_after_read=flag(document["clear_after_read"]),
            identical_element_shapes=flag(document["identical_element_shapes"]),
        )
        array.is_gradient, array.closed = flag(document["is_gradient"]), flag(document["closed"])
        slots = many(row(_index, row(many(length), maybe(self._tensor), flag)))(document["entries"])
        array.restore({index: Slot(*slot) for index, slot in slots}, split_size, has_sums)
        if document["gradient_of"] is not None:
            place, source = row(length, text)(document["gradient_of"])
            self._arrays[place].gradients[source] = array
        if document["handle"] is not None:
            session.add_tensor_array(text(document["handle"]), array)
        self._arrays.append(array)
