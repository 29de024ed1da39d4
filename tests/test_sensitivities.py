import jax
import numpy as np
import pytest
from commands import run
from differences import central_differences

import losscast as lc


def assert_matches_differences(build_arguments, parameters, steps, **options):
    def compute_log_loss(values):
        problem, optimizer, batches = build_arguments(*values)
        return np.log(lc.predict(problem, optimizer, steps, **batches, **options).test_loss)

    point = np.array(list(parameters.values()), float)
    problem, optimizer, batches = build_arguments(*point.tolist())
    result = lc.sensitivities(problem, optimizer, steps, **batches, **options)
    expected = central_differences(compute_log_loss, point, relative_step=1e-2) * point[None]
    np.testing.assert_allclose(
        np.stack([result[name] for name in parameters], 1), expected, atol=2e-3
    )
    return result


def test_one_pass_sgd_matches_finite_differences():
    def build_arguments(alpha, beta, dim, width, lr, batch):
        problem = lc.LeastSquares(lc.power_law(alpha, beta, dim), width=width)
        return problem, lc.SGD(lr), {"batch": batch}

    parameters = {"alpha": 0.7, "beta": 0.7, "dim": 6400, "width": 1600, "lr": 0.15, "batch": 2}
    result = assert_matches_differences(build_arguments, parameters, np.array([10, 1e4, 1e7]))
    assert set(result) == {*parameters, "noise_variance", "ridge", "momentum"}
    assert (result["momentum"] == 0).all() and "width" in str(result)
    assert len(result.plot().get_legend().get_texts()) == len(parameters)


def test_finite_data_with_a_schedule():
    def build_arguments(samples, noise_variance, ridge, peak, total_steps):
        options = {"samples": samples, "noise_variance": noise_variance, "ridge": ridge}
        schedule = lc.schedules.warmup_cosine(peak, 0, total_steps)
        return lc.LeastSquares(lc.isotropic(50), **options), lc.SGD(schedule), {"batch": 10}

    parameters = {"samples": 80, "noise_variance": 0.1, "ridge": 0.01}
    parameters |= {"lr.peak": 0.1, "lr.total_steps": 300}
    assert_matches_differences(build_arguments, parameters, np.array([20, 250]))


def test_mean_field_theory():
    def build_arguments(samples, ridge, lr):
        problem = lc.TeacherStudent(
            lc.isotropic(100), samples=samples, loss="logistic", ridge=ridge
        )
        return problem, lc.SGD(lr), {}

    solver = lc.dmft.March(particles=4096, pilots=0, responses=False)
    parameters = {"samples": 300, "ridge": 0.1, "lr": 0.5}
    assert_matches_differences(build_arguments, parameters, np.array([2, 8]), solver=solver)


def test_instance_exposes_only_differentiable_parameters():
    problem = lc.LeastSquares(lc.isotropic(4), noise_variance=0.1).draw(jax.random.key(0))
    result = lc.sensitivities(problem, lc.SGD(lambda step: 0.1 + 0 * step), 0, over="ridge")
    assert result["ridge"] == 0
    with pytest.raises(ValueError, match=r"ridge, lr\.scale, momentum, batch"):
        lc.sensitivities(problem, lc.SGD(lambda step: 0.1), 5, over="noise_variance")


def test_sensitivities_command(tmp_path):
    command = "sensitivities --alpha 0.7 --beta 0.7 --width 1600"
    result = run(f"{command} --out {tmp_path}/slopes.csv --plot {tmp_path}/slopes.png")
    assert result.exit_code == 0 and result.stdout.splitlines()[-1].split()[0] == "1e6"
    assert "alpha" in np.genfromtxt(tmp_path / "slopes.csv", delimiter=",", names=True).dtype.names
    result = run(f"{command} --lr -1")
    assert result.exit_code == 2 and "--lr" in result.stderr
