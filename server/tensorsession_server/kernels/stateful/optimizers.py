"""The optimizers' formulas. Each gives the new values of its slots."""

from __future__ import annotations

import numpy as np

from tensorsession_server.kernels.registry import FLOAT, Array
from tensorsession_server.kernels.stateful.optimizer_ops import Slot, optimizer


def _moving_average(average: Array, sample: Array, decay: Array) -> Array:
    moved: Array = average + (sample - average) * (decay.dtype.type(1) - decay)
    return moved


@optimizer("GradientDescent", sparse=False)
def gradient_descent(var: Slot, alpha: Array, grad: Array) -> tuple[Array]:
    return (var - grad * alpha,)


@optimizer("Momentum")
def classical_momentum(
    var: Slot, accum: Slot, lr: Array, grad: Array, momentum: Array, *, use_nesterov: bool = False
) -> tuple[Array, Array]:
    accum = accum * momentum + grad
    return var - (grad * lr + accum * momentum * lr if use_nesterov else accum * lr), accum


@optimizer("KerasMomentum", reference=False)
def keras_momentum(
    var: Slot, accum: Slot, lr: Array, grad: Array, momentum: Array, *, use_nesterov: bool = False
) -> tuple[Array, Array]:
    accum = accum * momentum - grad * lr
    return var + (accum * momentum - grad * lr if use_nesterov else accum), accum


def _adam_step(m: Array, v: Array, beta1_power: Array, beta2_power: Array, lr: Array, epsilon: Array) -> Array:
    one = lr.dtype.type(1)
    step: Array = m * (lr * np.sqrt(one - beta2_power) / (one - beta1_power)) / (np.sqrt(v) + epsilon)
    return step


@optimizer("Adam", sparse=False)
def adam(
    var: Slot,
    m: Slot,
    v: Slot,
    beta1_power: Array,
    beta2_power: Array,
    lr: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    grad: Array,
    *,
    use_nesterov: bool = False,
) -> tuple[Array, Array, Array]:
    m, v = _moving_average(m, grad, beta1), _moving_average(v, grad * grad, beta2)
    direction = _moving_average(m, grad, beta1) if use_nesterov else m
    return var - _adam_step(direction, v, beta1_power, beta2_power, lr, epsilon), m, v


@optimizer("AdamWithAmsgrad", sparse=False, reference=False, dtypes=FLOAT)
def amsgrad(
    var: Slot,
    m: Slot,
    v: Slot,
    vhat: Slot,
    beta1_power: Array,
    beta2_power: Array,
    lr: Array,
    beta1: Array,
    beta2: Array,
    epsilon: Array,
    grad: Array,
) -> tuple[Array, Array, Array, Array]:
    m, v = _moving_average(m, grad, beta1), _moving_average(v, grad * grad, beta2)
    vhat = np.maximum(vhat, v)
    return var - _adam_step(m, vhat, beta1_power, beta2_power, lr, epsilon), m, v, vhat


@optimizer("AdagradV2")
def adagrad_v2(
    var: Slot, accum: Slot, lr: Array, epsilon: Array, grad: Array, *, update_slots: bool = True
) -> tuple[Array, Array]:
    if update_slots:
        accum = accum + grad * grad
    return var - grad * lr / (np.sqrt(accum) + epsilon), accum


@optimizer("Adagrad")
def adagrad(var: Slot, accum: Slot, lr: Array, grad: Array, *, update_slots: bool = True) -> tuple[Array, Array]:
    return adagrad_v2(var, accum, lr, np.zeros_like(lr), grad, update_slots=update_slots)


@optimizer("RMSProp")
def rmsprop(
    var: Slot, ms: Slot, mom: Slot, lr: Array, rho: Array, momentum: Array, epsilon: Array, grad: Array
) -> tuple[Array, Array, Array]:
    ms = _moving_average(ms, grad * grad, rho)
    mom = mom * momentum + grad * lr / np.sqrt(ms + epsilon)
    return var - mom, ms, mom


@optimizer("CenteredRMSProp")
def centered_rmsprop(
    var: Slot, mg: Slot, ms: Slot, mom: Slot, lr: Array, rho: Array, momentum: Array, epsilon: Array, grad: Array
) -> tuple[Array, Array, Array, Array]:
    mg, ms = _moving_average(mg, grad, rho), _moving_average(ms, grad * grad, rho)
    mom = mom * momentum + grad * lr / np.sqrt(ms - mg * mg + epsilon)
    return var - mom, mg, ms, mom


@optimizer("Adadelta")
def adadelta(
    var: Slot, accum: Slot, accum_update: Slot, lr: Array, rho: Array, epsilon: Array, grad: Array
) -> tuple[Array, Array, Array]:
    accum = _moving_average(accum, grad * grad, rho)
    update = np.sqrt(accum_update + epsilon) / np.sqrt(accum + epsilon) * grad
    return var - update * lr, accum, _moving_average(accum_update, update * update, rho)
