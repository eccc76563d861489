"""Tensors in .npy, .npz and .safetensors files. Nothing here unpickles."""

from __future__ import annotations

import os
import secrets
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np

from tensorsession._protocol.dtypes import BFLOAT16, STRING, Array, dtype_name
from tensorsession._protocol.text import quote

_SUFFIXES = ".npy", ".npz", ".safetensors"


def read_tensors(path: Path) -> dict[str, Array]:
    """By name. The one tensor of an .npy file has the name "". The kind of file is told by its first bytes."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            tensors = {"": np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))}
        elif start.startswith((b"PK\3\4", b"PK\5\6")):
            tensors = _read_npz(path)
        elif start[8:] == b"{":
            tensors = _read_safetensors(path)
        else:
            raise click.UsageError(f"{path} is not an .npy, .npz or .safetensors file")
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        if "Python objects" in str(error) or "Object arrays" in str(error):
            raise click.UsageError(
                f"{path} holds Python objects, and reading those needs pickle, which can run code; save plain arrays"
            ) from None
        raise click.UsageError(f"cannot read {path}: {_cause(error)}") from None
    if not tensors:
        raise click.UsageError(f"{path} holds no tensor")
    return tensors


def _read_npz(path: Path) -> dict[str, Array]:
    tensors = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if not member.endswith(".npy"):
                raise ValueError(f"it is a zip archive, but {quote(member)} in it is not an .npy file")
            with archive.open(member) as file:
                tensors[member.removesuffix(".npy")] = np.lib.format.read_array(file, allow_pickle=False)
    return tensors


def _read_safetensors(path: Path) -> dict[str, Array]:
    safetensors = _safetensors()
    try:
        return dict(safetensors.numpy.load_file(path))
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # the last two: a dtype that NumPy lacks
        raise ValueError(error) from None


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError:
        raise click.ClickException("a .safetensors file needs the extra `tensorsession[safetensors]`") from None
    return safetensors


def _cause(error: BaseException) -> str:
    return getattr(error, "strerror", None) or " ".join(str(error).split())[:300]


def check_output(path: Path) -> None:
    """Finds what would stop `write_tensors`, as far as it can be known before the tensors are."""
    if path.suffix.lower() not in _SUFFIXES:
        raise click.UsageError(f"{path} must end in .npy, .npz or .safetensors")
    if not os.access(path.parent, os.W_OK):
        raise click.UsageError(f"cannot write {path}: its folder is missing, or is not writable")
    if path.suffix.lower() == ".safetensors":
        _safetensors()


def write_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    """The file appears whole, and is on the disk, or what was there stays."""
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(tensors) != 1:
        raise click.ClickException(f"an .npy file holds one tensor, and there are {len(tensors)}; name an .npz file")
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        if suffix == ".safetensors":
            _write_safetensors(draft, tensors)
        elif suffix == ".npy":
            with draft.open("wb") as file:
                np.save(file, _for_numpy(*tensors.values()), allow_pickle=False)
        else:
            with zipfile.ZipFile(draft, "w") as archive:  # numpy.savez would take some names for its own arguments
                for name, tensor in tensors.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, _for_numpy(tensor), allow_pickle=False)
        with draft.open("rb") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot write {path}: {_cause(error)}") from None
    finally:
        draft.unlink(missing_ok=True)


def _for_numpy(tensor: Array) -> Array:
    if tensor.dtype == BFLOAT16:
        raise ValueError("NumPy's files have no bfloat16; name a .safetensors file")
    if tensor.dtype != STRING:
        return tensor
    if any(string.endswith(b"\0") for string in tensor.flat):
        raise ValueError("a string ends in a zero byte, which NumPy's files would drop")
    return tensor.astype(bytes)


def _write_safetensors(path: Path, tensors: Mapping[str, Array]) -> None:
    for tensor in tensors.values():
        if tensor.dtype in (STRING, np.complex128):
            raise ValueError(f"a .safetensors file has no {dtype_name(tensor.dtype)}; name an .npz file")
    safetensors = _safetensors()
    try:
        safetensors.numpy.save_file({name: np.asarray(each, order="C") for name, each in tensors.items()}, path)
    except safetensors.SafetensorError as error:
        raise ValueError(error) from None


def described(tensor: Array) -> dict[str, Any]:
    return {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
