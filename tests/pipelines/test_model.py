"""Random calls on a map with consumer groups, beside a model of a few dicts, with restarts between them."""

import contextlib
import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest

import tensorsession as ts
from support.restarts import StoringServer
from tensorsession import errors

GROUPS, MAX_ATTEMPTS = ("a", "b", "c"), 4


@dataclass(eq=False)
class Modelled:
    fields: dict
    done: set = field(default_factory=set)
    out: set = field(default_factory=set)
    failures: dict = field(default_factory=lambda: dict.fromkeys(GROUPS, 0))


class Trial:
    def __init__(self, seed, stored, **settings):
        self.random, self.stored, self.settings = random.Random(seed), stored, settings
        self.items, self.dead, self.takes, self.serial = {}, [], [], 0
        self.connect()

    def connect(self):
        self.session = ts.connect(self.stored.target)
        rules = {"consumer_groups": GROUPS, "max_attempts": MAX_ATTEMPTS, "dead_letter": "dead"}
        self.map = self.session.staging_map(shared_name="m", **rules, **self.settings)

    def put(self):
        kind, count = self.random.choice(["batch", "alike", "ragged", "large"]), self.random.choice([1, 9, 40, 300])
        numbers = range(self.serial, self.serial + (min(count, 3) if kind == "large" else count))
        self.serial = numbers.stop
        width = {"ragged": lambda n: n % 3, "large": lambda n: 3000}.get(kind, lambda n: 2)
        rows = [{"n": n, "id": self.random.randrange(n // 20, n // 20 + 2), "data": [n] * width(n)} for n in numbers]
        keys = [n ^ 5 for n in numbers]
        if kind == "batch":
            self.map.put_batch({name: [row[name] for row in rows] for name in rows[0]}, keys)
        else:
            for key, row in zip(keys, rows, strict=True):
                self.map.put(key, row | {"data": np.array(row["data"], int)})
        self.items |= {key: Modelled(row) for key, row in zip(keys, rows, strict=True)}

    def replace(self):
        if self.items:
            key, self.serial = self.random.choice(list(self.items)), self.serial + 1
            self.items[key] = Modelled({"n": self.serial - 1, "id": 0})
            self.map.put(key, self.items[key].fields, replace=True)

    def drop(self):
        limit = self.random.randrange(self.serial // 3 + 1)
        kept = {key: item for key, item in self.items.items() if item.fields["n"] >= limit}
        assert self.map.drop_below("n", limit) == len(self.items) - len(kept)
        self.items = kept

    def expected(self, group, wanted, size, count):
        order = sorted(self.items) if self.settings.get("ordered") else list(self.items)
        free = [key for key in order if group not in self.items[key].done | self.items[key].out]
        ready = [key for key in free if set(wanted or ()) <= self.items[key].fields.keys()]
        suspects = [key for key in ready if self.items[key].failures[group] >= MAX_ATTEMPTS - 2]
        if not size:
            return suspects[:1] or ready[:count]
        ready, chosen = suspects + [key for key in ready if key not in suspects], []
        while len(chosen) < count:
            ids = [self.items[key].fields["id"] for key in ready]
            counts = Counter(ids)
            if (first := next((each for each in ids if counts[each] >= size), None)) is None:
                break
            chosen += [key for key, each in zip(ready, ids, strict=True) if each == first][:size]
            ready = [key for key in ready if key not in chosen]
            if chosen[0] in suspects:
                break
        return chosen

    def take(self):
        group, size = self.random.choice(GROUPS), self.random.choice([None, None, 3])
        wanted = self.random.choice([None, ["n"], ["data", "n"], ["n", "by a"], ["by b"]])
        count = self.random.choice([1, 4, 30, 90]) * (size or 1)
        expected = self.expected(group, wanted, size, count)
        options = {"consumer_group": group, "fields": wanted, "group_by": size and "id", "group_size": size}
        taking = self.map.take(len(expected) or count, timeout=0, **options)
        if not expected:
            with pytest.raises(errors.DeadlineExceeded), taking:
                pass
            return
        items = taking.__enter__()
        assert [key for key, _ in items] == expected
        for (key, item), attempts in zip(items, items.attempts, strict=True):
            known = self.items[key]
            assert {name: value.tolist() for name, value in item.items()} == {
                name: known.fields[name] for name in wanted or known.fields
            }
            assert attempts == known.failures[group] + 1
            known.out.add(group)
        self.takes.append((taking, items, group, size or 1, {key: self.items[key] for key in expected}))

    def end(self, fails=None):
        if not self.takes:
            return
        taking, items, group, unit, taken = self.takes.pop(self.random.randrange(len(self.takes)))
        fails = self.random.random() < 0.4 if fails is None else fails
        returned = list(taken)[: unit * self.random.choice([0, 0, 1])]
        added = [key for key in taken if self.random.random() < 0.9] * self.random.choice([0, 1, 1])
        for key in returned:
            items.give_back(key)
        for key in added:
            items.add_fields(key, {f"by {group}": key + 0.5})
        with contextlib.suppress(KeyError):
            taking.__exit__(*((KeyError, KeyError(), None) if fails else (None,) * 3))
        for key, item in taken.items():
            if self.items.get(key) is not item:
                continue
            item.out.remove(group)
            if fails or key in returned:
                item.failures[group] += 1
                if item.failures[group] >= MAX_ATTEMPTS and (not fails or len(taken) == unit):
                    self.dead.append(self.items.pop(key).fields["n"])
            else:
                item.done.add(group)
                item.fields |= {f"by {group}": key + 0.5} if key in added else {}
                if len(item.done) == len(GROUPS):
                    del self.items[key]

    def restart(self):
        while self.takes:
            self.end()
        self.session.close()
        self.stored.crash() if self.settings.get("durable") else self.stored.restart()
        self.connect()

    def check(self):
        stats = self.map.stats()
        assert (stats.size, stats.total_dead_lettered) == (len(self.items), len(self.dead))
        assert {name: each.backlog for name, each in stats.consumer_groups.items()} == {
            group: sum(group not in item.done | item.out for item in self.items.values()) for group in GROUPS
        }


@pytest.mark.parametrize(
    ("seed", "settings"),
    [(0, {}), (1, {"durable": True}), (2, {"ordered": True}), (3, {"durable": True, "ordered": True, "spill": True})],
)
def test_a_map_with_consumer_groups_does_as_its_model(tmp_path, seed, settings):
    stored = StoringServer(tmp_path)
    try:
        trial = Trial(seed, stored, **settings)
        steps = [trial.put, trial.replace, trial.drop, trial.take, trial.end]
        for _ in range(3):
            for step in trial.random.choices(steps, [3, 1, 0.3, 30, 28], k=200):
                step()
                trial.check()
            trial.restart()
        assert trial.dead and trial.map.stats().total_popped
        dead = trial.session.staging_map(shared_name="dead")
        assert [letter["item"]["n"] for _, letter in dead.pop_many(len(trial.dead), timeout=0)] == trial.dead
        trial.map.clear()
        assert trial.session.stats().held_bytes == 0
        trial.session.close()
    finally:
        stored.stop()
