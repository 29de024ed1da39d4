"""Mean-field theory's speed, accuracy and memory, against real SGD and a naive march.

python benchmarks/dmft.py [short] [long] [gradient] [longest] [finite-size]
"""

import itertools
import json
import resource
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import time_call

import losscast as lc

CASES = json.loads((Path(__file__).parents[1] / "tests/reference/dmft.json").read_text())["cases"]
make_values_only_solver = partial(lc.dmft.March, pilots=0, responses=False)


def make_problem(case: dict[str, Any], dim: int = 1000) -> lc.TeacherStudent:
    samples = case["samples"] * dim // 1000
    return lc.TeacherStudent(
        lc.isotropic(dim), samples=samples, loss="logistic", ridge=case["ridge"]
    )


def predict_cosine(case: dict[str, Any], solver: lc.dmft.March, key: Any, steps: Any = None) -> Any:
    run = make_problem(case), lc.SGD(case["optimizer"]["lr"]), steps or case["steps"]
    return lc.predict(*run, batch_fraction=case["batch_fraction"], solver=solver, key=key).cosine


@partial(jax.jit, static_argnums=(0, 1))
def run_naive_march(
    horizon: int, particles: int, lr: Any, ridge: Any, ratio: Any, fraction: Any, key: Any
) -> Any:
    """A naive forward solve: pseudorandom particles in both processes, and full-size buffers."""
    size = horizon + 2
    z, xi, draws = jax.random.normal(key, (3, size, particles))
    masks = (jax.scipy.special.ndtr(draws) < fraction) / fraction
    signs, index = jnp.sign(z[0]), jnp.arange(size)
    solve = partial(jax.scipy.linalg.solve_triangular, lower=True)

    def extend_factor(factor: Any, outputs: Any, row: Any) -> Any:
        covariance = outputs @ outputs[row] / particles
        off_diagonal = solve(factor, covariance) * (index < row)
        return factor.at[row].set(
            off_diagonal.at[row].set(
                jnp.sqrt(covariance[row] * (1 + 1e-9) - off_diagonal @ off_diagonal)
            )
        )

    def advance_step(state: Any, row: Any) -> tuple[Any, None]:
        thetas, forces, weight_factor, force_factor = state
        weight_factor = extend_factor(weight_factor, thetas, row)
        stein = xi @ thetas[row] / particles * (index < row) * (index > 0)
        response = solve(force_factor, stein, trans=1) / jnp.sqrt(ratio)
        fields = weight_factor[row] @ z + response @ forces
        loss_derivatives = -signs * jax.nn.sigmoid(-signs * fields)
        forces = forces.at[row].set(masks[row] * loss_derivatives)
        force_factor = extend_factor(force_factor, forces, row)
        response = solve(weight_factor, z @ loss_derivatives / particles * (index <= row), trans=1)
        drive = force_factor[row] @ xi / jnp.sqrt(ratio) + response @ thetas
        thetas = thetas.at[row + 1].set(thetas[row] - lr * (drive + ridge * thetas[row]))
        return (thetas, forces, weight_factor, force_factor), None

    thetas = jnp.zeros_like(z).at[0].set(xi[0] / xi[0].std()).at[1].set(xi[-1])
    start = thetas, jnp.zeros_like(z), jnp.eye(size), jnp.eye(size)
    thetas = jax.lax.scan(advance_step, start, index[1:-1])[0][0]
    thetas /= jnp.linalg.norm(thetas, axis=1, keepdims=True)
    return thetas[1:] @ thetas[0]


def compute_naive_cosine(case: dict[str, Any], particles: int, key: Any) -> Any:
    rates = case["optimizer"]["lr"], case["ridge"], case["samples"] / 1000, case["batch_fraction"]
    return np.asarray(run_naive_march(case["steps"][-1], particles, *rates, key))[case["steps"]]


def time_over_seeds(run: Callable[[Any], Any], seed_count: int) -> tuple[float, np.ndarray]:
    """The median warm time, and the result of each seed."""
    jax.block_until_ready(run(jax.random.key(0)))
    keys = map(jax.random.key, range(seed_count))
    results, times = zip(*(time_call(partial(run, key)) for key in keys), strict=True)
    return float(np.median(times)), np.array(results)


def compare_solvers(
    case: dict[str, Any], runs: dict[str, tuple[Callable[[Any], Any], int]]
) -> None:
    print(f"{case['steps'][-1]} steps; the reference's own error is {case['cosine_error']:.1e}")
    for name, (run, seed_count) in runs.items():
        seconds, cosines = time_over_seeds(run, seed_count)
        error = np.sqrt(np.mean((cosines - case["cosine"]) ** 2, axis=0)).max()
        standard_deviation = cosines.std(0, ddof=1).max()
        print(
            f"  {name:34}{seconds:8.4f} s   error {error:.1e}   scatter {standard_deviation:.1e}",
            flush=True,
        )


def benchmark_short() -> None:
    case = CASES[0]
    runs = {
        "4,096 particles, values only": (
            partial(predict_cosine, case, make_values_only_solver(4096)),
            100,
        ),
        "default": (partial(predict_cosine, case, lc.dmft.March()), 10),
        "plain march, 32,768 particles": (partial(compute_naive_cosine, case, 32768), 5),
    }
    compare_solvers(case, runs)


def benchmark_long() -> None:
    case = CASES[-1]
    runs = {
        "4,096 particles, values only": (
            partial(predict_cosine, case, make_values_only_solver(4096)),
            6,
        ),
        "default": (partial(predict_cosine, case, lc.dmft.March()), 2),
    }
    compare_solvers(case, runs)


def benchmark_longest() -> None:
    case, steps, key = CASES[-1], [1000, 2000, 4000], jax.random.key(0)
    theory, seconds = time_call(
        lambda: np.asarray(predict_cosine(case, make_values_only_solver(8192), key, steps))
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"4,000 steps: {seconds:.0f} s with compilation, a peak of {peak:.2f} GB", flush=True)
    run = make_problem(case), lc.SGD(case["optimizer"]["lr"]), steps
    simulated: Any = lc.simulate(*run, batch_fraction=case["batch_fraction"], key=key, runs=8)
    print(
        f"  cosine {theory.round(4)}, "
        f"real SGD {simulated.cosine} +/- {simulated.cosine_uncertainty}"
    )


def benchmark_gradient() -> None:
    def predict_loss(point: Any, fraction: Any, key: Any, steps: int, particles: int) -> Any:
        lr, momentum, ridge, samples, noise = point
        problem = lc.TeacherStudent(
            lc.isotropic(1000), samples=samples, loss="logistic", ridge=ridge, noise_variance=noise
        )
        options = {
            "batch_fraction": fraction,
            "solver": make_values_only_solver(particles),
            "key": key,
        }
        return lc.predict(problem, lc.SGD(lr, momentum), steps, **options).test_loss

    point = jnp.array([0.1, 0.5, 0.01, 2000, 0.1])
    steps, particles = 100, 32768
    loss_function, costs = partial(predict_loss, steps=steps, particles=particles), []
    for function in (
        loss_function,
        *(jax.value_and_grad(loss_function, x) for x in (0, 1, (0, 1))),
    ):
        run = jax.jit(function).lower(point, 0.2, jax.random.key(0)).compile()
        seconds, _ = time_over_seeds(
            lambda key, run=run: jax.tree.leaves(run(point, 0.2, key))[-1], 3
        )
        costs.append((seconds, run.memory_analysis().temp_size_in_bytes / 1e6))
    print(f"{steps} steps, {particles} particles: {costs[0][0]:.3f} s and {costs[0][1]:.0f} MB")
    for name, cost in zip(("five numbers", "the batch", "all six"), costs[1:], strict=True):
        seconds, memory = np.divide(cost, costs[0])
        print(f"  with the gradient in {name:13}{seconds:5.1f}x time {memory:5.1f}x memory")


def benchmark_finite_size() -> None:
    """Compare each step's status and uncertainty with real runs, on 40 dimensions."""
    ranks, steps, key = np.arange(1.0, 41), [1, 3, 10, 25, 50], jax.random.key(0)
    spectra = [ranks**0, 1.0 * (ranks <= 3), 1 / ranks, ranks**-2, np.where(ranks == 1, 1, 0.03)]
    for loss in ("logistic", "hinge", "square"):

        @jax.jit
        def compare_with_simulation(
            spectrum: Any, optimizer: Any, fraction: Any, loss: str = loss
        ) -> Any:
            run = lc.TeacherStudent(spectrum, samples=120, loss=loss), optimizer, steps
            solver = lc.dmft.March(8192, responses=False)
            theory = lc.predict(*run, batch_fraction=fraction, solver=solver)
            simulated = lc.simulate(
                *run, batch_fraction=fraction, key=key, runs=256, method="literal"
            )
            distance = jnp.abs(theory.test_loss - simulated.test_loss) - 2 * simulated.uncertainty
            return theory.status, distance / theory.test_loss, distance / theory.uncertainty

        rows = []
        fractions = (0.1, 0.4, 0.8) if loss == "square" else (0.2, 2.0, 10.0)
        for eigenvalues, batch, momentum, fraction in itertools.product(
            spectra, (1, 8, 120), (0.0, 0.9), fractions
        ):
            trace = eigenvalues.sum()
            lr = fraction * 2 * (1 - momentum) / (1 + (trace + 2) / batch)
            spectrum = lc.Spectrum(eigenvalues, np.full(40, trace**-0.5))
            rows.append(compare_with_simulation(spectrum, lc.SGD(lr, momentum), batch / 120))
        status, errors, ratios = (np.concatenate(column) for column in zip(*rows, strict=True))
        is_ok = status == lc.Status.OK
        print(
            f"{loss:9}{is_ok.sum()} of {is_ok.size} steps OK; past two standard errors of the real "
            f"runs, their largest error is {errors[is_ok].max():.1%}, and "
            f"{np.mean(ratios[is_ok] <= 1):.1%} are within the uncertainty",
            flush=True,
        )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    # The longest run is first, so that the process's peak memory is its own.
    for benchmark in (
        benchmark_longest,
        benchmark_short,
        benchmark_long,
        benchmark_gradient,
        benchmark_finite_size,
    ):
        if (
            benchmark.__name__.removeprefix("benchmark_").replace("_", "-") in sys.argv[1:]
            or not sys.argv[1:]
        ):
            benchmark()
