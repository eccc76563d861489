"""The ops, one family a folder. `registry.py` says how to write one."""
