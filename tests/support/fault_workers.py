"""A producer or a consumer of the fault test: `python fault_workers.py ROLE NUMBER SEED TARGET MAP LOG`.

It ends when the map is closed. Any error that the guarantees do not allow ends it with a traceback.
"""

import itertools
import json
import os
import random
import sys

import numpy as np

import tensorsession as ts


def item_for(producer, serial):
    length = 20_000 if serial % 1000 == 999 else 8  # now and then, one that travels in chunks
    return {"name": np.int64([producer, serial]), "data": np.arange(length) * (serial + 1) + producer}


def produce(staging, number, chance, note):
    serials = itertools.count()
    while True:
        batch = [(number, next(serials)) for _ in range(chance.choice((1, 20, 100, 200)))]
        note("put", batch)
        try:  # the server chooses the keys, so that nothing but the call id stops a second copy
            if len(batch) == 1:
                staging.put(None, item_for(*batch[0]))
            else:
                staging.put_many([(None, item_for(*name)) for name in batch])
        except ts.errors.SessionRestored:
            note("refused")
        except ts.errors.FailedPrecondition as error:
            if error.reason != "MAP_CLOSED":
                raise
            return note("refused")
        else:
            note("acknowledged")


def consume(staging, number, chance, note):
    while True:
        try:
            with staging.take(chance.choice((1, 30, 150))) as items:
                names = [item["name"].tolist() for _, item in items]
                for name, (_, item) in zip(names, items, strict=True):
                    if not np.array_equal(item["data"], item_for(*name)["data"]):
                        note("damaged", [name])
                note("commit", names)
        except ts.errors.OutOfRange:
            return
        except ts.errors.Aborted as error:
            if error.reason not in ("TAKE_ENDED", "TAKE_PARTLY_ENDED", "SESSION_RESTORED"):
                raise
            note("in part" if error.reason == "TAKE_PARTLY_ENDED" else "refused")
        else:
            note("acknowledged")


def open_map(target, settings):
    while True:
        try:
            session = ts.connect(target, transport="stream", timeout=None, reconnect_timeout=None, close_on_exit=False)
            return session.staging_map(**settings)
        except ts.errors.Aborted as error:
            if error.reason not in ("SERVER_RESTARTED", "SESSION_RESTORED"):
                raise


def main(role, number, seed, target, settings, path):
    log = os.open(path, os.O_WRONLY | os.O_APPEND)

    def note(event, items=()):
        os.write(log, json.dumps([event, items]).encode() + b"\n")

    work = {"producer": produce, "consumer": consume}[role]
    work(open_map(target, json.loads(settings)), int(number), random.Random(f"{seed} {number}"), note)


if __name__ == "__main__":
    main(*sys.argv[1:])
