"""One instance of each result type, built from constants where solving would need compilation."""

import jax.numpy as jnp
import numpy as np

import losscast as lc
from losscast.scaling.loss_terms import LossTerms
from losscast.tuning.critical_batch import CriticalBatch
from losscast.tuning.optimal_schedule import Baseline
from losscast.tuning.regularization import BestRidge, BestStop
from losscast.tuning.schedule_parameterization import FreeSchedule

STEPS = np.array([1.0, 10.0, 100.0])
LOSS = np.array([0.5, 0.25, 0.125])
PROBLEM = lc.LeastSquares(lc.Spectrum([1.0, 0.5], [1.0, 1.0]), samples=5, noise_variance=0.1)


def curve(steps, test, train=None, error=0.0, status=0):
    steps, test = np.asarray(steps, float), np.asarray(test, float)
    train = test if train is None else np.asarray(train, float)
    status = np.broadcast_to(status, test.shape).astype(np.int32)
    return lc.Curve(steps, train, test, np.full_like(test, error), status)


def kernels(hidden=1):
    rows = 3 * hidden
    square, row = np.arange(rows**2.0).reshape(rows, rows), np.arange(float(rows))
    return lc.dmft.Kernels(square, row, -square, square, square, row, hidden)


def make_teacher_student_curve():
    return lc.TeacherStudentCurve(*curve(STEPS, LOSS).columns().values(), *[LOSS] * 3, kernels())


def make_optimal_schedule():
    lr, ramp = FreeSchedule(LOSS, 0.0, 100.0), lc.schedules.piecewise_linear([0, 99], [1, 9])
    baselines = {"cosine": Baseline(lc.schedules.warmup_cosine(0.5, 0, 100), jnp.array(0.25))}
    return lc.OptimalSchedule(lc.SGD(lr), ramp, jnp.array(0.125), baselines, True, 100.0)


def make_exponents():
    ranks = np.arange(1.0, 21)
    x = np.random.default_rng(0).normal(size=(400, 20)) * ranks**-0.7
    return lc.estimate_exponents(lc.Dataset(x, x @ ranks**-0.5))


def make_comparison():
    def make_tuned(optimizer, loss, **values):
        values = {name: make_scalar(value) for name, value in values.items()}
        scalars = make_scalar(100), 1, None, make_scalar(loss)
        return lc.Tuned(PROBLEM, optimizer, *scalars, values, loss < 0.2, 7)

    results = (
        make_tuned(lc.SGD(0.1), 0.25, lr=0.1, b2=1 - 2e-6),
        make_tuned(lc.SGD(0.2), 0.125, lr=0.2),
    )
    return lc.Comparison(results, ("first", "second"))


def make_scalar(value):
    return np.array(float(value))


RESULTS = {
    "curve": lambda: curve(STEPS, LOSS, train=LOSS / 2),
    "teacher_student_curve": make_teacher_student_curve,
    "kernels": kernels,
    "optimal_schedule": make_optimal_schedule,
    "exponents": make_exponents,
    "comparison": make_comparison,
    "phase": lambda: lc.phase(0.7, 0.7),
    "critical_batch": lambda: CriticalBatch(
        make_scalar(8), make_scalar(2), make_scalar(16), STEPS, 16 * LOSS, LOSS
    ),
    "loss_terms": lambda: LossTerms(STEPS, LOSS, 2 * LOSS, 3 * LOSS, 4 * LOSS),
    "best_stop": lambda: BestStop(make_scalar(100), make_scalar(0.125), curve(STEPS, LOSS)),
    "best_ridge": lambda: BestRidge(make_scalar(0.25), make_scalar(0.125), PROBLEM),
    "sensitivities": lambda: lc.Sensitivities(
        STEPS, LOSS, {name: -LOSS for name in "abcdef"}, tuple("abcdef")
    ),
    "tuned": lambda: lc.Tuned(
        PROBLEM,
        lc.SGD(0.25),
        make_scalar(100),
        1,
        None,
        make_scalar(0.125),
        {"lr": make_scalar(0.25)},
        True,
        7,
    ),
}
