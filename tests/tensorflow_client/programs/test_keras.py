"""Keras 3's layers and applications, in a graph."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1
import keras  # noqa: E402
from keras import layers  # noqa: E402

from support.numeric import fractions, noise  # noqa: E402
from support.programs import integers, program, started, trained  # noqa: E402


def through(x, *stack):
    x = tf.convert_to_tensor(x)
    for layer in stack:
        x = layer(x, training=True)
    return x


def predictions(target, application, **options):
    model = application(weights=None, input_shape=(32, 32, 3), classes=5, classifier_activation=None, **options)
    images = tf.placeholder(tf.float32, [None, 32, 32, 3])
    logits = model(images, training=False)
    with started(target) as session:
        values = session.run(logits, {images: fractions(2, 32, 32, 3) * 255})
    return values / np.abs(values).max()


@program
def test_mobilenet(target, folder):
    return predictions(target, keras.applications.MobileNetV3Small, alpha=0.35)


@program
def test_a_convolutional_block_of_each_family(target, folder):
    x = through(
        noise(2, 12, 12, 4),
        layers.SeparableConv2D(8, 3, padding="same", activation="hard_swish"),
        layers.Conv2D(8, 3, groups=4, padding="same"),
        layers.GroupNormalization(2),
        layers.DepthwiseConv2D(3, dilation_rate=2, padding="same", activation="mish"),
        layers.SpatialDropout2D(0.2),
        layers.SpectralNormalization(layers.Conv2D(4, 1)),
        layers.PReLU(),
    )
    with started(target) as session:
        return session.run(x)


@program
def test_a_u_net(target, folder):
    skip = through(noise(2, 8, 8, 1), layers.Conv2D(4, 3, padding="same"), layers.BatchNormalization(), layers.ELU())
    low = through(skip, layers.MaxPooling2D(), layers.ZeroPadding2D(), layers.Conv2D(4, 3), layers.Dropout(0.1))
    ups = [layers.UpSampling2D(interpolation="bilinear"), layers.UpSampling2D(), layers.Conv2DTranspose(2, 2, 2)]
    masks = layers.Conv2D(1, 1, activation="sigmoid")(layers.Concatenate()([skip, *(up(low) for up in ups)]))
    truth = fractions(2, 8, 8, 1).round()
    return trained(target, keras.losses.Dice()(truth, masks) + keras.losses.BinaryFocalCrossentropy()(truth, masks))


@program
def test_video_layers(target, folder):
    scores = through(
        noise(2, 4, 6, 6, 1),
        layers.Conv3D(3, 2, padding="same", activation="selu"),
        layers.AveragePooling3D((1, 2, 2)),
        layers.TimeDistributed(layers.Conv2D(2, 1)),
        layers.ConvLSTM2D(2, 2),
        layers.GlobalMaxPooling2D(),
    )
    return trained(target, keras.losses.LogCosh()(noise(2, 2), scores))


@program
def test_translation_with_attention_and_masks(target, folder):
    source, wanted = tf.constant(integers(9, 3, 6) * np.tri(3, 6, 3, np.int32)), integers(9, 3, 4)
    encoded, *state = layers.LSTM(6, return_sequences=True, return_state=True, recurrent_dropout=0.1)(
        layers.Embedding(9, 5, mask_zero=True)(source), training=True
    )
    decoder = layers.RNN(layers.LSTMCell(6), return_sequences=True)
    decoded = decoder(layers.Embedding(9, 5)(tf.constant(wanted)), initial_state=state)
    logits = layers.Dense(9)(layers.AdditiveAttention()([decoded, encoded]))
    return trained(target, keras.losses.SparseCategoricalCrossentropy(from_logits=True)(wanted, logits))


@program
def test_a_vision_transformer(target, folder):
    x = layers.Dense(8)(tf.reshape(keras.ops.image.extract_patches(noise(2, 8, 8, 3), 4), [2, 4, 48]))
    x += layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True, training=True)
    x = layers.LayerNormalization()(x)
    x += layers.GroupQueryAttention(4, 4, 2)(x, x)
    logits = through(x, layers.RMSNormalization(), layers.Dense(8, "gelu"), layers.Flatten(), layers.Dense(3))
    return trained(target, keras.losses.CategoricalCrossentropy(True, 0.1)(np.eye(3)[:2], logits))


@program
def test_keras_optimizers_and_metrics(target, folder):
    x, y = tf.constant(noise(16, 4)), tf.constant(fractions(16, 1).round())
    model = keras.Sequential([layers.Dense(6, "relu", kernel_regularizer="l2"), layers.Dense(1, "sigmoid")])
    schedule, kinds = keras.optimizers.schedules.CosineDecay(0.01, 10), keras.optimizers
    optimizers = [kinds.AdamW(schedule, global_clipnorm=1.0), kinds.Nadam(), kinds.Lion(), kinds.Adafactor()]
    metric = keras.metrics.AUC()
    model(x)

    def step(optimizer):
        with tf.GradientTape() as tape:
            chances = model(x)
            loss = keras.losses.BinaryCrossentropy()(y, chances) + sum(model.losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss, metric(y, chances)

    steps = [tf.function(step)(optimizer) for optimizer in optimizers]
    with started(target) as session:
        return [session.run(each) for each in steps * 2]


@program
def test_augmentation_layers(target, folder):
    images = through(
        fractions(2, 12, 12, 3) * 255,
        layers.RandomFlip(),
        layers.RandomRotation(0.1),
        layers.RandomZoom(0.2),
        layers.RandomTranslation(0.1, 0.1),
        layers.RandomCrop(10, 10),
        layers.RandomContrast(0.2),
        layers.RandomBrightness(0.2),
        layers.RandomHue(0.1),
        layers.Resizing(8, 8),
        layers.Rescaling(1 / 255),
        layers.GaussianNoise(0.1),
    )
    with started(target) as session:
        return session.run(images)


@program
def test_a_text_classifier(target, folder):
    texts = tf.placeholder(tf.string, [None])
    words = ["good", "bad", "film", "good film", "not"]
    ids = layers.TextVectorization(vocabulary=words, ngrams=2, output_sequence_length=6)(texts)
    stack = [layers.Embedding(7, 4), layers.Conv1D(4, 2, padding="causal"), layers.Bidirectional(layers.GRU(2))]
    loss = keras.losses.Hinge()(np.float32([[1], [-1]]), through(ids, *stack, layers.Dense(1)))
    return trained(target, loss, feeds={texts: ["A GOOD film!", "Not good; bad."]}, then=ids)
