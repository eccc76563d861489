"""Starts another Python that imports what this one does."""

from __future__ import annotations

import json
import os
import sys


def python_command(statement: str, *arguments: str) -> list[str]:
    """Not `-m`, which would let a file in the working directory stand in for a module."""
    paths = json.dumps([os.fsdecode(path) for path in sys.path if path and isinstance(path, str | os.PathLike)])
    program = f"import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); {statement}"
    return [sys.executable, "-c", program, paths, *arguments]
