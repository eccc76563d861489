"""Each client operation, written once with no I/O, and the drivers that carry it for `Session` and `aio.Session`."""
