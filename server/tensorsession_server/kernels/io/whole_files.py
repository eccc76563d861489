"""Reading, writing and finding files."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import STRING
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import require_rank
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.io.access import one_string, read_tensors, require_strings, with_files
from tensorsession_server.kernels.io.files import Files, Meter
from tensorsession_server.kernels.registry import AnyArray, kernel


@kernel("ReadFile", blocks=False, changes_state=False)
async def read_file(context: Context, filename: AnyArray) -> AnyArray:
    require_rank(filename, 0, "filename")
    path = one_string(filename, "filename")
    return (await read_tensors(context, lambda files: [np.array(files.read(path), STRING)]))[0]


@kernel("WriteFile", blocks=False)
async def write_file(context: Context, filename: AnyArray, contents: AnyArray) -> None:
    require_rank(filename, 0, "filename")
    require_rank(contents, 0, "contents")
    path, data = one_string(filename, "filename"), one_string(contents, "contents")

    def write(files: Files) -> None:
        with files.create(path) as file:
            file.write(data)

    await with_files(context, write)


@kernel("MatchingFiles", blocks=False, changes_state=False)
async def matching_files(context: Context, pattern: AnyArray) -> AnyArray:
    if require_strings(pattern, "pattern").ndim > 1:
        raise InvalidArgument(f"pattern must be a scalar or a vector, but has shape {pattern.shape}")

    def find(files: Files) -> list[AnyArray]:
        meter = Meter()
        return [np.array(sorted(path for each in pattern.flat for path in files.glob(each, meter)), STRING)]

    return (await read_tensors(context, find))[0]
