"""One model in ONNX Runtime."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it as it is imported

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from tensorsession_server.models.worker import memory, model_file, wire

_WARNINGS, _NO_LOG = 2, 4
# Waking the threads for each of so many nodes costs more than having them spin in between, which takes others' cores.
_MANY_NODES = 100
onnxruntime.set_default_logger_severity(_NO_LOG)  # errors reach their caller


class Refused(Exception):
    """A client may not send this model."""


def _options(threads: int, log_level: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = log_level
    options.enable_cpu_mem_arena = False  # it gives nothing back between calls, and malloc does
    options.enable_mem_pattern = False  # it keeps a plan for each set of input shapes, for ever
    options.add_session_config_entry("session.force_spinning_stop", "1")  # never between calls
    options.add_session_config_entry("session.load_model_format", "ONNX")  # ORT's own format would escape the checks
    return options


def _open(model: str | bytes, options: Any, provider: str) -> Any:
    return onnxruntime.InferenceSession(model, options, [provider], enable_fallback=0, read_config_from_model=0)


def try_provider(provider: str) -> None:
    """Raises a ValueError that says why models cannot run on it."""
    if provider not in (available := onnxruntime.get_available_providers()):
        raise ValueError(f"is not in this build of ONNX Runtime, which has {', '.join(available)}")
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ()) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "smallest", [x], [y])
    smallest = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    try:
        session = _open(smallest.SerializeToString(), _options(1, _NO_LOG), provider)
    except Exception as error:
        raise ValueError(f"did not start: {error}") from None
    if provider not in session.get_providers():  # it falls back to the CPU in silence
        raise ValueError("did not start; check its libraries and its device")


def _prepare(load: wire.Load, options: Any) -> tuple[str, set[str], model_file.ExternalData]:
    """The path for ONNX Runtime to read, which takes less memory than giving it bytes."""
    model = model_file.parse(load.file)
    if load.path is None and (objection := next(model_file.objections(model), None)):
        raise Refused(objection)
    deep = model_file.count_nodes(model) >= _MANY_NODES
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(deep)))
    external = model_file.ExternalData(model, os.path.dirname(os.fsdecode(load.path or b"")), load.data_files)
    if files := external.files:
        buffers = [np.frombuffer(content, np.uint8) for content in files.values()]
        options.add_external_initializers_from_files_in_memory(list(files), buffers, [*map(len, buffers)])
    path = f"/dev/fd/{load.file}"
    if model_file.unzip_maps(model) or external.states:
        os.dup2(changed := memory.new_file(), load.file)
        with open(changed, "wb") as file:
            file.write(model.SerializeToString())
    elif load.path and os.path.exists(load.path) and os.path.samestat(os.stat(load.path), os.fstat(load.file)):
        path = os.fsdecode(load.path)  # beside which a provider may look for its own files
    os.lseek(load.file, 0, os.SEEK_SET)
    return path, model_file.ranked(model), external


class Runtime:
    def __init__(self, load: wire.Load) -> None:
        file_bytes = os.fstat(load.file).st_size
        # Loading computes the model's constants, so a few bytes can ask for any amount of memory.
        memory.allow(load.load_bytes + load.threads * memory.stack_bytes())
        options = _options(load.threads, _WARNINGS)
        path, ranked, external = _prepare(load, options)
        self._session = session = _open(path, options, load.provider)
        os.close(load.file)
        data_files = external.states
        del external

        def described(tensors: Any) -> list[Any]:
            return [(t.name, t.type, t.shape if t.shape or t.name in ranked else None) for t in tensors]

        nbytes = memory.usage()[0] or file_bytes + sum(each.size for each in data_files.values())
        inputs, outputs = described(session.get_inputs()), described(session.get_outputs())
        self.description = wire.Loaded(inputs, outputs, nbytes, data_files)

    @staticmethod
    def new_run() -> Any:
        """Setting its `terminate` ends the call at the model's next node."""
        run = onnxruntime.RunOptions()
        run.log_severity_level = _NO_LOG
        return run

    def call(self, inputs: Mapping[str, Any], names: list[str], into: Mapping[str, Any], run: Any) -> list[Any]:
        """An output that was computed in place is its array of `into` itself."""
        if into:
            try:
                return self._call_in_place(inputs, names, into, run)
            except Exception:  # a shape may have been wrong; any other error comes again below
                pass
        outputs: list[Any] = self._session.run(names, inputs, run)
        return outputs

    def _call_in_place(
        self, inputs: Mapping[str, Any], names: list[str], into: Mapping[str, Any], run: Any
    ) -> list[Any]:
        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        addresses = {name: array.__array_interface__["data"][0] for name, array in into.items()}
        for name in names:
            if name in into:
                binding.bind_output(name, "cpu", 0, into[name].dtype, into[name].shape, addresses[name])
            else:
                binding.bind_output(name)
        self._session.run_with_iobinding(binding, run)
        outputs = []
        for name, value in zip(names, binding.get_outputs(), strict=True):
            in_place = value.data_ptr() == addresses.get(name) and tuple(value.shape()) == into[name].shape
            outputs.append(into[name] if in_place else value.numpy())
        return outputs
