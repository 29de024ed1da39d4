import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from results import LOSS, RESULTS, STEPS, curve, kernels

import losscast as lc

EVAL_NAMESPACE = {**vars(lc.schedules), "March": lc.dmft.March, "inf": np.inf, "tanh": jnp.tanh}
EVAL_NAMESPACE |= {name: getattr(lc, name) for name in dir(lc)}


def stack_members(*members):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)


@pytest.mark.parametrize(
    "call",
    [
        "LeastSquares(power_law(alpha=0.7, beta=0.5, dim=inf), width=1e9, ridge=1e-6)",
        "LeastSquares(Spectrum(eigenvalues=[1, 0.5], target=[1, -2]), samples=1234567)",
        "TeacherStudent(isotropic(dim=10), samples=30, loss='hinge', hidden=2, activation=tanh)",
        "SGD(lr=step_decay(peak=0.1, at=500, factor=0.5), momentum=0.9, nesterov=True)",
        "Averaged(SGD(lr=piecewise_linear(steps=[0, 10], values=[0, 0.5])), decay=0.99)",
        "Dana(lr=0.2, momentum_lr=power_decay(peak=0.1, exponent=0.5, timescale=1), damping=1)",
        "Langevin(SGD(lr=0.1), temperature=0.01)",
        "GradientFlow()",
        "Volterra(rtol=1e-6, panels=9)",
        "March(particles=512, pilots=0)",
    ],
)
def test_the_repr_of_an_input_is_its_constructor_call(call):
    assert repr(eval(call, EVAL_NAMESPACE)) == call


def test_the_repr_of_a_large_problem_is_abbreviated():
    x = np.arange(600.0).reshape(200, 3)
    assert "x=<200 x 3 values from 0 to 599>" in repr(lc.Dataset(x, x[:, 0]))
    spectrum = lc.Spectrum(1 / np.arange(1, 101), np.ones(100))
    assert "eigenvalues=[1, 0.5, ..., 0.01] (100 values)" in repr(spectrum)
    instance = lc.LeastSquares(spectrum, width=7).draw(jax.random.key(0))
    assert "features=<100 x 7 values" in repr(instance) and len(repr(instance)) < 400
    assert repr(lc.Averaged(optax.adam(0.1), 0.5)) == "Averaged(<an Optax optimizer>, decay=0.5)"


def test_traced_and_mapped_values_print():
    representations, concrete = [], RESULTS["optimal_schedule"]()

    def make_objects(lr):
        objects = lc.SGD(lr), jax.tree.map(lambda x: lr * x, curve(STEPS, LOSS))
        representations.extend(map(repr, (*objects, concrete)))
        with pytest.raises(ValueError, match="traced"):
            objects[1].to_xarray()
        return objects[0]

    assert repr(jax.jit(jax.vmap(make_objects))(jnp.array([0.1, 0.2]))).startswith(
        "SGD(lr=[0.1, 0.2]"
    )
    assert representations[0] == "SGD(lr=<traced>)" and "test_loss=<traced 3>" in representations[1]
    assert representations[2] == repr(concrete)
    members = repr(stack_members(curve(STEPS, LOSS), curve(STEPS, LOSS, status=[0, 0, 1])))
    assert "<2 x 3 values from 0.125 to 0.5>" in members and "<5 OK, 1 DIVERGED>" in members


def test_a_curve_prints_a_short_table_in_order():
    steps = np.arange(100.0)[::-1]
    lines = repr(curve(steps, 1 + steps, status=steps > 98)).splitlines()
    assert lines[1].split() == ["steps", "train_loss", "test_loss", "uncertainty", "status"]
    assert lines[2].split() == ["0", "1.0000e+00", "1.0000e+00", "0.0e+00", "OK"]
    assert lines[-2].endswith("DIVERGED") and lines[-1] == "(12 of 100 rows)"
    assert repr(curve(1e9, 0.5)).splitlines()[-1].split()[:2] == ["1e9", "5.0000e-01"]


@pytest.mark.parametrize(
    ("name", "printed", "column", "last"),
    [
        ("curve", "1.2500e-01", "train_loss", 0.0625),
        ("teacher_student_curve", "cosine", "cosine", 0.125),
        ("kernels", "overlap=[0, 1, 2]", "response", -8),
        ("optimal_schedule", "50.0%", "batch", 9),
        ("exponents", "alpha=0.", "noise_level", pytest.approx(0, abs=1e-12)),
        ("phase", "Phase II", "name", "II"),
        ("critical_batch", "Critical batch 8", "samples", 200),
        ("loss_terms", "dominant", "dominant", "noise"),
        ("best_stop", "Stop at step 100", "loss", 0.125),
        ("best_ridge", "ridge 0.25", "ridge", 0.25),
        ("sensitivities", "-0.125", "f", -0.125),
        ("comparison", "1-2e-06  2.5000e-01      2", "optimizer", "second"),
        ("comparison", "The search for first did not converge", "ratio", 1),
        ("tuned", "lr 0.25: test loss", "lr", 0.25),
    ],
)
def test_every_result_prints_and_converts(name, printed, column, last):
    result = RESULTS[name]()
    assert printed in repr(result) and len(repr(result).splitlines()) < 16
    assert result.to_pandas()[column].iloc[-1] == last
    assert result.to_xarray()[column].values.ravel()[-1] == last
    for changed in (
        stack_members(result, result),
        eqx.filter(result, False),
        jax.tree.map(str, result),
    ):
        assert repr(changed) and "f64[" not in repr(changed)


def test_a_curve_keeps_its_order_and_names_its_status():
    result = curve([10, 1, 10], LOSS, status=[1, 0, 3])
    assert result.to_pandas().steps.tolist() == [10, 1, 10]
    assert result.to_pandas().status.tolist() == ["DIVERGED", "OK", "UNRESOLVED"]
    status = result.to_xarray().status
    assert status.dims == ("steps",) and status.values.tolist() == [1, 0, 3]
    flags = dict(zip(status.flag_meanings.split(), status.flag_values, strict=True))
    assert flags == lc.Status.__members__ and status.flag_values.dtype == status.dtype
    assert curve(5, 0.5).to_xarray().steps.dims == () and len(curve(5, 0.5).to_pandas()) == 1


@pytest.mark.parametrize("step_factor", [1, 2])
def test_members_of_a_vmap_get_a_dimension(step_factor):
    members = stack_members(curve(STEPS, LOSS), curve(step_factor * STEPS, 2 * LOSS))
    assert members.to_xarray().test_loss.dims == ("member", "steps")
    assert ("steps" in members.to_xarray().indexes) == (step_factor == 1)
    rows = members.to_pandas()[["member", "steps", "test_loss"]].to_numpy().tolist()
    assert len(rows) == 6 and rows[4] == [1, 10 * step_factor, 0.5]


def test_kernels_of_several_units_are_split_by_unit():
    selected = kernels(hidden=2).to_xarray().sel(t=2, t_unit=1, s=1, s_unit=0)
    assert selected.correlation == kernels(hidden=2).correlation[5, 2] and selected.overlap == 5


def test_spectra_logs_and_risks_convert():
    assert lc.power_law(0.5, 1, 2).to_pandas().to_numpy().tolist() == [[1, 1, 1], [2, 0.5, 0.5]]
    assert lc.Log(STEPS, 0.1, LOSS).to_xarray().loss.sel(steps=10) == 0.25
    risk = lc.RidgeRisk(jnp.array(0.5), jnp.array(2.0))
    assert repr(risk) == "RidgeRisk(train_loss=0.5, test_loss=2)"
    assert risk.to_pandas().to_dict("records") == [{"train_loss": 0.5, "test_loss": 2}]
