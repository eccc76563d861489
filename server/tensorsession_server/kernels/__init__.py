"""The ops, one family a file. `registry.py` says how to write one."""
