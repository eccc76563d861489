"""Runs a hot program in a fixed order. `optimize.py` lists the passes; none of them may change a result or a status."""
