"""ONNX models. Nothing imports ONNX Runtime until a model is loaded."""
