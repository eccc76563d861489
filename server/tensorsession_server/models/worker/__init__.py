"""The program that runs one ONNX model, so that its faults end no server. It imports nothing else of ours."""
