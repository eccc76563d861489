"""Ops that report to a person or a file."""
