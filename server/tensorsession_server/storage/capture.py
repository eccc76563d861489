"""All the state, captured by reference in one step of the event loop. Tensors never change, so it stays true."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec.structs import astuple

from tensorsession_server.resources.registry import Document, Resource
from tensorsession_server.resources.tensor_array import TensorArray
from tensorsession_server.sessions.host import Host
from tensorsession_server.sessions.session import Session
from tensorsession_server.storage.documents import DocumentWriter, Outside
from tensorsession_server.storage.segment import Record

# Encoding JSON holds the GIL, so a record is kept small.
_ENTRIES_PER_RECORD = 512


def session_document(tenant: str, session: Session) -> Document:
    lease = {"lease": session.lease, "renew_interval": session.renew_interval, "created": session.created}
    client = {"client": list(astuple(session.client))} if session.client else {}
    return {"kind": "session", "tenant": tenant, "session": session.id, **lease, **client}


def capture(host: Host, session_ids: Iterable[str]) -> list[Document]:
    """Every tenant's shared state but for durable maps, and those sessions."""
    documents: list[Document] = []
    wanted = set(session_ids)
    for tenant in host.tenants.values():
        for container, name, resource in tenant.containers:
            if described := _describe(resource):
                documents.append({**described, "tenant": tenant.name, "container": container, "name": name})
        for session in tenant.sessions.values():
            if session.id in wanted:
                documents.append({**session_document(tenant.name, session), "restored": session.restored})
                documents += ({**each, "session": session.id} for each in _contents(session))
    return documents


def records_of(documents: list[Document], outside: Outside) -> list[Record]:
    """Empties `documents`."""
    writer, records = DocumentWriter(outside), []
    for document in documents:
        entries = document.get("entries", ())
        records.append(writer.record({**document, "entries": entries[:_ENTRIES_PER_RECORD]}))
        for start in range(_ENTRIES_PER_RECORD, len(entries), _ENTRIES_PER_RECORD):
            records.append(writer.record({"kind": "more", "entries": entries[start : start + _ENTRIES_PER_RECORD]}))
    documents.clear()
    writer.close()
    return records


def _contents(session: Session) -> Iterator[Document]:
    nodes, functions, producer = session.runner.encoded_graph()
    if nodes or functions:
        yield {"kind": "graph", "producer": producer, "functions": functions, "entries": nodes}
    if len(session.handles):
        yield {"kind": "handles", "entries": list(session.handles)}
    for handle, (model, signature) in session.state.models.items():
        batcher, version = model.batchers[signature], model.version
        shared = {
            "id": model.id,
            "shared_name": model.shared_name,
            "version": version.number,
            **version.source._asdict(),
        }
        batching = {"max_batch": batcher.max_batch, "max_delay": batcher.max_delay}
        yield {"kind": "model", "handle": handle, "signature": signature, **shared, **batching}
    yield from _tensor_arrays(session)
    if session.private_map is not None:
        yield {**(session.private_map.capture() or {}), "kind": "private map"}
    for name, thing in session.state.private.items():
        if " " not in name and (described := _describe(thing)):  # a name with a space belongs to one run
            yield {**described, "name": name}


def _tensor_arrays(session: Session) -> Iterator[Document]:
    """Each after the array whose gradient it is, which it names by its place among the session's arrays."""
    handles = {array: handle for handle, array in session.tensor_arrays.items()}
    places: dict[TensorArray, int] = {}
    for root in handles:
        family: list[tuple[TensorArray, tuple[int, str] | None]] = [] if root in places else [(root, None)]
        while family:
            array, gradient_of = family.pop()
            place = places[array] = len(places)
            family += [(gradient, (place, source)) for source, gradient in array.gradients.items()]
            yield {
                "kind": "tensor array",
                "handle": handles.get(array),
                "gradient_of": gradient_of,
                "label": array.name,
                "dtype": array.dtype,
                "element_shape": array.element_shape,
                "dynamic_size": array.dynamic_size,
                "clear_after_read": array.clear_after_read,
                "identical_element_shapes": array.identical_element_shapes,
                "is_gradient": array.is_gradient,
                "closed": array.closed,
                "progress": array.progress(),
                "entries": list(array.slots.items()),
            }


def _describe(resource: Resource) -> Document | None:
    document = resource.capture()
    return document and {"kind": resource.kind, **document}
