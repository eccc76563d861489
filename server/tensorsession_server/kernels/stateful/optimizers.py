"""The optimizers' formulas. Each gives the new values of its slots."""

from __future__ import annotations

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.registry import FLOAT, Array, Index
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
    return adagrad_v2(var, accum, lr, lr.dtype.type(0), grad, update_slots=update_slots)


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


@optimizer("AdaMax", sparse=False, dtypes=FLOAT)
def adamax(
    var: Slot, m: Slot, v: Slot, beta1_power: Array, lr: Array, beta1: Array, beta2: Array, epsilon: Array, grad: Array
) -> tuple[Array, Array, Array]:
    m, v = _moving_average(m, grad, beta1), np.maximum(beta2 * v, np.abs(grad))
    return var - lr / (lr.dtype.type(1) - beta1_power) * (m / (v + epsilon)), m, v


@optimizer("AddSign", sparse=False, dtypes=FLOAT)
def add_sign(
    var: Slot, m: Slot, lr: Array, alpha: Array, sign_decay: Array, beta: Array, grad: Array
) -> tuple[Array, Array]:
    m = _moving_average(m, grad, beta)
    return var - lr * (alpha + sign_decay * np.sign(grad) * np.sign(m)) * grad, m


@optimizer("PowerSign", sparse=False, dtypes=FLOAT)
def power_sign(
    var: Slot, m: Slot, lr: Array, logbase: Array, sign_decay: Array, beta: Array, grad: Array
) -> tuple[Array, Array]:
    m = _moving_average(m, grad, beta)
    return var - lr * np.exp(logbase * sign_decay * np.sign(grad) * np.sign(m)) * grad, m


def _require_rate_and_strengths(lr: Array, *, lr_may_be_zero: bool = False, **strengths: Array) -> None:
    if not (lr > 0 or (lr_may_be_zero and lr == 0)):
        raise InvalidArgument(f"lr must be positive, but is {lr}")
    for name, strength in strengths.items():
        if not strength >= 0:
            raise InvalidArgument(f"{name} cannot be negative, but is {strength}")


def _shrunk(value: Array, amount: Array) -> Array:
    """`value` moved toward zero by `amount`, and no further."""
    shrunk: Array = value - np.minimum(np.maximum(value, -amount), amount)
    return shrunk


@optimizer("ProximalGradientDescent", dtypes=FLOAT)
def proximal_gradient_descent(var: Slot, alpha: Array, l1: Array, l2: Array, grad: Array) -> tuple[Array]:
    return (_shrunk(var - grad * alpha, alpha * np.maximum(l1, np.zeros_like(l1))) / (np.ones_like(l2) + l2 * alpha),)


@optimizer("ProximalAdagrad", dtypes=FLOAT)
def proximal_adagrad(var: Slot, accum: Slot, lr: Array, l1: Array, l2: Array, grad: Array) -> tuple[Array, Array]:
    _require_rate_and_strengths(lr, l1=l1, l2=l2)
    accum = accum + grad * grad
    return *proximal_gradient_descent(var, lr / np.sqrt(accum), l1, l2, grad), accum


@optimizer("AdagradDA", dtypes=FLOAT)
def adagrad_dual_averaging(
    var: Slot, total: Slot, squared_total: Slot, grad: Array, lr: Array, l1: Array, l2: Array, global_step: Index
) -> tuple[Array, Array, Array]:
    total, squared_total, steps = total + grad, squared_total + grad * grad, global_step.astype(lr.dtype)
    shrunk = _shrunk(total, steps * np.maximum(l1, np.zeros_like(l1)))
    return -lr * shrunk / (l2 * steps * lr + np.sqrt(squared_total)), total, squared_total


@optimizer("FtrlV2", dtypes=FLOAT)
def ftrl_v2(
    var: Slot,
    accum: Slot,
    linear: Slot,
    grad: Array,
    lr: Array,
    l1: Array,
    l2: Array,
    l2_shrinkage: Array,
    lr_power: Array,
    *,
    multiply_linear_by_lr: bool = False,
) -> tuple[Array, Array, Array]:
    _require_rate_and_strengths(lr, lr_may_be_zero=multiply_linear_by_lr, l1=l1, l2=l2, l2_shrinkage=l2_shrinkage)
    if not lr_power <= 0:
        raise InvalidArgument(f"lr_power cannot be positive, but is {lr_power}")
    new_accum = accum + grad * grad
    before, after = (np.sqrt(each) if lr_power == -0.5 else each**-lr_power for each in (accum, new_accum))
    factor, divisor = (lr, np.ones_like(lr)) if multiply_linear_by_lr else (np.ones_like(lr), lr)
    linear = linear + ((grad + (l2_shrinkage + l2_shrinkage) * var) * factor - (after - before) / divisor * var)
    pulled = -_shrunk(linear, l1 * factor) / (after / divisor + (l2 + l2) * factor)
    return np.where(np.abs(linear) > l1 * factor, pulled, np.zeros_like(lr)), new_accum, linear


@optimizer("Ftrl", dtypes=FLOAT)
def ftrl(
    var: Slot,
    accum: Slot,
    linear: Slot,
    grad: Array,
    lr: Array,
    l1: Array,
    l2: Array,
    lr_power: Array,
    *,
    multiply_linear_by_lr: bool = False,
) -> tuple[Array, Array, Array]:
    return ftrl_v2(
        var, accum, linear, grad, lr, l1, l2, np.zeros_like(l2), lr_power, multiply_linear_by_lr=multiply_linear_by_lr
    )
