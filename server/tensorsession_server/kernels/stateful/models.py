"""Calls a model that the session has loaded."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.messages import MODEL_VERSION
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import AnyArray, kernel
from tensorsession_server.kernels.stateful.handles import handle_text
from tensorsession_server.kernels.work import LARGE_BYTES


@kernel("CallModel", outputs="output_names", blocks=False, changes_state=False)
async def call_model(
    context: Context,
    model: AnyArray,
    *inputs: AnyArray,
    input_names: tuple[str, ...] = (),
    output_names: tuple[str, ...],
    node_name: str,
) -> list[AnyArray]:
    if not len(inputs) == len(input_names) == len(set(input_names)):
        raise InvalidArgument(
            f"input_names needs a different name for each of the {len(inputs)} inputs after the model", "BAD_ATTRIBUTE"
        )
    with_version = output_names[-1:] == (MODEL_VERSION,)
    if not (wanted := output_names[: len(output_names) - with_version]):
        raise InvalidArgument("output_names needs at least one of the model's outputs", "BAD_ATTRIBUTE")
    (found, signature), account = context.session.models.get(handle_text(model)), context.session.account
    large = [tensor for tensor in inputs if tensor.nbytes >= LARGE_BYTES]
    account.hold_all(large)  # the run does not count the inputs of a stateful op
    try:
        outputs, batch = await found.call(signature, dict(zip(input_names, inputs, strict=True)), wanted)
    finally:
        account.release_all(large)
    context.model_calls[node_name] = len(outputs), batch
    return [*outputs, np.array(batch.version, np.int64)] if with_version else outputs
