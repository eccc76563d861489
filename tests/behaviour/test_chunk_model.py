"""However items come to lie in chunks, a map behaves as a plain dict of them would."""

import random

import numpy as np
import pytest

import tensorsession as ts


class Trial:
    """An item is its serial number. `items` is in the order of the puts, and has the taken ones too."""

    def __init__(self, session, seed):
        self.session, self.random = session, random.Random(seed)
        self.map = session.staging_map(shared_name="model")
        self.items, self.takes, self.serial, self.ordered = {}, [], 0, False

    def ready(self):
        taken = {key for _, keys in self.takes for key in keys}
        keys = [key for key in self.items if key not in taken]
        return sorted(keys) if self.ordered else keys

    def put(self):
        count, start = self.random.choice([1, 3, 8, 20, 70]), self.random.randrange(-50, 400)
        stated = [None, range(start, start + count), self.random.sample(range(400), count)]
        keys, values = self.random.choice(stated), np.arange(self.serial, self.serial + count)
        self.serial += count
        if keys is not None and self.items.keys() & keys:
            with pytest.raises(ts.errors.AlreadyExists):
                self.map.put_batch(values, keys)
            keys = [key for key in keys if key not in self.items]
            values = values[: len(keys)]
        self.items.update(zip(self.map.put_batch(values, keys).tolist(), values.tolist(), strict=True))

    def put_singles(self):
        """The odd one out keeps them from being sent as a stack."""
        values = [np.array(self.serial + n) for n in range(300)]
        self.serial += 300
        keys = self.map.put_many([*((None, value) for value in values), (None, {"odd": 1})])
        self.map.pop(keys.pop())
        self.items.update(zip(keys, values, strict=True))

    def replace(self):
        key = self.random.choice([*self.items, 0])
        self.serial = self.items[key] = self.serial + 1
        self.map.put(key, self.serial, replace=True)
        self.takes = [(block, [each for each in keys if each != key]) for block, keys in self.takes]

    def pop_keys(self):
        for key in self.random.sample(ready := self.ready(), min(len(ready), 6)):
            assert self.map.pop(key, timeout=0) == (key, self.items.pop(key))

    def consume(self):
        count = self.random.choice([1, 5, 30, 200])
        if not (keys := self.ready()[:count]):
            return
        block = self.map.take_batch(count, min_count=1) if self.random.random() < 0.5 else None
        batch = block.__enter__() if block else self.map.pop_batch(count, min_count=1)
        assert (batch.keys.tolist(), batch.data.tolist()) == (keys, [self.items[key] for key in keys])
        if block:
            self.takes.append((block, keys))
        else:
            self.remove(keys)

    def end_take(self):
        if self.takes:
            block, keys = self.takes.pop(self.random.randrange(len(self.takes)))
            commits = self.random.random() < 0.5
            block.__exit__(*((None, None, None) if commits else (KeyError, KeyError(), None)))
            self.remove(keys * commits)

    def iterate(self):
        keys = self.ready()[:5]
        if len(keys) == 5:
            items = self.map.items(prefetch=12)
            assert [next(items)[0] for _ in keys] == keys
            items.close()
            self.remove(keys)

    def order(self):
        self.ordered = bool(self.session.staging_map(shared_name="model", ordered=True))

    def clear(self):
        assert self.map.clear().dropped_items == len(self.items)
        self.items, self.takes = {}, [(block, []) for block, _ in self.takes]

    def remove(self, keys):
        for key in keys:
            del self.items[key]


@pytest.mark.parametrize("seed", range(4))
def test_random_batches_agree_with_the_model(session, way, seed):
    trial = Trial(session, f"{way}{seed}")
    weights = {trial.put: 30, trial.put_singles: 2, trial.replace: 8, trial.pop_keys: 10, trial.consume: 25}
    weights |= {trial.end_take: 15, trial.iterate: 3, trial.order: 0.7, trial.clear: 0.7}
    for step in trial.random.choices(list(weights), list(weights.values()), k=150):
        step()
        assert trial.map.keys() == trial.ready()
        assert session.stats().held_bytes == 8 * len(trial.items)
    while trial.takes:
        trial.end_take()
