"""The demo's data set."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from tensorsession._protocol.dtypes import Array

_EXAMPLE_NAMES = ("x", "x_train", "data", "images", "features", "arr_0")
_LABEL_NAMES = ("y", "y_train", "target", "labels", "arr_1")
_MIN_EXAMPLES = 10
_MAX_CLASSES = 1000


class DataSet(NamedTuple):
    name: str
    classes: int
    train_x: Array
    train_y: Array
    test_x: Array
    test_y: Array


def load_data(path: Path | None) -> DataSet:
    """Standardized, shuffled, and with a fifth held out."""
    examples, labels = _digits() if path is None else _read_npz(path)
    classes, labels = np.unique(labels, return_inverse=True)
    if not 2 <= len(classes) <= _MAX_CLASSES:
        raise click.UsageError(f"{path} has {len(classes)} different labels; it needs 2 to {_MAX_CLASSES} classes")
    order = np.random.default_rng(0).permutation(len(labels))
    test, train = np.split(order, [len(order) // 5])
    examples = examples.reshape(len(examples), -1).astype(np.float64)
    spread = examples[train].std(axis=0)
    examples = (examples - examples[train].mean(axis=0)) / np.where(spread > 0, spread, 1)
    examples = examples.clip(-5, 5).astype(np.float32)  # a feature that barely varied would be blown up
    name = "handwritten digits" if path is None else path.name
    return DataSet(name, len(classes), examples[train], labels[train], examples[test], labels[test])


def _digits() -> tuple[Array, Array]:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise click.ClickException(
            "the demo's data comes with scikit-learn; install the extra `tensorsession[demo]`, or name an .npz file"
        ) from None
    examples, labels = load_digits(return_X_y=True)
    return examples, labels


def _read_npz(path: Path) -> tuple[Array, Array]:
    try:
        if not zipfile.is_zipfile(path):
            raise click.UsageError(f"{path} is not an .npz file; write one with numpy.savez(path, x=..., y=...)")
        with np.load(path, allow_pickle=False) as archive:
            names = {name.lower(): name for name in archive.files}
            found = [
                next((names[name] for name in known if name in names), None) for known in (_EXAMPLE_NAMES, _LABEL_NAMES)
            ]
            if None in found:
                raise click.UsageError(f"{path} needs arrays named x and y, but has {archive.files}")
            examples, labels = (np.asarray(archive[name]) for name in found)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise click.UsageError(f"cannot read {path}: {error}") from None
    if labels.ndim == 2 and labels.size:  # a column, or one-hot rows
        labels = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(axis=1)
    if labels.ndim != 1 or examples.shape[:1] != labels.shape or len(labels) < _MIN_EXAMPLES or not examples.size:
        raise click.UsageError(
            f"{path} needs {_MIN_EXAMPLES} or more examples and one label for each, but x has shape {examples.shape} "
            f"and y {labels.shape}"
        )
    if examples.dtype.kind not in "biuf" or not np.isfinite(examples).all():
        raise click.UsageError(f"x in {path} must hold real numbers, with no NaN or infinity")
    return examples, labels
