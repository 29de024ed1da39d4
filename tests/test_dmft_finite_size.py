"""At small batches and sizes, mean-field theory is within its uncertainty, or UNSUPPORTED."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from commands import run
from numpy.testing import assert_allclose
from teacher_student_cases import make_values_only_solver

import losscast as lc

KEY = jax.random.key(0)
OK, DIVERGED, UNSUPPORTED = lc.Status.OK, lc.Status.DIVERGED, lc.Status.UNSUPPORTED
POWER_LAW = lc.power_law(1.0, 0.7, 400)
STEPS = np.array([3, 10, 25, 50])
# Batch, lr, and the test loss of least squares at step 50.
UNSTABLE_RUNS = [(1, 0.6, 0.312), (1, 0.8, 1.3e7), (4, 1.4, 6628)]


def make_square_problem(samples=1200, spectrum=POWER_LAW, **options):
    return lc.TeacherStudent(spectrum, samples=samples, loss="square", init_scale=0, **options)


@pytest.mark.parametrize(("batch", "lr", "expected"), UNSTABLE_RUNS)
def test_small_batches_near_instability_are_not_ok(batch, lr, expected):
    curve = lc.predict(make_square_problem(), lc.SGD(lr), STEPS, batch=batch, throw=False)
    assert curve.status[0] == OK and curve.status[2] == UNSUPPORTED
    if expected > 1e6:
        assert curve.status[-1] == DIVERGED
        assert_allclose(curve.test_loss[-1], expected, rtol=0.25)
    else:
        assert curve.status[-1] == UNSUPPORTED
    for name in ("train_loss", "test_loss", "uncertainty", "cosine", "test_error"):
        assert (np.isnan(getattr(curve, name)) == (curve.status == UNSUPPORTED)).all()


def test_the_error_names_calls_that_work():
    problem, optimizer = make_square_problem(), lc.SGD(0.6)
    with pytest.raises(ValueError, match=r"step (10|25):.*lc\.simulate.*lc\.LeastSquares"):
        lc.predict(problem, optimizer, STEPS, batch=1)
    least_squares = lc.LeastSquares(POWER_LAW, samples=1200)
    expected = lc.predict(least_squares, optimizer, STEPS, batch=1).test_loss
    assert_allclose(expected[-1], UNSTABLE_RUNS[0][2], rtol=2e-3)
    simulated = lc.simulate(problem, optimizer, STEPS, batch=1, key=jax.random.key(0))
    assert (simulated.status == OK).all() and (simulated.test_loss > 0).all()


@pytest.mark.parametrize(
    ("samples", "batch", "lr"),
    [(1200, 1, 0.3), (1200, 4, 1.0), *((1e8, batch, lr) for batch, lr, _ in UNSTABLE_RUNS)],
)
def test_small_batches_on_a_power_law_match_least_squares(samples, batch, lr):
    curve = lc.predict(make_square_problem(samples), lc.SGD(lr), STEPS, batch=batch)
    least_squares = lc.LeastSquares(POWER_LAW, samples=samples)
    expected = lc.predict(least_squares, lc.SGD(lr), STEPS, batch=batch)
    assert curve.status.tolist() == expected.status.tolist()
    assert_allclose(curve.test_loss, expected.test_loss, rtol=0.01)
    assert_allclose(curve.train_loss, expected.train_loss, rtol=0.01)


@pytest.mark.parametrize("make_optimizer", [lc.SGD, optax.sgd])
def test_a_small_batch_fraction_with_momentum_matches_least_squares(make_optimizer):
    options = {"samples": 4000, "noise_variance": 0.01, "ridge": 1e-3}
    problem, fraction = make_square_problem(**options), 4 / 4000
    batch = {"batch_fraction": fraction, "throw": False}
    curve = lc.predict(
        problem, make_optimizer(0.25, 0.5), STEPS, **batch, solver=make_values_only_solver()
    )
    least_squares = lc.LeastSquares(POWER_LAW, **options)
    expected = lc.predict(least_squares, lc.SGD(0.25, 0.5), STEPS, **batch).test_loss
    if make_optimizer is lc.SGD:
        assert_allclose(curve.test_loss, expected, rtol=0.01)
    else:
        # An Optax optimizer may be nonlinear, so its early steps have a large error estimate.
        assert (curve.status[:2] == UNSUPPORTED).all() and curve.status[-1] == OK
        assert_allclose(curve.test_loss[-1], expected[-1], rtol=0.05)


def test_the_uncertainty_covers_the_exact_mean_over_training_sets():
    dim, samples, lr, set_count = 8, 1200, 0.5, 400
    spectrum = lc.power_law(1.0, 0.7, dim)
    eigenvalues, target = np.asarray(spectrum.eigenvalues), np.asarray(spectrum.target)
    x = np.random.default_rng(0).normal(size=(set_count, samples, dim)) * np.sqrt(eigenvalues)
    hessians, moments, losses = x.mT @ x / samples, np.outer(target, target), []
    for _ in range(STEPS[-1]):
        residuals = np.sum(x @ moments * x, axis=2, keepdims=True)
        noise = x.mT @ (residuals * x) / samples
        moments = moments - lr * (hessians @ moments + moments @ hessians) + lr**2 * noise
        losses.append(np.diagonal(moments, axis1=1, axis2=2).mean(0) @ eigenvalues)
    curve = lc.predict(
        make_square_problem(samples, spectrum), lc.SGD(lr), STEPS, batch=1, throw=False
    )
    is_ok, errors = curve.status == OK, np.abs(curve.test_loss - np.array(losses)[STEPS - 1])
    assert is_ok[:2].all() and (errors < 1.5 * curve.uncertainty)[is_ok].all()


def make_small_spectrum(name):
    ranks = np.arange(1.0, 41)
    eigenvalues = {
        "flat": np.ones(40),
        "rank 3": 1.0 * (ranks <= 3),
        "power law": ranks**-2,
        "spike": np.where(ranks == 1, 1, 0.03),
    }[name]
    return lc.Spectrum(eigenvalues, np.full(40, eigenvalues.sum() ** -0.5))


@pytest.mark.parametrize(
    ("loss", "make_optimizer", "rates"),
    [
        ("logistic", lambda lr: lc.SGD(lr, 0.5), (0.05, 0.5, 4.0)),
        ("hinge", lambda lr: lc.SGD(lr, 0.0), (0.02, 0.3, 3.0)),
        ("logistic", optax.adam, (0.01, 0.1, 0.5)),
    ],
)
def test_ok_steps_match_real_runs_at_a_small_size(loss, make_optimizer, rates):
    sizes = {"samples": 120, "loss": loss}

    @jax.jit
    def predict_curve(spectrum, lr, fraction):
        problem = lc.TeacherStudent(spectrum, **sizes)
        return lc.predict(
            problem, make_optimizer(lr), STEPS, batch_fraction=fraction, solver=solver
        )

    @jax.jit
    def simulate_curve(spectrum, lr, fraction):
        problem = lc.TeacherStudent(spectrum, **sizes)
        options = {"batch_fraction": fraction, "key": KEY, "runs": 128, "method": "literal"}
        return lc.simulate(problem, make_optimizer(lr), STEPS, **options)

    solver, statuses = lc.dmft.March(4096, pilots=4, responses=False), []
    for name in ("flat", "rank 3", "power law", "spike"):
        for lr in rates:
            for batch in (1.0, 24.0):
                run = make_small_spectrum(name), lr, batch / 120
                theory, simulated = predict_curve(*run), simulate_curve(*run)
                is_ok = np.asarray(theory.status == OK)
                for value, error in (
                    ("test_loss", "uncertainty"),
                    ("cosine", "cosine_uncertainty"),
                ):
                    distance = np.abs(getattr(theory, value) - getattr(simulated, value))
                    bound = getattr(theory, error) + 4 * getattr(simulated, error)
                    assert (distance < bound)[is_ok].all(), (name, lr, batch, value)
                assert (theory.uncertainty <= 0.25 * theory.test_loss)[is_ok].all()
                statuses += theory.status.tolist()
    assert set(statuses) == {OK, UNSUPPORTED} and statuses.count(OK) > len(statuses) / 2


def test_the_escape_from_a_saddle_point_is_detected():
    # Phase retrieval: the mean overlap stays 0, but each real run finds w* or -w*.
    problem = lc.TeacherStudent(
        lc.isotropic(200), samples=4000, loss=lambda p, y: (p**2 - y**2) ** 2 / 4, init_scale=0.5
    )
    steps = np.arange(0, 81, 8)
    theory = lc.predict(
        problem, lc.SGD(0.04), steps, solver=make_values_only_solver(8192), throw=False
    )
    simulated = lc.simulate(problem, lc.SGD(0.04), steps, key=KEY, runs=32)
    is_ok = np.asarray(theory.status == OK)
    assert (
        simulated.test_loss[-1] < simulated.test_loss[0] / 2 and is_ok[:2].all() and not is_ok.all()
    )
    assert_allclose(theory.test_loss[is_ok], simulated.test_loss[is_ok], rtol=0.25)


@pytest.mark.parametrize(
    "eigenvalues",
    [np.linspace(0.2, 2, 600), np.geomspace(4, 0.004, 600), np.r_[1.05, np.linspace(0, 1, 599)]],
)
@pytest.mark.parametrize(("factor", "momentum"), [(0.99, 0.0), (1.01, 0.0), (0.3, 0.99)])
def test_default_nodes_resolve_the_stability_limit_and_weak_damping(eigenvalues, factor, momentum):
    spectrum, options = lc.Spectrum(eigenvalues, np.full(600, 0.04)), {"noise_variance": 0.01}
    least_squares = lc.LeastSquares(spectrum, samples=1e8, **options)
    limit = lc.max_stable_lr(least_squares, momentum=momentum, batch_fraction=1)
    run = lc.SGD(factor * limit, momentum), [30, 100, 200]
    curve = lc.predict(
        make_square_problem(1e8, spectrum, **options), *run, solver=make_values_only_solver(1024)
    )
    expected = lc.predict(least_squares, *run, batch_fraction=1)
    assert_allclose(curve.test_loss, expected.test_loss, rtol=0.02)


def test_an_unsupported_step_has_nan_derivatives_and_the_others_do_not():
    def predict_loss(point, problem):
        lr, batch = point
        options = (
            {"solver": make_values_only_solver(4096)}
            if isinstance(problem, lc.TeacherStudent)
            else {}
        )
        return lc.predict(problem, lc.SGD(lr), [3, 30], batch=batch, **options).test_loss

    point = jnp.array([0.6, 1.0])
    jacobian = jax.jit(jax.jacrev(lambda point: predict_loss(point, make_square_problem())))(point)
    expected = jax.jacfwd(predict_loss)(point, lc.LeastSquares(POWER_LAW, samples=1200))
    assert_allclose(jacobian[0], expected[0], rtol=0.05)
    assert np.isnan(jacobian[1]).all()


def test_studies_stay_on_supported_steps_or_raise():
    problem, options = make_square_problem(), {"batch": 1, "solver": make_values_only_solver(1024)}
    for study in (lc.best_stop, lc.sensitivities):
        extra = {"over": "lr"} if study is lc.sensitivities else {}
        with pytest.raises(ValueError, match=r"does not support.*lc\.simulate"):
            study(problem, lc.SGD(0.6), 30, **options, **extra)
    tuned = lc.tune(problem, lc.SGD(0.6), 30, max_lr=1.0, **options)
    expected = lc.tune(lc.LeastSquares(POWER_LAW, samples=1200), lc.SGD(0.6), 30, batch=1)
    assert tuned.converged
    assert_allclose(tuned.loss, expected.loss, rtol=0.02)
    with pytest.raises(ValueError, match=r"lc\.simulate"):
        lc.tune(make_square_problem(1), lc.SGD(0.03), 30, max_lr=0.04, **options)


def test_the_command_prints_supported_steps_and_names_the_option_that_works():
    command_line = (
        "dmft --loss square --alpha 1 --beta 0.7 --dim 400 --samples 1200 --init-scale 0 "
    )
    command_line += "--lr 0.55 --batch-fraction 0.00083 --steps 30 --particles 1024"
    result = run(command_line)
    assert result.exit_code == 0 and "OK" in result.stdout and "UNSUPPORTED" in result.stdout
    assert "Add --simulate" in result.stderr
    assert "simulated" in run(f"{command_line} --simulate").stdout


def test_the_default_solver_calls_no_host_callback():
    def predict_loss(lr):
        return lc.predict(make_square_problem(), lc.SGD(lr), STEPS, batch=1).test_loss

    assert "callback" not in str(jax.make_jaxpr(predict_loss)(0.1))
