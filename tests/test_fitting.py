import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from commands import run
from scipy import special

import losscast as lc
from losscast.fitting.blocks import (
    MeshSizes,
    as_schedule,
    average_over_windows,
    build_blocks,
    interpolate_blocks,
)
from losscast.fitting.loss_model import LossModel, Units, build_model_modes, solve_loss_model

TOTAL_STEPS, WARMUP, PEAK = 5000, 100, 0.3
SAMPLES, REFERENCE = Path(__file__).parent / "data" / "logs", Path(__file__).parent / "reference"
STEPS = np.arange(25, TOTAL_STEPS + 1, 25)


def make_schedule(*points):
    """Schedules of one structure, which share the simulator's compiled code."""
    steps, fractions = np.transpose([(0, 0), (WARMUP, 1), *points])
    return lc.schedules.piecewise_linear(steps, PEAK * fractions)


SCHEDULES = {
    "constant": make_schedule((2000, 1), (TOTAL_STEPS, 1)),
    "linear": make_schedule((WARMUP, 1), (TOTAL_STEPS, 0.1)),
    "drop": make_schedule((2500, 1), (2500, 0.3)),
}
HELD_OUT_LR = make_schedule((3500, 1), (TOTAL_STEPS, 0))


@pytest.fixture(scope="module")
def simulate():
    problem = lc.LeastSquares(lc.power_law(0.8, 0.3, 600), width=200, noise_variance=0.01)
    instance = problem.draw(jax.random.key(0))

    def simulate_run(lr, seed):
        key = jax.random.key(seed)
        curve = lc.simulate(instance, lc.SGD(lr), STEPS, batch=2, key=key, runs=32)
        return np.asarray(curve.test_loss)

    return simulate_run


@pytest.fixture(scope="module")
def logs(simulate):
    return [
        lc.Log(STEPS, lr, simulate(lr, seed), name=name)
        for seed, (name, lr) in enumerate(SCHEDULES.items())
    ]


@pytest.fixture(scope="module")
def fit(logs):
    return lc.fit_curves(logs)


def forecast_loss(fit, lr=HELD_OUT_LR):
    return np.asarray(fit.predict(lc.SGD(lr), STEPS, throw=False).test_loss)


def get_status(fit, lr):
    return np.asarray(fit.predict(lc.SGD(lr), STEPS, throw=False).status)


def scale_lr(lr, factor):
    return lc.schedules.piecewise_linear(lr.steps, factor * lr.values)


def test_the_solver_matches_the_power_laws_and_a_fine_recursion():
    model = LossModel(*jnp.array([0.3, 0.1, 0.6, 0.02, 1e-9, 0.0, 0.3, 0.01, 1.5, 0.0]))
    total, peak = 1e6, 1e-6 / 2
    units = Units(*jnp.array([total, peak, 1.0]))
    lr = lc.schedules.piecewise_linear(
        total * np.array([0, 0.1, 0.5, 0.5, 1]), [0, peak, peak, peak / 3, 0]
    )
    steps = total * np.array([0, 0.01, 0.3, 0.5, 0.501, 0.51, 0.8, 1])
    blocks = build_blocks(as_schedule(lr, steps), jnp.asarray(total), MeshSizes(192, 96, 8, 8))
    actual = interpolate_blocks(blocks.edges, solve_loss_model(model, units, blocks).loss, steps)

    modes = build_model_modes(model, jnp.asarray(1 / total), jnp.asarray(1.0))
    nodes, forcing, kernel = map(np.asarray, (modes.nodes, modes.train_forcing, modes.train_kernel))
    effective_time = np.array([0, 0.03, 1])
    np.testing.assert_allclose(
        np.exp(-np.outer(effective_time, nodes)) @ forcing,
        0.3 + 0.1 * (1.02 / (0.02 + effective_time)) ** 0.6,
        1e-5,
    )
    shape = np.exp(-np.outer(effective_time, nodes)) @ kernel
    np.testing.assert_allclose(shape / shape[0], (1 + effective_time / 0.01) ** -1.5, 1e-5)
    fine_step_count = 50_000
    u, h, losses = np.ones_like(nodes), np.zeros_like(nodes), []
    for x in (
        np.asarray(lr((np.arange(fine_step_count + 1) + 0.5) * total / fine_step_count)) / peak
    ):
        losses.append(forcing @ u + kernel @ h)
        decay = nodes * x / fine_step_count
        u, h = (
            u * np.exp(-decay),
            h * np.exp(-decay) + special.exprel(-decay) * x * x / fine_step_count * losses[-1],
        )
    np.testing.assert_allclose(
        actual, np.take(losses, np.rint(steps / total * fine_step_count).astype(int)), 2e-4
    )


def test_recovers_a_simulated_run_under_a_new_schedule(fit, simulate):
    simulated, is_late = simulate(HELD_OUT_LR, 7), STEPS > 2 * WARMUP
    error = np.abs(forecast_loss(fit) / simulated - 1)[is_late]
    assert error.mean() < 0.02 and error[-1] < 0.02
    # The effect of the lr decay is much larger than that error.
    assert fit.runs[0].loss[-1] / simulated[-1] - 1 > 5 * 0.02
    low, high = fit.interval(lc.SGD(HELD_OUT_LR), STEPS)
    assert np.mean((low <= simulated) & (simulated <= high)) > 0.8
    assert np.median(high / low) < 1.1


def test_sgd_fit_extrapolates_to_another_peak(logs, simulate):
    fit = lc.fit_curves(logs, sgd=True)
    assert fit.parameters["progress_saturation"].value == pytest.approx(0, abs=1e-4)
    half = lc.schedules.piecewise_linear(HELD_OUT_LR.steps, HELD_OUT_LR.values / 2)
    assert (
        np.abs(forecast_loss(fit, half) / simulate(half, 8) - 1)[STEPS > 2 * WARMUP].mean() < 0.02
    )


@pytest.mark.parametrize(("loss_unit", "lr_unit"), [(1000, 1), (1, 1000)])
def test_fit_is_equivariant_under_unit_changes(fit, logs, loss_unit, lr_unit):
    def convert_lr_unit(lr):
        return lc.schedules.piecewise_linear(lr.steps, lr_unit * lr.values)

    other = lc.fit_curves(
        [lc.Log(STEPS, convert_lr_unit(x.schedule), loss_unit * x.loss) for x in logs]
    )
    curve, expected = (
        other.predict(lc.SGD(convert_lr_unit(HELD_OUT_LR)), STEPS),
        fit.predict(lc.SGD(HELD_OUT_LR), STEPS),
    )
    np.testing.assert_allclose(curve.test_loss, loss_unit * expected.test_loss, rtol=1e-8)
    np.testing.assert_allclose(curve.uncertainty, loss_unit * expected.uncertainty, rtol=1e-6)
    assert other.max_lr == pytest.approx(lr_unit * PEAK)


def test_spikes_are_discounted(fit, logs):
    spikes = np.ones(STEPS.size)
    for row in (30, 90, 150, 190):
        spikes[row : row + 3] = 20, 2, 1.2
    spiked = lc.fit_curves([lc.Log(STEPS, log.schedule, spikes * log.loss) for log in logs])
    assert np.abs(forecast_loss(spiked) / forecast_loss(fit) - 1)[STEPS > 2 * WARMUP].max() < 0.01


def test_a_million_noisy_rows(fit):
    # The same runs, with steps 200 times as short.
    rows, rng, long_logs = np.arange(1, 200 * TOTAL_STEPS + 1), np.random.default_rng(0), []
    for lr in SCHEDULES.values():
        grid, belief = np.arange(TOTAL_STEPS + 1.0), fit.belief
        # Solve the model directly, because it also has values before the first supported step.
        blocks = build_blocks(lr, jnp.asarray(grid[-1]), MeshSizes(192, 96, 128, 32))
        trajectory = solve_loss_model(
            LossModel.from_coordinates(belief.coordinates), belief.units, blocks
        )
        loss = np.interp(
            rows / 200,
            grid,
            belief.units.loss * interpolate_blocks(blocks.edges, trajectory.loss, grid),
        )
        loss *= rng.gamma(8, 1 / 8, rows.size) * np.where(rng.random(rows.size) < 1e-3, 1e3, 1)
        long_logs.append(lc.Log(rows, np.interp(rows / 200, lr.steps, lr.values), loss))
    stretched_optimizer = lc.SGD(
        lc.schedules.piecewise_linear(200 * HELD_OUT_LR.steps, HELD_OUT_LR.values)
    )
    actual = (
        lc.fit_curves(long_logs).predict(stretched_optimizer, 200 * STEPS, throw=False).test_loss
    )
    assert np.abs(actual / forecast_loss(fit) - 1)[STEPS > 2 * WARMUP].max() < 0.01


@pytest.mark.parametrize("final_losses", [[np.nan] * 5, [np.inf] * 5, [1e6] * 5])
def test_diverged_run_is_truncated(fit, logs, final_losses):
    loss = logs[0].loss.copy()
    loss[-10:] = *(loss[-10] * 3.0 ** np.arange(1, 6)), *final_losses
    truncated_fit = lc.fit_curves([lc.Log(STEPS, logs[0].schedule, loss, name="hot"), *logs[1:]])
    assert (
        "hot blew up" in truncated_fit.summary()
        and 4000 < truncated_fit.runs[0].steps[-1] <= STEPS[-11]
    )
    assert (
        np.abs(forecast_loss(truncated_fit) / forecast_loss(fit) - 1)[STEPS > 2 * WARMUP].max()
        < 0.01
    )


def test_single_constant_run_reports_unidentified_parameters(fit, logs, simulate):
    single = lc.fit_curves(logs[0])
    assert "one learning rate" in single.summary() and "do not fix" in single.summary()
    assert fit.parameters["noise"].fixed and not single.parameters["noise"].fixed
    errors = [each.predict(lc.SGD(HELD_OUT_LR), STEPS).uncertainty[-1] for each in (single, fit)]
    assert errors[0] > 5 * errors[1]
    low, high = single.interval(lc.SGD(HELD_OUT_LR), STEPS)
    assert low[-1] < simulate(HELD_OUT_LR, 7)[-1] < high[-1]


@pytest.mark.parametrize(
    ("invalid_logs", "message"),
    [
        ([], "`logs` is empty"),
        ([3.0], "`logs` must hold"),
        ([lc.Log([1, 2, 3], 0.1, [3, 2, 1])], "3 usable rows"),
        ([lc.Log(STEPS, 0.1, np.nan * STEPS)], "0 usable rows.*no finite"),
        ([lc.Log(STEPS, 0.1, -1.0 * STEPS)], "negative"),
        ([lc.Log(STEPS, 0.0, 1 / STEPS)], "`lr` of every log is 0"),
    ],
)
def test_invalid_logs_raise(invalid_logs, message):
    with pytest.raises(ValueError, match=message):
        lc.fit_curves(invalid_logs)


def test_steps_and_schedules_in_any_form(fit):
    cosine = lc.SGD(lc.schedules.warmup_cosine(PEAK, WARMUP, TOTAL_STEPS))
    expected = fit.predict(cosine, STEPS).test_loss
    optax_optimizer = lc.SGD(optax.warmup_cosine_decay_schedule(0, PEAK, WARMUP, TOTAL_STEPS))
    error = np.abs(fit.predict(optax_optimizer, STEPS).test_loss / expected - 1)
    # Integer steps differ from a smooth ramp while the loss falls by several percent a step.
    assert error[STEPS > WARMUP].max() < 2e-4 and error.max() < 1e-3
    indices = np.array([[199, 3], [3, 40]])
    np.testing.assert_allclose(fit.predict(cosine, STEPS[indices]).test_loss, expected[indices])
    np.testing.assert_allclose(fit.predict(cosine, STEPS[40]).test_loss, expected[40], rtol=1e-4)


def test_derivatives_match_differences(fit):
    @jax.jit
    def compute_loss(x):
        lr = lc.schedules.warmup_stable_decay(x[0], WARMUP, x[1], TOTAL_STEPS)
        return fit.predict(lc.SGD(lr), TOTAL_STEPS).test_loss

    point = jnp.array([0.2, 1000.5])
    shifts = np.diag([1e-5, 0.25])
    expected = [(compute_loss(point + h) - compute_loss(point - h)) / (2 * h.sum()) for h in shifts]
    np.testing.assert_allclose(jax.grad(compute_loss)(point), expected, rtol=1e-4)


def test_invalid_and_unstable_members_do_not_affect_others(fit):
    curves = jax.vmap(lambda lr: fit.predict(lc.SGD(lr), TOTAL_STEPS))(
        jnp.array([PEAK, -1, 100 * PEAK])
    )
    assert curves.status.tolist() == [lc.Status.OK, lc.Status.INVALID, lc.Status.DIVERGED]
    single = fit.predict(lc.SGD(PEAK), TOTAL_STEPS).test_loss
    np.testing.assert_allclose(curves.test_loss, [single, np.nan, np.inf])
    for optimizer, message in [
        (lc.SGD(-1.0), "`lr`"),
        (lc.SGD(PEAK, momentum=0.9), "`momentum`"),
        (optax.adam(1e-3), "`optimizer`"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict(optimizer, TOTAL_STEPS)


def test_the_proposed_schedule_is_better_in_a_real_run(fit, simulate):
    best = lc.optimal_schedule(fit, TOTAL_STEPS)
    assert best.converged and min(best.gains.values()) > 0
    assert best.schedule(np.arange(TOTAL_STEPS)).max() <= PEAK
    simulated = simulate(best.schedule, 9)[-1]
    assert simulated == pytest.approx(float(best.loss), rel=0.03)
    assert simulated < min(run.fitted[-1] for run in fit.runs)


def test_save_and_load_round_trip(fit, tmp_path):
    path = tmp_path / "fit.json"
    fit.save(path)
    loaded = lc.CurveFit.load(path)
    assert loaded.summary() == fit.summary() == repr(fit)
    np.testing.assert_array_equal(forecast_loss(loaded), forecast_loss(fit))
    fields = json.loads(path.read_text())
    for text, message in [
        ("step,lr,loss", "not a saved fit"),
        (json.dumps(fields | {"version": 2}), "version 2"),
        (json.dumps(fields | {"covariance": [1]}), "damaged"),
    ]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            lc.CurveFit.load(path)


def test_a_fit_saved_in_version_1_has_the_same_forecasts():
    fit = lc.CurveFit.load(REFERENCE / "fit-v1.json")
    expected = json.loads((REFERENCE / "fit-v1-forecasts.json").read_text())
    assert fit.summary() == expected["summary"]
    for case in expected["forecasts"]:
        lr = lc.schedules.piecewise_linear(case["knots"], case["lr"])
        curve, rows = (
            fit.predict(lc.SGD(lr), STEPS, throw=False),
            np.searchsorted(STEPS, case["steps"]),
        )
        np.testing.assert_allclose(curve.test_loss[rows], case["loss"], rtol=1e-10)
        np.testing.assert_allclose(curve.uncertainty[rows], case["uncertainty"], rtol=1e-3)


def test_window_means_match_a_cubic_integral():
    rng = np.random.default_rng(0)
    edges = np.array([0.0, 3, 3, 20, 50, 100])
    cubic = np.polynomial.Polynomial(rng.normal(size=4), domain=[0, 100])
    nodes = np.array([0, (4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1])
    values = cubic(edges[:-1, None] + np.diff(edges)[:, None] * nodes)
    start, end = np.sort(rng.choice(101, (2, 20), replace=False), axis=0).astype(float)
    actual = average_over_windows(edges, values, end, end - start)
    np.testing.assert_allclose(actual, (cubic.integ()(end) - cubic.integ()(start)) / (end - start))
    np.testing.assert_allclose(average_over_windows(edges, values, end, 0 * end), cubic(end))


def test_the_trainers_loss_is_fitted_as_a_window_mean():
    log = lc.read_log(SAMPLES / "trainer_state_window_mean.json")
    actual = forecast_loss(lc.fit_curves(log), log.schedule)[np.isin(STEPS, [500, 1000])]
    np.testing.assert_allclose(actual, [3.1496, 2.8876], rtol=2e-3)


def test_the_trainers_zero_loss_is_a_divergence():
    fit = lc.fit_curves(SAMPLES / "trainer_state_zero_loss.json")
    assert "diverged after step 800" in fit.summary() and fit.runs[0].steps[-1] == 800


def test_a_missing_loss_is_not_a_divergence(logs):
    from_file = lc.read_log(SAMPLES / "nan_for_absent_val_loss.csv", loss="val_loss")
    sparse = lc.Log(STEPS, logs[0].schedule, np.where(STEPS % 175, np.nan, logs[0].loss))
    for log, last_step in ((from_file, 1200), (sparse, 4900)):
        fit = lc.fit_curves(log)
        assert "diverged" not in fit.summary() and fit.runs[0].steps[-1] == last_step


def test_a_resumed_run_needs_its_earlier_lr(fit, logs):
    with pytest.raises(ValueError, match=r"step 5000 of 10000.*`lr`.*first file"):
        lc.fit_curves(SAMPLES / "resumed_second_file.csv")
    full_log = logs[1]
    first, second = (
        lc.Log(STEPS[rows], full_log.lr[rows], full_log.loss[rows]) for rows in np.s_[:100, 95:]
    )
    with pytest.raises(ValueError, match="resumed"):
        lc.fit_curves([logs[0], second, logs[2]])
    joined = lc.fit_curves([logs[0], second, first, logs[2]])
    assert np.abs(forecast_loss(joined) / forecast_loss(fit) - 1)[STEPS > 2 * WARMUP].max() < 0.01


def compute_adam_like_loss(lr, size=1.0):
    """A power law in the sum of the lr's square roots, which is not the fitted model's form."""
    rates = np.interp(np.arange(TOTAL_STEPS), lr.steps, lr.values) / PEAK
    progress = np.cumsum(np.sqrt(rates))[STEPS - 1]
    return 2 + size**-0.3 + 10 / np.sqrt(progress + 20) + 0.05 * rates[STEPS - 1]


@pytest.fixture(scope="module")
def adam_logs():
    return [lc.Log(STEPS, lr, compute_adam_like_loss(lr), name=x) for x, lr in SCHEDULES.items()]


@pytest.fixture(scope="module")
def adam_fit(adam_logs):
    return lc.fit_curves(adam_logs)


def test_logs_of_two_model_sizes_raise(adam_logs):
    lr = SCHEDULES["drop"]
    larger = lc.Log(STEPS, lr, compute_adam_like_loss(lr, size=2), name="larger")
    for others in (adam_logs[:2], adam_logs[1:2]):
        with pytest.raises(ValueError, match=r"not of one model.*above that of larger.*model size"):
            lc.fit_curves([*others, larger])


def test_a_peak_far_above_the_logs_is_unsupported(adam_fit):
    assert get_status(adam_fit, scale_lr(HELD_OUT_LR, 3))[-1] == lc.Status.OK
    for factor in (10, 1e4):
        optimizer = lc.SGD(scale_lr(HELD_OUT_LR, factor))
        curve = adam_fit.predict(optimizer, STEPS, throw=False)
        assert curve.status[-1] == lc.Status.UNSUPPORTED and np.isnan(curve.test_loss[-1])
        with pytest.raises(ValueError, match=r"keep it up to fit.max_lr, 0.3"):
            adam_fit.predict(optimizer, STEPS[-1] + 0 * STEPS)


def test_every_ok_step_is_within_the_error_limit(fit, adam_fit):
    for each in (fit, adam_fit):
        for factor in 10 ** np.random.default_rng(0).uniform(-4, 4, 12):
            curve = each.predict(lc.SGD(scale_lr(HELD_OUT_LR, factor)), STEPS, throw=False)
            is_ok = np.asarray(curve.status == lc.Status.OK)
            assert (curve.uncertainty < 0.25 * curve.test_loss).tolist() == is_ok.tolist()


def test_a_low_peak_is_supported_if_a_log_has_it(fit, logs, simulate):
    low = scale_lr(SCHEDULES["linear"], 0.02)
    assert get_status(fit, low)[-1] == lc.Status.UNSUPPORTED
    wider, new = (
        lc.fit_curves([*logs, lc.Log(STEPS, low, simulate(low, 5))]),
        scale_lr(HELD_OUT_LR, 0.02),
    )
    assert forecast_loss(wider, new)[-1] == pytest.approx(simulate(new, 6)[-1], rel=0.03)


def test_a_peak_that_diverged_is_unsupported(adam_logs, tmp_path):
    lr = scale_lr(HELD_OUT_LR, 2)
    diverged = lc.Log(STEPS, lr, np.where(STEPS < 1000, compute_adam_like_loss(lr), np.nan))
    lc.fit_curves([*adam_logs, diverged]).save(tmp_path / "fit.json")
    fit = lc.CurveFit.load(tmp_path / "fit.json")
    assert fit.max_lr == pytest.approx(PEAK) and get_status(fit, HELD_OUT_LR)[-1] == lc.Status.OK
    with pytest.raises(ValueError, match="diverged"):
        fit.predict(lc.SGD(lr), STEPS[-1] + 0 * STEPS)


def test_steps_after_overfitting_are_unsupported(adam_logs):
    log = adam_logs[0]
    loss = log.loss + 2e-4 * np.maximum(STEPS - 3000, 0)
    fit = lc.fit_curves(lc.Log(STEPS, log.schedule, loss))
    assert "overfitting" in fit.summary()
    assert (get_status(fit, log.schedule)[STEPS > 3100] == lc.Status.UNSUPPORTED).all()
    is_before = (STEPS > 2 * WARMUP) & (STEPS < 2900)
    np.testing.assert_allclose(
        forecast_loss(fit, log.schedule)[is_before], loss[is_before], rtol=2e-3
    )


def test_very_noisy_rows_are_averaged(adam_logs):
    rng = np.random.default_rng(0)
    fit = lc.fit_curves(
        [lc.Log(STEPS, x.schedule, x.loss * rng.gamma(8, 1 / 8, STEPS.size)) for x in adam_logs]
    )
    assert forecast_loss(fit)[-1] == pytest.approx(compute_adam_like_loss(HELD_OUT_LR)[-1], rel=0.1)


def test_uncertainty_covers_the_first_steps():
    # Three large modes, which no power law follows, on top of one.
    steps = np.geomspace(1, TOTAL_STEPS, STEPS.size)
    loss = 0.02 + 0.3 * (steps + 1) ** -0.6 + np.exp(-steps[:, None] / [1, 3, 9]) @ [1, 0.2, 0.3]
    lr = lc.schedules.piecewise_linear(HELD_OUT_LR.steps, np.full(4, PEAK))
    curve = lc.fit_curves(lc.Log(steps, lr, loss)).predict(lc.SGD(lr), steps, throw=False)
    is_checked = (steps < 100) & np.asarray(curve.status == lc.Status.OK)
    assert (curve.status[steps >= 10] == lc.Status.OK).all()
    assert (np.abs(curve.test_loss - loss) < 2 * curve.uncertainty)[is_checked].all()


def test_tuning_a_fit_finds_the_best_peak_of_a_grid(fit):
    tuned = lc.tune(fit, lc.SGD(SCHEDULES["constant"]), TOTAL_STEPS)
    grid = [
        forecast_loss(fit, scale_lr(SCHEDULES["constant"], x))[-1] for x in np.geomspace(0.1, 1, 30)
    ]
    assert tuned.converged and tuned.loss == pytest.approx(min(grid), rel=1e-3)


@pytest.fixture
def command(logs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for log, name in zip(logs, ["a.csv", "b.csv", "_$\\c$.csv"], strict=True):
        table = np.column_stack([log.steps, log.lr, log.loss])
        np.savetxt(name, table, delimiter=",", header="step,lr,loss", comments="")
    np.savetxt("bare.csv", table[:, ::2], delimiter=",", header="step,loss", comments="")
    return lambda line: run(f"fit {line}")


def test_command_forecasts_proposes_and_plots(command, fit, tmp_path):
    outputs = "--out wsd.csv --best best.csv --save fit.json --plot fit.png"
    result = command(f"a.csv b.csv _$\\c$.csv --schedule wsd --decay-steps 1500 {outputs}")
    assert result.exit_code == 0 and "floor" in result.stdout and "optimal" in result.stdout
    assert "steps 5000, lr 0.3, warmup steps 100" in result.stdout
    saved = np.genfromtxt("wsd.csv", delimiter=",", names=True)
    np.testing.assert_allclose(saved["loss"][20:], forecast_loss(fit)[20:], rtol=0.01)
    best = np.genfromtxt("best.csv", delimiter=",", names=True)
    assert (
        best["steps"].tolist() == list(range(TOTAL_STEPS)) and best["lr"][-1] < best["lr"].max() / 5
    )
    assert (tmp_path / "fit.png").stat().st_size > 10_000
    again = command("--load fit.json --schedule step --lr 0.4")
    assert again.exit_code == 0 and "may not be stable" in again.stderr
    too_low = command("--load fit.json --schedule step --lr 1e-7")
    assert too_low.exit_code == 2 and "do not support a forecast" in too_low.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Give two or three logs"),
        ("absent.csv", "no such file"),
        ("bare.csv", "Give --logged-lr"),
        ("a.csv b.csv bare.csv --logged-lr 1 --logged-lr 2", "once for each"),
        ("a.csv --best a.csv", "overwritten"),
        ("a.csv --out x.csv", "--out needs --schedule"),
        ("a.csv --steps-per-epoch 0", "--steps-per-epoch must be"),
        ("a.csv --schedule wsd --steps 0.5", "--steps must be"),
        ("--load a.csv", "not a saved fit"),
    ],
)
def test_command_rejects_invalid_arguments(command, line, message):
    result = command(line)
    assert result.exit_code == 2 and message in result.stderr


def test_a_grid_from_step_0_marks_its_first_steps_without_raising(fit):
    steps = lc.log_steps(TOTAL_STEPS, STEPS.size)
    curve = fit.predict(lc.SGD(HELD_OUT_LR), steps)
    assert curve.status[0] == lc.Status.UNSUPPORTED and np.isnan(curve.test_loss[0])
    assert curve.test_loss[-1] == pytest.approx(forecast_loss(fit)[-1])
    with pytest.raises(ValueError, match="at step 0"):
        fit.predict(lc.SGD(HELD_OUT_LR), 0 * steps)
