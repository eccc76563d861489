"""Loading and unloading models. The op CallModel calls them."""

from __future__ import annotations

from tensorsession._protocol import messages as m
from tensorsession._protocol.dtypes import TO_WIRE
from tensorsession.errors import InvalidArgument
from tensorsession_server.dispatch.call import Call
from tensorsession_server.dispatch.dispatcher import handles
from tensorsession_server.models.signature import DEFAULT_SIGNATURE, Spec
from tensorsession_server.models.table import new_model_handle


@handles(m.LoadModel)
async def load_model(call: Call, request: m.LoadModel) -> m.LoadedModel:
    session, library = call.use_session(), call.tenant.models

    async def load() -> m.LoadedModel:
        if request.name is not None:
            model = library.of_name(request.name)
        elif request.content is not None:
            model = await library.of_content(call.input(request.content, "content"))
        else:
            raise InvalidArgument("LoadModel needs content, the model's bytes, or name, a file in --model-dir")
        try:
            name = request.signature or DEFAULT_SIGNATURE
            signature = await (await model.ready()).signature(name)
            response = m.LoadedModel(new_model_handle(), _described(signature.inputs), _described(signature.outputs))
            session.state.models.add(response.model, model, name)
        finally:
            model.release()
        return response

    return await session.with_deadline(load(), call.timeout, "load")


@handles(m.UnloadModel)
def unload_model(call: Call, request: m.UnloadModel) -> m.Done:
    call.use_session().state.models.delete(request.model)
    return m.Done()


def _described(specs: dict[str, Spec]) -> list[m.ModelTensor]:
    return [m.ModelTensor(name, TO_WIRE[dtype], shape) for name, (dtype, shape) in specs.items()]
