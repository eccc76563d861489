"""The frame parser, with no server."""

from hypothesis import given
from hypothesis import strategies as st

from support.frame_fuzzing import check, valid_streams

STREAMS = list(valid_streams())


@given(st.lists(st.sampled_from(STREAMS), max_size=3), st.integers(1, 99))
def test_frames_are_read_whole_however_the_reads_cut_them(streams, read_size):
    events = check(b"".join(streams), read_size)
    assert sum(len(event) == 4 for event in events) == len(streams) == len(events) / 3


@given(st.sampled_from(STREAMS), st.lists(st.tuples(st.integers(0, 250), st.binary(max_size=3)), max_size=3))
def test_damaged_frames_give_an_error_or_end_the_connection(stream, changes):
    data = bytearray(stream)
    for position, replacement in changes:
        data[position : position + 1] = replacement
    check(bytes(data))
