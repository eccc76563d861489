"""A program that checks a model and loads it once, within a memory limit, before the server does.

Loading runs a part of the model, since constants are folded, so a few bytes can ask for any amount of memory or time.
Here that harms nobody, and the memory that the loaded model keeps can be measured. It imports nothing of ours, so that
it starts sooner. Its argument is a JSON object, and so is its output.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import sys
import threading
from collections.abc import Iterator
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it as it is imported

import onnxruntime

WARNINGS, NO_LOG = 2, 4

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")
# A model may define functions in a domain of its own. One in these could be a way to reach a provider's private ops.
_VENDORS = ("com.microsoft", "com.ms.", "org.pytorch", "ai.onnx.", "trt.")
# These hold a compiled program, or name its file.
_FOREIGN_CODE = ("EPContext", "Snpe")
_STRINGS = "it has or can make string tensors, whose memory ONNX Runtime cannot limit"


def session_options(threads: int, log_level: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = log_level
    options.enable_mem_pattern = False  # it keeps a plan for each set of input shapes, for ever
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")  # ORT's own format would escape the checks
    return options


def open_session(model: str | bytes, options: Any, provider: str) -> Any:
    return onnxruntime.InferenceSession(model, options, [provider], enable_fallback=0, read_config_from_model=0)


def smallest_model() -> bytes:
    from onnx import TensorProto, helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ()) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "smallest", [x], [y])
    return bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
    )


def _messages(root: Any) -> Iterator[Any]:
    """Every message within `root`, by reflection, so that no place where a tensor or a node can be is missed."""
    stack = [root]
    while stack:
        yield (message := stack.pop())
        if message.DESCRIPTOR.name != "TensorProto":  # listing its fields would copy its elements
            for field, value in message.ListFields():
                if field.message_type is not None:
                    stack += [value] if hasattr(value, "ListFields") else value


def objections(model: Any) -> Iterator[str]:
    """Why a client may not send this model."""
    from onnx import NodeProto, TensorProto, TypeProto

    own = {(each.domain, each.name) for each in model.functions if not each.domain.startswith(_VENDORS)}
    for message in _messages(model):
        if isinstance(message, TensorProto):
            if message.data_location != TensorProto.DEFAULT or message.external_data:
                yield f"its tensor {message.name[:80]!r} is external data, which is another file"
            if message.data_type == TensorProto.STRING:
                yield _STRINGS
        elif isinstance(message, TypeProto.Tensor) and message.elem_type == TensorProto.STRING:
            yield _STRINGS
        elif isinstance(message, NodeProto):
            if message.op_type in _FOREIGN_CODE:
                yield f"its op {message.op_type} loads compiled code"
            if message.domain not in _DOMAINS and (message.domain, message.op_type) not in own:
                yield f"its op {message.op_type[:80]!r} is of the domain {message.domain[:80]!r}, which is not allowed"
            if any(_makes_strings(message, attribute) for attribute in message.attribute):
                yield _STRINGS


def _makes_strings(node: Any, attribute: Any) -> bool:
    from onnx import TensorProto

    if node.op_type == "Cast" and attribute.name == "to":  # a function's attribute could be any type
        return bool(attribute.i == TensorProto.STRING or attribute.ref_attr_name)
    return bool(attribute.name.endswith(("_string", "_strings")) or attribute.s == b"TO_STRING")


def return_freed_memory() -> None:
    """A load frees several times the model's size, which glibc would keep."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def _memory() -> tuple[int, int]:
    """This process's own resident bytes, and those that RLIMIT_DATA counts. Zeros where there is no /proc."""
    return_freed_memory()
    with contextlib.suppress(OSError), open("/proc/self/statm") as statm:
        _, resident, shared, _, _, data, _ = (int(pages) * resource.getpagesize() for pages in statm.read().split())
        return resident - shared, data
    return 0, 0


def _read(path: str, trusted: bool) -> tuple[str | None, set[str], int]:
    """The first objection, the inputs and outputs that state their rank, and the bytes of all the model's files."""
    import onnx

    model = onnx.load_model(path, format="protobuf", load_external_data=False)
    if not trusted and (objection := next(objections(model), None)):
        return objection, set(), 0
    ranked = {
        each.name for each in (*model.graph.input, *model.graph.output) if each.type.tensor_type.HasField("shape")
    }
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    files = {path, *(os.path.join(os.path.dirname(path), entry.value) for entry in entries if entry.key == "location")}
    return None, ranked, sum(map(os.path.getsize, filter(os.path.isfile, files)))


def rehearse(path: str, trusted: bool, provider: str, memory: int) -> dict[str, Any]:
    open_session(smallest_model(), session_options(1, NO_LOG), provider)  # so that what all models share is not counted
    resident, data = _memory()
    if data:
        with contextlib.suppress(ValueError):  # a tighter limit is in force
            resource.setrlimit(resource.RLIMIT_DATA, (data + memory, data + memory))
    objection, ranked, file_bytes = _read(path, trusted)
    if objection:
        return {"refused": objection}
    session = open_session(path, session_options(1, WARNINGS), provider)

    def described(tensors: Any) -> list[Any]:
        return [(each.name, each.type, each.shape if each.shape or each.name in ranked else None) for each in tensors]

    size = max(_memory()[0] - resident, file_bytes)
    return {"inputs": described(session.get_inputs()), "outputs": described(session.get_outputs()), "size": size}


def _exit_when_input_ends() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_when_input_ends, daemon=True).start()  # so that it never outlives the server
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        report = rehearse(**json.loads(sys.argv[1]))
    except Exception as error:
        report = {"failed": f"{type(error).__name__}: {error}"}
    print(json.dumps(report), flush=True)
    os._exit(0)
