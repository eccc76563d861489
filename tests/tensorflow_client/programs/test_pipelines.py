"""Programs that read their input from files or datasets."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1
from support.numeric import noise  # noqa: E402
from support.programs import dense, example, integers, program, started, to_the_end, trained, write_records  # noqa: E402

Dataset, columns = tf.data.Dataset, tf.feature_column
CENSUS = "age,job,city,rich\n" + "".join(f"{20 + n},{'abc'[n % 3]},city {n % 5},{n % 2}\n" for n in range(24))
LINES = ["the cat sat", "a dog ran off", "The bird sang, and the cat ran", "no", "a cat and a dog", "birds sing"]


def first(dataset):
    iterator = tf.data.make_initializable_iterator(dataset)
    tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, iterator.initializer)
    return iterator.get_next()


def encoded(encode, count):
    with tf.Graph().as_default(), tf.Session() as session:
        return session.run([encode(image) for image in integers(256, count, 20, 24, 3).astype(np.uint8)])


@program
def test_wide_and_deep_from_csv(target, folder):
    (folder / "census.csv").write_text(CENSUS)

    def parse(line):
        age, job, city, rich = tf.io.decode_csv(line, [[0.0], [""], [""], [0]])
        return {"age": age, "job": job, "city": city}, rich

    lines = tf.data.TextLineDataset(str(folder / "census.csv")).skip(1)
    features, labels = first(lines.shuffle(10).map(parse, 2).repeat().batch(6))
    age, job = columns.numeric_column("age"), columns.categorical_column_with_vocabulary_list("job", ["a", "b"])
    city, ages = columns.categorical_column_with_hash_bucket("city", 7), columns.bucketized_column(age, [25, 35])
    wide = columns.linear_model(features, [job, city, columns.crossed_column([ages, "city"], 11)])
    deep = columns.input_layer(features, [ages, columns.indicator_column(job), columns.embedding_column(city, 3)])
    loss = tf.losses.sigmoid_cross_entropy(labels[:, None], wide + dense(deep, 1, "deep"))
    return trained(target, loss, tf.train.FtrlOptimizer(0.2, l1_regularization_strength=0.001))


@program
def test_csv_batches_with_statistics(target, folder):
    (folder / "census.csv").write_text(CENSUS)
    rows = tf.data.experimental.make_csv_dataset(
        str(folder / "*.csv"), 5, label_name="rich", num_epochs=2, shuffle_seed=1
    )
    total, batch = rows.reduce(0, lambda total, row: total + tf.reduce_sum(row[0]["age"])), first(rows)
    with started(target) as session:
        return to_the_end(session, batch), session.run(total)


@program
def test_imagenet_records(target, folder):
    records = [example(image=image, label=n % 3) for n, image in enumerate(encoded(tf.image.encode_jpeg, 8))]
    for shard in range(2):
        write_records(folder / f"train-{shard}", records[shard::2], "GZIP")

    def parse(record):
        wanted = {"image": tf.FixedLenFeature([], tf.string), "label": tf.FixedLenFeature([], tf.int64, -1)}
        parsed = tf.parse_single_example(record, wanted)
        shape = tf.image.extract_jpeg_shape(parsed["image"])
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            shape, tf.zeros([1, 0, 4]), seed=1, use_image_if_no_bounding_boxes=True
        )
        image = tf.image.decode_and_crop_jpeg(parsed["image"], tf.concat([begin[:2], size[:2]], 0), 3)
        image = tf.image.resize(
            tf.image.convert_image_dtype(tf.image.random_flip_left_right(image), tf.float32), [8, 8]
        )
        image = tf.image.random_saturation(tf.image.random_brightness(image, 0.1), 0.5, 1.5)
        return tf.image.per_image_standardization(image), parsed["label"]

    files = Dataset.list_files(str(folder / "train-*"))
    dataset = files.interleave(lambda name: tf.data.TFRecordDataset(name, "GZIP"), 2, num_parallel_calls=2)
    images, labels = first(dataset.shuffle(4).repeat().map(parse).batch(4, True).prefetch(tf.data.AUTOTUNE))
    return trained(
        target, tf.losses.sparse_softmax_cross_entropy(labels, dense(tf.reshape(images, [4, 192]), 3, "out"))
    )


@program
def test_folders_of_images(target, folder):
    for number, image in enumerate(encoded(tf.image.encode_png, 4)):
        (folder / ["cats", "dogs"][number % 2]).mkdir(exist_ok=True)
        (folder / ["cats", "dogs"][number % 2] / f"{number}.png").write_bytes(image)

    def load(path):
        image = tf.io.decode_image(tf.io.read_file(path), 3, expand_animations=False)
        image = tf.image.resize_image_with_pad(tf.image.central_crop(image, 0.8), 10, 10)
        return tf.image.rgb_to_grayscale(image), tf.equal(tf.strings.split([path], "/").values[-2], ["cats", "dogs"])

    batch = first(
        Dataset.list_files(str(folder / "*/*.png"), False).map(load, tf.data.AUTOTUNE).cache().repeat(2).batch(3)
    )
    with started(target) as session:
        return to_the_end(session, batch)


@program
def test_cifar_with_queue_runners(target, folder):
    (folder / "batch.bin").write_bytes(integers(10, 12, 1 + 108).astype(np.uint8).tobytes())
    names = tf.train.string_input_producer(tf.io.matching_files(str(folder / "*.bin")), num_epochs=2)
    record = tf.decode_raw(tf.FixedLengthRecordReader(109).read(names)[1], tf.uint8)
    image = tf.cast(tf.transpose(tf.reshape(record[1:], [3, 6, 6]), [1, 2, 0]), tf.float32)
    image = tf.random_crop(tf.image.resize_image_with_crop_or_pad(image, 8, 8), [6, 6, 3])
    batch = tf.train.batch([tf.image.random_contrast(image, 0.2, 1.8), record[0]], 5, allow_smaller_final_batch=True)
    with started(target) as session:
        coordinator = tf.train.Coordinator()
        threads = tf.train.start_queue_runners(session, coordinator)
        batches = to_the_end(session, batch)
        coordinator.request_stop()
        coordinator.join(threads)
    return batches


@program
def test_sentence_pairs_in_buckets(target, folder):
    (folder / "text").write_text("\n".join(LINES))
    (folder / "words").write_text("\n".join(["<s>", "the", "cat", "dog", "a", "ran"]))
    table = tf.lookup.StaticVocabularyTable(
        tf.lookup.TextFileInitializer(str(folder / "words"), tf.string, -2, tf.int64, -1), 2
    )
    words = tf.data.TextLineDataset(str(folder / "text")).map(
        lambda line: tf.string_split([tf.strings.lower(line)]).values
    )
    pairs = Dataset.zip((words, words.skip(1))).filter(lambda a, b: tf.size(a) > 1)
    pairs = pairs.map(lambda a, b: (table.lookup(a), table.lookup(tf.concat([["<s>"], b], 0))))
    iterator = tf.data.make_initializable_iterator(
        pairs.bucket_by_sequence_length(lambda a, b: tf.size(a), [4], [2, 2])
    )
    batch = iterator.get_next()
    with started(target) as session:
        return [(session.run(iterator.initializer), to_the_end(session, batch))[1] for _ in range(2)]


@program
def test_characters_and_windows_of_a_series(target, folder):
    characters = Dataset.from_tensor_slices(tf.strings.unicode_decode(" ".join(LINES), "UTF-8"))
    pairs = characters.batch(9, True).map(lambda chunk: (chunk[:-1], chunk[1:])).shuffle(100).batch(2)
    windows = Dataset.from_tensor_slices(noise(20)).window(5, 2, drop_remainder=True).flat_map(lambda w: w.batch(5))
    mixed = Dataset.sample_from_datasets([Dataset.range(5), Dataset.range(10, 15)], [0.3, 0.7], seed=1).enumerate()
    ragged = Dataset.from_tensor_slices(LINES).map(tf.strings.bytes_split).ragged_batch(4).map(lambda r: r.to_tensor())
    batches = [first(each) for each in (pairs, windows.batch(3), mixed, ragged)]
    with started(target) as session:
        return [to_the_end(session, batch) for batch in batches]


@program
def test_training_and_validation_through_one_handle(target, folder):
    x, y = tf.placeholder(tf.float32, [None, 3]), tf.placeholder(tf.float32, [None, 1])
    rows = Dataset.from_tensor_slices({"x": x, "y": y})
    iterators = [tf.data.make_initializable_iterator(each.batch(4)) for each in (rows.skip(4).shuffle(8), rows.take(4))]
    handle = tf.placeholder(tf.string, [])
    shapes = tf.data.get_output_shapes(iterators[0])
    batch = tf.data.Iterator.from_string_handle(handle, tf.data.get_output_types(rows), shapes).get_next()
    loss = tf.losses.mean_squared_error(batch["y"], dense(batch["x"], 1, "line"))
    step, losses = tf.train.ProximalAdagradOptimizer(0.1).minimize(loss), []
    with started(target) as session:
        for iterator, fetches in [(iterators[0], [loss, step]), (iterators[1], [loss])] * 2:
            session.run(iterator.initializer, {x: noise(16, 3), y: noise(16, 1)})
            losses += [
                each[0] for each in to_the_end(session, fetches, {handle: session.run(iterator.string_handle())})
            ]
    return losses


@program
def test_a_recommender_on_lists_of_items(target, folder):
    records = [example(seen=integers(30, n + 1), tags=[b"a", b"b"][: n % 2 + 1], rating=n / 4) for n in range(8)]
    wanted = {
        "seen": tf.VarLenFeature(tf.int64),
        "tags": tf.io.RaggedFeature(tf.string),
        "rating": tf.FixedLenFeature([1], tf.float32),
    }
    path = write_records(folder / "ratings", records)
    batch = first(tf.data.experimental.make_batched_features_dataset(path, 4, wanted, shuffle_seed=3))
    table = tf.get_variable("items", [30, 4], partitioner=tf.fixed_size_partitioner(3))
    user = tf.nn.safe_embedding_lookup_sparse(table, batch["seen"], combiner="sqrtn")
    tags = tf.nn.embedding_lookup(tf.get_variable("tags", [5, 4]), tf.strings.to_hash_bucket_fast(batch["tags"], 5))
    loss = tf.losses.absolute_difference(batch["rating"], tf.reduce_sum(user * tf.reduce_mean(tags, 1), 1, True))
    best = tf.math.approx_max_k(tf.matmul(user, tf.convert_to_tensor(table), transpose_b=True), 3)
    return trained(target, loss, tf.train.AdamOptimizer(0.01), then=best)


@program
def test_a_mirrored_strategy(target, folder):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
    with strategy.scope():
        weights, optimizer = tf.get_variable("weights", [3, 1]), tf.train.GradientDescentOptimizer(0.1)

        def step(x):
            loss = tf.reduce_mean((x @ weights - 1) ** 2)
            with tf.control_dependencies([optimizer.minimize(loss)]):
                return tf.identity(loss)

        iterator = strategy.make_dataset_iterator(Dataset.from_tensor_slices(noise(12, 3)).batch(4))
        loss = strategy.reduce("sum", strategy.run(step, [iterator.get_next()]))
    with started(target) as session:
        session.run(iterator.initializer)
        return to_the_end(session, loss)


@program
def test_a_dataset_that_is_prefetched_to_a_device(target, folder):
    batch = first(Dataset.range(7).batch(2).apply(tf.data.experimental.prefetch_to_device("/cpu:0")))
    with started(target) as session:
        return to_the_end(session, batch)
