"""Studies of Adam, sign SGD and Lion, against grids, finite differences and real training."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from approximation import approx
from differences import central_differences

import losscast as lc
from losscast.tuning.parabolic import minimize_from_start

KEY = jax.random.key(0)
STEPS, BATCH = 2000.0, 4.0
# The error that the closure is allowed against real training, at the last step.
CLOSURE_RTOL = 0.05


def make_problem(width=400.0, alpha=0.7, beta=0.7, **options):
    return lc.LeastSquares(lc.power_law(alpha, beta, 4 * width), width=width, **options)


PROBLEM = make_problem(noise_variance=0.01)
FINITE = make_problem(20.0, samples=100)


def predict_loss(optimizer, steps=STEPS, batch=BATCH, problem=PROBLEM):
    return lc.predict(problem, optimizer, steps, batch=batch, throw=False).test_loss


def assert_matches_simulation(loss, optimizer):
    real = lc.simulate(PROBLEM, optimizer, STEPS, batch=BATCH, key=KEY, runs=16)
    assert real.uncertainty < 0.04 * loss
    assert abs(real.test_loss - loss) < 2 * real.uncertainty + CLOSURE_RTOL * loss


def test_tuned_lr_is_the_minimum_of_a_grid_and_holds_in_real_training():
    best = lc.tune(PROBLEM, lc.Adam(10.0), STEPS, batch=BATCH)
    rates = np.geomspace(1e-4, 1e-2, 21)
    losses = np.array([predict_loss(lc.Adam(lr)) for lr in rates])
    assert best.converged and 0.99 * losses.min() < best.loss <= losses.min() * (1 + 1e-3)
    assert abs(np.log(best.optimizer.lr / rates[losses.argmin()])) < np.log(rates[1] / rates[0])
    # The error for an Optax optimizer names lc.Adam, which must describe the same run.
    assert_matches_simulation(best.loss, optax.adam(float(best.optimizer.lr)))


def test_no_single_parameter_improves_on_a_joint_optimum():
    samples, names = 2000.0, ["lr", "b1", "b2", "eps", "weight_decay", "batch"]
    best = lc.tune(PROBLEM, lc.Adam(1e-3, eps=1e-3), samples=samples, over=names, batch=16.0)
    assert best.converged and best.steps * best.batch == approx(samples)
    start = lc.tune(PROBLEM, lc.Adam(1e-3, eps=1e-3), samples=samples, batch=16.0)
    assert best.loss < 0.99 * start.loss

    def compute_loss(values):
        optimizer = lc.Adam(**{name: values[name] for name in names[:-1]})
        return predict_loss(optimizer, samples / values["batch"], values["batch"])

    values = {name: float(value) for name, value in best.values.items()}
    assert compute_loss(values) == approx(best.loss, rel=1e-3)
    for name, value in values.items():
        for factor in (0.7, 1.4):
            changed = max(1 - factor * (1 - value), 0.0) if name in ("b1", "b2") else factor * value
            changed = max(changed, 1.0) if name == "batch" else changed
            assert compute_loss(values | {name: changed}) > best.loss * (1 - 2e-3), name


def test_sensitivities_match_finite_differences():
    optimizer = lc.Lion(2e-4, 0.8, 0.9, weight_decay=0.5)
    values = vars(optimizer) | {"batch": BATCH}
    solver = lc.MomentClosure(1e-5)
    result = lc.sensitivities(PROBLEM, optimizer, STEPS, batch=BATCH, over=values, solver=solver)

    def compute_log_loss(x):
        curve = lc.predict(PROBLEM, lc.Lion(*x[:-1]), STEPS, batch=x[-1], solver=solver)
        return np.log(curve.test_loss)

    x = np.array(list(values.values()))
    expected = x * central_differences(compute_log_loss, x, 1e-2)
    np.testing.assert_allclose([result[name] for name in values], expected, rtol=1e-2, atol=1e-4)


def test_best_stop_finds_the_minimum_before_the_lr_rises():
    optimizer = lc.SignSGD(lc.schedules.piecewise_linear([0, 1000, 2000], [1e-3, 1e-3, 5e-3]))
    best = lc.best_stop(PROBLEM, optimizer, STEPS, batch=BATCH)
    losses = predict_loss(optimizer, np.arange(STEPS + 1))
    assert best.steps == losses.argmin() < 1500 and best.loss == approx(losses.min())


def test_optimal_schedule_beats_a_grid_of_cosines_and_holds_in_real_training():
    best = lc.optimal_schedule(PROBLEM, STEPS, batch=BATCH, optimizer=lc.SignSGD(10.0))
    min_cosine_loss = min(
        predict_loss(lc.SignSGD(lc.schedules.warmup_cosine(peak, 0, STEPS)))
        for peak in np.geomspace(5e-4, 1e-2, 14)
    )
    assert best.baselines["cosine"].loss == approx(min_cosine_loss, rel=3e-3)
    assert best.converged and best.loss < 0.998 * min_cosine_loss
    assert_matches_simulation(best.loss, best.optimizer)


def test_critical_batch_has_the_fewest_steps_of_a_grid_of_rates():
    target = 0.012
    result = lc.critical_batch(PROBLEM, target, batches=[1, 8], optimizer=lc.SignSGD(10.0))
    assert result.min_samples == result.steps[0] and result.min_steps <= result.steps[1]
    assert result.batch == approx(result.min_samples / result.min_steps)
    for batch, lr, steps in zip(result.batches, result.lr, result.steps, strict=True):
        losses = [predict_loss(lc.SignSGD(x * lr), steps, batch) for x in (0.5, 0.8, 1, 1.25, 2)]
        assert losses.pop(2) == approx(target, rel=1e-3) and min(losses) > target
    assert "Batch 8 needs fewer samples than batch 1" in repr(result)


class AnalyticClosure(lc.MomentClosure):
    """The loss is exp(-steps * rate), where the best lr has 1 / rate = 100 (1 + 100 / batch).

    Steps under 5 are UNSUPPORTED, and so is any batch over `max_batch`.
    """

    max_batch: float = np.inf

    def compute_stable_lr(self, spec, step):
        return jnp.ones(())

    def solve(self, spec, steps, *, throw):
        lr = spec.optimizer.lr
        rate = 0.2 * lr * jnp.exp(1 - 20 * lr) / (1 + 100 / spec.batch)
        is_supported = (steps > 5) & (spec.batch <= self.max_batch)
        loss = jnp.where(is_supported, jnp.exp(-steps * rate), jnp.nan)
        status = jnp.where(is_supported, lc.Status.OK, lc.Status.UNSUPPORTED)
        return lc.Curve(steps, loss, loss, 0 * loss, status)


def test_critical_batch_is_a_lower_bound_if_large_batches_are_unsupported():
    def solve_critical_batch(max_batch):
        options = {"optimizer": lc.SignSGD(1.0), "solver": AnalyticClosure(max_batch=max_batch)}
        return lc.critical_batch(PROBLEM, np.exp(-1), batches=[400, 10, 2000], **options)

    result = solve_critical_batch(np.inf)
    assert result.batch == approx(101, rel=1e-3) and result.limit_batch == np.inf
    assert "lower bound" not in repr(result)

    result = solve_critical_batch(1000.0)
    np.testing.assert_allclose(result.steps, [125, 1100, np.nan], rtol=1e-3)
    np.testing.assert_allclose(result.lr, [0.05, 0.05, np.nan], rtol=2e-2)
    assert result.batch == approx(101 / 1.25, rel=1e-3) and result.limit_batch == 400
    assert "lower bound, from the steps at batch 400" in repr(result)
    with pytest.raises(ValueError, match=r"At batch 1.*UNSUPPORTED.*lc\.simulate"):
        solve_critical_batch(0.5)


def test_studies_take_a_wrapped_linear_optimizer():
    problem = lc.LeastSquares(lc.power_law(0.4, 0.4, 120.0), noise_variance=0.05)
    optimizer = lc.Averaged(lc.SGD(10.0), 0.95)

    def compute_loss(lr, steps):
        return predict_loss(lc.Averaged(lc.SGD(lr), 0.95), steps, problem=problem)

    result = lc.critical_batch(problem, 0.2, batches=[BATCH], optimizer=optimizer)
    losses = [compute_loss(x * result.lr[0], result.steps[0]) for x in (0.8, 1, 1.2)]
    assert losses.pop(1) == approx(0.2, rel=1e-3) and min(losses) > 0.2
    assert result.limit_batch is None

    best = lc.optimal_schedule(problem, 400.0, batch=BATCH, optimizer=optimizer, knots=4)
    constant_losses = [compute_loss(lr, 400.0) for lr in np.geomspace(0.02, 1.0, 81)]
    assert best.baselines["constant"].loss == approx(min(constant_losses), rel=1e-3)
    real = lc.simulate(problem, best.optimizer, 400, batch=BATCH, key=KEY, runs=128)
    assert best.optimizer.decay == 0.95 and abs(real.test_loss - best.loss) < 4 * real.uncertainty


def compute_frontier_loss(width, lr, flops, alpha=0.7, beta=0.7, make_rate=lambda lr, steps: lr):
    steps = flops / width
    return predict_loss(
        lc.SignSGD(make_rate(lr, steps)), steps, 1.0, make_problem(width, alpha, beta)
    )


# With beta over alpha + 1/2, the loss falls almost vertically at a finite lr * steps.
@pytest.mark.parametrize(("alpha", "beta"), [(0.7, 0.7), (0.4, 1.0)])
def test_frontier_is_the_minimum_over_width_and_lr(alpha, beta):
    flops = np.array([1e8 / 2, 1e8, 2e8])
    best = lc.compute_optimal(alpha, beta, flops, batch=1.0, optimizer=lc.SignSGD(1.0))
    factors = np.exp(0.15 * np.arange(-2, 3))
    losses = np.array(
        [
            [
                compute_frontier_loss(x * best.width[1], y * best.lr[1], 1e8, alpha, beta)
                for y in factors
            ]
            for x in factors
        ]
    )
    assert losses[2, 2] == np.nanmin(losses) == approx(best.loss[1], rel=1e-3)
    log_ratios = np.log([best.loss[0] / best.loss[2], best.width[2] / best.width[0]]) / np.log(4)
    assert best.loss_exponent[1] == approx(log_ratios[0], abs=3e-3)
    assert best.width_exponent[1] == approx(log_ratios[1], abs=2e-2)
    assert best.to_pandas().lr.tolist() == best.lr.tolist()


def test_frontier_with_a_decay_reports_the_peak_lr_and_has_a_derivative():
    def solve_frontier(beta):
        best = lc.compute_optimal(0.7, beta, 1e7, optimizer=lc.SignSGD(1.0), schedule="cosine")
        return best.loss, best.lr, best.width

    (loss, lr, width), tangents = jax.jvp(solve_frontier, (0.7,), (1.0,))

    def compute_loss(beta=0.7, lr=lr):
        return compute_frontier_loss(
            width, lr, 1e7, 0.7, beta, lambda lr, steps: lc.schedules.warmup_cosine(lr, 0, steps)
        )

    assert loss == approx(compute_loss(), rel=1e-3)
    assert loss < min(compute_loss(lr=lr / 1.2), compute_loss(lr=lr * 1.2))
    # By the envelope theorem, the width and the lr can stay fixed.
    assert tangents[0] == approx((compute_loss(0.705) - compute_loss(0.695)) / 0.01, rel=1e-2)
    assert np.isnan(tangents[1])


def test_frontier_rebuilds_and_plots_its_runs():
    best = lc.compute_optimal(0.7, 0.7, 1e8, batch=1.0, optimizer=lc.SignSGD(1.0))
    assert best.family.optimizer_for(best.width, best.steps).lr == approx(best.lr, rel=2e-2)
    steps, losses = best.plot().lines[0].get_xydata().T / np.array([[best.width], [1]])
    expected = predict_loss(lc.SignSGD(best.lr), steps, 1.0, make_problem(best.width))
    np.testing.assert_allclose(losses, expected, rtol=2e-3)


def test_frontier_uses_the_lr_that_a_function_returns():
    best = lc.compute_optimal(
        0.7, 0.7, 1e8, optimizer=lambda problem, steps: lc.SignSGD(0.1 / problem.width)
    )
    losses = [compute_frontier_loss(w, 0.1 / w, 1e8) for w in best.width * np.array([0.8, 1, 1.25])]
    assert (
        best.lr is None and losses.pop(1) == approx(best.loss, rel=1e-3) and min(losses) > best.loss
    )


def compute_smooth_objective(x):
    return jnp.log(jnp.exp(2 * x + 12) + jnp.exp(-1.5 * x - 9) + 2)


OBJECTIVES = {
    "smooth": compute_smooth_objective,
    "steep": lambda x: jnp.log(
        jnp.exp(2 * x + 12) + 2 - 1e4 * x / (1 + jnp.exp(20 * x + 130)) ** 0.5
    ),
    "nan above": lambda x: jnp.where(x > -5.5, jnp.nan, compute_smooth_objective(x)),
    "nan interval": lambda x: jnp.where(abs(x + 8.5) < 1, jnp.nan, compute_smooth_objective(x)),
    "at the bound": lambda x: -x,
}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_parabolic_search_reaches_the_minimum_of_a_fine_grid(name):
    objective = OBJECTIVES[name]
    best = jax.vmap(lambda x: minimize_from_start(lambda x: (objective(x), x), x, 0.7, 0.0, 1e-4))(
        jnp.array([-6.6, -8.5, -4.0, 3.0])
    )
    assert best.resolved.all()
    np.testing.assert_allclose(
        best.value, np.nanmin(objective(np.linspace(-12, 0, 10**5))), atol=1e-4
    )


def test_parabolic_search_is_unresolved_if_nan_masks_the_minimum():
    def objective(x):
        return jnp.where(x > -7, jnp.nan, compute_smooth_objective(x)), x > -7

    best = minimize_from_start(objective, jnp.array(-4.0), 0.7, 0.0, 1e-4)
    assert not best.resolved and np.isnan(best.value) and best.auxiliary


def test_comparison_has_each_optimizers_tuned_run():
    optimizers = {"sgd": lc.SGD(10.0), "adam": lc.Adam(10.0)}
    result = lc.compare_optimizers(PROBLEM, optimizers, STEPS, batch=BATCH, over={"adam": ["lr"]})
    table = result.to_pandas().set_index("optimizer")
    assert list(table.index) == list(result) == ["sgd", "adam"] and table.converged.all()
    np.testing.assert_allclose(table.ratio, table.loss / table.loss.min())
    for (name, optimizer), line in zip(optimizers.items(), result.plot().lines, strict=True):
        lr, loss = table.loc[name, ["lr", "loss"]]
        losses = [predict_loss(dataclasses.replace(optimizer, lr=x * lr)) for x in (0.8, 1, 1.25)]
        assert losses.pop(1) == approx(loss, rel=1e-3) and min(losses) > loss
        assert line.get_xydata()[-1] == pytest.approx([STEPS, loss], rel=1e-3)
        assert result[name].loss == loss and f"{loss:.4e}" in repr(result)


ADAM, OPTAX_ADAM = lc.Adam(1e-3), optax.adam(1e-3)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lc.predict(PROBLEM, x, STEPS),
        lambda x: lc.predict(PROBLEM, lc.Averaged(x, 0.9), STEPS),
        lambda x: lc.sensitivities(PROBLEM, x, STEPS),
        lambda x: lc.tune(PROBLEM, x, STEPS),
        lambda x: lc.best_stop(PROBLEM, x, STEPS),
        lambda x: lc.max_stable_lr(PROBLEM, optimizer=x),
        lambda x: lc.optimal_schedule(PROBLEM, STEPS, optimizer=x),
        lambda x: lc.critical_batch(PROBLEM, 0.1, optimizer=x),
        lambda x: lc.compute_optimal(0.7, 0.7, 1e8, optimizer=x),
        lambda x: lc.compare_optimizers(PROBLEM, {"adam": ADAM, "optax": x}, STEPS),
    ],
)
def test_an_optax_optimizer_raises_with_the_classes_to_pass(call):
    with pytest.raises(ValueError, match=r"lc.SGD, lc.Adam, lc.SignSGD or lc.Lion .*lc\.simulate"):
        call(OPTAX_ADAM)


def compute_simulated_loss(problem, optimizer):
    return lc.simulate(problem, optimizer, 200, key=KEY, runs=2).test_loss


AVERAGED = lc.Averaged(ADAM, 0.9)


@pytest.mark.parametrize(
    ("call", "advice", "follow_advice"),
    [
        (
            lambda: lc.max_stable_lr(PROBLEM, optimizer=ADAM),
            r"no stability limit: use lc\.tune",
            lambda: lc.tune(PROBLEM, ADAM, STEPS, batch=BATCH).loss,
        ),
        (
            lambda: lc.predict(FINITE, AVERAGED, 200),
            r"Inside Averaged.*Use lc\.simulate",
            lambda: compute_simulated_loss(FINITE, AVERAGED),
        ),
        (
            lambda: lc.tune(PROBLEM, AVERAGED, STEPS),
            "pass Adam by itself",
            lambda: lc.tune(PROBLEM, ADAM, STEPS, batch=BATCH).loss,
        ),
        (
            lambda: lc.gcv_curve(FINITE, ADAM, 200),
            r"Adam is not.*otherwise lc\.simulate",
            lambda: compute_simulated_loss(FINITE, ADAM),
        ),
        (
            lambda: lc.compute_optimal(0.7, 0.7, 1e8, optimizer=ADAM, samples=100),
            r"lc\.simulate",
            lambda: compute_simulated_loss(FINITE, ADAM),
        ),
        (
            lambda: lc.volterra.terms(PROBLEM, ADAM, 200),
            r"Adam is not\. Use lc\.predict",
            lambda: lc.predict(PROBLEM, ADAM, 200).test_loss,
        ),
    ],
)
def test_the_call_that_an_error_names_trains(call, advice, follow_advice):
    with pytest.raises(ValueError, match=advice):
        call()
    assert 0 < follow_advice() < 0.8 * predict_loss(ADAM, 0.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: lc.compute_optimal(0.7, 0.7, 1e8, optimizer=ADAM, lr_share=0.1),
            "`lr_share` does",
        ),
        (lambda: lc.compute_optimal(0.7, 0.7, 1e8, optimizer=ADAM, momentum=0.5), "`momentum`"),
        (lambda: lc.compute_optimal(0.7, 0.7, 1e8, optimizer=lc.Adam(1.0, b2=1)), "`b2`"),
        (lambda: lc.critical_batch(PROBLEM, 0.1, optimizer=ADAM, momentum=0.5), "not both"),
        (lambda: lc.critical_batch(PROBLEM, 0.1, optimizer=lc.GradientFlow()), "an `lr` to tune"),
        (
            lambda: lc.optimal_schedule(PROBLEM, 10, optimizer=lc.Adam(1.0, lambda step: 0.9)),
            "from_function",
        ),
        (lambda: lc.compare_optimizers(PROBLEM, {}, 10), "`optimizers` must be a dict"),
        (lambda: lc.compare_optimizers(PROBLEM, {"a": ADAM}, 10, over={"b": "lr"}), "key 'b'"),
        (
            lambda: lc.compare_optimizers(PROBLEM, {"a": ADAM, "b": lc.SGD(0.1)}, 10, over="b2"),
            "For 'b' in `optimizers`: `over` names 'b2'",
        ),
    ],
)
def test_conflicting_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
