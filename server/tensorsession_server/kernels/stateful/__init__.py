"""Ops on variables, maps, queues, tables, TensorArrays and the like."""
