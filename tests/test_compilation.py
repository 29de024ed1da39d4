"""Which changes of a call reuse compiled code."""

import logging

import jax
import numpy as np
import pytest

import losscast as lc
from losscast import schedules
from losscast.optimizers.standard_schedule import is_standard, standardize_rate

PROBLEM = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=6400), width=1600)
STEPS = lc.log_steps(1e6)


@pytest.fixture
def list_compiled_stages(caplog):
    """Call a function, and return the solver's two large stages if it compiled them."""

    def call_and_list_stages(function):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            function()
        messages = [message for message in caplog.messages if message.startswith("Compiling")]
        return [
            name
            for name in ("_compute_modes", "_integrate_moments")
            if any(name in x for x in messages)
        ]

    return call_and_list_stages


@pytest.mark.parametrize(
    "lr",
    [
        schedules.warmup_cosine(0.1, 1e3, 1e6),
        schedules.warmup_stable_decay(0.1, 1e3, 1e5, 1e6),
        schedules.step_decay(0.1, 500.5, 0.1),
        schedules.power_decay(0.1, 0.3),
        schedules.piecewise_linear(10.0 ** np.arange(7), np.linspace(0.1, 0, 7)),
    ],
    ids=lambda schedule: type(schedule).__name__,
)
def test_a_built_in_schedule_reuses_the_code_of_a_constant(lr, list_compiled_stages):
    lc.predict(PROBLEM, lc.SGD(0.1), STEPS)
    assert list_compiled_stages(lambda: lc.predict(PROBLEM, lc.SGD(lr), STEPS)) == []


def test_a_ridge_reuses_the_code_of_the_modes(list_compiled_stages):
    lc.predict(PROBLEM, lc.SGD(0.1), STEPS)
    problem = lc.LeastSquares(PROBLEM.spectrum, width=1600, ridge=1e-4)
    assert list_compiled_stages(lambda: lc.predict(problem, lc.SGD(0.1), STEPS)) == [
        "_integrate_moments"
    ]


def test_a_problem_without_a_width_reuses_the_integrator(list_compiled_stages):
    lc.predict(PROBLEM, lc.SGD(0.1), STEPS)
    problem = lc.LeastSquares(PROBLEM.spectrum)
    stages = list_compiled_stages(lambda: lc.predict(problem, lc.SGD(0.1), STEPS))
    assert stages == ["_compute_modes"]


@pytest.mark.parametrize("seed", range(8))
def test_the_standard_form_equals_each_schedule(seed):
    rng = np.random.default_rng(seed)
    warmup, decay = rng.uniform(0, 40, 2) * rng.integers(2, size=2)
    steps = np.append(np.arange(120.0), rng.uniform(0, 120, 30))
    for schedule in [
        schedules.warmup_cosine(0.3, warmup, 100.0, 0.02),
        schedules.warmup_stable_decay(0.3, warmup, decay, 100.0, 0.02),
        schedules.step_decay(0.3, warmup, 0.1),
        schedules.power_decay(0.3, rng.normal(), 1 + decay),
        schedules.piecewise_linear(np.sort(rng.integers(-5, 20, 7)), rng.random(7)),
    ]:
        np.testing.assert_allclose(standardize_rate(schedule)(steps), schedule(steps), atol=1e-14)


def test_a_subclass_keeps_its_own_values():
    class Floored(schedules.WarmupCosine):
        def __call__(self, step):
            return jax.numpy.maximum(super().__call__(step), 0.5)

    assert not is_standard(Floored(1.0, 10, 100, 0.0))


def test_tune_reuses_the_code_of_a_gradient(list_compiled_stages):
    jax.grad(lambda lr: lc.predict(PROBLEM, lc.SGD(lr), 1e6).test_loss)(0.1)
    assert list_compiled_stages(lambda: lc.tune(PROBLEM, lc.SGD(0.1), 1e6)) == []
