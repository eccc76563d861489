"""Ftrl, the proximal optimizers and the other Apply ops, beside TensorFlow."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from support.numeric import fractions, noise  # noqa: E402


def run_on_both(both, *steps):
    for step in steps:
        both.remote.run(step)
        both.local.run(step)


@pytest.mark.parametrize("resource", [True, False])
@pytest.mark.parametrize("sparse", [True, False])
def test_training_gives_tensorflows_weights(both, resource, sparse):
    train, strengths = tf.train, {"l1_regularization_strength": 0.2, "l2_regularization_strength": 0.1}
    optimizers = [
        train.FtrlOptimizer(0.3),
        train.FtrlOptimizer(0.3, -0.7, beta=0.1, **strengths),
        train.FtrlOptimizer(0.3, l2_shrinkage_regularization_strength=0.05, **strengths),
        train.ProximalGradientDescentOptimizer(0.1),
        train.ProximalGradientDescentOptimizer(0.1, **strengths),
        train.ProximalAdagradOptimizer(0.3, **strengths),
        train.AdagradDAOptimizer(0.3, tf.Variable(2, dtype=tf.int64), **strengths),
    ]
    steps = []
    for optimizer in optimizers:
        for shape in [(6, 3), (6,)]:
            weights = tf.Variable(noise(*shape), use_resource=resource)
            used = tf.gather(weights, [4, 0, 4, 1]) if sparse else weights
            steps.append(optimizer.minimize(tf.reduce_sum(tf.sin(used)), var_list=[weights]))
    run_on_both(both, tf.global_variables_initializer(), steps, steps, steps)
    both.same([tf.identity(variable) for variable in tf.global_variables()])


@pytest.mark.parametrize("resource", [True, False])
def test_the_ops_that_no_optimizer_class_uses(both, resource):
    def apply(op, slots, **operands):
        variables = {name: tf.Variable(fractions(5, seed=at), use_resource=resource) for at, name in enumerate(slots)}
        inputs = {name: variable.handle if resource else variable for name, variable in variables.items()}
        return getattr(tf.raw_ops, "Resource" * resource + op)(**inputs, grad=noise(5), **operands)

    ftrl = {"lr": 0.1, "l1": 0.5, "l2": 0.1, "lr_power": -0.5}
    slots = ["var", "accum", "linear"]
    steps = [
        apply("ApplyAdaMax", ["var", "m", "v"], beta1_power=0.8, lr=0.1, beta1=0.9, beta2=0.99, epsilon=1e-3),
        apply("ApplyAddSign", ["var", "m"], lr=0.1, alpha=1.0, sign_decay=0.5, beta=0.9),
        apply("ApplyPowerSign", ["var", "m"], lr=0.1, logbase=1.0, sign_decay=0.5, beta=0.9),
        apply("ApplyFtrl", slots, multiply_linear_by_lr=True, **ftrl),
        apply("SparseApplyFtrl", slots, indices=np.arange(5)[::-1], multiply_linear_by_lr=True, **ftrl),
    ]
    bad = [
        apply("SparseApplyFtrl", slots, indices=np.arange(5), **ftrl | wrong)
        for wrong in ({"lr": 0.0}, {"l1": -1.0}, {"lr_power": 1.0})
    ]
    run_on_both(both, tf.global_variables_initializer(), steps, steps)
    both.refused(*bad)
    both.same([tf.identity(variable) for variable in tf.global_variables()])
