"""The decoder of a state directory, on seeded damage: it loads or refuses, and never crashes or hangs.

It runs in this process, as a server for each case would take minutes. TENSORSESSION_FUZZ_CASES makes a long run.
"""

import asyncio
import contextlib
import json
import os
import random
import shutil
from pathlib import Path

import pytest

from tensorsession import errors
from tensorsession_server.limits import Limits
from tensorsession_server.sessions.host import Host
from tensorsession_server.storage.capture import capture, records_of
from tensorsession_server.storage.directory import load
from tensorsession_server.storage.record_file import Record, RecordFile

STATE = Path(__file__).with_name("format_2") / "state"
CASES = int(os.environ.get("TENSORSESSION_FUZZ_CASES", 300))
ODD_VALUES = [None, True, -1, 0, 1, 7, 2**31, 2**62, -(2**63), 2**200, 1.5, float("nan"), "", "map", "string", "\ud800"]
ODD_VALUES += [[], {}, [[]], [2**40, 2**40], [0] * 70, "variant", "more"]

pytestmark = pytest.mark.timeout(120 + CASES)


def loaded(directory):
    """All of the state, as the next snapshot would have it, or None if it is refused."""

    async def run():
        host = Host(Limits(max_memory=2**26))
        _, loader = load(directory, host)
        documents = capture(host, loader.sessions)
        return [(record.text, [blob.tobytes() for blob in record.blobs]) for record in records_of(documents)]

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


@pytest.mark.parametrize("name", ["snapshot.db", "journal.db"])
def test_damaged_bytes_are_refused_unless_they_were_unused(tmp_path, name):
    directory = shutil.copytree(STATE, tmp_path / "state")
    whole, expected, chance = (directory / name).read_bytes(), loaded(directory), random.Random(name)
    outcomes = []
    for _ in range(CASES):
        (directory / name).write_bytes(damage_bytes(whole, chance))
        outcomes.append(loaded(directory))
    assert expected
    assert all(outcome in (None, expected) for outcome in outcomes)
    assert outcomes.count(None) > CASES // 4


@pytest.mark.parametrize("name", ["snapshot.db", "journal.db"])
def test_wrong_records_with_right_checksums_do_no_harm(tmp_path, name):
    directory = shutil.copytree(STATE, tmp_path / "state")
    (directory / "journal.mark").unlink()
    with contextlib.closing(RecordFile.for_reading(directory / name)) as file:
        records = {record.number: Record(record.text, record.read_blobs()) for record in file}
    chance, refused = random.Random(name), 0
    for _ in range(2 * CASES):
        number = chance.choice(list(records))
        text, blobs = records[number]
        if blobs and chance.random() < 0.15:
            blobs = [blob[: chance.randrange(len(blob) + 1)] if chance.random() < 0.3 else blob for blob in blobs]
        else:
            text = json.dumps(damage_value(json.loads(text), chance)).encode()
        for path in directory.glob(f"{name}*"):
            path.unlink()
        RecordFile.create(directory / name, {**records, number: Record(text, blobs)}.items(), page_size=1024)
        refused += loaded(directory) is None
    assert CASES // 2 < refused < 2 * CASES
