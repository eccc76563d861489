"""Loading and unloading models. The op CallModel calls them."""

from __future__ import annotations

from typing import Any

from tensorsession._codec import encode_shape
from tensorsession._dtypes import TO_WIRE
from tensorsession.errors import InvalidArgument
from tensorsession.v1 import model_pb2 as pb
from tensorsession_server.models.signature import Spec
from tensorsession_server.models.table import new_model_handle
from tensorsession_server.rpc.call import Call, seconds
from tensorsession_server.rpc.dispatch import handles


@handles(pb.LoadModelRequest)
async def load_model(call: Call, request: pb.LoadModelRequest, response: pb.LoadModelResponse) -> None:
    session, library = call.use_session(request.session_id), call.tenant.models
    if request.WhichOneof("source") is None:
        raise InvalidArgument("LoadModel needs content, the model's bytes, or name, a file in --model-dir")

    async def load() -> None:
        if request.HasField("name"):
            model = library.of_name(request.name)
        else:
            model = await library.of_content(call.decode(request.content, "content"))
        try:
            _, signature = await model.ready()
            _describe(signature.inputs, response.inputs)
            _describe(signature.outputs, response.outputs)
            response.model = new_model_handle()
            session.state.models.add(response.model, model)
        finally:
            model.release()

    await session.with_deadline(load(), seconds(request), "load")


@handles(pb.UnloadModelRequest)
def unload_model(call: Call, request: pb.UnloadModelRequest, response: pb.UnloadModelResponse) -> None:
    call.use_session(request.session_id).state.models.delete(request.model)


def _describe(specs: dict[str, Spec], field: Any) -> None:
    for name, (dtype, shape) in specs.items():
        encode_shape(shape, field.add(name=name, dtype=TO_WIRE[dtype]).shape)
