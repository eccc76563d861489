"""The ways in: gRPC, the framed socket and TensorFlow's master protocol. Each decodes calls for the dispatcher."""
