"""Random sequences of calls give what a simple model of maps, handles and TensorArrays gives."""

import contextlib

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tensorsession as ts
from tensorsession import errors

CAPACITY, MEMORY_LIMIT, ARRAY_SIZE = 4, 100_000, 3
keys = st.integers(-1, 5)
# A tensor is its length and its one value. The largest travel as payloads.
tensors = st.tuples(st.sampled_from([0, 1, 7, 40_000]), st.integers(0, 255))


def array_of(tensor):
    return np.full(*tensor, np.uint8)


def same(array, tensor):
    return array.dtype == np.uint8 and np.array_equal(array, array_of(tensor))


def size_of(items):
    return sum(length for length, _ in items.values())


def outcome(error):
    return pytest.raises(error) if error else contextlib.nullcontext()


class Machine(RuleBasedStateMachine):
    def __init__(self, session):
        super().__init__()
        self.session = session
        self.handles, self.takes = [], []
        self.items, self.taken, self.closed = {}, set(), False  # items in the order of their puts, taken ones too
        self.versions, self.unseen = {}, set()  # the last that was seen of each key, and the keys put since
        self.array, self.written, self.was_read = session.tensor_array("uint8", ARRAY_SIZE), {}, set()

    @initialize(ordered=st.booleans())
    def open_map(self, ordered):
        self.ordered = ordered
        self.map = self.session.staging_map(capacity=CAPACITY, memory_limit=MEMORY_LIMIT, ordered=ordered)

    def teardown(self):
        for block, _ in self.takes:
            block.__exit__(None, None, None)
        self.session.staging_map().delete()
        self.session.tensor_array_close(self.array)
        self.handles.clear()
        assert self.session.stats().held_bytes == 0

    @property
    def ready(self):
        ready = [key for key in self.items if key not in self.taken]
        return sorted(ready) if self.ordered else ready

    def batch(self, count):
        """The keys that a consumer gets now, or else its error."""
        if count > CAPACITY:
            return None, errors.InvalidArgument
        if len(self.ready) >= (1 if self.closed else count):
            return self.ready[:count], None
        return None, errors.OutOfRange if self.closed and not self.taken else errors.DeadlineExceeded

    def check_items(self, got, expected):
        assert [key for key, _ in got] == expected and all(same(item, self.items[key]) for key, item in got)

    @rule(batch=st.dictionaries(keys, tensors, min_size=1, max_size=3), replace=st.booleans())
    def put(self, batch, replace):
        after = self.items | batch  # a replaced item keeps its place
        refusals = [
            (self.closed, errors.FailedPrecondition),
            (size_of(batch) > MEMORY_LIMIT, errors.ResourceExhausted),
            (not replace and batch.keys() & self.items.keys(), errors.AlreadyExists),
            (len(after) > CAPACITY or size_of(after) > MEMORY_LIMIT, errors.DeadlineExceeded),
        ]
        with outcome(next((error for applies, error in refusals if applies), None)):
            pairs = [(key, array_of(tensor)) for key, tensor in batch.items()]
            if len(pairs) == 1:
                self.map.put(*pairs[0], timeout=0, replace=replace)
            else:
                self.map.put_many(pairs, timeout=0, replace=replace)
            self.items = after
            self.unseen |= batch.keys()
            self.taken -= batch.keys()
            self.takes = [(block, [key for key in taken if key not in batch]) for block, taken in self.takes]

    @precondition(lambda self: self.items)
    @rule(which=st.integers(0, 3), tensor=tensors)
    def replace_an_item_that_is_there(self, which, tensor):
        self.put({list(self.items)[which % len(self.items)]: tensor}, replace=True)

    @rule(key=keys)
    def peek_newer(self, key):
        is_newer = key in self.items and key in self.unseen
        missing = errors.OutOfRange if self.closed and not is_newer else errors.DeadlineExceeded
        with outcome(None if is_newer and key in self.ready else missing):
            found = self.map.peek_newer(key, self.versions.get(key, 0), timeout=0)
            self.check_items([(found.key, found.item)], [key])
            assert found.version > self.versions.get(key, 0)
            self.versions[key] = found.version
            self.unseen.remove(key)

    @precondition(lambda self: self.items)
    @rule(which=st.integers(0, 3))
    def peek_newer_at_an_item_that_is_there(self, which):
        self.peek_newer(list(self.items)[which % len(self.items)])

    @rule(key=keys, removes=st.booleans())
    def pop_or_peek_a_key(self, key, removes):
        missing = errors.OutOfRange if self.closed and key not in self.taken else errors.DeadlineExceeded
        with outcome(None if key in self.ready else missing):
            self.check_items([(self.map.pop if removes else self.map.peek)(key, timeout=0)], [key])
            if removes:
                del self.items[key]

    @rule(count=st.sampled_from([1, 1, 2, 3, 5]))
    def pop_any(self, count):
        expected, error = self.batch(count)
        with outcome(error):
            self.check_items([self.map.pop(timeout=0)] if count == 1 else self.map.pop_many(count, timeout=0), expected)
            self.items = {key: tensor for key, tensor in self.items.items() if key not in expected}

    @rule(count=st.integers(1, 2))
    def take(self, count):
        expected, error = self.batch(count)
        with outcome(error):
            block = self.map.take(count, timeout=0)
            self.check_items(block.__enter__(), expected)
            self.takes.append((block, expected))
            self.taken |= set(expected)

    @precondition(lambda self: self.takes)
    @rule(which=st.integers(0, 3), completes=st.booleans())
    def end_take(self, which, completes):
        block, taken = self.takes.pop(which % len(self.takes))
        block.__exit__(*((None, None, None) if completes else (KeyError, KeyError(), None)))
        self.taken -= set(taken)
        for key in taken if completes else ():
            del self.items[key]

    @precondition(lambda self: self.items or self.closed)
    @rule(clears=st.booleans())
    def close_or_clear(self, clears):
        self.closed = not clears
        if clears:
            assert self.session.map_clear().dropped_items == len(self.items)
            self.items, self.taken, self.takes = {}, set(), [(block, []) for block, _ in self.takes]
        else:
            self.map.close()

    @rule(tensor=tensors)
    def put_tensor(self, tensor):
        self.handles.append((self.session.put(array_of(tensor)), tensor))

    @precondition(lambda self: self.handles)
    @rule(which=st.integers(0, 9), action=st.sampled_from(["keep", "delete", "drop"]))
    def use_handle(self, which, action):
        handle, (length, value) = self.handles.pop(which % len(self.handles))
        assert same(self.session.get(handle), (length, value))
        if action == "keep":
            (kept,) = self.session.run([ts.keep(handle + 1)]).outputs
            self.handles += [(handle, (length, value)), (kept, (length, (value + 1) % 256))]
        elif action == "delete":
            self.session.delete_session_tensor(handle)
            with outcome(errors.InvalidArgument):
                self.session.get(handle)

    @rule(index=st.integers(-1, ARRAY_SIZE), tensor=tensors)
    def write(self, index, tensor):
        free = 0 <= index < ARRAY_SIZE and index not in self.written and index not in self.was_read
        with outcome(None if free else errors.InvalidArgument):
            self.array.write(index, array_of(tensor))
            self.written[index] = tensor

    @rule(index=st.integers(-1, ARRAY_SIZE))
    def read(self, index):
        with outcome(None if index in self.written else errors.InvalidArgument):
            assert same(self.array.read(index), self.written.pop(index))
            self.was_read.add(index)

    @invariant()
    def the_counts_agree(self):
        held = [*self.items.values(), *self.written.values(), *(tensor for _, tensor in self.handles)]
        stats, map_stats = self.session.stats(), self.map.stats()
        assert (stats.held_bytes, stats.handles) == (sum(length for length, _ in held), len(self.handles))
        assert (map_stats.size, map_stats.taken, map_stats.closed) == (len(self.ready), len(self.taken), self.closed)


def test_random_calls_agree_with_the_model(session):
    run_state_machine_as_test(lambda: Machine(session), settings=settings(max_examples=settings().max_examples // 4))
