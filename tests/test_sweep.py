"""What `sweep` returns, against eager calls and closed forms."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings, strategies as st

import losscast as lc
from losscast.sweeps import devices
from losscast.sweeps.chunks import plan_chunks
from losscast.sweeps.grid import Grid
from losscast.sweeps.hosts import assign_chunks_to_hosts

STEPS = np.array([0.0, 1.0, 30.0, 1e4])
ONE_MODE = lc.LeastSquares(lc.Spectrum([1.0], [1.0]))


def predict_curve(alpha, lr):
    problem = lc.LeastSquares(lc.power_law(alpha, 0.7, dim=800), width=200)
    return lc.predict(problem, lc.SGD(lr), STEPS)


def predict_one_mode(lr, steps=STEPS[:3]):
    return lc.predict(ONE_MODE, lc.SGD(lr), steps)


def compute_sine(x):
    return jnp.sin(x)


def compute_exact_loss(lr, steps):
    return (1 - 2 * lr + 3 * lr**2) ** steps


@pytest.fixture
def compilations():
    """The lanes of every batch that is compiled."""
    lanes, original = [], devices.BatchRunner._compile

    def record_and_compile(self, count):
        lanes.append(count)
        return original(self, count)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices.BatchRunner, "_compile", record_and_compile)
        yield lanes


def test_a_product_grid_matches_eager_calls():
    grid = {"alpha": [0.6, 0.9, 1.3], "lr": jnp.array([0.05, 0.1, 0.2])}
    runs = lc.sweep(predict_curve, grid)
    assert set(runs) == {"train_loss", "test_loss", "uncertainty", "status"}
    assert runs.test_loss.dims == ("alpha", "lr", "steps")
    assert runs.steps.values.tolist() == STEPS.tolist()
    assert runs.status.flag_meanings == "OK DIVERGED INVALID UNRESOLVED UNSUPPORTED"
    for alpha, lr in itertools.product(grid["alpha"], grid["lr"].tolist()):
        np.testing.assert_allclose(
            runs.test_loss.sel(alpha=alpha, lr=lr), predict_curve(alpha, lr).test_loss, rtol=1e-9
        )


def test_diverged_and_invalid_points_do_not_affect_others():
    with pytest.warns(UserWarning, match=r"4 of the sweep's 8 .* lr=-1.0: `lr` must"):
        runs = lc.sweep(predict_curve, {"alpha": [0.6, 0.9], "lr": [-1.0, 0.1, np.nan, 5.0]})
    last = runs.sel(alpha=0.9, steps=1e4)
    assert last.status.values.tolist() == [2, 0, 2, 1]
    assert np.isnan(last.test_loss[[0, 2]]).all()
    assert last.test_loss[3] == np.inf
    np.testing.assert_allclose(last.test_loss[1], predict_curve(0.9, 0.1).test_loss[-1], rtol=1e-9)


@pytest.mark.parametrize("form", ["curve", "array", "jitted", "best"])
def test_unresolved_points_are_retried_with_larger_sizes(form):
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=1600), width=400)

    def predict_heavy_ball(momentum):
        return lc.predict(problem, lc.SGD(0.05, momentum), [30, 300, 1000], batch=1024)

    def compute_loss(momentum):
        return predict_heavy_ball(momentum).test_loss

    momenta = [0.5, 0.99]
    assert (jax.jit(predict_heavy_ball)(np.float64(0.99)).status == lc.Status.UNRESOLVED).any()
    function = {"curve": predict_heavy_ball, "array": compute_loss, "jitted": jax.jit(compute_loss)}
    function = function.get(form, lambda momentum: predict_heavy_ball(momentum).best().test_loss)
    runs = lc.sweep(function, {"momentum": momenta})
    actual = runs.test_loss if form == "curve" else runs.value
    expected = np.array([compute_loss(momentum) for momentum in momenta])
    np.testing.assert_allclose(actual, expected.min(1) if form == "best" else expected, rtol=1e-9)


def test_gradients_match_the_closed_form():
    rates = np.array([0.05, 0.2, 0.4])
    gradients = lc.sweep(jax.grad(lambda lr: predict_one_mode(lr, 10).test_loss), {"lr": rates})
    assert gradients.value.dims == ("lr",)
    np.testing.assert_allclose(
        gradients.value, 10 * compute_exact_loss(rates, 9) * (6 * rates - 2), rtol=1e-9
    )


@pytest.mark.parametrize("container", [list, iter, pd.DataFrame])
def test_a_list_of_points_keeps_its_order(container):
    points = [{"x": x, "name": name} for x, name in zip([3, 1.5, 2, 3], "abab", strict=True)]
    runs = lc.sweep(lambda x, name: x * {"a": 1, "b": -1}[name], container(points))
    assert runs.value.dims == ("point",)
    assert runs.value.values.tolist() == [3, -1.5, 2, -3]
    assert runs.x.values.tolist() == [3, 1.5, 2, 3]
    assert runs.name.values.tolist() == list("abab")


def test_a_simulators_width_is_grouped_and_its_other_axes_are_traced(compilations):
    def simulate_curve(width, lr, seed):
        problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=12), width=width)
        return lc.simulate(problem, lc.SGD(lr), [0, 20], key=jax.random.key(seed), runs=2)

    with pytest.warns(UserWarning, match="width=0.*`width`"):
        runs = lc.sweep(simulate_curve, {"width": [0, 3, 6], "lr": [0.1, 0.2], "seed": range(2)})
    assert set(compilations) == {4}
    assert (runs.status.sel(width=0) == lc.Status.INVALID).all()
    assert runs.test_loss.sel(width=0).isnull().all()
    for point in ({"width": 3, "lr": 0.2, "seed": 0}, {"width": 6, "lr": 0.1, "seed": 1}):
        np.testing.assert_allclose(
            runs.test_loss.sel(point), simulate_curve(**point).test_loss, rtol=1e-9
        )


def test_loss_names_are_grouped_and_curves_keep_the_cosine():
    solver = lc.dmft.March(256, pilots=0, responses=False)

    def predict_student(loss, lr):
        problem = lc.TeacherStudent(lc.isotropic(100), samples=300, loss=loss)
        return lc.predict(problem, lc.SGD(lr), [1, 4], solver=solver)

    runs = lc.sweep(predict_student, {"loss": ["square", "logistic"], "lr": [0.1, 0.3]})
    actual = runs.sel(loss="logistic", lr=0.3)
    np.testing.assert_allclose(actual.cosine, predict_student("logistic", 0.3).cosine, rtol=1e-7)
    assert (runs.cosine.sel(loss="square") != runs.cosine.sel(loss="logistic")).all()


def test_objects_that_differ_only_in_numbers_share_a_program(compilations):
    rates = [0.1, 0.2, 0.3, 0.4]
    runs = lc.sweep(
        lambda optimizer: lc.predict(ONE_MODE, optimizer, STEPS[:3]),
        {"optimizer": [lc.SGD(lr) for lr in rates]},
    )
    assert set(compilations) == {4}
    assert runs.optimizer.values.tolist() == [repr(lc.SGD(lr)) for lr in rates]
    np.testing.assert_allclose(
        runs.test_loss, [compute_exact_loss(lr, STEPS[:3]) for lr in rates], rtol=1e-9
    )


def test_keys_vectors_functions_booleans_and_none_are_values():
    def combine_arguments(key, vector, function, flip, scale):
        value = function(vector).sum() + jax.random.normal(key)
        return (-value if flip else value) * (1 if scale is None else scale)

    grid = {
        "key": jax.random.split(jax.random.key(0), 2),
        "vector": np.arange(6.0).reshape(2, 3),
        "function": [jnp.sin, lambda x: x, lambda x: 2 * x],
        "flip": [False, True],
        "scale": [None, 2, 10**20],
    }
    runs = lc.sweep(combine_arguments, grid)
    expected = [
        combine_arguments(*point[:-1], point[-1] and float(point[-1]))
        for point in itertools.product(*grid.values())
    ]
    np.testing.assert_allclose(runs.value.values.ravel(), expected, rtol=1e-12)
    assert runs.function.values.tolist() == ["sin", "<lambda> [1]", "<lambda> [2]"]
    assert runs.flip.dtype == bool


def test_integers_have_python_semantics_and_work_as_seeds_and_indices(compilations):
    table = jnp.array([5.0, 7.0])

    def combine_arguments(power, size, seed, index):
        return 10**power * size**3 * table[index] * jax.random.normal(jax.random.key(seed))

    grid = {"power": range(-3, -1), "size": [2, 10**9], "seed": [0, 2**60 + 1], "index": [0, 1]}
    expected = [combine_arguments(*point) for point in itertools.product(*grid.values())]
    np.testing.assert_allclose(
        lc.sweep(combine_arguments, grid).value.values.ravel(), expected, rtol=1e-12
    )
    assert set(compilations) == {4}


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda n: n % 2, [2**60 + 1, 2**60 + 2]),
        (lambda n: n % 2, np.array([2**64 - 1, 2**64 - 2], np.uint64)),
        (lambda n: n % 2, range(2**70, 2**70 + 2)),
        (lambda n: n % 2, [2**60 + 1, 0.5]),
        (lambda n: n % 2, [2**63 + 1, -2]),
        (lambda n: n, [2**60 + 1, -(2**60) - 3]),
        (lambda n: n - 2**60, [2**60 + 1, 2**60 + 2]),
        (lambda n: n * n + 1, [2**30, 3]),
        (lambda n: 16 * n // 2**60, [2**60 + 1, 2**61]),
        (lambda n: (n * 6364136223846793005 + 1) % 1000, [5, 6]),
        (lambda n: 3**n % 10, [2, 50]),
        (lambda n: n**3 % 10, [3, 10**6 + 3]),
        (lambda n: n["seed"] % 2, [{"seed": 2**60 + 1}, {"seed": 2**60 + 2}]),
    ],
)
def test_integer_arithmetic_is_exact_above_2_to_the_53(function, values):
    expected = [function(x) for x in (values.tolist() if hasattr(values, "tolist") else values)]
    runs = lc.sweep(function, {"n": values})
    assert runs.value.values.tolist() == expected
    assert len(set(runs.n.values.tolist())) == 2


def test_a_product_of_two_integer_axes_is_exact():
    grid = {"a": [10**9 + 1, 3], "b": [10**9 + 3, 5]}
    runs = lc.sweep(lambda a, b: a * b % 10, grid)
    assert runs.value.values.tolist() == [[3, 5], [9, 5]]


def test_large_seeds_and_small_remainders_are_still_batched(compilations):
    def draw_sample(seed, index):
        return jax.random.normal(jax.random.key(seed)) + index % 2 + seed % 2

    grid = {"seed": range(2**62, 2**62 + 4), "index": range(4)}
    expected = [draw_sample(*point) for point in itertools.product(*grid.values())]
    np.testing.assert_allclose(
        lc.sweep(draw_sample, grid).value.values.ravel(), expected, rtol=1e-12
    )
    assert compilations == [4]


def test_padding_does_not_round_large_integers():
    with pytest.raises(ValueError, match=r"integers above 2\^53"):
        lc.sweep(lambda size: jnp.full(size, 2**60 + 1), {"size": [1, 2]})


def test_an_impure_function_is_called_at_each_point():
    rng = np.random.default_rng(0)
    runs = lc.sweep(lambda x: x + rng.normal(), {"x": [0.0, 1.0, 2.0]})
    assert np.ptp((runs.value - runs.x).values) > 0.01


def test_unsupported_points_are_kept_and_counted_and_not_retried():
    eager_calls = []

    def predict_with_status(x):
        if not isinstance(x, jax.core.Tracer):
            eager_calls.append(x)
            raise ValueError("Use lc.simulate.")
        status = jnp.array([lc.Status.OK, jnp.where(x > 1, lc.Status.UNSUPPORTED, lc.Status.OK)])
        return {"loss": jnp.where(status == lc.Status.OK, x, jnp.nan), "status": status}

    with pytest.warns(UserWarning, match=r"3 of the sweep's 4 .* x=2.0: Use lc.simulate"):
        runs = lc.sweep(predict_with_status, {"x": [1.0, 2.0, 3.0, 4.0]})
    assert runs.status[:, 1].values.tolist() == [lc.Status.OK] + [lc.Status.UNSUPPORTED] * 3
    assert runs.loss[:, 0].values.tolist() == [1, 2, 3, 4]
    # One call gets the message for the warning.
    assert eager_calls == [2.0]


def test_a_dict_labels_its_values_and_an_axis_may_be_called_value():
    runs = lc.sweep(
        lambda value, f: f(value), {"value": {"low": 1.0, "high": 4.0}, "f": {"root": jnp.sqrt}}
    )
    assert runs.value_value.sel(value="high", f="root") == 2


def test_division_by_zero_invalidates_one_point_and_warns_on_every_run(tmp_path):
    for _ in range(2):
        with pytest.warns(UserWarning, match="1 of the sweep's 3 .* n=0: division by zero"):
            runs = lc.sweep(lambda n: n / n, {"n": [0, 1, 2]}, store=tmp_path)
        np.testing.assert_array_equal(runs.value, [np.nan, 1, 1])


@pytest.mark.parametrize("hosts", [2, 3, 4, 8])
@pytest.mark.parametrize("widths", [2, 4, 5, 8])
def test_each_axis_value_is_balanced_across_hosts(hosts, widths):
    owners = assign_chunks_to_hosts(16 * hosts * widths, hosts).reshape(-1, widths)
    assert set(np.bincount(owners.ravel())) == {16 * widths}
    assert max(np.bincount(column).max() for column in owners.T) <= 20


def test_a_function_that_cannot_be_traced_is_called_at_each_point(tmp_path):
    def predict_untraceably(lr):
        actual = predict_one_mode(lr)
        return {"curve": actual, "last": float(actual.test_loss[-1])}

    with pytest.warns(UserWarning, match="`lr`"):
        runs = lc.sweep(predict_untraceably, {"lr": [-1, 0.1, 0.2]})
    np.testing.assert_allclose(
        runs["last"], [np.nan, compute_exact_loss(0.1, 30), compute_exact_loss(0.2, 30)], rtol=1e-9
    )
    assert runs.curve_test_loss.dims == ("lr", "steps")
    with pytest.raises(ValueError, match="JAX cannot trace"):
        lc.sweep(predict_untraceably, {"lr": [0.1]}, store=tmp_path / "runs.zarr")


def test_results_are_named_by_their_keys_and_never_as_an_axis():
    def make_nested_result(lr):
        curves = {"slow": predict_one_mode(lr / 2), "fast": predict_one_mode(lr)}
        return curves | {"lr": 2 * lr, "pair": (lr, jnp.eye(2)), "train/loss": lr > 0.15}

    runs = lc.sweep(make_nested_result, {"lr": [0.1, 0.2]})
    assert runs.slow_test_loss.dims == runs.fast_status.dims == ("lr", "steps")
    assert runs.value_lr.values.tolist() == [0.2, 0.4]
    assert runs.pair_1.dims == ("lr", "pair_1_dim_0", "pair_1_dim_1")
    assert runs.train_loss.values.tolist() == [False, True]


def test_steps_that_vary_are_kept_for_each_point(tmp_path):
    def predict_until(last):
        return predict_one_mode(0.1, jnp.array([0, 0.5, 1]) * last)

    runs = lc.sweep(predict_until, {"last": [10, 40]}, store=tmp_path)
    assert runs.steps.values.tolist() == [[0, 5, 10], [0, 20, 40]]
    np.testing.assert_allclose(runs.test_loss, compute_exact_loss(0.1, runs.steps), rtol=1e-9)
    xr.testing.assert_equal(xr.open_zarr(tmp_path).drop_vars("done"), runs)


def test_results_of_different_lengths_are_padded():
    runs = lc.sweep(lambda size: jnp.arange(size), {"size": [1, 3]})
    np.testing.assert_array_equal(runs.value, [[0, np.nan, np.nan], [0, 1, 2]])


def test_another_constant_reuses_the_compiled_code_and_changes_the_result():
    scale = jax.jit(lambda x, factor: x * factor)

    def sweep_scaled(factor):
        return lc.sweep(lambda x: scale(x, factor), {"x": [1.0, 2.0]}).value.values.tolist()

    assert sweep_scaled(2.0) == [2, 4]
    misses = devices._map_program.cache_info().misses
    assert sweep_scaled(3.0) == [3, 6]
    assert devices._map_program.cache_info().misses == misses


def test_batches_shrink_to_fit_the_memory(monkeypatch, compilations):
    def allocate_and_sort(x):
        return jnp.sort(jnp.sin(x * jnp.arange(2.0**17)))[7]

    grid = {"x": np.linspace(1, 2, 8)}
    expected = lc.sweep(allocate_and_sort, grid)
    assert compilations[-1] == 4
    monkeypatch.setattr(devices, "_get_memory_limit", lambda _: 2.5e6)
    xr.testing.assert_allclose(lc.sweep(allocate_and_sort, grid), expected, rtol=1e-12)
    assert compilations[-1] < 4


def test_the_progress_bar_counts_points(capsys):
    lc.sweep(compute_sine, {"x": range(7)}, progress=True)
    assert "7/7" in capsys.readouterr().err
    lc.sweep(compute_sine, {"x": range(7)})
    assert capsys.readouterr().err == ""


@settings(max_examples=25)
@given(st.lists(st.integers(1, 6), min_size=3, max_size=3), st.none() | st.integers(1, 20))
def test_any_grid_and_chunk_give_the_outer_sum(lengths, chunk):
    grid = {
        name: np.arange(n) * 10.0**i for i, (name, n) in enumerate(zip("abc", lengths, strict=True))
    }
    runs = lc.sweep(lambda a, b, c: a + b + c, grid, chunk=chunk)
    np.testing.assert_array_equal(runs.value, sum(np.ix_(*grid.values())))
    chunks = plan_chunks(Grid(grid), (), 1, chunk)
    chunk_ids = chunks.get_chunk_ids().reshape(lengths)
    for chunk_id in np.unique(chunk_ids):
        chunk_entries = chunk_ids[chunks.get_slices(chunk_id)]
        assert (chunk_entries == chunk_id).all()
        assert chunk_entries.size == (chunk_ids == chunk_id).sum() <= (chunk or chunk_ids.size)


@pytest.mark.parametrize(
    ("function", "grid", "options", "message"),
    [
        (compute_sine, {}, {}, "`grid` must name"),
        (compute_sine, [], {}, "`grid` must be a dict"),
        (compute_sine, {"x": []}, {}, "no values for 'x'"),
        (compute_sine, {"x": 1.0}, {}, "list of values for 'x'"),
        (compute_sine, {"x": "square"}, {}, "list of values for 'x'"),
        (compute_sine, [{"x": 1}, {"y": 1}], {}, "point 1 has"),
        (compute_sine, {"x": range(10**9)}, {}, "the limit is"),
        (lambda lr: lr, {"rate": [1]}, {}, "`function` takes"),
        (3, {"x": [1]}, {}, "`function` must be callable"),
        (lambda x: "text", {"x": [1]}, {}, "must return numbers"),
        (lambda x: None, {"x": [1]}, {}, "returned nothing"),
        (lambda x: x * jnp.ones(10**9), {"x": range(10**5)}, {}, "would take 800,000 GB"),
        (lambda x: lc.power_law(x, [1, 2], 3), {"x": range(10**6)}, {}, "`beta`"),
        (lambda done: done, {"done": [1]}, {"store": "unused"}, "rename that axis"),
        (compute_sine, {"x": [1]}, {"chunk": 0}, "`chunk`"),
        (compute_sine, {"x": [1]}, {"static": ["y"]}, "`static` names 'y'"),
        (compute_sine, {"x": [1]}, {"store": 3}, "`store` must be a local path"),
    ],
)
def test_invalid_argument_is_named_in_the_error(function, grid, options, message):
    with pytest.raises(ValueError, match=message):
        lc.sweep(function, grid, **options)
