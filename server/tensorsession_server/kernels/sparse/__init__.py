"""Ops on sparse tensors, each of which is three tensors: indices, values and a dense shape."""
