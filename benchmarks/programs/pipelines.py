"""Programs that read datasets, hash text and write checkpoints."""

import numpy as np
import tensorflow.compat.v1 as tf

from programs.parts import dense, floats, program, train


@program()
def dataset_and_checkpoint():
    """Trains from a shuffled dataset, and saves after each step."""
    random = np.random.default_rng(0)
    examples = random.integers(256, size=(2000, 196), dtype=np.uint8), random.integers(10, size=2000)
    dataset = tf.data.Dataset.from_tensor_slices(examples).shuffle(500, seed=1).repeat()
    dataset = dataset.map(lambda pixels, label: (tf.cast(pixels, tf.float32) / 255, label)).batch(64).prefetch(1)
    iterator = tf.data.make_initializable_iterator(dataset)
    pixels, labels = iterator.get_next()
    loss = tf.losses.sparse_softmax_cross_entropy(labels, dense(dense(pixels, 128, "hidden", tf.nn.relu), 10, "output"))
    step, saver = train(loss, tf.train.AdamOptimizer()), tf.train.Saver(max_to_keep=None)
    step.prepare = lambda session, folder: session.run(iterator.initializer)
    step.finish = lambda session, folder: saver.save(session, f"{folder}/model", write_meta_graph=False)
    return step


@program()
def wide_and_deep():
    """Hashed words and numbers, as feature columns have them."""
    text, numbers = tf.placeholder(tf.string, [None]), tf.placeholder(tf.float32, [None, 8])
    clicked = tf.placeholder(tf.float32, [None, 1])
    words = tf.string_split(text)
    ids = tf.SparseTensor(words.indices, tf.strings.to_hash_bucket_fast(words.values, 10_000), words.dense_shape)
    wide = tf.nn.embedding_lookup_sparse(tf.get_variable("wide", [10_000, 1]), ids, None, combiner="sum")
    vectors = tf.nn.embedding_lookup_sparse(tf.get_variable("deep", [10_000, 16]), ids, None, combiner="mean")
    deep = dense(dense(tf.concat([vectors, numbers], 1), 64, "hidden", tf.nn.relu), 1, "output")
    loss = tf.losses.sigmoid_cross_entropy(clicked, wide + deep)

    def feeds(random):
        lines = [" ".join(f"word{number}" for number in row) for row in random.zipf(1.3, (128, 5))]
        return {text: lines, numbers: floats(random, 128, 8), clicked: random.integers(2, size=(128, 1))}

    return train(loss, tf.train.AdagradOptimizer(0.05), feeds)
