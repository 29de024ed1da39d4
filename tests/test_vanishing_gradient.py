"""A function that is flat at infinity must not turn a diverged loss into a zero gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import losscast as lc
from losscast._core.masking import mask_failed_values
from losscast._core.vanishing_gradient import flag_vanishing_gradient

PROBLEM = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
STUDENT = lc.TeacherStudent(lc.isotropic(20), samples=60, loss="square")
SOLVER = lc.dmft.March(256, pilots=0, responses=False)
CURVES = {
    "theory": lambda lr: lc.predict(PROBLEM, lc.SGD(lr), [2, 20]),
    "simulation": lambda lr: lc.simulate(PROBLEM, lc.SGD(lr), [2, 20], key=jax.random.key(0)),
    "mean field": lambda lr: lc.predict(STUDENT, lc.SGD(lr), [2, 20], solver=SOLVER),
}
FLAT_FUNCTIONS = [jnp.log, jnp.reciprocal, jnp.sqrt, jnp.tanh, lambda x: jnp.minimum(x, 10)]


@pytest.mark.parametrize("name", CURVES)
def test_the_log_of_a_diverged_loss_has_a_nan_gradient(name):
    function = jax.jit(jax.value_and_grad(lambda lr: jnp.log(CURVES[name](lr).test_loss[-1])))
    value, gradient = function(1e8)
    assert value == np.inf
    assert np.isnan(gradient)
    difference = (function(0.1 + 1e-6)[0] - function(0.1 - 1e-6)[0]) / 2e-6
    assert function(0.1)[1] == pytest.approx(float(difference), rel=1e-4)


def compute_losses(rate):
    """Return `rate` and its square, which counts as an overflow above 100."""
    losses = jnp.stack([rate, rate**2])
    return flag_vanishing_gradient(mask_failed_values(losses, losses <= 100, jnp.inf, rate))


@pytest.mark.parametrize("function", FLAT_FUNCTIONS)
@pytest.mark.parametrize("transform", [jax.grad, jax.jacfwd, lambda f: jax.grad(jax.jit(f))])
def test_only_the_diverged_member_of_a_vmap_has_a_nan_gradient(function, transform):
    rates = jnp.array([2.0, 20.0])
    gradients = jax.vmap(transform(lambda rate: function(compute_losses(rate)[1])))(rates)
    assert gradients[0] == pytest.approx(float(jax.grad(lambda rate: function(rate**2))(2.0)))
    assert np.isnan(gradients[1])


def test_unused_diverged_entries_leave_shared_gradients_intact():
    def compute_log_losses(scale):
        return jnp.log(jax.vmap(compute_losses)(scale * jnp.array([2.0, 20.0])))

    assert jax.grad(lambda scale: compute_log_losses(scale)[:, 1].min())(1.0) == pytest.approx(2)
    np.testing.assert_allclose(jax.jacrev(compute_log_losses)(1.0), [[1, 2], [1, np.nan]])
    assert jax.hessian(lambda scale: jnp.log(compute_losses(scale)[1]))(2.0) == pytest.approx(-0.5)
