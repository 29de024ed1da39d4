"""Mean-field theory's values: against real SGD, least squares, and its own iteration."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from teacher_student_cases import CASES, build, make_values_only_solver, predict_case

import losscast as lc

KEY = jax.random.key(0)
LOGISTIC = lc.TeacherStudent(lc.isotropic(1000), samples=2000, loss="logistic", ridge=0.01)


@pytest.mark.parametrize("case", CASES)
def test_reference_cases_with_default_settings(case):
    curve, tolerance = predict_case(case), 5e-3 if case["steps"][-1] <= 100 else 1e-2
    assert_allclose(curve.cosine, case["cosine"], atol=tolerance)
    assert_allclose(curve.train_loss, case["train_loss"], atol=tolerance)
    assert (curve.status == lc.Status.OK).all()
    errors = np.abs(curve.cosine - np.array(case["cosine"]))
    assert (errors < 4 * np.hypot(curve.cosine_uncertainty, case["cosine_error"])).all()
    assert (curve.cosine_uncertainty < tolerance).all()
    if not case["noise_variance"]:
        assert_allclose(curve.test_error, np.arccos(curve.cosine) / np.pi, atol=1e-9)


def test_error_decreases_with_particles_and_is_within_the_uncertainty():
    def predict_curves(particles, seed_count):
        solver = lc.dmft.March(particles, responses=False)
        # At this dimension the uncertainty has no finite-size part.
        run, options = build(CASES[2], dim=10**9), {"batch_fraction": 0.2, "solver": solver}
        keys = map(jax.random.key, range(seed_count))
        runs = [lc.predict(*run, [3, 10, 30], **options, key=key) for key in keys]
        return jax.tree.map(lambda *fields: np.stack(fields), *runs)

    coarse, fine = predict_curves(2048, 24), predict_curves(32768, 24)
    for value, uncertainty in (("cosine", "cosine_uncertainty"), ("test_loss", "uncertainty")):
        reference = getattr(fine, value).mean(0)
        errors = [getattr(curve, value) - reference for curve in (coarse, fine)]
        assert errors[1].std() < errors[0].std() / 2.5
        for error, curve in zip(errors, (coarse, fine), strict=True):
            assert 0.25 < np.sqrt(np.mean((error / getattr(curve, uncertainty)) ** 2)) < 1.3


@pytest.mark.parametrize(
    ("spectrum", "optimizer", "batches"),
    [
        (lc.isotropic(1000), lc.SGD(0.1, 0.7, nesterov=True), {"batch_fraction": 0.2}),
        (
            lc.isotropic(1000),
            lc.Averaged(lc.SGD(optax.linear_schedule(0, 0.3, 9)), 0.8),
            {"batch": 700},
        ),
        (
            lc.power_law(0.6, 0.4, 5000),
            lc.SGD(lc.schedules.warmup_cosine(0.8, 5, 40)),
            {"batch_fraction": 0.5},
        ),
        # Weakly damped, so the response is far from smooth at long lags.
        (lc.isotropic(1000), lc.SGD(0.3, 0.97), {"batch_fraction": 1.0}),
    ],
)
def test_square_loss_is_least_squares(spectrum, optimizer, batches):
    shared, steps = {"samples": 2000, "noise_variance": 0.1, "ridge": 0.01}, [0, 1, 2.5, 10, 40]
    problem = lc.TeacherStudent(spectrum, loss="square", init_scale=0, **shared)
    curve = lc.predict(problem, optimizer, steps, solver=make_values_only_solver(), **batches)
    exact = lc.predict(
        lc.LeastSquares(spectrum, **shared), optimizer, [0, 1, 2, 3, 10, 40], **batches
    )
    for name in ("train_loss", "test_loss"):
        expected = np.interp(steps, exact.steps, getattr(exact, name))
        assert_allclose(getattr(curve, name), expected, rtol=1e-2)
    assert curve.cosine[0] == 0


@pytest.mark.parametrize(("fraction", "sampled"), [(1.0, False), (0.2, False), (0.5, True)])
def test_square_loss_responses_are_the_resolvents(fraction, sampled):
    spectrum, lr, ridge, lags = lc.isotropic(1000), 0.3, 0.5, np.arange(31)
    problem = lc.TeacherStudent(spectrum, samples=2000, loss="square", init_scale=0, ridge=ridge)
    optimizer = optax.sgd(lr) if sampled else lc.SGD(lr)
    solver = make_values_only_solver(responses=True)
    kernels = lc.predict(problem, optimizer, 30, batch_fraction=fraction, solver=solver).kernels
    # A step's response has the transform of the flow's, at the ridge r = (z - 1) / lr + ridge.
    z = 1.2 * np.exp(2j * np.pi * np.arange(256) / 256)
    linear = lc.LeastSquares(spectrum, samples=2000)
    transform = 1 / lc.resolvent.s_transform(linear, (z - 1) / lr + ridge)
    forces, weights = (
        np.fft.ifft(values).real[lags] * 1.2**lags for values in (transform, 1 - 1 / transform)
    )
    tolerance = 2e-4 if fraction == 1 else 0.05 * lr / 2
    assert_allclose(kernels.force_response[30, ::-1], forces, atol=tolerance)
    assert_allclose(kernels.response[30, ::-1], weights, atol=tolerance)
    assert_allclose(kernels.teacher_response[30], -forces.sum(), atol=1e-6 + tolerance)
    assert np.triu(kernels.response).max() == np.triu(kernels.force_response, 1).max() == 0


@pytest.mark.parametrize("sampled", [False, True])
def test_the_march_is_the_iterations_fixed_point(sampled):
    extra = {"hidden": 2, "activation": jnp.tanh} if sampled else {}
    problem = lc.TeacherStudent(lc.isotropic(500), samples=1000, loss="logistic", **extra)
    optimizer = optax.adam(0.01) if sampled else lc.SGD(0.5, 0.5)
    options = {"batch_fraction": 0.3, "solver": make_values_only_solver(2048), "key": KEY}
    marched = lc.dmft.march(problem, optimizer, 12, **options)
    iterated = lc.dmft.zero_kernels(12, problem.hidden)
    for _ in range(13):
        iterated = lc.dmft.iterate(iterated, problem, optimizer, **options)
    for kernels in (iterated, lc.dmft.iterate(marched, problem, optimizer, **options)):
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-7), kernels, marched)


def _compute_quartic_penalty(weights):
    return 50 * jnp.sum(weights**4)


def _compute_huber_loss(prediction, label):
    return optax.huber_loss(prediction, label, delta=0.5)


@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({"hidden": 2, "activation": jnp.tanh, "loss": "square"}, lc.SGD(1.0, 0.5)),
        (
            {"hidden": 2, "activation": jax.nn.relu, "loss": _compute_huber_loss},
            lc.Langevin(lc.SGD(1.0), 0.02),
        ),
        (
            {"loss": "logistic", "noise_variance": 0.2},
            lc.Averaged(lc.Langevin(lc.SGD(0.5), 0.1), 0.7),
        ),
        (
            {"loss": "logistic", "regularizer": _compute_quartic_penalty},
            lc.Langevin(lc.SGD(0.5), 0.05),
        ),
        ({"loss": "hinge"}, optax.chain(optax.clip_by_global_norm(0.2), optax.sgd(0.5))),
    ],
)
def test_theory_matches_real_sgd(settings, optimizer):
    problem = lc.TeacherStudent(lc.isotropic(2000), samples=5000, ridge=0.02, **settings)
    run = problem, optimizer, [0, 2, 8, 24]
    theory = lc.predict(*run, batch_fraction=0.4, solver=make_values_only_solver())
    simulated = lc.simulate(*run, batch_fraction=0.4, key=KEY, runs=48)
    # 1e-3 allows for the theory's sampling error, and the real runs' finite size.
    assert (
        abs(theory.cosine - simulated.cosine) < 4 * np.hypot(simulated.cosine_uncertainty, 1e-3)
    ).all()
    assert (
        abs(theory.test_loss - simulated.test_loss) < 4 * np.hypot(simulated.uncertainty, 1e-3)
    ).all()
    assert_allclose(theory.train_loss, simulated.train_loss, rtol=0.02, atol=2e-3)
    assert_allclose(theory.test_error, simulated.test_error, atol=6e-3)


def test_a_tiny_batch_fraction_matches_real_sgd():
    run = build(CASES[2], dim=20_000)[0], lc.SGD(0.02), [10, 40]
    theory = lc.predict(*run, batch_fraction=0.002, solver=make_values_only_solver())
    simulated = lc.simulate(*run, batch_fraction=0.002, key=KEY, runs=16)
    assert_allclose(theory.cosine, simulated.cosine, atol=7e-3)
    assert_allclose(theory.train_loss, simulated.train_loss, atol=7e-3)


@settings(max_examples=25)
@given(
    lr=st.floats(0, 1),
    fraction=st.floats(0.01, 1),
    samples=st.floats(100, 1e5),
    init_scale=st.sampled_from([0.0, 1e-6, 1.0, 10.0]),
    scale=st.floats(0.1, 10),
)
def test_kernels_are_covariances_and_scale_with_the_inputs(
    lr, fraction, samples, init_scale, scale
):
    def predict_scaled(scale):
        eigenvalues, target = scale**2 * np.array([0.5, 2.0] * 50), np.full(100, 0.1 / scale)
        problem = lc.TeacherStudent(
            lc.Spectrum(eigenvalues, target),
            samples=samples,
            loss="logistic",
            init_scale=init_scale / scale,
        )
        optimizer = lc.SGD(lr / scale**2)
        return lc.predict(
            problem,
            optimizer,
            np.arange(9),
            batch_fraction=fraction,
            solver=make_values_only_solver(1024),
        )

    unscaled, scaled = predict_scaled(1.0), predict_scaled(scale)
    assert (unscaled.status == lc.Status.OK).all()
    assert_allclose(scaled.test_loss, unscaled.test_loss, rtol=1e-4)
    for kernel in (unscaled.kernels.correlation, unscaled.kernels.force_correlation):
        assert np.linalg.eigvalsh(kernel).min() >= -1e-12 * np.trace(kernel)


def test_a_long_deterministic_run_stays_at_its_fixed_point():
    problem, optimizer = build(CASES[4])
    curve = lc.predict(problem, optimizer, [200, 600], solver=make_values_only_solver(4096))
    assert_allclose(curve.cosine, CASES[4]["cosine"][-1], atol=5e-3)
    assert_allclose(curve.train_loss, CASES[4]["train_loss"][-1], atol=5e-3)


def test_vmap_elements_diverge_or_fail_independently():
    problem = lc.TeacherStudent(lc.isotropic(1000), samples=2000, loss="square")

    def predict_curve(lr, steps):
        solver = make_values_only_solver(1024, horizon=120, pilots=2)
        return lc.predict(problem, lc.SGD(lr), steps, batch_fraction=0.5, solver=solver)

    steps = jnp.array([1.0, 15.0, 120.0, 121.0])
    curves = jax.jit(jax.vmap(predict_curve, (0, None)))(jnp.array([0.1, 5.0, -1.0]), steps)
    ok, diverged, invalid, unresolved, _ = lc.Status
    expected = [[ok, ok, ok, unresolved], [ok, diverged, diverged, unresolved], [invalid] * 4]
    assert curves.status.tolist() == expected
    assert curves.test_loss[1, 1] > 1e6 and curves.test_loss[1, 2] == np.inf
    assert np.isnan(curves.cosine[2]).all() and np.isfinite(curves.cosine[0, :3]).all()


def test_steps_of_any_shape_best_and_plots():
    curve = lc.predict(LOGISTIC, lc.SGD(1.0), [[3, 0], [3, 1]], solver=lc.dmft.March(1024))
    assert curve.cosine.shape == (2, 2) and curve.cosine[0, 0] == curve.cosine[1, 0]
    assert curve.best().steps.tolist() == [3, 3]
    assert len(curve.plot_cosine().lines) == 2 and len(curve.kernels.plot().axes) == 8
    start = lc.predict(LOGISTIC, lc.SGD(1.0), 0, solver=lc.dmft.March(1024))
    assert start.cosine == 0 and start.test_error == 0.5


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"batch_fraction": 0}, "`batch_fraction`"),
        ({"batch_fraction": 1.5}, "`batch_fraction`"),
        ({"batch": 1e6}, "`batch`"),
        ({"steps": -1}, "`steps`"),
        ({"steps": np.nan}, "`steps`"),
        ({"steps": 1e6}, r"`steps` up to \d+ would fit"),
        ({"steps": 1e30}, r"`steps` up to \d+ would fit"),
        ({"steps": 2000, "solver": make_values_only_solver(memory=1e8)}, "GB of `memory`"),
        ({"steps": 600, "solver": make_values_only_solver(1024)}, "`particles` of 1204"),
        ({"solver": make_values_only_solver(horizon=5)}, "`horizon`"),
        ({"solver": lc.Volterra()}, "`solver`"),
        ({"optimizer": lc.GradientFlow()}, "`optimizer`"),
        ({"optimizer": lc.Langevin(lc.SGD(0.1), -1.0)}, "`temperature`"),
        ({"key": 0}, "`key`"),
    ],
)
def test_error_names_the_invalid_argument(options, name):
    with pytest.raises(ValueError, match=name):
        lc.predict(LOGISTIC, **{"optimizer": lc.SGD(0.1), "steps": 10} | options)


@pytest.mark.parametrize(
    "invalid_argument",
    [
        {"loss": "huber"},
        {"loss": lambda prediction: prediction},
        {"activation": lambda field: field if field > 0 else 0.0},
        {"regularizer": jnp.abs},
        {"hidden": 0},
        {"samples": 0},
        {"init_scale": -1},
    ],
)
def test_error_names_the_invalid_problem_argument(invalid_argument):
    with pytest.raises(ValueError, match=f"`{next(iter(invalid_argument))}`"):
        problem = lc.TeacherStudent(
            lc.isotropic(10), **{"samples": 20, "loss": "square"} | invalid_argument
        )
        lc.predict(problem, lc.SGD(0.1), 1)


def test_langevin_errors_name_its_requirements():
    with pytest.raises(ValueError, match="`lr`"):
        lc.Langevin(optax.adam(0.1), 0.1)
    with pytest.raises(ValueError, match="TeacherStudent"):
        lc.predict(lc.LeastSquares(lc.isotropic(10)), lc.Langevin(lc.SGD(0.01), 0.1), 10)
