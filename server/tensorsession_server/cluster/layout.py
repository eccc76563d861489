"""A cluster's --state-dir: a folder for each shard, with a label that says whose it is."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from tensorsession.errors import DataLoss, FailedPrecondition
from tensorsession_server.storage import disk
from tensorsession_server.storage.log import JOURNAL

_LABEL = "shard.json"


# A shard's part in a resize: it serves nothing that may move; or it has yet to drop what is not its own.
PAUSED, MOVED, CALLED_OFF = "paused", "moved", "called off"


class Label(NamedTuple):
    cluster: str
    shard: int
    # How many the cluster began with, and had after each resize.
    shards: int
    resizes: tuple[int, ...] = ()
    # Of the last resize that was tried: its number, where this shard is in it, and how many shards it asked for.
    attempt: int = 0
    stage: str = ""
    target: int = 0

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.shards, *self.resizes


def folder_of(directory: str, shard: int) -> Path:
    return Path(directory, f"shard-{shard}")


def read_label(folder: Path) -> Label | None:
    path = folder / _LABEL
    try:
        found = json.loads(path.read_bytes())
        label = msgspec.convert([found.get(name, Label._field_defaults.get(name)) for name in Label._fields], Label)
        if min(label.sizes) < 1 or label.stage not in ("", PAUSED, MOVED, CALLED_OFF):
            raise ValueError
        return label
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise FailedPrecondition(f"cannot read {path}: {error.strerror}", "DISK_ERROR") from None
    except (ValueError, AttributeError, msgspec.ValidationError):
        message = f"{path} is damaged; nothing was changed; copy another shard's, and correct its `shard`"
        raise DataLoss(message, "STATE_DAMAGED") from None


def write_labels(directory: str, labels: list[Label]) -> None:
    for label in labels:
        path = folder_of(directory, label.shard) / _LABEL
        with disk.writing(path, "the cluster was not changed"):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            disk.start_draft(path).write_text(json.dumps(label._asdict()) + "\n")
            disk.publish_draft(path)


def remove_folder(directory: str, shard: int) -> None:
    """Of a shard that has left. It is renamed first, so that a crash leaves no part of it to be opened."""
    folder = folder_of(directory, shard)
    with disk.writing(folder, "remove it by hand"):
        shutil.rmtree(left := folder.with_name(f"left-{folder.name}"), ignore_errors=True)
        shutil.rmtree(folder.rename(left))


def own_label(directory: str, cluster: str, shard: int) -> Label:
    """A shard that Ray has moved to a node without its state must not start empty."""
    folder = folder_of(directory, shard)
    if (label := read_label(folder)) is None or (label.cluster, label.shard) != (cluster, shard):
        raise FailedPrecondition(
            f"this node does not have the shard's state in {folder}; mount the directory on every node, or stop the "
            "cluster and start it again, so that each shard is placed with its folder"
        )
    return label


def labels_in(directory: str) -> list[Label]:
    """Those that this machine sees."""
    if Path(directory, JOURNAL).exists():
        raise _refusal(f"{directory} holds the state of a single server, which a cluster would not find")
    labels = []
    for folder in sorted(Path(directory).glob("shard-*")):
        label = read_label(folder)
        if (folder_of(directory, label.shard) != folder) if label else (folder / JOURNAL).exists():
            raise _refusal(f"{folder} has state, but no {_LABEL} that matches its name")
        labels += [label] if label else []
    return labels


def check_labels(directory: str, seen: Mapping[str, list[Label]], count: int) -> tuple[Label, int]:
    """`seen` has each node's labels. If every shard's state is there for `count` shards, this gives the newest label,
    and how many shards to start, which is more while some are joining or leaving.
    """
    labels = {label for each in seen.values() for label in each}
    newest = max(labels, key=lambda label: len(label.resizes))
    if any((label.cluster, label.sizes) != (newest.cluster, newest.sizes[: len(label.sizes)]) for label in labels):
        raise _refusal(f"{directory} has the folders of different clusters")
    shards = newest.sizes[-1]
    if not any(count in (label.sizes[-1], label.stage and label.target) for label in labels):
        raise FailedPrecondition(
            f"{directory} holds the state of {shards} shards. Start with --shards {shards}, and then run "
            f"`tensorsession cluster resize --shards {count}`"
        )
    members = min(set(range(len(labels) + 1)) - {label.shard for label in labels})
    if members < shards:
        raise FailedPrecondition(
            f"no node has {folder_of(directory, members)}; bring its node back, or restore the folder; to start "
            f"that shard empty, make the folder with a copy of another's {_LABEL}, and correct its `shard`"
        )
    return newest, members


def refuse_for_single_server(directory: str) -> None:
    path = Path(directory).expanduser()
    if (path / _LABEL).exists() or (folder_of(str(path), 0) / _LABEL).exists():
        raise _refusal(f"{directory} holds the state of a cluster, which `tensorsession cluster up` opens")


def _refusal(cause: str) -> FailedPrecondition:
    return FailedPrecondition(f"{cause}; nothing was changed; choose another --state-dir")
