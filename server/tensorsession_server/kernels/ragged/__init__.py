"""Ops on ragged tensors, each of which is flat values and the splits that cut them into rows."""
