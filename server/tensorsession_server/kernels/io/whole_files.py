"""Reading, writing and finding files."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import STRING
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.io.access import read_tensors, with_files
from tensorsession_server.kernels.io.files import Files
from tensorsession_server.kernels.registry import AnyArray, kernel
from tensorsession_server.kernels.strings.texts import Meter, require_strings, scalar_text


@kernel("ReadFile", blocks=False, changes_state=False)
async def read_file(context: Context, filename: AnyArray) -> AnyArray:
    path = scalar_text(filename, "filename")
    return (await read_tensors(context, lambda files: [np.array(files.read(path), STRING)]))[0]


@kernel("WriteFile", blocks=False)
async def write_file(context: Context, filename: AnyArray, contents: AnyArray) -> None:
    path, data = scalar_text(filename, "filename"), scalar_text(contents, "contents")

    def write(files: Files) -> None:
        with files.create(path) as file:
            file.write(data)

    await with_files(context, write)


@kernel("MatchingFiles", blocks=False, changes_state=False)
async def matching_files(context: Context, pattern: AnyArray) -> AnyArray:
    require_strings(pattern, "pattern")
    if pattern.ndim > 1:
        raise InvalidArgument(f"pattern must be a scalar or a vector, but has shape {pattern.shape}")

    def find(files: Files) -> list[AnyArray]:
        meter = Meter()
        return [np.array(sorted(path for each in pattern.flat for path in files.glob(each, meter)), STRING)]

    return (await read_tensors(context, find))[0]
