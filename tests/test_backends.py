"""GPU requirements: no host callbacks, float64 products in theory, and opt-in float32."""

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import losscast as lc

KEY = jax.random.key(0)
POWER_LAW = lc.power_law(0.7, 0.7, dim=24)
ONE_PASS = lc.LeastSquares(POWER_LAW, width=11, noise_variance=0.1)
FINITE = lc.LeastSquares(POWER_LAW, width=11, samples=30, noise_variance=0.1, ridge=1e-3)
STUDENT = lc.TeacherStudent(POWER_LAW, samples=30, loss="logistic", ridge=0.01)


def iterate_equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


THEORIES = {
    "one pass": lambda x: lc.predict(ONE_PASS, lc.SGD(x, 0.9), 1e6).test_loss,
    "finite data": jax.grad(lambda x: lc.predict(FINITE, lc.SGD(x), 1e6).test_loss),
    "mean field": lambda x: lc.predict(STUDENT, lc.SGD(x), 5, batch_fraction=0.5).test_loss,
    "stability": lambda x: lc.max_stable_lr(FINITE, momentum=x),
    "resolvent": lambda x: lc.resolvent.risk_form(FINITE, x, x),
    "convolution": lambda x: lc.volterra.solve(jnp.ones(2000), x * jnp.ones(2000)),
}


@pytest.mark.parametrize("theory", THEORIES)
def test_theory_stays_on_the_device_and_multiplies_in_64_bits(theory):
    equations = list(iterate_equations(jax.make_jaxpr(THEORIES[theory])(0.1).jaxpr))
    assert not [x.primitive.name for x in equations if "callback" in x.primitive.name]
    products = [x for x in equations if x.primitive.name == "dot_general"]
    dtypes = {variable.aval.dtype.name for x in products for variable in x.invars}
    assert dtypes in ({"float64"}, {"float64", "complex128"})


SIMULATIONS = {
    "fast": (ONE_PASS, lc.Averaged(lc.SGD(0.1, 0.5), 0.9), {"batch": 3}),
    "rotated": (ONE_PASS, optax.adam(0.01), {}),
    "literal": (ONE_PASS, lc.SGD(0.1), {"batch": 2, "method": "literal"}),
    "rows": (FINITE, lc.SGD(lc.schedules.warmup_cosine(0.3, 5, 40)), {"batch_fraction": 0.5}),
    "student": (STUDENT, lc.Langevin(lc.SGD(0.3, 0.5), 0.01), {"batch": 4, "method": "literal"}),
}


@pytest.mark.parametrize("name", SIMULATIONS)
def test_float32_matches_the_float64_run_within_its_precision(name):
    problem, optimizer, options = SIMULATIONS[name]

    def simulate_losses(dtype):
        return lc.simulate(
            problem, optimizer, [10, 40], key=KEY, runs=2, dtype=dtype, **options
        ).test_loss

    double, single = simulate_losses("float64"), simulate_losses(jnp.float32)
    np.testing.assert_allclose(single, double, rtol=1e-4)
    assert (np.abs(single / double - 1) > 1e-12).all()

    loops = [
        x
        for x in iterate_equations(jax.make_jaxpr(lambda: simulate_losses("float32"))().jaxpr)
        # The training loop carries the weights. The draw's eigendecomposition stays in float64.
        if x.primitive.name == "while" and any(y.aval.dtype == np.float32 for y in x.outvars)
    ]
    assert loops
    body_equations = [
        x for loop in loops for x in iterate_equations(loop.params["body_jaxpr"].jaxpr)
    ]
    products = [x for x in body_equations if x.primitive.name == "dot_general"]
    assert {x.outvars[0].aval.dtype.name for x in products} == (
        {"float32"} if name != "fast" else set()
    )


def test_conditioning_in_float32_has_the_distribution_of_float64():
    problem = lc.TeacherStudent(lc.isotropic(200), samples=400, loss="logistic")
    double, single = (
        lc.simulate(problem, lc.SGD(1.0), [5, 40], key=KEY, runs=128, method="fast", dtype=dtype)
        for dtype in ("float64", "float32")
    )
    error = np.hypot(double.uncertainty, single.uncertainty)
    assert (np.abs(single.test_loss - double.test_loss) < 4 * error).all()
    assert (error < 0.01 * double.test_loss).all()


def test_a_float32_run_diverges_to_inf_and_keeps_its_early_gradient():
    def simulate_curve(lr, dtype):
        return lc.simulate(ONE_PASS, lc.SGD(lr), [2, 3000], key=KEY, runs=2, dtype=dtype)

    single = simulate_curve(5.0, "float32")
    assert (single.status[1], single.test_loss[1]) == (lc.Status.DIVERGED, np.inf)
    gradient = jax.grad(lambda lr: simulate_curve(lr, "float32").test_loss[0])(5.0)
    finite_difference = (
        simulate_curve(5.001, "float64").test_loss[0]
        - simulate_curve(4.999, "float64").test_loss[0]
    ) / 0.002
    np.testing.assert_allclose(gradient, finite_difference, rtol=1e-4)


@pytest.mark.parametrize(
    ("optimizer", "dtype"),
    [(lc.SGD(0.1), "float16"), (lc.SGD(0.1), 3), (lc.GradientFlow(), "float32")],
)
def test_unsupported_dtypes_are_rejected(optimizer, dtype):
    with pytest.raises(ValueError, match="`dtype`"):
        lc.simulate(ONE_PASS, optimizer, 1, key=KEY, dtype=dtype)
