"""Nonlinear rules and Optax optimizers with other interfaces, against reference training loops."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import losscast as lc
from losscast.optimizers.rules import as_optimizer

KEY = jax.random.key(0)
FEATURES = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=40), width=10)
X, Y = np.random.default_rng(0).normal(size=(12, 4)), np.random.default_rng(1).normal(size=(12, 1))
RIDGE = 0.1


class Rule(lc.Optimizer):
    direction: Callable = eqx.field(static=True)
    lr: float = 0.01

    def init(self, weights):
        return (weights,)

    def change(self, state, gradient, step):
        return (-self.lr * self.direction(gradient, step),)


SIGN = Rule(lambda g, _: jnp.sign(g))


@pytest.mark.parametrize(
    "direction",
    [
        lambda g, _: jnp.sign(g),
        lambda g, _: jnp.clip(g, -1e9, 1e9),
        lambda g, step: jnp.where(step == 777, jnp.sign(g), g),
        lambda g, step: jax.lax.cond(step < 777, lambda: g, lambda: g * g),
        lambda g, _: g / jnp.linalg.norm(g),
        lambda g, _: g - g.mean(),
        lambda g, _: g[::-1],
        lambda g, _: jnp.roll(g, 1, axis=0),
        lambda g, _: g.at[0].set(0),
        lambda g, _: (g.T * jnp.arange(g.shape[0])).T,
        lambda g, _: g / g.size,
        lambda g, _: g + 1e-9,
        lambda g, _: g.astype(int).astype(float),
    ],
)
def test_theory_rejects_rules_that_are_nonlinear_anywhere_or_mix_weights(direction):
    for optimizer in (Rule(direction), lc.Averaged(Rule(direction), 0.9)):
        with pytest.raises(ValueError, match=r"linear in the gradient.*lc\.simulate"):
            lc.predict(FEATURES, optimizer, 10)


@pytest.mark.parametrize(
    "direction",
    [
        lambda g, step: g / jnp.sqrt(1 + step),
        lambda g, step: jnp.where(step % 2 == 0, g, 0),
        lambda g, step: jax.lax.cond(step < 5, lambda: g, lambda: jnp.zeros_like(g)),
        lambda g, step: jnp.array([1.0, 2.0])[step % 2] * g,
        lambda g, _: sum([g, 2 * g]),
        lambda g, _: jnp.tensordot(jnp.array([1.0, 2.0]), jnp.stack([g, g]), 1),
        lambda g, _: jnp.stack([g, 3 * g]).mean(0),
    ],
)
def test_linear_rules_are_recognized(direction):
    assert Rule(direction).linear
    assert lc.Averaged(Rule(direction, lr=0.0), lambda step: 0.9).linear


@pytest.mark.parametrize(
    ("rule", "reference"),
    [
        (SIGN, optax.sign_sgd(0.01)),
        (lc.Averaged(SIGN, 0.9), lc.Averaged(optax.sign_sgd(0.01), 0.9)),
    ],
)
def test_the_default_simulator_runs_a_nonlinear_rule_on_unrotated_weights(rule, reference):
    instance = FEATURES.draw(KEY)
    actual = lc.simulate(instance, rule, [30, 300], key=KEY, runs=256)
    expected = lc.simulate(instance, reference, [30, 300], key=KEY, runs=256, method="literal")
    error = np.hypot(actual.uncertainty, expected.uncertainty)
    assert (abs(actual.test_loss - expected.test_loss) < 4 * error).all()
    assert (error < 0.05 * expected.test_loss).all()


def test_weight_decay_in_a_subclass_of_sgd_is_ridge():
    class DecayedSGD(lc.SGD):
        def change(self, state, gradient, step):
            return super().change(state, gradient + 0.5 * state[0], step)

    problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
    loss = lc.predict(problem, DecayedSGD(0.01), 10_000, batch=1e12).test_loss
    assert loss == pytest.approx((1 - 1 / 1.5) ** 2, rel=1e-4)


def test_a_function_field_that_is_not_a_schedule_is_rejected():
    class Transformed(lc.Optimizer):
        transform: Callable

        def init(self, weights):
            return (weights,)

        def change(self, state, gradient, step):
            return (-0.1 * self.transform(gradient),)

    with pytest.raises(ValueError, match="static=True"):
        lc.simulate(FEATURES, Transformed(jnp.sign), 10, key=KEY)


def compute_objective(weights):
    return jnp.mean((X @ weights - Y) ** 2) / 2 + RIDGE * jnp.sum(weights**2) / 2


def train_with_optax(optimizer, objective, weights, step_count, kind):
    """Return the evaluation point after the loop that Optax documents for this `kind`."""
    parameters = optax.LookaheadParams.init_synced(weights) if kind == "lookahead" else weights

    def update(carry, _):
        parameters, state = carry
        value, grad = jax.value_and_grad(objective)(getattr(parameters, "fast", parameters))
        extra = {"value": value, "grad": grad, "value_fn": objective} if kind == "extra" else {}
        updates, state = optimizer.update(grad, state, parameters, **extra)
        return (optax.apply_updates(parameters, updates), state), None

    initial_carry = parameters, optimizer.init(parameters)
    parameters, state = jax.lax.scan(update, initial_carry, length=step_count)[0]
    if kind == "free":
        state = state if hasattr(state, "z") else state[-1]
        return contrib.schedule_free_eval_params(state, parameters)
    return getattr(parameters, "slow", parameters)


OPTAX = {
    "schedule-free SGD": (contrib.schedule_free_sgd(0.3), "free"),
    "chained schedule-free": (optax.chain(optax.clip(1), contrib.schedule_free_adamw(0.1)), "free"),
    "lookahead": (optax.lookahead(optax.sgd(0.2), 3, 0.5), "lookahead"),
    "Polyak": (optax.polyak_sgd(10.0, f_min=0.2), "extra"),
    "plateau": (optax.chain(optax.sgd(1.5), contrib.reduce_on_plateau(0.5, 1, rtol=0.1)), "extra"),
    "line search": (
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5, max_learning_rate=4)),
        "extra",
    ),
}


@pytest.mark.parametrize("name", OPTAX)
def test_optax_optimizers_match_their_documented_loops(name):
    optimizer, kind = OPTAX[name]
    weights = train_with_optax(optimizer, compute_objective, jnp.zeros((4, 1)), 7, kind)
    data = lc.Dataset(X, Y, ridge=RIDGE)
    curve = lc.simulate(data, optimizer, 7, batch_fraction=1, key=KEY, runs=1)
    assert curve.train_loss == pytest.approx(float(np.mean((X @ weights - Y) ** 2)), rel=1e-7)


def test_opaque_sam_receives_the_gradient_function():
    weights = jnp.zeros((4, 1))
    for _ in range(3):
        ascended = weights + 0.1 * jax.grad(compute_objective)(weights)
        weights -= 0.2 * jax.grad(compute_objective)(ascended)
    sam = contrib.sam(optax.sgd(0.2), optax.sgd(0.1), opaque_mode=True)
    curve = lc.simulate(lc.Dataset(X, Y, ridge=RIDGE), sam, 3, batch_fraction=1, key=KEY, runs=1)
    assert curve.train_loss == pytest.approx(float(np.mean((X @ weights - Y) ** 2)), rel=1e-7)


def test_an_average_follows_the_evaluation_point():
    optimizer = as_optimizer(lc.Averaged(OPTAX["schedule-free SGD"][0], 0.0))
    state = optimizer.init(jnp.ones(2))
    for step in range(3):
        state = optimizer.update(state, state[0], step)
    expected = train_with_optax(
        OPTAX["schedule-free SGD"][0], lambda w: w @ w / 2, jnp.ones(2), 3, "free"
    )
    np.testing.assert_allclose(optimizer.report(state), expected, rtol=1e-12)


def test_polyak_steps_on_fresh_samples_use_the_loss_of_the_batch():
    # With one weight and one sample, the step loss / gradient^2 halves the error exactly.
    problem = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))
    curve = lc.simulate(problem, optax.polyak_sgd(1e9), 5, key=KEY)
    assert curve.test_loss == pytest.approx(0.25**5, rel=1e-9)


TEACHER_STUDENT = lc.TeacherStudent(
    lc.isotropic(300), samples=900, loss="square", ridge=RIDGE, init_scale=0
)
SOLVER = lc.dmft.March(8192, pilots=0, responses=False)


def train_student(optimizer, kind, step_count):
    """Return the mean test loss of 16 reference runs on TEACHER_STUDENT."""

    def train_once(key):
        x = jax.random.normal(key, (900, 300))
        target = jnp.ones(300) / 300**0.5

        def objective(w):
            return jnp.mean((x @ (w - target)) ** 2) / 2 + RIDGE * w @ w / 2

        weights = train_with_optax(optimizer, objective, jnp.zeros(300), step_count, kind)
        return jnp.sum((weights - target) ** 2)

    return jax.lax.map(train_once, jax.random.split(KEY, 16)).mean()


@pytest.mark.parametrize("name", ["schedule-free SGD", "lookahead", "Polyak"])
def test_a_simulated_student_matches_a_reference_loop(name):
    curve = lc.simulate(TEACHER_STUDENT, OPTAX[name][0], 5, key=KEY, runs=16)
    expected = train_student(*OPTAX[name], 5)
    assert abs(curve.test_loss - expected) < 5 * curve.uncertainty < 0.15 * expected


@pytest.mark.parametrize("name", ["schedule-free SGD", "lookahead", "sign"])
def test_mean_field_theory_matches_a_reference_loop(name):
    reference, kind = OPTAX.get(name, (optax.sign_sgd(0.01), "plain"))
    curve = lc.predict(TEACHER_STUDENT, SIGN if name == "sign" else reference, 5, solver=SOLVER)
    if name == "sign":
        # The sign depends on the teacher's entries, which are Gaussian in the theory.
        expected = lc.simulate(TEACHER_STUDENT, reference, 5, key=KEY, runs=64).test_loss
    else:
        expected = train_student(reference, kind, 5)
    assert curve.test_loss == pytest.approx(float(expected), rel=0.03)


def test_unsupported_combinations_name_a_supported_alternative():
    polyak, schedule_free = OPTAX["Polyak"][0], OPTAX["schedule-free SGD"][0]
    with pytest.raises(ValueError, match=r"batch's loss \(as value\).*lc\.simulate"):
        lc.predict(TEACHER_STUDENT, polyak, 5)
    for problem in (FEATURES, TEACHER_STUDENT):
        with pytest.raises(ValueError, match='"auto" or "literal"'):
            lc.simulate(problem, polyak, 5, key=KEY, method="fast")
    for optimizer in (
        lc.Langevin(schedule_free, 0.1, lr=0.3),
        optax.chain(schedule_free, optax.scale(0.5)),
    ):
        with pytest.raises(ValueError, match=r"moving average.*lc\.simulate"):
            lc.predict(TEACHER_STUDENT, optimizer, 5)
    with pytest.raises(ValueError, match=r"update of shape \(1,\)"):
        lc.simulate(FEATURES, contrib.dpsgd(0.1, 1.0, 0.1, 0), 5, key=KEY)
    unknown = optax.GradientTransformationExtraArgs(
        lambda _: (), lambda updates, state, _, *, curvature: (updates, state)
    )
    with pytest.raises(ValueError, match=r"curvature.*bind any other argument"):
        lc.simulate(FEATURES, unknown, 5, key=KEY)
