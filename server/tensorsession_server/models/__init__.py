"""Loaded models: sharing, batching and updates. ONNX Runtime is imported only by the `worker` program."""
