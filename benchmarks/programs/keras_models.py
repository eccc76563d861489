"""Keras's applications and layers, in a graph."""

import keras
import tensorflow.compat.v1 as tf
from keras import layers

from programs.parts import Step, classifier, floats, program, train


def application(make, batch, side):
    """It gives the features before the classifier, where random weights still leave a signal to compare."""
    images = tf.placeholder(tf.float32, [None, side, side, 3])
    features = make(input_shape=(side, side, 3), weights=None, include_top=False, pooling="avg")(images, training=False)
    return Step(features, feeds=lambda random: {images: floats(random, batch, side, side, 3)})


@program()
def mobilenet_v2():
    return application(keras.applications.MobileNetV2, 4, 128)


@program()
def resnet_50():
    return application(keras.applications.ResNet50, 2, 96)


@program()
def keras_convnet():
    model = keras.Sequential()
    for convolution, channels in ((layers.Conv2D, 16), (layers.SeparableConv2D, 32), (layers.Conv2D, 64)):
        for layer in convolution(channels, 3, padding="same"), layers.BatchNormalization(), layers.ReLU():
            model.add(layer)
        model.add(layers.MaxPooling2D())
    model.add(layers.GlobalAveragePooling2D())
    model.add(layers.Dense(10))
    return classifier(lambda x: model(x, training=True), [32, 32, 3], 32, tf.train.MomentumOptimizer(0.01, 0.9))


def text_classifier(encode):
    words, labels = tf.placeholder(tf.int32, [None, 40]), tf.placeholder(tf.int32, [None])
    loss = tf.losses.sparse_softmax_cross_entropy(labels, layers.Dense(2)(encode(layers.Embedding(2000, 64)(words))))

    def feeds(random):
        return {words: random.integers(2000, size=(32, 40)), labels: random.integers(2, size=32)}

    return train(loss, tf.train.AdamOptimizer(), feeds)


@program()
def keras_gru():
    return text_classifier(layers.GRU(64))


@program()
def keras_transformer():
    def encode(x):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "relu")(x)))
        return layers.GlobalAveragePooling1D()(x)

    return text_classifier(encode)
