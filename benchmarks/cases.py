"""One use of every public function and command, for `everything.py`.

A case takes a `scale`, 1 for the usual size or 10, and returns a function of a number near 1.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from fitting import write_logs

import losscast as lc

CaseFunction = Callable[[Any], Any]
INTERFACES = ("plain", "jit", "vmap", "grad")
EAGER_ONLY, NO_GRAD = INTERFACES[:1], INTERFACES[:3]


class Case(NamedTuple):
    build: Callable[[int], CaseFunction]
    interfaces: tuple[str, ...] = INTERFACES


def make_power_law(scale: int, x: Any = 1.0, **options: Any) -> lc.LeastSquares:
    spectrum = lc.power_law(0.83 * x, 0.46, dim=7000 * scale)
    return lc.LeastSquares(spectrum, width=2300 * scale, **options)


def make_finite_problem(scale: int, x: Any = 1.0) -> lc.LeastSquares:
    return make_power_law(scale, x, samples=3100 * scale, noise_variance=0.03, ridge=2e-5)


def make_small_problem(scale: int) -> lc.LeastSquares:
    return lc.LeastSquares(lc.power_law(0.83, 0.46, dim=250 * scale), width=90 * scale)


def make_teacher_student() -> lc.TeacherStudent:
    return lc.TeacherStudent(lc.isotropic(700), samples=1900, loss="logistic", ridge=0.02)


def make_arrays(scale: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(1)
    x = rng.normal(size=(3000 * scale, 190)) * np.arange(1, 191) ** -0.6
    return x, x @ np.arange(1, 191) ** -0.4 + 0.1 * rng.normal(size=len(x))


def make_steps(scale: int) -> np.ndarray:
    return lc.log_steps(3e7 * scale, 70 * scale)


def make_key() -> jax.Array:
    return jax.random.key(5)


@functools.cache
def write_log_files(scale: int) -> list[Path]:
    directory = _TEMPORARY_PATH / str(scale)
    directory.mkdir()
    return write_logs(directory, 900 * scale)


def read_logs(scale: int) -> list[lc.Log]:
    return [lc.read_log(path) for path in write_log_files(scale)]


def with_setup(
    prepare: Callable[[int], Any], run: Callable[[Any, Any], Any]
) -> Callable[..., CaseFunction]:
    """Return a case whose input is prepared before the timer starts."""
    return lambda scale: functools.partial(run, prepare(scale))


def with_scale(run: Callable[[int, Any], Any]) -> Callable[[int], CaseFunction]:
    return with_setup(int, run)


def make_cosine_sgd(scale: int, x: Any) -> lc.SGD:
    return lc.SGD(lc.schedules.warmup_cosine(0.04 * x, 1e5, 3e7 * scale), 0.8)


def make_covariance(scale: int) -> np.ndarray:
    return np.cov(np.random.default_rng(2).normal(size=(60 * scale, 200 * scale)))


def make_ridges(scale: int) -> np.ndarray:
    return np.geomspace(1e-7, 1, 30 * scale)


def make_dmft_case(name: str) -> Callable[[int], CaseFunction]:
    def run_process(kernels: lc.dmft.Kernels, x: Any) -> jax.Array:
        result = getattr(lc.dmft, name)(kernels, make_teacher_student(), lc.SGD(0.4 * x))
        # Sum every leaf, or `jit` would eliminate the unused computation.
        return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(result))

    return with_setup(lambda s: lc.dmft.zero_kernels(15 * s), run_process)


_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
_TEMPORARY_PATH = Path(_TEMPORARY_DIRECTORY.name)
_DANA = lc.schedules.power_decay(0.02, 0.6), lc.schedules.power_decay(1, 1, 5)

FUNCTIONS = {
    "predict": Case(
        with_scale(
            lambda s, x: lc.predict(make_power_law(s, x), lc.SGD(0.21), make_steps(s)).test_loss
        )
    ),
    "predict:schedule": Case(
        with_scale(
            lambda s, x: (
                lc.predict(
                    make_power_law(s), make_cosine_sgd(s, x), make_steps(s), batch=6
                ).test_loss
            )
        )
    ),
    "predict:dana": Case(
        with_scale(
            lambda s, x: (
                lc.predict(make_power_law(s), lc.Dana(0.2 * x, *_DANA), make_steps(s)).test_loss
            )
        )
    ),
    "predict:finite": Case(
        with_scale(
            lambda s, x: (
                lc.predict(make_finite_problem(s, x), lc.SGD(0.21), make_steps(s)).test_loss
            )
        )
    ),
    "predict:dataset": Case(
        with_setup(
            lambda s: lc.Dataset(*make_arrays(s)),
            lambda data, x: lc.predict(data, lc.SGD(0.1 * x), make_steps(1)).test_loss,
        )
    ),
    "predict:dmft": Case(
        with_scale(
            lambda s, x: (
                lc.predict(
                    make_teacher_student(),
                    lc.SGD(0.4 * x),
                    np.arange(15 * s + 1),
                    batch_fraction=0.3,
                ).test_loss
            )
        )
    ),
    "simulate": Case(
        with_scale(
            lambda s, x: (
                lc.simulate(
                    make_small_problem(s),
                    lc.SGD(0.2 * x),
                    lc.log_steps(5e3),
                    key=make_key(),
                    runs=4,
                ).test_loss
            )
        )
    ),
    "simulate:rows": Case(
        with_setup(
            lambda s: lc.Dataset(*make_arrays(s)),
            lambda data, x: (
                lc.simulate(
                    data, lc.SGD(0.2 * x), lc.log_steps(2e3), batch=24, key=make_key(), runs=4
                ).test_loss
            ),
        )
    ),
    "simulate:dmft": Case(
        with_scale(
            lambda s, x: (
                lc.simulate(
                    make_teacher_student(),
                    lc.SGD(0.4 * x),
                    15 * s,
                    key=make_key(),
                    runs=2,
                    method="literal",
                ).test_loss
            )
        )
    ),
    "LeastSquares.draw": Case(
        with_scale(lambda s, x: make_small_problem(s).draw(make_key()).features * x), EAGER_ONLY
    ),
    "Dataset": Case(
        with_setup(make_arrays, lambda xy, x: lc.Dataset(xy[0] * x, xy[1]).diagonalized.eigenvalues)
    ),
    "estimate_exponents": Case(
        with_setup(
            lambda s: lc.Dataset(*make_arrays(s)), lambda data, _: lc.estimate_exponents(data)
        ),
        EAGER_ONLY,
    ),
    "max_stable_lr": Case(
        with_scale(lambda s, x: lc.max_stable_lr(make_power_law(s, x), batch=6, momentum=0.8))
    ),
    "ridge_risk": Case(with_scale(lambda s, x: lc.ridge_risk(make_finite_problem(s, x)).test_loss)),
    "best_ridge": Case(with_scale(lambda s, x: lc.best_ridge(make_finite_problem(s, x)).loss)),
    "best_stop": Case(
        with_scale(
            lambda s, x: lc.best_stop(make_finite_problem(s), lc.SGD(0.21 * x), 3e7 * s).loss
        )
    ),
    "gcv_risk": Case(
        with_setup(make_arrays, lambda xy, x: lc.gcv_risk(lc.Dataset(*xy, ridge=1e-4 * x)))
    ),
    "gcv_curve": Case(
        with_setup(
            lambda s: lc.Dataset(*make_arrays(s)),
            lambda data, x: lc.gcv_curve(data, lc.SGD(0.1 * x), make_steps(1)).test_loss,
        )
    ),
    "sensitivities": Case(
        with_scale(
            lambda s, x: lc.sensitivities(make_power_law(s, x), lc.SGD(0.21), make_steps(s))["lr"]
        ),
        NO_GRAD,
    ),
    "tune": Case(
        with_scale(lambda s, x: lc.tune(make_power_law(s, x), lc.SGD(0.21), 7e4 * s).loss)
    ),
    "compare_optimizers": Case(
        with_scale(
            lambda s, x: (
                lc.compare_optimizers(
                    make_power_law(s, x),
                    {"SGD": lc.SGD(0.21), "Adam": lc.Adam(1e-4)},
                    steps=7e4 * s,
                )
                .to_pandas()
                .loss.to_numpy()
            )
        ),
        ("plain",),
    ),
    "optimal_schedule": Case(
        with_scale(lambda s, x: lc.optimal_schedule(make_power_law(s, x), 7e4 * s).loss)
    ),
    "critical_batch": Case(
        with_scale(lambda s, x: lc.critical_batch(make_power_law(s, x), 0.01).batch)
    ),
    "compute_optimal": Case(
        with_scale(
            lambda s, x: lc.compute_optimal(0.83 * x, 0.46, np.geomspace(1e8, 1e16, 3 * s)).loss
        )
    ),
    "loss_terms": Case(
        with_scale(lambda s, x: lc.loss_terms(make_power_law(s, x), 0.21, make_steps(s)).bias)
    ),
    "phase": Case(
        with_scale(lambda s, x: lc.phase(x * np.linspace(0.3, 2, 1000 * s), 0.46).loss_exponent)
    ),
    "to_source_capacity": Case(with_scale(lambda s, x: lc.to_source_capacity(0.83 * x, 0.46)[0])),
    "from_source_capacity": Case(with_scale(lambda s, x: lc.from_source_capacity(0.4 * x, 1.7)[1])),
    "log_steps": Case(with_scale(lambda s, _: make_steps(s)), EAGER_ONLY),
    "read_log": Case(
        with_setup(write_log_files, lambda paths, _: lc.read_log(paths[0])), EAGER_ONLY
    ),
    "fit_curves": Case(with_setup(read_logs, lambda runs, _: lc.fit_curves(runs)), EAGER_ONLY),
    "CurveFit.predict": Case(
        with_setup(
            lambda s: (lc.fit_curves(read_logs(1)), np.linspace(1e4, 1e6, 70 * s)),
            lambda fit, x: (
                fit[0]
                .predict(lc.SGD(lc.schedules.warmup_cosine(0.1 * x, 2e4, 1e6)), fit[1])
                .test_loss
            ),
        )
    ),
    "sweep": Case(
        with_scale(
            lambda s, _: lc.sweep(
                lambda x: lc.predict(make_power_law(1, x), lc.SGD(0.21), make_steps(1)),
                {"x": np.linspace(0.8, 1.3, 50 * s)},
                progress=False,
            )
        ),
        EAGER_ONLY,
    ),
    "resolvent.fixed_point": Case(
        with_scale(
            lambda s, x: lc.resolvent.fixed_point(make_finite_problem(s, x), make_ridges(s)).kappa
        )
    ),
    "resolvent.degrees_of_freedom": Case(
        with_scale(
            lambda s, x: lc.resolvent.degrees_of_freedom(make_finite_problem(s, x), make_ridges(s))
        )
    ),
    "resolvent.s_transform": Case(
        with_scale(lambda s, x: lc.resolvent.s_transform(make_finite_problem(s, x), make_ridges(s)))
    ),
    "resolvent.response": Case(
        with_scale(
            lambda s, x: lc.resolvent.response(make_finite_problem(s, x), make_ridges(s)).real
        )
    ),
    "resolvent.risk_form": Case(
        with_scale(
            lambda s, x: lc.resolvent.risk_form(make_finite_problem(s, x), make_ridges(s), 1e-3)
        )
    ),
    "resolvent.spectral_density": Case(
        with_scale(
            lambda s, x: lc.resolvent.spectral_density(
                make_finite_problem(s, x), make_ridges(s), 0.05
            )
        )
    ),
    "resolvent.edges": Case(with_scale(lambda s, x: lc.resolvent.edges(make_finite_problem(s, x)))),
    "resolvent.one_point": Case(
        with_setup(make_covariance, lambda c, x: lc.resolvent.one_point(c, 0.1 * x, samples=400))
    ),
    "resolvent.two_point": Case(
        with_setup(
            make_covariance, lambda c, x: lc.resolvent.two_point(c, c, 0.1 * x, 0.3, samples=400)
        )
    ),
    "volterra.terms": Case(
        with_scale(
            lambda s, x: (
                lc.volterra.terms(make_power_law(s, x), lc.SGD(0.21), make_steps(s)).train_kernel
            )
        )
    ),
    "volterra.solve": Case(
        with_setup(
            lambda s: np.arange(1.0, 30_000 * s),
            lambda lags, x: lc.volterra.solve(lags**-1.2, 0.2 * x * jnp.asarray(lags**-1.5)),
        )
    ),
    "dmft.march": Case(
        with_scale(
            lambda s, x: lc.dmft.march(make_teacher_student(), lc.SGD(0.4 * x), 15 * s).overlap
        ),
        NO_GRAD,
    ),
    "dmft.iterate": Case(make_dmft_case("iterate"), NO_GRAD),
    "dmft.sample_process": Case(make_dmft_case("sample_process"), NO_GRAD),
    "dmft.weight_process": Case(make_dmft_case("weight_process"), NO_GRAD),
}


def write_sweep_config(scale: int) -> Path:
    path = _TEMPORARY_PATH / "sweep.toml"
    grid = f"alpha = {{ from = 0.6, to = 1.1, count = {50 * scale} }}"
    store = f'store = "{tempfile.mkdtemp(dir=_TEMPORARY_PATH)}"'
    path.write_text(f"{store}\n[fixed]\nbeta = 0.46\nwidth = 2300\nlr = 0.2\n[grid]\n{grid}\n")
    return path


_POWER_LAW_OPTIONS = "--alpha 0.83 --beta 0.46"
COMMANDS: dict[str, Callable[[int], str]] = {
    "predict": lambda s: f"{_POWER_LAW_OPTIONS} --width {2300 * s} --steps {3e7 * s}",
    "dmft": lambda s: f"--dim 700 --lr 0.4 --batch-fraction 0.3 --steps {15 * s}",
    "tune": lambda s: f"{_POWER_LAW_OPTIONS} --width {2300 * s} --steps {7e4 * s}",
    "sensitivities": lambda s: f"{_POWER_LAW_OPTIONS} --width {2300 * s} --steps {3e7 * s}",
    "scaling": lambda s: f"{_POWER_LAW_OPTIONS} --flops {1e13 * s}",
    "fit": lambda s: " ".join(map(str, write_log_files(s))),
    "sweep": lambda s: str(write_sweep_config(s)),
}
