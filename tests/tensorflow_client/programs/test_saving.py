"""Programs that save their models, and load them again."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1
import keras  # noqa: E402
from tensorflow.python.eager.context import eager_mode  # noqa: E402

from support.numeric import noise  # noqa: E402
from support.programs import dense, example, program, started  # noqa: E402


def regression(x):
    loss = tf.identity(tf.reduce_mean((dense(dense(x, 4, "hidden", tf.tanh), 1, "out") - 1) ** 2), "loss")
    return loss, tf.train.AdamOptimizer(0.05).minimize(loss, tf.train.get_or_create_global_step(), name="train")


def served(target, path, **inputs):
    with tf.Graph().as_default(), tf.Session(target) as session:
        signature = tf.saved_model.load(session, ["serve"], str(path)).signature_def["serving_default"]
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        return session.run({name: output.name for name, output in signature.outputs.items()}, feeds)


@program
def test_a_saver_with_its_meta_graph_and_a_frozen_copy(target, folder):
    _, train = regression(tf.placeholder(tf.float32, [None, 3], "x"))
    saver, feeds = tf.train.Saver(max_to_keep=2), {"x:0": noise(8, 3)}
    with started(target) as session:
        for step in range(3):
            session.run(train, feeds)
            saver.save(session, str(folder / "model"), step)
    latest = tf.train.latest_checkpoint(str(folder))
    with tf.Graph().as_default() as graph, tf.Session(target) as session:
        tf.train.import_meta_graph(f"{latest}.meta").restore(session, latest)
        session.run("train", feeds)
        frozen = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["loss"])
    with tf.Graph().as_default(), tf.Session(target) as session:
        tf.import_graph_def(frozen, name="")
        loss = session.run("loss:0", feeds)
    return loss, sorted(path.name for path in folder.iterdir()), tf.train.load_variable(latest, "out/kernel")


@program
def test_monitored_training_that_resumes(target, folder):
    losses = []
    for last in (3, 6):
        with tf.Graph().as_default():
            tf.set_random_seed(0)
            rows = tf.data.Dataset.from_tensor_slices(noise(16, 3)).shuffle(8).repeat().map(tf.sin).batch(4)
            iterator = tf.data.make_one_shot_iterator(rows)
            loss, train = regression(iterator.get_next())
            hooks = [tf.train.StopAtStepHook(last_step=last)]
            with tf.train.MonitoredTrainingSession(target, checkpoint_dir=str(folder), hooks=hooks) as session:
                while not session.should_stop():
                    losses.append(session.run([loss, train])[0])
    return losses


@program
def test_monitored_training_with_summaries(target, folder):
    x = tf.data.make_one_shot_iterator(tf.data.Dataset.from_tensor_slices(noise(16, 3)).batch(4)).get_next()
    loss, train = regression(x)
    tf.summary.scalar("loss", loss)
    tf.summary.histogram("x", x)
    tf.summary.image("picture", x[None, :, :, None])
    tf.summary.text("note", tf.as_string(loss))
    hooks = [tf.train.NanTensorHook(loss), tf.train.ProfilerHook(2, output_dir=str(folder))]
    options = {"save_summaries_steps": 1, "save_checkpoint_steps": 2, "hooks": hooks}
    with tf.train.MonitoredTrainingSession(target, checkpoint_dir=str(folder), **options) as session:
        while not session.should_stop():
            session.run(train)
    events = tf.train.summary_iterator(str(next(folder.glob("events*"))))
    values = [value for event in events for value in event.summary.value if "sec" not in value.tag]
    return sorted((value.tag, value.simple_value, value.histo.sum) for value in values)


@program
def test_fine_tuning_under_a_supervisor(target, folder):
    (folder / "first").mkdir()
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        regression(tf.constant(noise(8, 3)))
        with started(target) as session:
            tf.train.Saver(sharded=True).save(session, str(folder / "first/model"))
    tf.Session.reset(target) if target else None
    with tf.variable_scope("new"):
        loss, train = regression(tf.constant(noise(8, 3, seed=1)))
    tf.train.init_from_checkpoint(str(folder / "first"), {"hidden/": "new/hidden/"})
    with tf.train.Supervisor(save_summaries_secs=0).managed_session(target) as session:
        return [(session.run(train), session.run(loss))[1] for _ in range(3)]


@program
def test_a_checkpoint_manager(target, folder):
    layer, optimizer = keras.layers.Dense(2), tf.train.AdamOptimizer(0.1)
    loss = tf.reduce_sum(layer(tf.constant(noise(4, 3))) ** 2)
    train, checkpoint = optimizer.minimize(loss), tf.train.Checkpoint(layer=layer, optimizer=optimizer)
    manager = tf.train.CheckpointManager(checkpoint, str(folder), 2)
    with started(target) as session:
        for _ in range(3):
            manager.save()
            session.run(train)
        checkpoint.restore(manager.checkpoints[0]).run_restore_ops()
        return session.run(loss)


@program
def test_an_export_that_parses_examples(target, folder):
    (folder / "names.txt").write_text("low\nhigh\n")
    records = tf.placeholder(tf.string, [None])
    features = tf.parse_example(records, {"x": tf.FixedLenFeature([3], tf.float32)})
    scores, best = tf.nn.top_k(tf.nn.softmax(dense(features["x"], 2, "out")), 2)
    names = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(folder / "names.txt"), tf.int64, -1, tf.string, -2), "?"
    )
    outputs = {"scores": scores, "classes": names.lookup(tf.cast(best, tf.int64))}
    with started(target) as session:
        tf.saved_model.simple_save(session, str(folder / "1"), {"records": records}, outputs, tf.tables_initializer())
    return served(target, folder / "1", records=[example(x=row) for row in noise(4, 3)])


@program
def test_a_module_of_tensorflow_2_that_is_trained_further(target, folder):
    with eager_mode():
        module = tf.Module()
        module.weights = tf.Variable(noise(3, 3), use_resource=True)
        module.seen = tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "", "gone")
        module.seen.insert(["a"], tf.constant([7], tf.int64))

        @tf.function(input_signature=[tf.TensorSpec([None, 3])])
        def apply(x):
            for _ in tf.range(2):
                x = tf.tanh(x @ module.weights)
            return {"y": x, "id": module.seen.lookup("a")}

        module.apply = apply
        tf.compat.v2.saved_model.save(module, str(folder), apply)
    loaded = tf.saved_model.load_v2(str(folder))
    loss = tf.reduce_sum(loaded.apply(tf.constant(noise(2, 3)))["y"] ** 2)
    train = tf.train.GradientDescentOptimizer(0.1).minimize(loss, var_list=[loaded.weights])
    with started(target) as session:
        losses = [(session.run(train), session.run(loss))[1] for _ in range(2)]
    return losses, served(target, folder, x=noise(2, 3))


@program
def test_a_keras_export_that_takes_text(target, folder):
    with eager_mode():
        layers, texts = keras.layers, keras.Input((1,), dtype="string", name="texts")
        words = layers.TextVectorization(output_sequence_length=5)
        words.adapt(["a good film", "a bad film"])
        x = layers.Embedding(8, 4, mask_zero=True)(words(texts))
        x = layers.Bidirectional(layers.GRU(3))(layers.MultiHeadAttention(2, 2)(x, x))
        keras.Model(texts, layers.Dense(2, "softmax")(x)).export(str(folder), verbose=False)
    return served(target, folder, texts=np.array([[b"Good film"], [b"so bad"]], object))
