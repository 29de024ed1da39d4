"""The simulators' loop has the same derivatives as `jax.lax.scan`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import losscast as lc
from losscast.simulation.loop import run_bounded_loop

POINT = np.array([0.9, 0.3])


def make_body(x):
    return lambda step, state: (x[0] * jnp.sin(state[0]) + 1 / (1 + step), state[1] + 1)


def run_loop(x, stop=23):
    # With `max_steps` 27, there are only nine checkpoints, so steps must be recomputed.
    state = x[1] * jnp.arange(3), jnp.zeros((), int)
    return run_bounded_loop(make_body(x), state, jnp.asarray(2, int), jnp.asarray(stop, int), 27)[0]


def run_scan(x, stop=23):
    def apply_step(state, index):
        return jax.tree.map(
            lambda *xs: jnp.where(index < stop, *xs), make_body(x)(index, state), state
        ), None

    return jax.lax.scan(apply_step, (x[1] * jnp.arange(3), 0), jnp.arange(2, 29))[0][0]


def make_sum_of_squares(function):
    return lambda *arguments: (function(*arguments) ** 2).sum()


STOPS = jnp.array([2, 3, 29])
TRANSFORMATIONS = {
    "jacfwd": lambda f: jax.jacfwd(f),
    "jacrev": lambda f: jax.jacrev(f),
    "hessian": lambda f: jax.hessian(make_sum_of_squares(f)),
    "reverse twice": lambda f: jax.jacrev(jax.grad(make_sum_of_squares(f))),
    "reverse of forward": lambda f: jax.jacrev(jax.jacfwd(make_sum_of_squares(f))),
    "vmap of grad": lambda f: (
        lambda x: jax.vmap(jax.grad(make_sum_of_squares(f)), (None, 0))(x, STOPS)
    ),
    "grad of vmap": lambda f: jax.grad(
        lambda x: jax.vmap(make_sum_of_squares(f), (None, 0))(x, STOPS).sum()
    ),
    "vmap of jit of grad": lambda f: (
        lambda x: jax.vmap(jax.jit(jax.grad(make_sum_of_squares(f))))(
            x * STOPS[:, None] / 29, STOPS
        )
    ),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_every_derivative_matches_scan(name):
    actual, expected = (jax.jit(TRANSFORMATIONS[name](f))(POINT) for f in (run_loop, run_scan))
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-25)


@pytest.mark.parametrize("optimizer", [lambda x: lc.SGD(x, 0.5), optax.adam, lc.GradientFlow])
def test_first_and_second_derivatives_match_finite_differences(optimizer):
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=8), samples=12, noise_variance=0.1)
    batch = {} if optimizer is lc.GradientFlow else {"batch": 2}

    @jax.jit
    def compute_loss(x):
        run = lc.simulate(problem, optimizer(x), [1, 4], key=jax.random.key(0), runs=2, **batch)
        return run.test_loss.sum()

    derivative, curvature = jax.jvp(jax.grad(compute_loss), (0.1,), (1.0,))
    below, at, above = (compute_loss(0.1 + shift) for shift in (-1e-5, 0.0, 1e-5))
    np.testing.assert_allclose(derivative, (above - below) / 2e-5, rtol=1e-6)
    np.testing.assert_allclose(curvature, (above - 2 * at + below) / 1e-10, rtol=1e-3)
