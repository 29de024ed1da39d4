"""An eager call pads its horizon and its steps, which must change only the compilation count."""

import logging

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import losscast as lc

LOGISTIC = lc.TeacherStudent(lc.isotropic(1000), samples=2000, loss="logistic", ridge=0.1)
SQUARE = lc.TeacherStudent(lc.power_law(0.3, 0.4, 2000), samples=4000, loss="square")
SOLVER = lc.dmft.March(1024, pilots=2)


def predict_logistic(steps, lr=0.2):
    return lc.predict(LOGISTIC, lc.SGD(lr), steps, batch_fraction=0.3, solver=SOLVER)


def assert_trees_close(actual, expected):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(x, y, rtol=1e-6, atol=1e-9, strict=True)


@pytest.mark.parametrize("steps", [np.arange(51), 31, [[3, 0.5], [44.5, 1]]], ids=np.shape)
def test_a_similar_horizon_compiles_nothing(steps, caplog):
    predict_logistic(np.arange(41))
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        curve = predict_logistic(steps)
    assert [message for message in caplog.messages if message.startswith("Compiling")] == []
    assert {x.shape for x in curve.columns().values()} == {np.shape(steps)}
    assert curve.kernels.horizon == np.ceil(np.max(steps))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(curve))


def test_a_padded_call_equals_a_traced_call():
    steps = np.array([0, 2.5, 36.5, 37])
    traced = jax.jit(lambda lr: predict_logistic(steps, lr))(0.2)
    assert_trees_close(predict_logistic(steps), traced)


def test_schedules_are_not_read_past_the_horizon():
    def predict_square(scale):
        # From step 13 on, the lr is negative and the fraction exceeds 1.
        optimizer = lc.SGD(lambda step: scale * (12.5 - step))
        fraction = lc.schedules.piecewise_linear([0, 12, 13], [0.05, 0.5, 2.0])
        return lc.predict(SQUARE, optimizer, [5, 13], batch_fraction=fraction, solver=SOLVER)

    curve = predict_square(0.02)
    assert (curve.status == lc.Status.OK).all()
    assert_trees_close(curve, jax.jit(predict_square)(0.02))


def test_concrete_arguments_work_inside_jit():
    key = jax.random.key(0)

    def predict_loss():
        options = {"batch_fraction": 0.3, "solver": SOLVER, "key": key}
        return lc.predict(LOGISTIC, lc.SGD(0.2), 37, **options).test_loss

    assert_trees_close(jax.jit(predict_loss)(), predict_loss())
