import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from approximation import approx
from commands import run

import losscast as lc

PROBLEM = lc.LeastSquares(lc.power_law(0.7, 0.7, 6400), width=1600)
PROBLEM_OPTIONS = "--alpha 0.7 --beta 0.7 --width 1600"


class QuadraticModel(eqx.Module):
    """A model with a known optimum: the lr should follow `optimal_lr * (1 - t / 200)`."""

    optimal_lr: float
    max_lr: float = 1.0
    warmup_steps: float = 0.0

    def predict(self, optimizer, steps):
        times = jnp.arange(100.0)
        lr = optimizer.lr(times) if callable(optimizer.lr) else optimizer.lr
        loss = self.optimal_lr + jnp.mean((lr - self.optimal_lr * (1 - times / 200)) ** 2)
        return lc.Curve(jnp.asarray(steps), loss, loss, 0 * loss, jnp.asarray(0))


@pytest.mark.parametrize("start", [1e-12, 0.1, 1e6])
def test_tune_finds_the_optimal_lr_from_any_start(start):
    best = lc.tune(PROBLEM, lc.SGD(start), 20_000)
    assert best.converged and "lr 0.1261" in str(best)
    assert best.optimizer.lr == approx(0.1261, abs=5e-5)
    assert best.loss == approx(3.929e-4, abs=5e-8)


@pytest.mark.parametrize(("steps", "batch"), [(3, 1), (1e3, 1e4), (2e4, 1), (1e9, 8)])
def test_tune_is_as_good_as_a_fine_grid_and_stable(steps, batch):
    best = lc.tune(PROBLEM, lc.SGD(50.0), steps, batch=batch)
    limit = lc.max_stable_lr(PROBLEM, batch=batch)
    grid = limit * jax.nn.sigmoid(np.linspace(-10, 8, 120))
    losses = [lc.predict(PROBLEM, lc.SGD(lr), steps, batch=batch).test_loss for lr in grid]
    assert best.converged and best.optimizer.lr < limit
    assert best.loss <= min(losses) * (1 + 1e-6)
    assert best.curve(steps).test_loss == approx(best.loss, rel=1e-6)


def test_too_few_evaluations_are_reported():
    best = lc.tune(PROBLEM, lc.SGD(0.1), 20_000, max_evaluations=1)
    assert not best.converged and "did not converge" in str(best)


def test_lr_momentum_and_batch_for_a_budget_in_flops():
    over, flops = ["lr", "momentum", "batch"], 1600 * 1e6
    best = lc.tune(PROBLEM, lc.SGD(5.0, 0.9), flops=flops, over=over, batch=32)
    assert best.converged and best.batch >= 1
    assert best.steps * best.batch * 1600 == approx(flops)
    for batch in (1, 4, 32):
        assert best.loss <= lc.tune(PROBLEM, lc.SGD(0.1), 1e6 / batch, batch=batch).loss * 1.00001


def test_tune_is_vmapped_and_its_loss_differentiated():
    def tune_model(optimal_lr):
        best = lc.tune(QuadraticModel(optimal_lr), lc.SGD(9.0), 100)
        return jnp.stack([best.loss, best.optimizer.lr]), best

    optimal_lr, shape = np.array([0.2, 0.6, np.nan]), 1 - np.arange(100) / 200
    jacobian, best = jax.vmap(jax.jacfwd(tune_model, has_aux=True))(optimal_lr)
    assert best.converged.tolist() == [True, True, False]
    np.testing.assert_allclose(best.optimizer.lr[:2], optimal_lr[:2] * shape.mean(), rtol=1e-4)
    np.testing.assert_allclose(jacobian[:2, 0], 1 + 2 * optimal_lr[:2] * shape.var(), rtol=1e-4)
    assert np.isnan(jacobian[:, 1]).all() and np.isnan(jacobian[2, 0])
    assert jax.grad(lambda x: tune_model(x)[0][0])(0.2) == approx(jacobian[0, 0])
    assert np.isnan(jax.hessian(lambda x: tune_model(x)[1].loss)(0.2))


def test_tune_scales_an_arbitrary_callable():
    best = lc.tune(QuadraticModel(0.4), lc.SGD(lambda step: 7 * (1 - step / 200)), 100)
    assert best.values["lr"] == approx(0.4, rel=1e-3)
    assert best.optimizer.lr(50) == approx(0.3, rel=1e-3)


def test_tune_on_mean_field_theory():
    problem = lc.TeacherStudent(lc.isotropic(100), samples=300, loss="logistic", ridge=0.1)
    solver = lc.dmft.March(particles=1024, pilots=0, responses=False)
    best = lc.tune(problem, lc.SGD(1e3), 8, solver=solver)
    grid = np.geomspace(0.1, 30, 40)
    losses = [lc.predict(problem, lc.SGD(lr), 8, solver=solver).test_loss for lr in grid]
    assert best.converged and best.loss <= min(losses) * 1.001


def test_heavy_balls_formula_agrees_with_the_search_for_any_rule():
    cases = [(0.2, 1e12, 0.9, 30), (1.3, 10, 0.5, 1e9), (1, 1, 0, 1), (0.1, 1e4, 0.99, 1e300)]
    for alpha, width, momentum, batch in cases:
        spectrum, rates = (
            lc.power_law(alpha, 0.7, 4 * width),
            {"momentum": 1.0 * momentum, "batch": batch},
        )
        for sizes in ({"width": width}, {}):
            # A ridge, even of 0.0, has no formula.
            searched_limit = lc.max_stable_lr(
                lc.LeastSquares(spectrum, ridge=0.0, **sizes), **rates
            )
            assert lc.max_stable_lr(lc.LeastSquares(spectrum, **sizes), **rates) == approx(
                searched_limit, rel=1e-7, abs=0
            )


def test_the_free_schedule_beats_the_tuned_standard_ones():
    best = lc.optimal_schedule(PROBLEM, 20_000)
    assert best.converged and best.loss <= 2.890e-4
    assert best.baselines["constant"].loss == approx(3.929e-4, abs=5e-8)
    assert best.baselines["cosine"].loss == approx(3.167e-4, abs=5e-8)
    assert min(best.gains.values()) > 0.07 and "cosine" in str(best)
    assert len(best.plot().axes[0].lines) == 4

    optimizer = optax.sgd(best.schedule)
    update, _ = optimizer.update(jnp.ones(1), optimizer.init(jnp.ones(1)))
    assert update[0] == approx(-best.schedule(0))


def test_optimal_schedule_converges_at_1e9_steps():
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, 4e6), width=1e6)
    best = lc.optimal_schedule(problem, 1e9)
    assert best.converged and min(best.gains.values()) > 0.01
    assert best.schedule(best.listed_steps()).max() < lc.max_stable_lr(problem)


def test_simulation_confirms_the_gain_on_the_same_instance():
    instance = lc.LeastSquares(lc.power_law(0.7, 0.7, 800), width=200).draw(jax.random.key(0))
    best = lc.optimal_schedule(instance, 2000)
    constant = best.baselines["constant"]
    optimal_run, constant_run = (
        lc.simulate(instance, lc.SGD(schedule), 2000, key=jax.random.key(1), runs=128)
        for schedule in (best.schedule, constant.schedule)
    )
    assert abs(optimal_run.test_loss - best.loss) < 4 * optimal_run.uncertainty
    assert abs(constant_run.test_loss - constant.loss) < 4 * constant_run.uncertainty
    assert constant_run.test_loss - optimal_run.test_loss > 5 * np.hypot(
        constant_run.uncertainty, optimal_run.uncertainty
    )


def test_batch_ramp_preserves_the_mean_and_lowers_the_loss():
    best = lc.optimal_schedule(PROBLEM, 2000, batch=16, ramp_batch=True)
    batches = best.batch(np.arange(2000))
    assert batches.mean() == approx(16) and batches.min() >= 1
    assert best.loss < 0.99 * lc.optimal_schedule(PROBLEM, 2000, batch=16).loss


def test_model_attributes_set_max_lr_and_warmup():
    best = lc.optimal_schedule(QuadraticModel(0.5, max_lr=0.4, warmup_steps=10.0), 100)
    np.testing.assert_allclose(best.schedule([0, 5, 20, 80]), [0, 0.2, 0.4, 0.3], atol=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lc.tune(PROBLEM, lc.SGD(0.1)), "one budget"),
        (lambda: lc.tune(PROBLEM, lc.SGD(0.1), -1), "`steps`"),
        (lambda: lc.tune(PROBLEM, lc.SGD(0.1), flops=10), "one step"),
        (lambda: lc.tune(PROBLEM, lc.SGD(0.1), 10, over="speed"), "momentum"),
        (lambda: lc.tune(PROBLEM, lc.SGD(0.1, 1.5), 10), "`momentum`"),
        (lambda: lc.tune(PROBLEM, optax.adam(0.1), 10), "`optimizer`"),
        (lambda: lc.tune("problem", lc.SGD(0.1), 10), "`problem`"),
        (lambda: lc.optimal_schedule(PROBLEM, 0), "`steps`"),
        (lambda: lc.optimal_schedule(PROBLEM, 10, batch=0), "`batch`"),
        (lambda: lc.optimal_schedule(PROBLEM, 10, ramp_batch=True), "over 1"),
        (lambda: lc.optimal_schedule(PROBLEM, 10, warmup_steps=10), "`warmup_steps`"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_tune_command(tmp_path):
    result = run(f"tune {PROBLEM_OPTIONS} --steps 2e4 --out {tmp_path}/best.json")
    assert result.exit_code == 0 and "lr 0.1261" in result.stdout
    assert json.loads((tmp_path / "best.json").read_text())["converged"] == [True]
    files = f"--out {tmp_path}/lr.csv --plot {tmp_path}/lr.png"
    result = run(f"tune {PROBLEM_OPTIONS} --steps 2e4 --schedule optimal {files}")
    assert result.exit_code == 0 and "3.1666e-04" in result.stdout
    assert (tmp_path / "lr.csv").read_text().startswith("steps,lr,batch")
    for invalid_options in ("--over speed", "--steps 10 --flops 1e9", "--batch 0", "--over batch"):
        result = run(f"tune {PROBLEM_OPTIONS} {invalid_options}")
        assert result.exit_code == 2 and result.stderr.startswith("Error: ")
