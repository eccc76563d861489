"""Feature columns and Keras's preprocessing layers run with only the address changed."""

import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from tensorflow.core.protobuf.saved_model_pb2 import SavedModel  # noqa: E402


def test_a_wide_and_deep_model_trains_on_feature_columns(both):
    columns = tf.feature_column
    age = columns.numeric_column("age")
    decade = columns.bucketized_column(age, [20, 30, 45])
    job = columns.categorical_column_with_vocabulary_list("job", ["cook", "pilot"], num_oov_buckets=2)
    words = columns.categorical_column_with_hash_bucket("words", 11)
    level = columns.categorical_column_with_identity("level", 4, default_value=0)
    cross = columns.crossed_column([decade, job, "words"], 23)
    weighted = columns.weighted_categorical_column(level, "weight")
    initializer = tf.random_uniform_initializer(-1, 1, seed=1)
    deep = [
        age,
        decade,
        *map(columns.indicator_column, (job, weighted)),
        *(columns.embedding_column(each, 3, initializer=initializer) for each in (words, cross)),
        *columns.shared_embedding_columns([level, weighted], 2, initializer=initializer),
    ]
    text = tf.placeholder(tf.string, [None])
    features = {
        "age": tf.constant([[18.0], [33.0], [61.0], [30.0]]),
        "job": tf.constant([["cook"], [""], ["poet"], ["pilot"]]),
        "words": tf.string_split(text),
        "level": tf.constant([[1], [3], [9], [2]]),
        "weight": tf.constant([[0.5], [2.0], [1.0], [3.0]]),
    }
    wide = columns.linear_model(features, [decade, job, cross, weighted])
    logits = wide + tf.reduce_mean(tf.tanh(columns.input_layer(features, deep)), 1, keepdims=True)
    loss = tf.losses.sigmoid_cross_entropy([[1], [0], [0], [1]], logits)
    train = tf.train.AdagradOptimizer(0.3).minimize(loss)
    feeds = {text: ["to be or not", "", "be", "that is it"]}
    both.run([tf.global_variables_initializer(), tf.tables_initializer()])
    first, _ = both.same(loss, logits, feeds=feeds)
    for _ in range(5):
        both.run(train, feeds)
    assert both.same(loss, tf.trainable_variables(), feeds=feeds)[0] < first / 2


@pytest.fixture
def exported_layers(tmp_path):
    """Keras makes its tables eagerly, so they reach a session by way of an export."""
    layers = pytest.importorskip("keras").layers
    vocabulary = ["the", "cat", "the cat", "mat"]
    module = tf.Module()
    module.for_text = [
        layers.TextVectorization(vocabulary=vocabulary, output_sequence_length=5),
        layers.TextVectorization(vocabulary=vocabulary, ngrams=2, output_mode="count"),
        layers.TextVectorization(vocabulary=["a", "t"], split="character", output_mode="multi_hot"),
        layers.TextVectorization(vocabulary=vocabulary, ragged=True),
        layers.StringLookup(vocabulary=vocabulary, num_oov_indices=3),
        layers.Hashing(7),
    ]
    module.for_ids = [
        layers.StringLookup(vocabulary=vocabulary, invert=True),
        layers.IntegerLookup(vocabulary=[12, 3], output_mode="count", sparse=True),
        layers.Hashing(7, salt=5, output_mode="multi_hot"),
        layers.CategoryEncoding(13, "count"),
        layers.Discretization([0.0, 4.0]),
    ]
    crossing = layers.HashedCrossing(9)

    @tf.function(
        input_signature=[tf.TensorSpec([None], tf.string), tf.TensorSpec([None, 2], tf.int64)], autograph=False
    )
    def preprocess(text, ids):
        results = [layer(text) for layer in module.for_text], [layer(ids) for layer in module.for_ids]
        results = tf.nest.flatten([results, crossing((text, ids[:, 0]))], expand_composites=True)
        return {f"result_{number}": result for number, result in enumerate(results)}

    tf.compat.v2.saved_model.save(module, tmp_path, preprocess)
    return SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes()).meta_graphs[0]


def test_keras_preprocessing_layers(exported_layers, both):
    tf.import_graph_def(exported_layers.graph_def, name="")
    (initializer,) = exported_layers.signature_def["__saved_model_init_op"].outputs.values()
    signature = exported_layers.signature_def["serving_default"]
    feeds = {
        signature.inputs["text"].name: ["The cat, the HAT!", "", "cat", "a dog sat on the mat"],
        signature.inputs["ids"].name: [[3, 12], [0, 3], [1, 1], [7, 2]],
    }
    both.run(initializer.name)
    results = [tf.get_default_graph().get_tensor_by_name(output.name) for output in signature.outputs.values()]
    assert len(both.same(results, feeds=feeds)) == 15
