"""Reinforcement learning, and programs that learn nothing."""

import math

import tensorflow.compat.v1 as tf

from programs.parts import Step, dense, floats, program


@program(classic=True)
def ppo():
    """One update of proximal policy optimization, for a Gaussian policy."""
    shapes = [256, 17], [256, 6], [256], [256], [256], [256]
    inputs = [tf.placeholder(tf.float32, [None, *shape[1:]]) for shape in shapes]
    observations, actions, advantages, returns, old_surprise, old_values = inputs

    def network(name, outputs):
        hidden = dense(dense(observations, 64, f"{name}/first", tf.tanh), 64, f"{name}/second", tf.tanh)
        return dense(hidden, outputs, f"{name}/output")

    mean, values, log_spread = network("policy", 6), network("value", 1)[:, 0], tf.Variable(tf.zeros([1, 6]))
    surprise = 0.5 * tf.reduce_sum(tf.square((actions - mean) / tf.exp(log_spread)), -1) + tf.reduce_sum(log_spread, -1)
    ratio = tf.exp(old_surprise - surprise)
    policy_loss = tf.reduce_mean(tf.maximum(-advantages * ratio, -advantages * tf.clip_by_value(ratio, 0.8, 1.2)))
    clipped = old_values + tf.clip_by_value(values - old_values, -0.2, 0.2)
    value_loss = tf.reduce_mean(tf.maximum(tf.square(values - returns), tf.square(clipped - returns)))
    loss = policy_loss + 0.25 * value_loss - 0.01 * tf.reduce_sum(log_spread + 0.5 * math.log(2 * math.pi * math.e))
    variables = tf.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 0.5)
    update = tf.train.AdamOptimizer(3e-4, epsilon=1e-5).apply_gradients(zip(gradients, variables, strict=True))
    return Step(loss, update, lambda random: {x: floats(random, *s) for x, s in zip(inputs, shapes, strict=True)})


@program()
def monte_carlo():
    """Prices an Asian option over 1,000 paths of 100 days."""

    def advance(day, prices, total):
        prices *= tf.exp(0.0001 + 0.0126 * tf.random_normal([1000]))
        return day + 1, prices, total + prices

    spot = tf.placeholder(tf.float32, [])
    first = 0, tf.fill([1000], spot), tf.zeros([1000])
    total = tf.while_loop(lambda day, *_: day < 100, advance, first, parallel_iterations=1)[2]
    return Step(tf.reduce_mean(tf.nn.relu(total / 100 - 100)), feeds=lambda random: {spot: 95 + 10 * random.random()})


@program()
def wave_equation():
    height, speed = tf.Variable(tf.random_uniform([300, 300])), tf.Variable(tf.zeros([300, 300]))
    stencil = tf.constant([[0.5, 1, 0.5], [1, -6, 1], [0.5, 1, 0.5]])[..., None, None]
    curvature = tf.nn.depthwise_conv2d(height[None, ..., None], stencil, [1] * 4, "SAME")[0, ..., 0]
    following = tf.tuple([height + 0.03 * speed, speed + 0.03 * (curvature - 0.04 * speed)])
    update = tf.group(height.assign(following[0]), speed.assign(following[1]))
    return Step(tf.reduce_mean(tf.square(following[1])), update)
