"""The decoder of a state directory, on seeded damage: it loads or refuses, and never crashes or hangs.

It runs in this process, as a server for each case would take minutes. TENSORSESSION_FUZZ_CASES makes a long run.
"""

import asyncio
import copy
import json
import os
import random
import re
import shutil
import zlib
from pathlib import Path

import pytest

from tensorsession import errors
from tensorsession_server.limits import Limits
from tensorsession_server.memory.identity import LEAST_TOKEN
from tensorsession_server.resources.staging_map.images import images_of
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.sessions.host import Host
from tensorsession_server.storage.capture import capture, records_of
from tensorsession_server.storage.directory import load
from tensorsession_server.storage.log import Log
from tensorsession_server.storage.segment import FORMAT, Record, Segment
from tensorsession_server.storage.snapshot_file import SnapshotFile

STATE, OLD_STATE = (Path(__file__).with_name(f"format_{number}") / "state" for number in (FORMAT, 2))
(SEGMENT,) = (path.name for path in STATE.glob("journal.db.*"))
CASES = int(os.environ.get("TENSORSESSION_FUZZ_CASES", 300))
ODD_VALUES = [None, True, -1, 0, 1, 7, 2**31, 2**62, -(2**63), 1.5, float("nan"), "", "map", "string", b""]
ODD_VALUES += [[], {}, [[]], [2**40, 2**40], [0] * 70, "variant", "more"]

pytestmark = [pytest.mark.long, pytest.mark.timeout(120 + CASES)]


def loaded(directory):
    """All of the state, as the next snapshot would have it, or None if it is refused."""

    async def run():
        host = Host(Limits(max_memory=2**26))
        documents, outside = capture(host, load(directory, host).loader.sessions), {}
        durable = [found for _, _, found in host.tenant("default").containers if isinstance(found, StagingMap)]
        documents += [{"kind": "map", "entries": images_of(found)} for found in durable]
        records = [
            *records_of(documents, outside),
            *(each() if callable(each) else each for _, each in outside.values()),
        ]
        blobs = [blob.tobytes() for record in records for blob in record.blobs]
        return [re.sub(rb"\d{19}", b"token", record.about.get("text", b"")) for record in records], blobs

    try:
        return asyncio.run(run())
    except (errors.DataLoss, errors.FailedPrecondition, errors.ResourceExhausted) as error:
        assert "\n" not in error.message
        return None


def damage_bytes(data, chance):
    data = bytearray(data)
    used = [position for position, byte in enumerate(data) if byte]
    for _ in range(chance.choice((1, 1, 3, 20))):
        position = chance.choice(used if chance.random() < 0.8 else range(120))
        length = chance.choice((1, 1, 1, 4, 600))
        start = chance.randrange(len(data) - length)
        filler = chance.choice((chance.randbytes(length), bytes(length), data[start : start + length]))
        data[position : position + length] = filler
    return data[: chance.randrange(len(data))] if chance.random() < 0.05 else data


def damage_value(value, chance):
    if isinstance(value, list | dict) and value and chance.random() < 0.92:
        place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if chance.random() < 0.05:
            del value[place]
        else:
            value[place] = damage_value(value[place], chance)
        return value
    return (
        value + chance.choice((-1, 1, 8)) if type(value) is int and chance.random() < 0.5 else chance.choice(ODD_VALUES)
    )


@pytest.mark.parametrize(
    "path", [STATE / "snapshot.db", STATE / SEGMENT, OLD_STATE / "snapshot.db", OLD_STATE / "journal.db"]
)
def test_damaged_bytes_are_refused_unless_they_were_unused(tmp_path, path):
    directory, name = shutil.copytree(path.parent, tmp_path / "state"), path.name
    whole, expected, chance = path.read_bytes(), loaded(directory), random.Random(name)
    outcomes = []
    for _ in range(CASES):
        (directory / name).write_bytes(damage_bytes(whole, chance))
        outcomes.append(loaded(directory))
    assert expected
    assert all(outcome in (None, expected) for outcome in outcomes)
    assert outcomes.count(None) > CASES // 4


def damage_record(record, chance):
    about, blobs = copy.deepcopy(record.about), record.blobs
    if blobs and chance.random() < 0.15:
        blobs = [blob[: chance.randrange(len(blob) + 1)] if chance.random() < 0.3 else blob for blob in blobs]
    elif "text" in about and chance.random() < 0.9:
        text = json.dumps(damage_value(json.loads(about["text"]), chance), default=lambda _: "")
        about["text"] = text.encode()
    else:
        about = damage_value(about, chance)
    return Record(about, blobs)


def write_snapshot(directory, records):
    outside = {token: (0, record) for token, record in records.items() if token >= LEAST_TOKEN}
    documents = [record for number, record in records.items() if number < LEAST_TOKEN]
    SnapshotFile(directory / "snapshot.db").write(documents, outside)


def write_journal(directory, records):
    (directory / SEGMENT).unlink()
    segment = Segment.create(directory / SEGMENT)
    segment.append(1, [(0, Record({"live": zlib.compress(b"")}))])
    segment.append(2, records.items())


@pytest.mark.parametrize("write", [write_snapshot, write_journal])
def test_wrong_records_with_right_checksums_do_no_harm(tmp_path, write):
    directory = shutil.copytree(STATE, tmp_path / "state")
    (directory / "journal.mark").unlink()
    if write is write_snapshot:
        file = SnapshotFile(directory / "snapshot.db")
        places = dict(enumerate(file.load(), 1)) | file.places
    else:
        (journal := Log(directory)).load()
        places = journal.places
    records = {number: place.read() for number, place in places.items()}
    chance, refused = random.Random(write.__name__), 0
    for _ in range(CASES):
        number = chance.choice(list(records))
        write(directory, {**records, number: damage_record(records[number], chance)})
        refused += loaded(directory) is None
    assert CASES // 4 < refused < CASES
