"""Call every public function with each edge-case value in each argument.

The call must raise ValueError before compiling, naming the argument, unless its `FunctionCase`
lists the value under `accepted`. The result must then equal `expected` for the same arguments.
"""

import functools
import inspect
import operator
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from recursion import compute_reference_losses, make_explicit_modes
from teacher_student_cases import make_values_only_solver

import losscast as lc
from losscast._core.solver import AbstractSolver
from losscast._core.validation import as_arrays
from losscast.fitting.forecast import Posterior
from losscast.fitting.loss_model import Units
from losscast.fitting.prior import build_prior
from losscast.scaling.family import Family

# CPU time. Compiling a solver or processing an oversized input exceeds it.
MAX_VALIDATION_SECONDS = 2.5


def make_edge_case_values(valid_value, any_shape):
    """Return the values by kind. An array keeps its shape, and is filled with the edge value."""
    numbers = {"negative": -1, "zero": 0, "nan": np.nan, "inf": np.inf, "huge": 1e300}
    if isinstance(valid_value, list | np.ndarray) and np.asarray(valid_value).dtype != object:
        numbers = {kind: np.full(np.shape(valid_value), float(x)) for kind, x in numbers.items()}
    else:
        numbers["huge_int"] = 10**70
    shapes = {} if any_shape else {"list": [0.5] * 7, "rank_3": np.ones((2, 3, 4))}
    wrong_types = {"text": "1e-3", "none": None, "uncalled": lc.schedules.warmup_cosine}
    return numbers | shapes | wrong_types | {"empty": [], "ragged": [[1.0], [1.0, 2.0]]}


@dataclass
class FunctionCase:
    """One public function, its valid arguments, and the edge-case values that it accepts.

    `evaluate` converts a result to numbers; a constructor's values are validated only then.
    `alternative_names` maps an argument to a conflicting one that its error may name instead.
    """

    function: Callable
    valid_arguments: dict
    evaluate: Callable = lambda result: result
    accepted: dict[str, str] = field(default_factory=dict)
    expected: Callable | None = None
    rtol: float = 1e-4
    alternative_names: dict[str, str] = field(default_factory=dict)
    any_shape: str = ""
    tested_names: str | None = None

    @property
    def parameters(self):
        signature_parameters = inspect.signature(self.function).parameters
        return {
            name: signature_parameters[name].default
            for name in (self.tested_names or " ".join(signature_parameters)).split()
        }

    def generate_arguments(self, name, *, is_accepted):
        """Yield the arguments with each edge-case value for `name`, except its default."""
        default = self.parameters[name]
        for kind, value in make_edge_case_values(
            self.valid_arguments.get(name), name in self.any_shape.split()
        ).items():
            is_default = type(value) is type(default) and value == default
            if not is_default and is_accepted == (kind in self.accepted.get(name, "").split()):
                yield kind, self.valid_arguments | {name: value}

    def run(self, arguments):
        return self.evaluate(self.function(**arguments))


KEY = jax.random.key(0)
STEPS = np.arange(6.0)
SGD = lc.SGD(0.1)
POWER_LAW = lc.power_law(0.7, 0.7, 3)
SMALL = lc.LeastSquares(POWER_LAW)
# The searches share this problem's compiled code with test_support.py.
NOISY = lc.LeastSquares(lc.power_law(0.4, 0.4, 120.0), noise_variance=0.05)
WIDE = lc.LeastSquares(lc.power_law(0.7, 0.7, 400), width=100)
FINITE = lc.LeastSquares(lc.isotropic(100), samples=400, noise_variance=0.5)
STUDENT_ARGUMENTS = {"spectrum": lc.isotropic(100), "samples": 200, "loss": "square"}
LANGEVIN_ARGUMENTS = {"optimizer": SGD, "temperature": 1.0, "lr": 0.1}
RUN_ARGUMENTS = {"problem": SMALL, "optimizer": SGD, "steps": 5}
DMFT_ARGUMENTS = {"problem": lc.TeacherStudent(**STUDENT_ARGUMENTS), "optimizer": SGD}
KERNEL_ARGUMENTS = DMFT_ARGUMENTS | {"kernels": lc.dmft.zero_kernels(2)}
X, Y = np.array([[1.0, 0.0], [0.0, 2.0], [1.0, 1.0]]), np.array([1.0, 2.0, 2.0])
ARRAYS = {"x": X, "y": Y, "x_test": X, "y_test": Y}
LOG_ARGUMENTS = {"steps": STEPS, "lr": 0.1, "loss": 1 / (1 + STEPS)}
PRIOR = build_prior(1000.0, sgd=True)
POSTERIOR_FIELDS = (
    PRIOR.centre,
    np.eye(PRIOR.centre.size) / 100,
    Units(1000, 0.1, 1),
    0.01,
    0.01,
    1,
    0,
    0,
)
FIT = lc.CurveFit(as_arrays(Posterior(*POSTERIOR_FIELDS)), runs=(), sgd=True, notes=())
# floor + excess * (1 + 1 / onset) ** exponent, at the prior's centre.
FIT_INITIAL_LOSS = 0.5 + 0.2 * (1 + 1000**0.5) ** 0.5
SENSITIVITIES = lc.Sensitivities(jnp.arange(3.0), jnp.array([3.0, 2.0, 1.0]), {}, ())
FAMILY = Family(
    **{"alpha": 0.7, "beta": 0.7, "batch": 1, "lr_share": 0.5, "momentum": 0, "dim_ratio": 4},
    **{"samples": None, "noise_variance": 0, "ridge": 0},
    optimizer=SGD,
    schedule="constant",
    solver=None,
)
TUNED = lc.Tuned(SMALL, SGD, 5.0, None, None, 0.0, {}, True, 1)


def predict_loss(problem=SMALL, optimizer=SGD):
    return lc.predict(problem, optimizer, 5).test_loss


def predict_spectrum_loss(spectrum):
    return predict_loss(lc.LeastSquares(spectrum))


def compute_recursion_loss(problem=SMALL, optimizer=SGD, steps=5, batch=1):
    """Return the test loss of one pass without features, step by step."""
    modes = make_explicit_modes(problem.spectrum.eigenvalues, problem.spectrum.target)
    modes.train_forcing[0] = problem.noise_variance
    loss = compute_reference_losses(modes, optimizer, [steps], batch=float(batch))[1, 0]
    return loss if np.isfinite(loss) else np.inf


def compute_power_law_loss(alpha, beta, dim):
    ranks = np.arange(1.0, min(dim, 1e5) + 1)
    spectrum = lc.Spectrum(ranks ** (-2.0 * alpha), ranks ** (-1.0 * beta))
    return compute_recursion_loss(lc.LeastSquares(spectrum))


def compute_descent_loss(x, y, x_test, y_test):
    weights = np.zeros(x.shape[1])
    for _ in range(5):
        weights -= 0.1 * x.T @ (x @ weights - y) / len(x)
    return np.mean((x_test @ weights - y_test) ** 2)


def compute_kernel_descent_loss(kernel, y, kernel_test, y_test):
    duals = np.zeros(len(y))
    for _ in range(5):
        duals -= 0.1 * (kernel @ duals - y) / len(y)
    # Test rows count only in the span of the training rows.
    return np.mean((kernel_test @ (np.linalg.pinv(kernel) @ kernel @ duals) - y_test) ** 2)


def predict_dataset_loss(data):
    return lc.predict(data, SGD, 5, batch_fraction=1).test_loss


def simulate_descent_loss(optimizer):
    data = lc.Dataset(X, Y)
    return lc.simulate(data, optimizer, 5, batch_fraction=1, key=KEY, runs=1).test_loss


def compute_transformed_loss(transformation):
    """Return the loss after 5 full-batch updates by an Optax `transformation`."""
    weights = jnp.zeros(X.shape[1])
    state = transformation.init(weights)
    for _ in range(5):
        change, state = transformation.update(X.T @ (X @ weights - Y) / len(X), state, weights)
        weights += change
        # A simulator treats a weight of this magnitude as an overflow.
        if not np.abs(weights).max() < 1e100:
            return np.inf
    return np.mean((X @ weights - Y) ** 2)


def compute_optax_loss(factory, lr, **rates):
    rates = {name: float(rate) for name, rate in rates.items()}
    return compute_transformed_loss(factory(float(lr), **rates))


def compute_preconditioned_loss(optimizer, power, damping):
    eigenvalues, basis = np.linalg.eigh(X.T @ X / len(X))
    matrix = basis * (eigenvalues + damping) ** -float(power) @ basis.T
    return compute_transformed_loss(optax.stateless(lambda g, _: -optimizer.lr * matrix @ g))


def predict_student_loss(problem=DMFT_ARGUMENTS["problem"], optimizer=None):
    optimizer = optimizer or lc.Langevin(**LANGEVIN_ARGUMENTS)
    return lc.predict(
        problem, optimizer, 1, solver=make_values_only_solver(4096, horizon=1)
    ).test_loss


def compute_one_update_loss(init_scale=1, temperature=1.0, lr=0.1, **_):
    """Return the square loss at two samples per dimension, with thermal noise at this `lr`."""
    loss = (1 + init_scale**2) * (0.9**2 + 0.1**2 / 2) + 2 * float(lr) * float(temperature)
    # The DMFT solver treats a loss of this magnitude as an overflow.
    return loss if loss < 1e60 else np.inf


def evaluate_schedule(schedule):
    return lc.Log(STEPS, schedule, 1 + STEPS).lr


def interpolate_knots(*points):
    return np.interp(STEPS, *np.array(points, float).T)


def compute_warmup_cosine(peak, warmup_steps, total_steps, final=0):
    progress = np.clip((STEPS - warmup_steps) / (total_steps - warmup_steps), 0, 1)
    decayed = np.interp(np.cos(np.pi * progress), [-1, 1], [float(final), float(peak)])
    return decayed * (np.minimum(STEPS / warmup_steps, 1) if warmup_steps else 1)


def compute_warmup_stable_decay(peak, warmup_steps, decay_steps, total_steps, final=0):
    start = [(0, 0)] if warmup_steps else []
    knots = (warmup_steps, peak), (total_steps - decay_steps, peak), (total_steps + 1e-9, final)
    return interpolate_knots(*start, *knots)


def solve_convolution(forcing, kernel):
    loss = []
    for value in forcing:
        loss.append(
            value
            + sum(k * previous_loss for k, previous_loss in zip(kernel, loss[::-1], strict=False))
        )
    return loss


def compute_kappa(ridge, ratio=0.25):
    """Return the Marchenko-Pastur renormalized ridge, for `ratio` dimensions per sample."""
    linear_coefficient = 1 - ratio - ridge
    return (np.sqrt(linear_coefficient**2 + 4 * ridge) - linear_coefficient) / 2


get_test_loss = operator.attrgetter("test_loss")
LARGE_KINDS = "huge huge_int"

CASES = {
    "power_law": FunctionCase(
        lc.power_law,
        {"alpha": 0.7, "beta": 0.7, "dim": 3},
        predict_spectrum_loss,
        {"alpha": "zero", "beta": "negative zero", "dim": "inf"},
        compute_power_law_loss,
    ),
    "isotropic": FunctionCase(lc.isotropic, {"dim": 3}, predict_spectrum_loss),
    "Spectrum": FunctionCase(
        lc.Spectrum,
        {"eigenvalues": [1.0, 0.5, 0.2], "target": [1.0, 1.0, 1.0]},
        predict_spectrum_loss,
        {"target": "negative zero"},
        lambda **arrays: compute_recursion_loss(lc.LeastSquares(lc.Spectrum(**arrays))),
        alternative_names={"eigenvalues": "target"},
    ),
    "LeastSquares": FunctionCase(
        lc.LeastSquares, {"spectrum": POWER_LAW, "test_covariance": [1.0, 1.0, 1.0]}, predict_loss
    ),
    "LeastSquares.draw": FunctionCase(WIDE.draw, {"key": KEY}),
    "LeastSquares-drawn": FunctionCase(
        lc.LeastSquares,
        {"spectrum": POWER_LAW},
        lambda problem: predict_loss(problem.draw(KEY)),
        tested_names="width samples noise_variance ridge",
    ),
    "LeastSquares-simulated": FunctionCase(
        lc.LeastSquares,
        {"spectrum": POWER_LAW},
        lambda problem: lc.simulate(problem, SGD, 5, key=KEY),
        tested_names="width samples noise_variance ridge",
    ),
    "Dataset": FunctionCase(
        lc.Dataset,
        ARRAYS,
        predict_dataset_loss,
        dict.fromkeys(ARRAYS, "negative zero"),
        compute_descent_loss,
        alternative_names={"y_test": "x_test"},
    ),
    "Dataset.from_kernel": FunctionCase(
        lc.Dataset.from_kernel,
        {"kernel": X @ X.T + np.eye(3), "y": Y, "kernel_test": X @ X.T, "y_test": Y},
        predict_dataset_loss,
        {"kernel": "zero"} | dict.fromkeys(["y", "kernel_test", "y_test"], "negative zero"),
        compute_kernel_descent_loss,
    ),
    "Dataset.as_least_squares": FunctionCase(
        lc.Dataset(np.tile(X, (9, 1)), np.tile(X[:, 0], 9)).as_least_squares,
        {},
        lambda problem: lc.ridge_risk(problem).test_loss + 1,
        {"samples": "none"},
        lambda **_: 1.0,
    ),
    "TeacherStudent": FunctionCase(
        lc.TeacherStudent,
        STUDENT_ARGUMENTS,
        predict_student_loss,
        {"init_scale": "zero"},
        compute_one_update_loss,
        1e-2,
    ),
    "SGD": FunctionCase(
        lc.SGD,
        {"lr": 0.1},
        lambda optimizer: predict_loss(optimizer=optimizer),
        {"lr": f"zero {LARGE_KINDS}", "momentum": "none"},
        lambda lr, **_: compute_recursion_loss(optimizer=lc.SGD(float(lr))),
    ),
    "Dana": FunctionCase(
        lc.Dana,
        {"lr": 0.1, "momentum_lr": 0.01, "damping": 0.2},
        lambda optimizer: predict_loss(optimizer=optimizer),
        dict.fromkeys(["lr", "momentum_lr", "damping"], f"zero {LARGE_KINDS}"),
        lambda **rates: compute_recursion_loss(optimizer=lc.Dana(*map(float, rates.values()))),
    ),
    **{
        f"Dana.{preset.__name__}": FunctionCase(
            preset,
            {"lr": 0.1, name: 2.0},
            simulate_descent_loss,
            {"lr": f"zero {LARGE_KINDS}"},
            lambda lr, **_: np.inf if lr else np.mean(Y**2),
        )
        for preset, name in [(lc.Dana.constant, "width"), (lc.Dana.decaying, "alpha")]
    },
    "Preconditioned": FunctionCase(
        lc.Preconditioned,
        {"optimizer": SGD, "power": 0.5, "damping": 0.1},
        simulate_descent_loss,
        {"power": "zero", "damping": "zero"},
        compute_preconditioned_loss,
    ),
    "Adam": FunctionCase(
        lc.Adam,
        {"lr": 0.1},
        simulate_descent_loss,
        dict.fromkeys(["lr", "eps"], f"zero {LARGE_KINDS}")
        | {"b1": "zero", "b2": "zero", "weight_decay": LARGE_KINDS},
        functools.partial(compute_optax_loss, optax.adamw, weight_decay=0),
    ),
    "SignSGD": FunctionCase(
        lc.SignSGD,
        {"lr": 0.1},
        simulate_descent_loss,
        {"lr": f"zero {LARGE_KINDS}"},
        functools.partial(compute_optax_loss, optax.sign_sgd),
    ),
    "Lion": FunctionCase(
        lc.Lion,
        {"lr": 0.1},
        simulate_descent_loss,
        {"lr": f"zero {LARGE_KINDS}", "b1": "zero", "b2": "zero", "weight_decay": LARGE_KINDS},
        functools.partial(compute_optax_loss, optax.lion, weight_decay=0),
    ),
    "Averaged": FunctionCase(
        lc.Averaged,
        {"optimizer": SGD, "decay": 0.5},
        lambda optimizer: predict_loss(optimizer=optimizer),
        {"decay": "zero"},
        lambda **_: compute_recursion_loss(),
    ),
    "GradientFlow": FunctionCase(
        lc.GradientFlow,
        {},
        lambda optimizer: predict_loss(optimizer=optimizer),
        {"temperature": LARGE_KINDS},
        lambda **_: np.inf,
    ),
    "GradientFlow-simulated": FunctionCase(
        lc.GradientFlow, {}, lambda flow: lc.simulate(SMALL, flow, 5, key=KEY)
    ),
    "Langevin": FunctionCase(
        lc.Langevin,
        LANGEVIN_ARGUMENTS,
        lambda optimizer: predict_student_loss(optimizer=optimizer),
        dict.fromkeys(["temperature", "lr"], f"zero {LARGE_KINDS}"),
        compute_one_update_loss,
        1e-2,
    ),
    "schedules.warmup_cosine": FunctionCase(
        lc.schedules.warmup_cosine,
        {"peak": 0.1, "warmup_steps": 2, "total_steps": 4},
        evaluate_schedule,
        {"peak": f"zero {LARGE_KINDS}", "warmup_steps": "zero", "final": LARGE_KINDS},
        compute_warmup_cosine,
        alternative_names={"peak": "lr", "final": "lr"},
    ),
    "schedules.warmup_stable_decay": FunctionCase(
        lc.schedules.warmup_stable_decay,
        {"peak": 0.1, "warmup_steps": 1, "decay_steps": 2, "total_steps": 4.5},
        evaluate_schedule,
        {
            "peak": f"zero {LARGE_KINDS}",
            "warmup_steps": "zero",
            "decay_steps": "zero",
            "final": LARGE_KINDS,
        },
        compute_warmup_stable_decay,
        alternative_names={"peak": "lr", "final": "lr"},
    ),
    "schedules.piecewise_linear": FunctionCase(
        lc.schedules.piecewise_linear,
        {"steps": [0, 4], "values": [0.1, 0.2]},
        lambda schedule: predict_loss(optimizer=lc.SGD(schedule)),
        {"steps": "negative zero", "values": "zero huge"},
        lambda steps, values: compute_recursion_loss(optimizer=lc.SGD(values[-1])),
        alternative_names={"values": "lr"},
    ),
    "schedules.step_decay": FunctionCase(
        lc.schedules.step_decay,
        {"peak": 0.1, "at": 2, "factor": 0.5},
        evaluate_schedule,
        {"peak": f"zero {LARGE_KINDS}", "at": "zero", "factor": "zero"},
        lambda peak, at, factor: float(peak) * np.where(at > STEPS, 1, factor),
        alternative_names={"peak": "lr"},
    ),
    "schedules.power_decay": FunctionCase(
        lc.schedules.power_decay,
        {"peak": 0.1, "exponent": 0.5},
        evaluate_schedule,
        {"peak": f"zero {LARGE_KINDS}", "exponent": "negative zero"},
        lambda peak, exponent: float(peak) / (1 + STEPS) ** exponent,
        alternative_names={"peak": "lr"},
    ),
    "schedules.from_function": FunctionCase(
        lc.schedules.from_function,
        {"f": lambda step: 1 / (1 + step), "breakpoints": [2.0]},
        evaluate_schedule,
        {"breakpoints": "negative zero empty"},
        lambda **_: 1 / (1 + STEPS),
        any_shape="breakpoints",
    ),
    "log_steps": FunctionCase(
        lc.log_steps,
        {"last": 1000},
        lambda steps: [steps[0], steps[-1], len(set(steps))],
        {"last": f"zero {LARGE_KINDS}"},
        lambda last: [0, float(last), min(last + 1, 100)],
    ),
    "Volterra": FunctionCase(lc.Volterra, {}),
    "MomentClosure": FunctionCase(lc.MomentClosure, {}),
    "predict": FunctionCase(
        lc.predict,
        RUN_ARGUMENTS,
        get_test_loss,
        {"steps": "zero", "batch": LARGE_KINDS},
        compute_recursion_loss,
        any_shape="steps",
        tested_names="problem optimizer steps batch batch_fraction solver",
    ),
    "predict-flags": FunctionCase(lc.predict, RUN_ARGUMENTS, tested_names="key throw"),
    "predict-finite": FunctionCase(
        lc.predict, RUN_ARGUMENTS | {"problem": FINITE}, tested_names="batch_fraction"
    ),
    "predict-student": FunctionCase(
        lc.predict,
        DMFT_ARGUMENTS
        | {
            "optimizer": lc.Langevin(**LANGEVIN_ARGUMENTS),
            "steps": 1,
            "solver": make_values_only_solver(4096, horizon=1),
        },
        get_test_loss,
        {"steps": "zero"},
        lambda **_: 2.0,
        1e-2,
        any_shape="steps",
    ),
    "simulate": FunctionCase(
        lc.simulate,
        RUN_ARGUMENTS | {"key": KEY, "batch": 1e12},
        get_test_loss,
        {"steps": "zero", "batch": LARGE_KINDS, "dtype": "none"},
        lambda key, dtype=None, **run: compute_recursion_loss(**run),
        any_shape="steps",
    ),
    "simulate-finite": FunctionCase(
        lc.simulate,
        RUN_ARGUMENTS | {"problem": FINITE, "key": KEY},
        tested_names="batch batch_fraction",
    ),
    "simulate-student": FunctionCase(
        lc.simulate,
        DMFT_ARGUMENTS | {"steps": 5, "key": KEY},
        tested_names="optimizer batch batch_fraction runs",
    ),
    "max_stable_lr": FunctionCase(
        lc.max_stable_lr,
        {"problem": lc.LeastSquares(lc.Spectrum([1.0], [1.0]))},
        accepted={"batch": LARGE_KINDS, "momentum": "none", "step": "zero"},
        expected=lambda batch=1, **_: 2 / (1 + 2 / batch),
    ),
    "ridge_risk": FunctionCase(lc.ridge_risk, {"problem": FINITE}),
    "best_ridge": FunctionCase(lc.best_ridge, {"problem": FINITE}),
    "BestRidge.risks": FunctionCase(
        lc.BestRidge(0.0, 0.0, FINITE).risks,
        {"ridges": [0.1, 1.0]},
        get_test_loss,
        {"ridges": "zero"},
        lambda ridges: ridges + 0.5 / (1 - 0.25),
        any_shape="ridges",
    ),
    "gcv_risk": FunctionCase(lc.gcv_risk, {"problem": FINITE}),
    "gcv_curve": FunctionCase(
        lc.gcv_curve,
        RUN_ARGUMENTS
        | {"problem": lc.Dataset([[1.0], [1.0]], [1.0, 3.0]), "steps": 400, "batch": 1e9},
        get_test_loss,
        {"steps": "zero", "batch": LARGE_KINDS},
        lambda steps, **_: 4.0 if steps else 5.0,
        any_shape="steps",
    ),
    "best_stop": FunctionCase(
        lc.best_stop,
        RUN_ARGUMENTS,
        lambda best: best.loss,
        {"batch": LARGE_KINDS},
        expected=compute_recursion_loss,
    ),
    "sensitivities": FunctionCase(
        lc.sensitivities,
        RUN_ARGUMENTS | {"over": "lr"},
        lambda result: result["lr"],
        {"steps": "zero", "batch": LARGE_KINDS},
        lambda over, **run: (
            np.log(
                compute_recursion_loss(**run | {"optimizer": lc.SGD(0.100001)})
                / compute_recursion_loss(**run)
            )
            / 1e-5
        ),
        any_shape="steps",
    ),
    "Sensitivities.at": FunctionCase(
        SENSITIVITIES.at,
        {"index": 1},
        lambda result: result.loss,
        {"index": "negative zero none empty"},
        lambda index: np.array([3, 2, 1])[index],
    ),
    "tune": FunctionCase(
        lc.tune,
        RUN_ARGUMENTS | {"problem": NOISY},
        lambda best: best.loss / compute_recursion_loss(NOISY, best.optimizer, batch=best.batch),
        {"batch": LARGE_KINDS},
        lambda **_: 1.0,
    ),
    "tune-samples": FunctionCase(
        lc.tune, RUN_ARGUMENTS | {"steps": None, "samples": 100}, tested_names="samples batch"
    ),
    "tune-flops": FunctionCase(
        lc.tune, RUN_ARGUMENTS | {"steps": None, "flops": 100}, tested_names="flops batch"
    ),
    "compare_optimizers": FunctionCase(
        lc.compare_optimizers,
        {"problem": NOISY, "optimizers": {"sgd": SGD}, "steps": 5},
        lambda result: (
            result["sgd"].loss
            / compute_recursion_loss(NOISY, result["sgd"].optimizer, batch=result["sgd"].batch)
        ),
        {"batch": f"none {LARGE_KINDS}"},
        lambda **_: 1.0,
    ),
    "Tuned.curve": FunctionCase(
        TUNED.curve,
        {"steps": 5},
        get_test_loss,
        {"steps": "zero"},
        compute_recursion_loss,
        any_shape="steps",
    ),
    "optimal_schedule": FunctionCase(
        lc.optimal_schedule,
        {"problem": NOISY, "steps": 5},
        lambda best: best.loss / compute_recursion_loss(NOISY, best.optimizer, batch=best.batch),
        {"batch": LARGE_KINDS, "warmup_steps": "zero"},
        lambda **_: 1.0,
    ),
    "critical_batch": FunctionCase(
        lc.critical_batch,
        {"problem": WIDE, "target_loss": 0.2, "batches": [1, 2]},
        any_shape="batches",
    ),
    "compute_optimal": FunctionCase(
        lc.compute_optimal,
        {"alpha": 0.4, "beta": 0.4, "flops": 1e6},
        any_shape="flops",
    ),
    "Frontier.final_losses": FunctionCase(
        lc.Frontier(*jnp.ones(8), family=FAMILY).final_losses,
        {"width": 3, "steps": 5},
        accepted={"steps": "zero"},
        expected=lambda **_: np.sum(np.arange(1, 13) ** -2.8),
        any_shape="steps",
    ),
    "loss_terms": FunctionCase(
        lc.loss_terms,
        {"problem": WIDE, "lr": 0.1, "steps": 100},
        lambda terms: terms.bias / terms.capacity,
        {"steps": "zero"},
        lambda **_: np.sum(np.arange(1, 401) ** -2.8) / lc.ridge_risk(WIDE).test_loss,
        any_shape="steps",
    ),
    "phase": FunctionCase(
        lc.phase,
        {"alpha": 2.0, "beta": 0.3},
        lambda phase: phase.loss_exponent,
        {"alpha": "empty", "beta": "negative zero empty"},
        lambda alpha, beta: (2 * np.add(alpha, beta) - 1) / (2 * np.asarray(alpha) + 1),
        any_shape="alpha beta",
    ),
    "to_source_capacity": FunctionCase(
        lc.to_source_capacity,
        {"alpha": 1.0, "beta": 0.5},
        lambda pair: pair[0],
        {"alpha": "empty", "beta": "negative zero empty"},
        lambda alpha, beta: (np.add(alpha, beta) - 0.5) / 2 / np.asarray(alpha),
        any_shape="alpha beta",
    ),
    "from_source_capacity": FunctionCase(
        lc.from_source_capacity,
        {"source": 0.5, "capacity": 2.0},
        lambda pair: pair[1],
        {"source": "negative zero empty", "capacity": "empty"},
        lambda source, capacity: np.multiply(np.subtract(source, 0.5), capacity) + 0.5,
        any_shape="source capacity",
    ),
    "estimate_exponents": FunctionCase(
        lc.estimate_exponents,
        {
            "data": lc.Dataset(np.tile(np.diag(1 / np.arange(1, 11)), (30, 1)), np.ones(300)),
            "ranks": [1, 10],
        },
    ),
    "sweep": FunctionCase(
        lc.sweep,
        {"function": lambda x: 2 * x, "grid": {"x": [1.0, 2.0]}},
        lambda result: result.value,
        {"store": "text", "static": "empty"},
        lambda **_: [2, 4],
        tested_names="function grid store chunk static",
    ),
    "sweep-flags": FunctionCase(
        lc.sweep, {"function": lambda x: x, "grid": {"x": [1.0]}}, tested_names="progress"
    ),
    "Log": FunctionCase(
        lc.Log,
        LOG_ARGUMENTS,
        lambda log: [log.lr[-1], log.loss[-1]],
        {"steps": "zero", "lr": "zero", "loss": "negative zero nan inf huge", "name": "text"},
        lambda lr, loss, **_: [lr, loss[-1]],
        alternative_names={"steps": "loss"},
    ),
    "read_log": FunctionCase(
        lc.read_log,
        {"path": "run.csv"},
        lambda log: log.lr,
        {"lr": "zero"},
        lambda **_: [0, 0],
    ),
    "fit_curves": FunctionCase(
        lc.fit_curves, {"logs": lc.Log(**LOG_ARGUMENTS)}, alternative_names={"logs": "path"}
    ),
    "CurveFit.predict": FunctionCase(
        FIT.predict,
        {"optimizer": SGD, "steps": 100},
        get_test_loss,
        {"steps": "zero"},
        lambda **_: FIT_INITIAL_LOSS,
        any_shape="steps",
    ),
    "CurveFit.interval": FunctionCase(
        FIT.interval,
        {"optimizer": SGD, "steps": 100},
        lambda bounds: np.sqrt(bounds[0] * bounds[1]),
        {"steps": "zero"},
        lambda **_: FIT_INITIAL_LOSS,
        any_shape="steps",
    ),
    "CurveFit.save": FunctionCase(
        FIT.save,
        {"path": "fit.json"},
        lambda _: lc.CurveFit.load("1e-3").belief.coordinates,
        {"path": "text"},
        lambda path: PRIOR.centre,
    ),
    "CurveFit.load": FunctionCase(lc.CurveFit.load, {"path": "fit.json"}),
    "volterra.solve": FunctionCase(
        lc.volterra.solve,
        {"forcing": np.ones(70), "kernel": [0.5, 0.25]},
        accepted=dict.fromkeys(["forcing", "kernel"], "negative zero huge list"),
        expected=solve_convolution,
    ),
    "volterra.terms": FunctionCase(
        lc.volterra.terms,
        RUN_ARGUMENTS | {"problem": lc.LeastSquares(lc.Spectrum([1.0], [1.0]))},
        lambda terms: terms.train_forcing,
        {"steps": "zero", "batch": LARGE_KINDS},
        lambda steps, batch=1, **_: (0.81 + 0.01 / batch) ** steps,
        any_shape="steps",
    ),
    **{
        f"resolvent.{function.__name__}": FunctionCase(
            function,
            {"problem": FINITE},
            evaluate,
            {"ridge": "zero"},
            lambda x=x, **_: x,
            any_shape="ridge",
        )
        for function, evaluate, x in [
            (lc.resolvent.fixed_point, lambda point: point.s_samples, 4 / 3),
            (lc.resolvent.degrees_of_freedom, float, 100),
            (lc.resolvent.s_transform, float, 4 / 3),
        ]
    },
    "resolvent.response": FunctionCase(
        lc.resolvent.response,
        {"problem": FINITE, "frequency": 1.0},
        accepted={"frequency": "negative zero"},
        expected=lambda frequency, **_: 1 - 0.25 / (1 + compute_kappa(1j * frequency)),
        any_shape="frequency",
    ),
    "resolvent.risk_form": FunctionCase(
        lc.resolvent.risk_form,
        {"problem": FINITE, "ridge": 0.0, "other_ridge": 0.0},
        accepted={"ridge": "zero", "other_ridge": "zero"},
        expected=lambda **_: 0.5 / (1 - 0.25),
        any_shape="ridge other_ridge",
    ),
    "resolvent.spectral_density": FunctionCase(
        lc.resolvent.spectral_density, {"problem": FINITE, "z": 1.0}, any_shape="z"
    ),
    "resolvent.edges": FunctionCase(lc.resolvent.edges, {"problem": FINITE}),
    "resolvent.one_point": FunctionCase(
        lc.resolvent.one_point,
        {"covariance": [1.0, 1.0], "ridge": 1.0, "samples": 8},
        np.diag,
        {"covariance": "list"},
        lambda covariance, **_: np.full(
            7, compute_kappa(2.0, 7 / 8) / 2 / (0.5 + compute_kappa(2.0, 7 / 8) / 2)
        ),
    ),
    "resolvent.two_point": FunctionCase(
        lc.resolvent.two_point,
        {
            "covariance": [1.0, 1.0],
            "matrix": [1.0, 1.0],
            "ridge": 1.0,
            "other_ridge": 3.0,
            "samples": 1e12,
        },
        np.diag,
        {"matrix": "negative zero"},
        lambda matrix, **_: matrix / 8,
        alternative_names={"covariance": "matrix"},
    ),
    "dmft.March": FunctionCase(
        lc.dmft.March,
        {},
        lambda solver: solver.pilots,
        {"pilots": "zero"},
        lambda pilots: 0,
    ),
    "dmft.zero_kernels": FunctionCase(lc.dmft.zero_kernels, {"horizon": 2}),
    "dmft.march": FunctionCase(lc.dmft.march, DMFT_ARGUMENTS | {"horizon": 2}),
    "dmft.iterate": FunctionCase(lc.dmft.iterate, KERNEL_ARGUMENTS),
    "dmft.sample_process": FunctionCase(lc.dmft.sample_process, KERNEL_ARGUMENTS),
    "dmft.weight_process": FunctionCase(lc.dmft.weight_process, KERNEL_ARGUMENTS),
}

# Results, and bases for subclasses: the library calls these constructors, not its users.
NOT_CONSTRUCTED = """
    Curve TeacherStudentCurve Status CurveFit Frontier OptimalSchedule Phase RidgeRisk Sensitivities
    CriticalBatch BestRidge BestStop LossTerms Exponents Comparison
    Tuned Optimizer volterra.Terms resolvent.FixedPoint dmft.Kernels dmft.Samples
    schedules.Schedule schedules.WarmupCosine schedules.WarmupStableDecay schedules.PiecewiseLinear
    schedules.StepDecay schedules.PowerDecay schedules.Smooth
"""
# Methods that solvers call on validated values, and plots, whose arguments Matplotlib validates.
# The compilation cache changes the whole process, and has its own tests.
NOT_CHECKED = """
    init change update report checks prepared variance listed get_test_covariance prediction losses
    slopes penalty_gradient rate_at plot plot_cosine reports_weights enable_compilation_cache
    replace_ridge
"""


def list_public_names():
    """Yield the name of every public function, class and method that takes an argument."""
    for module in (lc, lc.schedules, lc.resolvent, lc.volterra, lc.dmft):
        prefix = "" if module is lc else module.__name__.rpartition(".")[2] + "."
        # `lc.schedules` has no export list, so its namespace includes its imports.
        module_prefix = module.__name__ if module is lc.schedules else "losscast"
        for name, value in vars(module).items():
            if (
                name[0] == "_"
                or not callable(value)
                or not value.__module__.startswith(module_prefix)
            ):
                continue
            yield prefix + name
            for method in dir(value) if inspect.isclass(value) else []:
                function = inspect.unwrap(inspect.getattr_static(value, method, None))
                is_library_method = inspect.isfunction(function) and function.__module__.startswith(
                    "losscast"
                )
                # `predict` and the studies call a solver's methods.
                is_library_method = is_library_method and not hasattr(AbstractSolver, method)
                if (
                    is_library_method
                    and method[0] != "_"
                    and len(inspect.signature(function).parameters) > 1
                ):
                    yield f"{prefix}{name}.{method}"


def test_every_public_name_and_argument_has_a_case():
    names = {x for x in list_public_names() if x.rpartition(".")[2] not in NOT_CHECKED.split()}
    assert names == {label.partition("-")[0] for label in CASES} | set(NOT_CONSTRUCTED.split())
    for label, case in CASES.items():
        cases = [other for other in CASES.values() if other.function == case.function]
        covered = {name for other in cases for name in other.parameters}
        assert covered == inspect.signature(case.function).parameters.keys(), label
        for name, kinds in case.accepted.items():
            assert (
                set(kinds.split()) == dict(case.generate_arguments(name, is_accepted=True)).keys()
            ), label


@pytest.fixture(autouse=True)
def _enter_directory_with_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.csv").write_text("step,loss,lr\n1,2.0,0.1\n2,1.0,0.1\n")


def check_error_message(case, name, arguments):
    start = time.process_time()
    try:
        return f"returned {case.run(arguments)!r:.200}"
    except ValueError as error:
        if not any(
            f"`{x}`" in str(error) for x in [name, *case.alternative_names.get(name, "").split()]
        ):
            return f"the error does not name the argument: {error!s:.200}"
        return (
            None
            if (elapsed := time.process_time() - start) < MAX_VALIDATION_SECONDS
            else f"took {elapsed:.1f} s"
        )
    except Exception as error:
        return f"raised {error!r:.200}"


def check_result(case, name, arguments):
    with np.errstate(over="ignore"):
        actual, expected = np.asarray(case.run(arguments)), np.asarray(case.expected(**arguments))
    is_correct = actual.shape == expected.shape
    is_correct = is_correct and np.allclose(actual, expected, case.rtol, atol=1e-12, equal_nan=True)
    return None if is_correct else f"returned {actual}, expected {expected}"


@pytest.mark.filterwarnings("ignore:A JAX array is being set as static")
# Rejected values run first: code compiled for an accepted value would hide slow validation.
@pytest.mark.parametrize(
    ("label", "outcome"),
    [(label, "rejected") for label in CASES]
    + [(label, "accepted") for label, case in CASES.items() if case.accepted],
)
def test_edge_case_arguments_raise_by_name_or_give_the_expected_result(label, outcome):
    case, is_accepted = CASES[label], outcome == "accepted"
    check = check_result if is_accepted else check_error_message
    failures = [
        f"{name}, {kind}: {failure}"
        for name in case.parameters
        for kind, arguments in case.generate_arguments(name, is_accepted=is_accepted)
        if (failure := check(case, name, arguments))
    ]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("spectrum", "name"),
    [(lc.power_law(0.1, 0.7, 1e60), "dim"), (lc.Spectrum([1e-300], [1.0]), "eigenvalues")],
)
def test_a_scale_outside_the_supported_range_is_rejected(spectrum, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        lc.ridge_risk(lc.LeastSquares(spectrum, samples=100))
