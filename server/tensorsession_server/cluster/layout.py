"""A cluster's --state-dir: a folder for each shard, with a label that says whose it is."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tensorsession.errors import DataLoss, FailedPrecondition
from tensorsession_server.storage import disk
from tensorsession_server.storage.log import JOURNAL

_LABEL = "shard.json"


class Label(NamedTuple):
    cluster: str
    shard: int
    shards: int


def folder_of(directory: str, shard: int) -> Path:
    return Path(directory, f"shard-{shard}")


def read_label(folder: Path) -> Label | None:
    path = folder / _LABEL
    try:
        found = json.loads(path.read_bytes())
        return Label(str(found["cluster"]), int(found["shard"]), int(found["shards"]))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise FailedPrecondition(f"cannot read {path}: {error.strerror}", "DISK_ERROR") from None
    except (ValueError, TypeError, KeyError):
        message = f"{path} is damaged; nothing was changed; copy another shard's, and correct its `shard`"
        raise DataLoss(message, "STATE_DAMAGED") from None


def write_labels(directory: str, labels: list[Label]) -> None:
    for label in labels:
        path = folder_of(directory, label.shard) / _LABEL
        with disk.writing(path, "the cluster did not start"):
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            disk.start_draft(path).write_text(json.dumps(label._asdict()) + "\n")
            disk.publish_draft(path)


def own_folder(directory: str, label: Label) -> Path:
    """A shard that Ray has moved to a node without its state must not start empty."""
    folder = folder_of(directory, label.shard)
    if read_label(folder) != label:
        raise FailedPrecondition(
            f"this node does not have the shard's state in {folder}; mount the directory on every node, or stop the "
            "cluster and start it again, so that each shard is placed with its folder"
        )
    return folder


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


def check_labels(directory: str, seen: Mapping[str, list[Label]], count: int) -> str:
    """`seen` has each node's labels. Gives the cluster's id, if every shard's state is there for `count` shards."""
    labels = {label for each in seen.values() for label in each}
    cluster, _, shards = min(labels)
    if any((label.cluster, label.shards) != (cluster, shards) for label in labels):
        raise _refusal(f"{directory} has the folders of different clusters")
    if shards != count:
        raise FailedPrecondition(
            f"{directory} holds the state of {shards} shards; with {count}, maps and keys would be looked for on other "
            f"shards than those that have them. Start with --shards {shards}; or start the new size with another "
            "--state-dir, and copy over what you need"
        )
    if missing := sorted(set(range(count)) - {label.shard for label in labels}):
        raise FailedPrecondition(
            f"no node has {folder_of(directory, missing[0])}; bring its node back, or restore the folder; to start "
            f"that shard empty, make the folder with a copy of another's {_LABEL}, and correct its `shard`"
        )
    return cluster


def refuse_for_single_server(directory: str) -> None:
    path = Path(directory).expanduser()
    if (path / _LABEL).exists() or (folder_of(str(path), 0) / _LABEL).exists():
        raise _refusal(f"{directory} holds the state of a cluster, which `tensorsession cluster up` opens")


def _refusal(cause: str) -> FailedPrecondition:
    return FailedPrecondition(f"{cause}; nothing was changed; choose another --state-dir")
