"""Loading, updating and unloading models. The op CallModel calls them."""

from __future__ import annotations

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import TO_WIRE, Array
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument, NotFound
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.models.model import Model
from tensorsession_server.models.signature import DEFAULT_SIGNATURE, Spec
from tensorsession_server.models.table import new_model_handle
from tensorsession_server.resources.containers import check_names


@handles(m.LoadModel)
async def load_model(call: Call, request: m.LoadModel) -> m.LoadedModel:
    session = call.use_session()
    check_names("", request.shared_name)
    if request.max_batch == 0:
        raise InvalidArgument("max_batch is the most rows in a batch, so it must be 1 or more; leave it out for none")

    async def load() -> m.LoadedModel:
        model = await _find_or_add(call, request)
        try:
            name = request.signature or DEFAULT_SIGNATURE
            signature = await model.open(name, request.max_batch, request.max_delay)
            response = m.LoadedModel(new_model_handle(), _described(signature.inputs), _described(signature.outputs))
            session.state.models.add(response.model, model, name)
        finally:
            model.release()
        return response

    return await session.with_deadline(load(), call.timeout, "load")


async def _find_or_add(call: Call, request: m.LoadModel) -> Model:
    library, shared_name = call.tenant.models, request.shared_name
    if shared_name and (model := await call.tenant.model_copies.join(shared_name)):
        return model
    if shared_name and request.name is None and request.content is None:
        raise NotFound(
            f"no session has a model with the shared_name {quote(shared_name)}; give a source too, to load it from",
            "UNKNOWN_MODEL",
        )
    source = await library.source(request.name, _content(call, request))
    found = library.with_shared_name(shared_name) if shared_name else library.with_source(source)
    return found or library.add(source, shared_name)


@handles(m.UpdateModel)
async def update_model(call: Call, request: m.UpdateModel) -> m.UpdatedModel:
    session = call.use_session()

    async def update() -> m.UpdatedModel:
        model = session.state.models.get(request.model).model.acquire()
        try:
            source = await call.tenant.models.source(request.name, _content(call, request))
            return m.UpdatedModel(await call.tenant.model_copies.update(model, source))
        finally:
            model.release()

    return await session.with_deadline(update(), call.timeout, "update")


@handles(m.GetModelStats)
async def model_stats(call: Call, request: m.GetModelStats) -> m.DescribedModel:
    return m.DescribedModel(await call.tenant.model_copies.stats(*call.use_session().state.models.get(request.model)))


@handles(m.ModelStep)
async def model_step(call: Call, request: m.ModelStep) -> m.ModelCopy:
    copy = await call.tenant.model_copies.serve(request, _content(call, request))
    if copy.content is not None:
        call.repeatable = True
        call.output(copy.content)  # type: ignore[arg-type]
    return copy


@handles(m.UnloadModel)
def unload_model(call: Call, request: m.UnloadModel) -> m.Done:
    call.use_session().state.models.delete(request.model)
    return m.Done()


def _content(call: Call, request: m.LoadModel | m.UpdateModel | m.ModelStep) -> Array | None:
    return None if request.content is None else call.input(request.content, "content")


def _described(specs: dict[str, Spec]) -> list[m.ModelTensor]:
    return [m.ModelTensor(name, TO_WIRE[dtype], shape) for name, (dtype, shape) in specs.items()]
