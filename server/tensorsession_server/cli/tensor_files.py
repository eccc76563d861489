"""Tensors in .npy, .npz and .safetensors files. Nothing here unpickles."""

from __future__ import annotations

import os
import secrets
import stat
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
    """By name. The one tensor of an .npy file has the name ""."""
    try:
        tensors = _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_numpy(path)
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        if "Python objects" in str(error) or "Object arrays" in str(error):
            raise click.UsageError(
                f"{path} holds Python objects, and reading those needs pickle, which can run code; save plain arrays"
            ) from None
        if "pickled" in str(error):  # which NumPy takes any other file to be
            raise click.UsageError(
                f"{path} is not an .npy or .npz file; the name of a safetensors file must end in .safetensors"
            ) from None
        raise click.UsageError(f"cannot read {path}: {_cause(error)}") from None
    if not tensors:
        raise click.UsageError(f"{path} holds no tensor")
    return tensors


def _read_numpy(path: Path) -> dict[str, Array]:
    loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return {"": np.asarray(loaded)}
    with loaded:
        for member in loaded.zip.namelist():
            if not member.endswith(".npy"):
                raise ValueError(f"it is a zip archive, but {quote(member)} in it is not an .npy file")
        tensors = {name: loaded[f"{name}.npy"] for name in loaded.files}
    if damaged := [name for name, tensor in tensors.items() if not isinstance(tensor, np.ndarray)]:
        raise ValueError(f"{quote(damaged[0])} in it is not an array")
    return tensors


def _read_safetensors(path: Path) -> dict[str, Array]:
    safetensors = _safetensors()
    try:
        return dict(safetensors.numpy.load_file(path))
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:  # the last two: a dtype that NumPy lacks
        raise ValueError(f"as a safetensors file: {error}") from None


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
    path = Path(os.path.realpath(path))  # so that a link stays a link
    draft = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        draft.touch(exist_ok=False)
        # As with any other write: the mode of the file that is replaced, or else what the umask leaves.
        mode = stat.S_IMODE((path if path.exists() else draft).stat().st_mode)
        draft.chmod(0o600)
        if suffix == ".safetensors":
            _write_safetensors(draft, tensors)
        elif suffix == ".npy":
            with draft.open("wb") as file:
                np.save(file, _for_numpy(*tensors.values()), allow_pickle=False)
        else:
            with zipfile.ZipFile(draft, "w") as archive:  # numpy.savez would take some names for its own arguments
                for name, tensor in tensors.items():
                    if zipfile.ZipInfo(name).filename != name:
                        raise ValueError(f"an .npz file cannot hold the name {quote(name)}; name a .safetensors file")
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, _for_numpy(tensor), allow_pickle=False)
        draft.chmod(mode)
        _sync(draft)
        draft.replace(path)
        if os.name == "posix":
            _sync(path.parent)
    except (OSError, ValueError) as error:
        raise click.ClickException(f"cannot write {path}: {_cause(error)}") from None
    finally:
        draft.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _for_numpy(tensor: Array) -> Array:
    if tensor.dtype == BFLOAT16:
        raise ValueError("NumPy's files have no bfloat16; name a .safetensors file")
    if tensor.dtype != STRING:
        return tensor
    if any(string.endswith(b"\0") for string in tensor.flat):
        raise ValueError("a string ends in a zero byte, which NumPy's files would drop")
    return tensor.astype(bytes)


def _write_safetensors(path: Path, tensors: Mapping[str, Array]) -> None:
    if "__metadata__" in tensors:
        raise ValueError("a .safetensors file keeps the name __metadata__ for itself; name an .npz file")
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
