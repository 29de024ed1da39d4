import jax
import jax.numpy as jnp
import numpy as np
import pytest
from approximation import approx
from commands import run
from differences import central_differences

import losscast as lc
from losscast.scaling.phases import BALANCES

# The exponents of the loss and the width, worked out from arXiv:2405.15074.
EXPECTED_EXPONENTS = {
    "Ia": (0.9, 0.2, 3 / 7, 5 / 14),
    "Ib": (0.35, 0.35, 0.2, 0.5),
    "Ic": (0.15, 0.9, 0.165 / 0.98, 0.55 / 0.98),
    "II": (1.3, 0.8, 16 / 21, 8 / 21),
    "III": (0.75, 1.2, 2 / 3, 0.5),
    "IVa": (0.4, 0.9, 0.4, 0.5),
    "IVb": (0.27, 0.9, 0.3082 / 1.044, 0.63 / 1.044),
}
BUDGETS = np.array([1e16, 1e22, 1e28])


@pytest.mark.parametrize("name", EXPECTED_EXPONENTS)
def test_measured_exponents_match_the_phase(name):
    alpha, beta, *exponents = EXPECTED_EXPONENTS[name]
    phase, best = lc.phase(alpha, beta), lc.compute_optimal(alpha, beta, BUDGETS)
    assert phase.name == name and name in str(phase)
    np.testing.assert_allclose([phase.loss_exponent, phase.width_exponent], exponents)
    errors = np.abs(np.stack([best.loss_exponent, best.width_exponent], 1) - exponents)
    if name == "IVb":
        assert (np.diff(errors[:, 0]) < 0).all() and errors[-1].max() < 0.012
    else:
        assert errors[-1].max() < 2e-3
        slopes = np.diff(np.log([1 / best.loss[1:], best.width[1:]]))[:, 0] / np.log(1e6)
        np.testing.assert_allclose(slopes, exponents, atol=2e-3)


def test_boundaries_have_a_phase_and_a_continuous_exponent():
    split = 1 - 0.5**0.5
    alpha, beta = np.array([(0.5, 0.5), (0.25, 0.5), (0.5, 0.2), (0.8, 0.5), (0.8, 0.8)]).T
    alpha, beta = np.append(alpha, [0.5, 0.25, split, split]), np.append(beta, [1, 1, 1, 0.5])
    on_boundary = lc.phase(alpha, beta)
    assert (on_boundary.index >= 0).all()
    for shift in np.array([(1, 2), (-1, 2), (2, -1), (-2, -1)]) * 1e-8:
        perturbed = lc.phase(alpha + shift[0], beta + shift[1])
        np.testing.assert_allclose(perturbed.loss_exponent, on_boundary.loss_exponent, atol=1e-6)
    assert np.isfinite(
        jax.vmap(jax.grad(lambda *x: lc.phase(*x).width_exponent))(alpha, beta)
    ).all()


def test_exponents_without_a_power_law_raise():
    for call in (lambda: lc.phase(0.25, 0.25), lambda: lc.compute_optimal(0.1, 0.3, 1e9)):
        with pytest.raises(ValueError, match=r"no power law.*variance"):
            call()
    gradients = jax.vmap(jax.grad(lambda a: lc.phase(a, 0.2).loss_exponent))(jnp.array([0.1, 0.4]))
    np.testing.assert_allclose(gradients, [np.nan, 1])
    assert lc.phase(0.1, 0.1, throw=False).name == "none"


def predict_final_loss(best, width, flops):
    steps = flops / (best.family.batch * width)
    optimizer = best.family.optimizer_for(width, steps)
    return lc.predict(best.family.problem(width), optimizer, steps, batch=best.family.batch)


@pytest.mark.parametrize(
    "options",
    [
        {"batch": 4},
        {"optimizer": "dana-decaying"},
        {"schedule": "cosine", "samples": 300, "noise_variance": 0.05},
    ],
)
def test_no_other_width_is_better(options):
    best = lc.compute_optimal(0.7, 0.7, np.array([1e5, 1e6, 1e7]), **options)
    width, flops, loss = (float(x[1]) for x in (best.width, best.flops, best.loss))
    assert predict_final_loss(best, width, flops).test_loss == approx(loss, rel=1e-4)
    for factor in (0.03, 0.3, 0.9, 1.1, 3, 30):
        assert predict_final_loss(best, factor * width, flops).test_loss > loss


def test_derivatives_in_the_exponents():
    def compute_log_results(x):
        best = lc.compute_optimal(x[0], x[1], np.full(3, 1e9))
        fields = best.loss, best.width, best.loss_exponent, best.width_exponent
        return jnp.log(jnp.stack(fields)[:, 0])

    point = np.array([0.9, 0.3])
    expected = central_differences(compute_log_results, point, relative_step=0.03)
    actual = jax.jacfwd(compute_log_results)(point)
    np.testing.assert_allclose(actual[:3], expected[:3], rtol=2e-3)
    # The width's exponent is read to 3e-4, which these differences magnify a hundredfold.
    np.testing.assert_allclose(actual[3], expected[3], atol=0.03)


def test_invalid_budget_does_not_affect_the_others():
    best = lc.compute_optimal(0.7, 0.7, [1e8, -1, 1e9], throw=False)
    assert best.status.tolist() == [lc.Status.OK, lc.Status.INVALID, lc.Status.OK]
    assert np.isnan(best.loss).tolist() == [False, True, False]


@pytest.mark.parametrize("name", ["Ia", "II", "III", "IVa"])
def test_terms_sum_to_the_loss_and_two_balance_at_the_optimal_width(name):
    alpha, beta, *_ = EXPECTED_EXPONENTS[name]
    best = lc.compute_optimal(alpha, beta, BUDGETS)
    width, steps = float(best.width[0]), float(best.steps[0])
    lr = best.family.optimizer_for(width, steps).lr
    terms = lc.loss_terms(best.family.problem(width), lr, steps * np.array([1e-2, 1, 1e2]))
    # Under alpha = 1/2 the best run ends where the features reshape the spectrum's tail.
    factor = 1.3 if alpha > 0.5 else 2.5
    assert 1 / factor < terms.total[1] / best.loss[0] < factor
    assert tuple(terms.dominant[[0, 2]]) == BALANCES[list(EXPECTED_EXPONENTS).index(name)]


def test_scaling_command(tmp_path):
    files = f"--out {tmp_path}/best.csv --plot {tmp_path}/best.png"
    result = run(f"scaling --alpha 0.9 --beta 0.2 --points 3 {files}")
    assert result.exit_code == 0 and "Phase Ia" in result.stdout
    saved = np.genfromtxt(tmp_path / "best.csv", delimiter=",", names=True)
    assert saved["loss_exponent"][-1] == approx(3 / 7, abs=2e-3)
    for invalid_options in ("--beta -0.5", "", "--beta 1 --lr-share 2", "--beta 1 --flops 1"):
        result = run(f"scaling --alpha 0.9 {invalid_options}")
        assert result.exit_code == 2 and result.stderr.startswith("Error: ")
