"""Random problems, optimizers and schedules, each checked against the reference recursion.

python tests/random_cases.py 500
"""

import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from recursion import ReferenceModes, compute_reference_losses, make_explicit_modes
from row_recursion import compute_exact_losses

import losscast as lc
from losscast.modes import Resolution, build_modes

# Each kind compiles once: a problem, an optimizer, a schedule, and whether there is a ridge.
KINDS = [
    ("features", "sgd", "cosine", False),
    ("explicit", "momentum", "drop", False),
    ("finite", "sgd", "stable", True),
    ("features", "momentum", "constant", False),
    ("features", "sgd", "constant", False),
    ("features", "dana", "constant", False),
    ("explicit", "nesterov", "stable", True),
    ("explicit", "averaged", "cosine", False),
    ("finite", "momentum", "cosine", False),
    ("data", "sgd", "drop", False),
    ("finite", "sgd", "constant", False),
    ("features", "sgd", "knots", False),
]


class Outcome(NamedTuple):
    """The maximum relative error and error-to-estimate ratio, over steps with status OK."""

    error: float
    error_to_estimate_ratio: float
    unresolved: bool
    wrong_status: bool


@jax.jit
def compute_fine_modes(problem):
    def compute_panel_density(z):
        return jnp.diff(30 * jnp.sqrt(z / z[-1]) - jnp.log(jnp.log(z[-1] / z) + 1e-4))

    return build_modes(problem, Resolution(150, jnp.asarray(1e-9), compute_panel_density))


def _draw_problem(rng, kind, ridge):
    def draw_log_uniform(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    alpha, beta = rng.uniform(0.1, 2), rng.uniform(-0.3, 2)
    noise = rng.choice([0.0, draw_log_uniform(1e-4, 1)])
    ridge = draw_log_uniform(1e-5, 0.1) if ridge else 0
    if kind == "data":
        rows, scales = rng.choice([40, 100]), np.arange(1, 61) ** -min(alpha, 1.5)
        x, x_test = rng.normal(size=(rows, 60)) * scales, rng.normal(size=(80, 60)) * scales
        target = np.arange(1, 61) ** -beta
        y, y_test = (a @ target + rng.normal(size=len(a)) * noise**0.5 for a in (x, x_test))
        return lc.Dataset(x, y, x_test, y_test), (x, y, x_test, y_test), rows
    if kind == "explicit":
        spectrum = lc.power_law(alpha, beta, int(rng.choice([30, 1500])))
        problem = lc.LeastSquares(spectrum, noise_variance=noise, ridge=ridge)
        return problem, make_explicit_modes(spectrum.eigenvalues, spectrum.target, noise), None
    width = round(draw_log_uniform(50, 1e9 if kind == "features" else 1e5))
    samples = None
    if kind == "finite":
        samples = round(
            width * rng.choice([1.0, draw_log_uniform(0.1, 10), draw_log_uniform(0.1, 10)])
        )
    spectrum = lc.power_law(alpha, beta, round(width * draw_log_uniform(0.5, 20)))
    problem = lc.LeastSquares(
        spectrum, width=width, samples=samples, noise_variance=noise, ridge=ridge
    )
    fine = compute_fine_modes(jax.tree.map(np.float64, problem))
    fields = fine.nodes, fine.train_forcing, fine.train_kernel, fine.test_forcing, fine.test_kernel
    return problem, ReferenceModes(*jax.tree.map(np.asarray, fields)), samples


def _draw_schedule(rng, kind, peak, total):
    warmup, decay = rng.uniform(0, 0.3, 2) * total * (rng.random(2) < 0.8)
    if kind == "cosine":
        return lc.schedules.warmup_cosine(peak, warmup, total, rng.choice([0, 0.1]) * peak)
    if kind == "stable":
        return lc.schedules.warmup_stable_decay(peak, warmup, decay, total)
    if kind == "drop":
        return lc.schedules.step_decay(peak, rng.integers(total), rng.uniform(0, 0.5))
    if kind == "knots":
        values = peak * rng.random(6) * (rng.random(6) < 0.8)
        return lc.schedules.piecewise_linear(np.sort(rng.uniform(0, total, 6)), values)
    return peak


def draw_case(seed, kinds=KINDS, max_steps=30_000):
    rng = np.random.default_rng(seed)
    problem_kind, optimizer_kind, schedule_kind, ridge = kinds[seed % len(kinds)]
    problem, modes, samples = _draw_problem(rng, problem_kind, ridge)
    batch = {"batch": float(rng.choice([1, 2, 8, 64, 1024, 1e6]))}
    if samples is not None and problem_kind == "finite":
        batch = {"batch_fraction": rng.choice([1.0, 0.3, min(8 / samples, 1.0)])}
    momentum = 0
    if optimizer_kind in ("momentum", "nesterov"):
        momentum = rng.choice([0.5, 0.9, 0.9, 0.95, 0.99, 0.995])
    nesterov = optimizer_kind == "nesterov"
    limit = float(lc.max_stable_lr(problem, momentum=momentum, nesterov=nesterov, **batch))
    peak = limit * rng.choice([0.01, 0.1, 0.3, 0.5, 0.9, 0.99, 1.05])
    total = int(np.exp(rng.uniform(np.log(100), np.log(max_steps))))
    lr = _draw_schedule(rng, schedule_kind, peak, total)
    optimizer = lc.SGD(lr, momentum, nesterov)
    if optimizer_kind == "averaged":
        optimizer = lc.Averaged(optimizer, rng.choice([0.5, 0.99, 0.999]))
    if optimizer_kind == "dana":
        decay = lc.schedules.power_decay
        momentum_lr = decay(peak * rng.uniform(0.01, 0.2), rng.uniform(0.4, 1))
        optimizer = lc.Dana(lr / 2, momentum_lr, decay(1.0, 1.0, rng.uniform(3, 8)))
    steps = np.concatenate(
        [lc.log_steps(total, 30), rng.integers(total, size=20), total - np.arange(10)]
    )
    return problem, modes, samples, optimizer, np.sort(steps), batch


def check_case(seed, **options):
    problem, modes, samples, optimizer, steps, batch = draw_case(seed, **options)
    # With a vector for every row of a Dataset, only the solver's own error is left.
    solver = lc.Volterra(rank=128)
    curve = lc.predict(problem, optimizer, steps, solver=solver, throw=False, **batch)
    if isinstance(problem, lc.Dataset):
        expected = np.asarray(compute_exact_losses(modes, optimizer, steps, **batch))
    else:
        expected = compute_reference_losses(
            modes, optimizer, steps, samples=samples, ridge=problem.ridge, **batch
        )
    status, actual = np.asarray(curve.status), np.array([curve.train_loss, curve.test_loss])
    with np.errstate(all="ignore"):
        growth = np.nan_to_num(np.abs(expected / expected[:, :1]).max(0), nan=np.inf)
        errors = np.abs(actual - expected)
        is_checked = (status == lc.Status.OK) & (expected > 1e-9 * expected[:, :1])
        relative = np.where(is_checked, errors / expected, 0.0)
        # Under 1e-6, the reference's own modes are no more accurate.
        error_ratios = np.where(relative[1] > 1e-6, errors[1] / curve.uncertainty, 0.0)
    wrong_status = ((status == lc.Status.OK) & (growth > 1.01e6)) | (
        (status == lc.Status.DIVERGED) & (growth < 0.99e6)
    )
    return Outcome(
        relative.max(), error_ratios.max(), (status > lc.Status.DIVERGED).any(), wrong_status.any()
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    outcomes = []
    for seed in sorted(range(int(sys.argv[1])), key=lambda seed: seed % len(KINDS)):
        if seed < len(KINDS):
            jax.clear_caches()
        outcomes.append(check_case(seed))
        print(seed, *KINDS[seed % len(KINDS)], outcomes[-1], flush=True)
    errors, error_ratios, unresolved, wrong_status = np.array(outcomes).T
    print(f"worst error {errors.max():.1e}; worst error over its estimate {error_ratios.max():.1f}")
    print(f"{unresolved.sum():.0f} unresolved and {wrong_status.sum():.0f} with a wrong status")
