"""The ops of `tf.train.Saver` and `tf.train.Checkpoint`."""

from __future__ import annotations

import os

from tensorsession._protocol.dtypes import dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import require_rank, require_shape
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.io import bundle
from tensorsession_server.kernels.io.access import one_string, read_tensors, with_files
from tensorsession_server.kernels.io.files import Files, shown
from tensorsession_server.kernels.io.tensor_slices import TensorSlice
from tensorsession_server.kernels.registry import PLAIN, AnyArray, DType, kernel
from tensorsession_server.kernels.strings.texts import require_strings


def _named_slices(names: AnyArray, slices: AnyArray, count: int) -> list[tuple[bytes, TensorSlice | None]]:
    for strings, role in ((names, "tensor_names"), (slices, "shape_and_slices")):
        require_strings(strings, role)
        require_shape(strings, (count,), role)
    return [(name, TensorSlice.parse(spec) if spec else None) for name, spec in zip(names, slices, strict=True)]


@kernel("SaveV2", blocks=False)
async def save(
    context: Context, prefix: AnyArray, tensor_names: AnyArray, shape_and_slices: AnyArray, *tensors: AnyArray
) -> None:
    def write(files: Files) -> None:
        saved = []
        for (name, place), tensor in zip(
            _named_slices(tensor_names, shape_and_slices, len(tensors)), tensors, strict=True
        ):
            if not name:
                raise InvalidArgument("a tensor in a checkpoint needs a name that is not empty")
            if tensor.dtype not in PLAIN:
                raise InvalidArgument(f"{quote(name)} is a {dtype_name(tensor.dtype)}, which cannot be saved")
            if place is not None:
                require_shape(tensor, place.shape, f"the slice of {quote(name)}")
            saved.append(bundle.Saved(name, tensor, place))
        bundle.write(files, one_string(prefix, "prefix"), saved)

    await with_files(context, write, tensors)


@kernel("RestoreV2", outputs="dtypes", blocks=False, changes_state=False)
async def restore(
    context: Context, prefix: AnyArray, tensor_names: AnyArray, shape_and_slices: AnyArray, *, dtypes: tuple[DType, ...]
) -> list[AnyArray]:
    def read(files: Files) -> list[AnyArray]:
        wanted = _named_slices(tensor_names, shape_and_slices, len(dtypes))
        with bundle.reading(files, one_string(prefix, "prefix")) as reader:
            return [reader.read(name, dtype, place) for (name, place), dtype in zip(wanted, dtypes, strict=True)]

    return await read_tensors(context, read)


@kernel("MergeV2Checkpoints", blocks=False)
async def merge_checkpoints(
    context: Context,
    checkpoint_prefixes: AnyArray,
    destination_prefix: AnyArray,
    *,
    delete_old_dirs: bool = True,
    allow_missing_files: bool = False,
) -> None:
    require_strings(checkpoint_prefixes, "checkpoint_prefixes")
    require_rank(checkpoint_prefixes, 1, "checkpoint_prefixes")
    destination = one_string(destination_prefix, "destination_prefix")

    def merge(files: Files) -> None:
        prefixes = []
        for prefix in checkpoint_prefixes:
            if bundle.exists(files, prefix):
                prefixes.append(prefix)
            elif not allow_missing_files:
                raise InvalidArgument(f"there is no checkpoint {shown(prefix)} to merge")  # TensorFlow's status
        if not prefixes:
            raise InvalidArgument("there is no checkpoint to merge: checkpoint_prefixes names none that exists")
        bundle.merge(files, prefixes, destination)
        for folder in set(map(os.path.dirname, prefixes)) if delete_old_dirs else ():
            files.discard(folder or b".")

    await with_files(context, merge)
