import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import central_differences
from hypothesis import given, settings, strategies as st

from losscast.volterra import solve


def solve_directly(forcing, kernel):
    loss, kernel = np.array(forcing, float), np.pad(kernel, (0, len(forcing)))
    for t in range(1, len(loss)):
        loss[t] += kernel[:t][::-1] @ loss[:t]
    return loss


@settings(max_examples=25)
@given(st.sampled_from([1, 2, 64, 65, 513, 5000]), st.sampled_from([3, 6000]), st.integers(0, 99))
def test_solve_matches_the_direct_sum(size, lag_count, seed):
    rng = np.random.default_rng(seed)
    forcing, kernel = (
        rng.normal(size=size),
        rng.normal(size=lag_count) / np.arange(2, lag_count + 2) ** 1.5,
    )
    expected = solve_directly(forcing, kernel)
    np.testing.assert_allclose(solve(forcing, kernel), expected, rtol=1e-9, atol=1e-11)


def test_a_million_points_follow_the_closed_form():
    # An exponential kernel adds its weight to the decay rate of a matching forcing.
    steps = np.arange(10**6)
    decay = np.exp(steps * np.log1p(-2e-5))
    expected = np.exp(steps * np.log1p(-1e-5))
    np.testing.assert_allclose(solve(decay, 1e-5 * decay), expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("forcing", "kernel"),
    [
        (np.ones(5000), 0.3 * 0.8 ** np.arange(5000.0)),
        (np.arange(1.0, 5001) ** -3, 0.5 * np.arange(1.0, 5001) ** -3),
        (0.9 ** np.arange(5000.0), 0.05 * 0.9 ** np.arange(5000.0)),
    ],
    ids=["diverges", "power law", "exponential"],
)
def test_small_values_are_not_lost_beside_large_ones(forcing, kernel):
    np.testing.assert_allclose(solve(forcing, kernel), solve_directly(forcing, kernel), rtol=1e-6)


def test_derivatives_and_vmap():
    steps = np.arange(1.0, 701)

    @jax.jit
    def compute_log_loss(x):
        return jnp.log(solve(steps ** -x[0], x[1] * steps ** -x[2])[::100])

    x = np.array([1.2, 0.3, 1.6])
    for jacobian in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(
            jacobian(compute_log_loss)(x),
            central_differences(compute_log_loss, x),
            rtol=1e-6,
            atol=1e-9,
        )
    np.testing.assert_allclose(
        jax.vmap(compute_log_loss)(np.stack([x, x / 2]))[1], compute_log_loss(x / 2)
    )


@pytest.mark.parametrize("forcing", [[], [[1.0]], [1.0, np.nan], 1.0])
def test_invalid_forcing_raises_an_error_that_names_it(forcing):
    with pytest.raises(ValueError, match="`forcing`"):
        solve(forcing, [0.5])
