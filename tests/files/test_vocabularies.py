"""Tables from text files, and warm starts."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

LINES = b"one\t1\t0.5\r\ntwo words\t-2\t1e3\n\xff\t 30 \tinf"
WORDS = (tf.string, -2, tf.int64, -1)


@pytest.mark.parametrize(
    ("content", "columns", "options"),
    [
        (LINES, WORDS, {}),
        (LINES, WORDS, {"vocab_size": 2, "value_index_offset": 5}),
        (LINES, WORDS, {"vocab_size": 4}),
        (LINES, (tf.int64, -1, tf.string, -2), {"value_index_offset": 2}),
        (LINES, (tf.string, 0, tf.float32, 2), {}),
        (LINES, (tf.string, 0, tf.int32, 1), {"value_index_offset": 2}),
        (LINES, (tf.int64, 1, tf.float64, 2), {"value_index_offset": 2}),
        (LINES, (tf.string, 0, tf.int64, 2), {}),
        (LINES, (tf.string, 0, tf.int64, 3), {}),
        (b"a,b\n,d\n", (tf.string, 0, tf.string, 1), {"delimiter": ","}),
        (b"7\n8\n", (tf.int64, -2, tf.int64, -1), {}),
        (b"7\n1_0\n", (tf.int64, -2, tf.int64, -1), {}),
        (b"a\t99999999999\n", (tf.string, 0, tf.int32, 1), {}),
        (b"a\n\nb\n", WORDS, {}),
        (b"a\nb\na\n", WORDS, {}),
        (b"", WORDS, {}),
        (b"x" * 200_000 + b"\n" + b"\n".join(b"%d" % number for number in range(30_000)), WORDS, {}),
    ],
    ids=range(17),
)
def test_a_table_is_filled_from_a_file_as_in_tensorflow(same, local, remote, folder, content, columns, options):
    (folder / "words").write_bytes(content)
    initializer = tf.lookup.TextFileInitializer(str(folder / "words"), *columns, **options)
    table = tf.lookup.StaticHashTable(initializer, tf.zeros([], columns[2]))

    if same(table.initializer) is None:
        same(table.initializer)  # which may be run again
        ours, theirs = (dict(zip(*session.run(table.export()), strict=True)) for session in (remote, local))
        assert ours == theirs


def test_a_warm_start_follows_the_words_to_their_new_rows(same, local, folder):
    (folder / "old").write_text("a\nb\nc\nd\n")
    (folder / "new").write_text("d\nx\na\nc\ny\n")
    old = tf.get_variable("old", initializer=np.arange(8, dtype=np.float32).reshape(4, 2))
    local.run(old.initializer)
    path = tf.train.Saver([old]).save(local, str(folder / "model"), write_meta_graph=False)
    rows = tf.get_variable("rows", [6, 2], partitioner=tf.fixed_size_partitioner(2))
    copy = tf.get_variable("copy", [4, 2])
    vocabulary = tf.train.VocabInfo(str(folder / "new"), 5, 1, str(folder / "old"), 3, tf.ones_initializer())

    tf.train.warm_start(path, ["rows", "copy"], {"rows": vocabulary}, {"rows": "old", "copy": "old"})

    same(tf.global_variables_initializer())
    assert same([tf.convert_to_tensor(rows), copy])[0] == [[1, 1], [1, 1], [0, 1], [4, 5], [1, 1], [1, 1]]

    def remapped(rows, columns, fill):
        return tf.raw_ops.LoadAndRemapMatrix(
            ckpt_path=path,
            old_tensor_name="old",
            row_remapping=rows,
            col_remapping=columns,
            initializing_values=fill,
            num_rows=len(rows),
            num_cols=len(columns) or 2,
        )

    assert same(remapped([3, -1], [1, -1, 0], [-1.0, -2, -3, -4])) == [[7, -1, 6], [-2, -3, -4]]
    for wrong in [([0, 0], [], []), ([-1], [], [1.0]), ([0], [], [1.0])]:
        assert issubclass(same(remapped(*wrong)), tf.errors.OpError)


def test_feature_columns_and_a_table_of_the_older_form_read_a_vocabulary(same, folder):
    (folder / "words").write_text("a\nb\nc\n")
    column = tf.feature_column.categorical_column_with_vocabulary_file("word", str(folder / "words"), num_oov_buckets=2)
    counts = tf.feature_column.input_layer({"word": [["c", "x", "c"]]}, [tf.feature_column.indicator_column(column)])
    table = tf.raw_ops.HashTable(key_dtype=tf.string, value_dtype=tf.int64)
    fill = tf.raw_ops.InitializeTableFromTextFile(
        table_handle=table, filename=str(folder / "words"), key_index=-2, value_index=-1
    )
    found = tf.raw_ops.LookupTableFind(table_handle=table, keys=["b", "x"], default_value=tf.constant(-1, tf.int64))

    same([tf.tables_initializer(), fill])

    assert same(counts)[0][:3] == [0, 0, 2] and same(found) == [1, -1]
