"""`triton_server.py MODEL PORT` serves a policy with Triton's dynamic batcher, until its input ends.

It runs in Triton's own environment. The wheel has only Triton's Python backend, which calls ONNX Runtime here.
"""

import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from pytriton.decorators import batch
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

path, port = sys.argv[1], int(sys.argv[2])
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # as our worker has it for this model
runtime = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
inputs, outputs = (
    [Tensor(name=each.name, dtype=np.float32, shape=tuple(each.shape[1:])) for each in tensors]
    for tensors in (runtime.get_inputs(), runtime.get_outputs())
)

addresses = {"grpc_address": "127.0.0.1", "grpc_port": port, "http_address": "127.0.0.1", "http_port": port + 1}
with Triton(config=TritonConfig(**addresses, allow_metrics=False)) as triton:
    infer = batch(lambda **feeds: runtime.run(None, feeds))
    triton.bind("policy", infer, inputs, outputs, config=ModelConfig(max_batch_size=64, batcher=DynamicBatcher()))
    triton.run()
    print("ready", flush=True)
    sys.stdin.read()
