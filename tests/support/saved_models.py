"""SavedModels of each generation, written by TensorFlow. Each function gives inputs, and TensorFlow's outputs."""

import numpy as np
import tensorflow as tf

WORDS = np.array([b"cat", b"bird", b"dog"], object)


def _vocabulary(folder):
    folder.parent.joinpath("words.txt").write_text("ant\nbird\ncat\n")
    return folder.parent / "words.txt"


def write_v1(folder, as_text=False):
    """It has a partitioned reference variable, a table from an asset, and a second graph, for training."""
    v1, words_file = tf.compat.v1, _vocabulary(folder)
    builder = v1.saved_model.Builder(str(folder))
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        words = v1.placeholder(tf.string, [None], "words_in")
        table = v1.lookup.StaticHashTable(
            v1.lookup.TextFileInitializer(str(words_file), tf.string, -2, tf.int64, -1), 3
        )
        rows = v1.get_variable("rows", [4, 2], partitioner=v1.fixed_size_partitioner(2), use_resource=False)
        outputs = {"ids": table.lookup(words)}
        outputs["vectors"] = tf.identity(tf.gather(tf.convert_to_tensor(rows), outputs["ids"]), "embedded")
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        assets = v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS)
        builder.add_meta_graph_and_variables(session, ["train"], assets_collection=assets)
        signatures = {"serving_default": v1.saved_model.predict_signature_def({"words": words}, outputs)}
        builder.add_meta_graph(["serve"], signatures, assets, main_op=v1.tables_initializer(), strip_default_attrs=True)
        expected = session.run(outputs, {words: WORDS})
    builder.save(as_text)
    words_file.unlink()
    return {"words": WORDS}, expected


def write_v2(folder, scale=2.0):
    """Its other signatures change a variable, loop for long, allocate, write a file, and need Python."""
    words_file, module = _vocabulary(folder), tf.Module()
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(words_file), tf.string, -2, tf.int64, -1), 3
    )
    module.note = tf.saved_model.Asset(str(words_file))
    module.scale, module.large = tf.Variable(scale), tf.Variable(tf.ones([2**20]))

    def serve(words):
        scaled = tf.cast(module.table.lookup(words), tf.float32) * module.scale * module.large[0]
        return {"scaled": scaled, "note": tf.io.read_file(module.note)}

    def traced(function, dtype, shape=()):
        return tf.function(function).get_concrete_function(tf.TensorSpec(shape, dtype))

    signatures = {
        "serving_default": traced(serve, tf.string, [None]),
        "set": traced(lambda x: {"y": module.scale.assign(x)}, tf.float32),
        "count": traced(lambda x: {"y": tf.while_loop(lambda i: i < x, lambda i: [i + 1], [x * 0])[0]}, tf.int64),
        "fill": traced(lambda x: {"y": tf.reduce_sum(tf.cumsum(tf.range(x)))}, tf.int64),
        "read": traced(lambda x: {"y": tf.io.read_file(x)}, tf.string),
        "write": traced(lambda x: (tf.io.write_file(x, "text"), {"y": x})[1], tf.string),
        "python": traced(lambda x: {"y": tf.numpy_function(np.sin, [x], tf.float32)}, tf.float32),
    }
    tf.saved_model.save(module, str(folder), signatures)
    expected = {name: value.numpy() for name, value in serve(tf.constant(WORDS)).items()}
    words_file.unlink()
    return {"words": WORDS}, expected


def write_keras(folder):
    import keras

    keras.utils.set_random_seed(0)
    layers, images = keras.layers, keras.Input((6, 6, 2), name="images")
    hidden = layers.BatchNormalization()(layers.Conv2D(3, 3, activation="relu")(images))
    hidden = layers.LSTM(4)(layers.Dropout(0.5)(layers.Reshape((4, 12))(hidden)))
    model = keras.Model(images, {"scores": layers.Dense(3, "softmax")(hidden)})
    model.export(str(folder), verbose=False)
    batch = np.random.default_rng(0).normal(size=(2, 6, 6, 2)).astype(np.float32)
    return {"images": batch}, {"scores": model(batch)["scores"].numpy()}
