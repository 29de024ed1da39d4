"""The tables of docs/support.md are correct: every rejected case, and every supported pair."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from approximation import approx
from random_cases import compute_fine_modes
from recursion import ReferenceModes, compute_reference_losses
from row_recursion import compute_exact_losses
from teacher_student_cases import make_values_only_solver

import losscast as lc
from losscast._core.validation import as_arrays

KEY = jax.random.key(0)
ALPHA, BETA, NOISE, SAMPLES = 0.4, 0.4, 0.05, 200.0


def make_least_squares(dim=120.0, **sizes):
    return lc.LeastSquares(lc.power_law(ALPHA, BETA, dim), noise_variance=NOISE, **sizes)


def make_dataset():
    drawn = make_least_squares(40.0, samples=5000).draw(KEY)
    (x, x_test), (y, y_test) = (np.split(rows, [int(SAMPLES)]) for rows in (drawn.x, drawn.y))
    return lc.Dataset(x, y, x_test, y_test)


class QuasiHyperbolic(lc.Optimizer):
    lr: Any

    def init(self, weights):
        return weights, 0 * weights

    def change(self, state, gradient, step):
        buffer_change = 0.2 * (gradient - state[1])
        direction = (gradient + state[1] + buffer_change) / 2
        return -lc.schedules.rate_at(self.lr, step) * direction, buffer_change


PROBLEMS = {
    "one pass": make_least_squares,
    "width": lambda: make_least_squares(width=60.0),
    "samples": lambda: make_least_squares(width=60.0, samples=SAMPLES),
    "a draw": lambda: make_least_squares(width=60.0, samples=SAMPLES).draw(KEY),
    "Dataset": make_dataset,
    "TeacherStudent": lambda: lc.TeacherStudent(
        lc.isotropic(400), samples=1200, loss="logistic", ridge=0.05
    ),
}
OPTIMIZERS = {
    "SGD": lc.SGD,
    "momentum": lambda lr: lc.SGD(lr, 0.5),
    "Nesterov": lambda lr: lc.SGD(lr, 0.5, nesterov=True),
    "Dana": lambda lr: lc.Dana(lr, 0.01, 0.2),
    "Averaged": lambda lr: lc.Averaged(lc.SGD(lr), 0.7),
    "your own": QuasiHyperbolic,
    "GradientFlow": lc.GradientFlow,
    "Langevin": lambda lr: lc.Langevin(lc.SGD(lr), 0.05),
    "Optax": optax.sgd,
}
SCHEDULES = {
    "constant": lambda peak, last_step: peak,
    "lc.schedules": lambda peak, last_step: lc.schedules.warmup_cosine(
        peak, last_step / 4, last_step, peak / 8
    ),
    "from_function": lambda peak, last_step: lc.schedules.from_function(
        lambda step: peak / (1 + 4 * step / last_step)
    ),
    "bare function": lambda peak, last_step: optax.linear_schedule(peak, peak / 8, int(last_step)),
    "batch schedule": lambda peak, last_step: peak,
}


@functools.cache
def get_problem(name):
    return PROBLEMS[name]()


class Case(NamedTuple):
    """Names from the page. An axis that the call does not have is None."""

    call: str
    problem_name: str
    optimizer_name: str | None
    schedule_name: str | None

    def __str__(self):
        return "-".join(filter(None, self)).replace(" ", "_")

    @property
    def problem(self):
        return get_problem(self.problem_name)

    @property
    def is_mean_field(self):
        return self.problem_name == "TeacherStudent"

    @property
    def is_flow(self):
        return self.optimizer_name == "GradientFlow"

    @property
    def steps(self):
        return 8.0 if self.is_mean_field or self.is_flow else 400.0

    def make_rate(self, factor=1.0):
        peak = 0.8 if self.is_mean_field else 0.1
        return SCHEDULES[self.schedule_name](factor * peak, self.steps)

    def make_optimizer(self, factor=1.0):
        return OPTIMIZERS[self.optimizer_name](self.make_rate(factor))

    @property
    def batch(self):
        size = 300.0 if self.is_mean_field else 4.0
        if self.schedule_name == "batch schedule":
            return lc.schedules.piecewise_linear([0, self.steps], [size, 3 * size])
        return None if self.is_flow else size

    @property
    def momentum(self):
        """The keywords of the studies that make their own SGD."""
        optimizer = self.make_optimizer()
        return {"momentum": optimizer.momentum, "nesterov": optimizer.nesterov}

    @property
    def options(self):
        return {"batch": self.batch} | (
            {"solver": make_values_only_solver(4096)} if self.is_mean_field else {}
        )

    @property
    def rtol(self):
        """The tolerance: bias from a finite dimension or step size, or the solver's error."""
        return 2e-2 if self.is_mean_field else 2e-3 if self.is_flow else 2e-4

    def compute_reference_loss(self, optimizer, steps, *, problem=None, batch=None, loss=1):
        """The test loss at integer `steps`, from real SGD or the step-by-step recursion."""
        problem = self.problem if problem is None else problem
        batch = self.batch if batch is None else batch
        if self.is_mean_field:
            runs = {"key": KEY, "runs": 24, "method": "literal"}
            return lc.simulate(problem, optimizer, steps, batch=batch, **runs).test_loss
        times = np.atleast_1d(steps)
        if isinstance(optimizer, lc.GradientFlow):
            lr, temperature = 2e-3, optimizer.temperature
            optimizer, times = lc.SGD(lr), np.rint(times / lr)

            def batch(step):
                return lr / lc.schedules.rate_at(temperature, lr * step)

        elif isinstance(optimizer, QuasiHyperbolic):
            lr = functools.partial(lc.schedules.rate_at, optimizer.lr)
            optimizer = lc.Dana(lambda step: lr(step) / 2, lambda step: lr(step) / 10, 0.2)
        elif isinstance(optimizer, optax.GradientTransformation):
            optimizer = lc.SGD(self.make_rate())
        if hasattr(problem, "x") and batch != np.inf:
            arguments = get_arrays(problem), optimizer, times
            losses = compute_exact_losses(*arguments, batch=batch, ridge=problem.ridge)
            return np.reshape(losses[loss], np.shape(steps))
        modes = compute_fine_modes(as_arrays(getattr(problem, "diagonalized", problem)))
        modes = ReferenceModes(modes.nodes, *list(vars(modes).values())[1:5])
        losses = compute_reference_losses(modes, optimizer, times, batch=batch, ridge=problem.ridge)
        return losses[loss].reshape(np.shape(steps))


def get_arrays(problem):
    """A draw's test rows have the population's second moments, and a last row for its noise."""
    if isinstance(problem, lc.Dataset):
        return problem.x, problem.y, problem.x_test, problem.y_test
    scales = np.sqrt(problem.spectrum.eigenvalues)
    x_test = np.pad(scales[:, None] * problem.features, ((0, 1), (0, 0)))
    y_test = np.append(scales * problem.spectrum.target, problem.noise_variance**0.5)
    return problem.x, problem.y, x_test * len(x_test) ** 0.5, y_test * len(x_test) ** 0.5


def with_ridge(problem, ridge):
    return eqx.tree_at(lambda problem: problem.ridge, problem, ridge)


def compute_converged_loss(case, ridge=0.0):
    problem = with_ridge(case.problem, ridge)
    return case.compute_reference_loss(lc.SGD(1.0, 0.9), 3000, problem=problem, batch=np.inf)


def predict(case):
    curve = lc.predict(case.problem, case.make_optimizer(), case.steps, **case.options)
    assert curve.test_loss == approx(
        case.compute_reference_loss(case.make_optimizer(), case.steps), rel=case.rtol
    )


def simulate(case):
    arguments = case.problem, case.make_optimizer(), case.steps
    curve = lc.simulate(*arguments, batch=case.batch, key=KEY, runs=128)
    if case.is_mean_field:
        expected = lc.predict(*arguments, **case.options).test_loss
    else:
        expected = case.compute_reference_loss(case.make_optimizer(), case.steps)
    assert curve.uncertainty < 0.04 * expected
    assert abs(curve.test_loss - expected) < 4 * curve.uncertainty + case.rtol * expected


def sensitivities(case):
    rate = "temperature" if case.is_flow else "lr"
    names = {
        "lc.schedules": [f"{rate}.peak", f"{rate}.final"],
        "from_function": [f"{rate}.scale"],
        "bare function": [f"{rate}.scale"],
    }
    over = None if case.optimizer_name == "Optax" else names.get(case.schedule_name, [rate])
    elasticities = lc.sensitivities(
        case.problem, case.make_optimizer(), case.steps, over=over, **case.options
    )

    def compute_log_loss(factor):
        return np.log(case.compute_reference_loss(case.make_optimizer(factor), case.steps))

    expected = (compute_log_loss(np.exp(0.01)) - compute_log_loss(np.exp(-0.01))) / 0.02
    assert sum(elasticities[name] for name in over) == approx(
        expected, rel=10 * case.rtol, abs=1e-5
    )


def tune(case):
    over = "ridge" if case.is_flow else "lr"
    best = lc.tune(case.problem, case.make_optimizer(), case.steps, over=over, **case.options)
    loss = case.compute_reference_loss(best.optimizer, case.steps, problem=best.problem)
    assert best.converged and best.loss == approx(loss, rel=case.rtol)
    for factor in [1.0] if case.is_flow else [0.3, 0.6, 1.0, 2.0]:
        assert loss <= case.compute_reference_loss(case.make_optimizer(factor), case.steps) * (
            1 + case.rtol
        )


def optimal_schedule(case):
    options = case.options | case.momentum | ({"max_lr": 20.0} if case.is_mean_field else {})
    best = lc.optimal_schedule(case.problem, case.steps, **options)
    loss = case.compute_reference_loss(best.optimizer, case.steps)
    assert best.converged and best.loss == approx(loss, rel=case.rtol)
    assert min(best.gains.values()) >= 0 and loss < case.compute_reference_loss(
        case.make_optimizer(), case.steps
    )


def best_stop(case):
    best = lc.best_stop(case.problem, case.make_optimizer(), case.steps, **case.options)
    losses = case.compute_reference_loss(case.make_optimizer(), np.arange(case.steps + 1))
    assert best.loss == approx(losses.min(), rel=case.rtol)
    assert best.loss == approx(
        case.compute_reference_loss(case.make_optimizer(), best.steps), rel=case.rtol
    )


def max_stable_lr(case):
    limit = lc.max_stable_lr(case.problem, optimizer=case.make_optimizer(), batch=case.batch)
    final_batch = lc.schedules.rate_at(case.batch, 1e12)
    stable_losses, unstable_losses = (
        case.compute_reference_loss(
            OPTIMIZERS[case.optimizer_name](fraction * limit), [3000, 4000], batch=final_batch
        )
        for fraction in (0.98, 1.02)
    )
    assert (
        stable_losses[1] < 1.01 * stable_losses[0] and unstable_losses[1] > 10 * unstable_losses[0]
    )


def critical_batch(case):
    tradeoff = lc.critical_batch(case.problem, 0.6, batches=[4.0], **case.momentum)
    (lr,), adjacent_steps = tradeoff.lr, np.floor(tradeoff.steps[0]) + np.arange(2)
    before, after = case.compute_reference_loss(OPTIMIZERS[case.optimizer_name](lr), adjacent_steps)
    assert before > 0.6 > after and tradeoff.min_steps < tradeoff.steps[0] < tradeoff.min_samples
    for factor in (0.7, 1.3):
        assert (
            case.compute_reference_loss(
                OPTIMIZERS[case.optimizer_name](factor * lr), adjacent_steps[0]
            )
            > 0.6
        )


def ridge_risk(case):
    risk = lc.ridge_risk(with_ridge(case.problem, 0.01))
    assert risk.test_loss == approx(compute_converged_loss(case, 0.01), rel=case.rtol)


def best_ridge(case):
    best = lc.best_ridge(case.problem)
    assert best.loss == approx(compute_converged_loss(case, best.ridge), rel=case.rtol)
    for ridge in (best.ridge / 2, 2 * best.ridge + 1e-3):
        assert best.loss <= compute_converged_loss(case, ridge) * (1 + case.rtol)


def approx_cross_validation(case, loss):
    """Cross-validation is exact in the limit, and has sampling error on 200 rows."""
    return approx(loss, rel=case.rtol if case.problem_name == "samples" else 0.25)


def gcv_risk(case):
    estimate = lc.gcv_risk(with_ridge(case.problem, 0.01))
    assert estimate == approx_cross_validation(case, compute_converged_loss(case, 0.01))
    if case.problem_name != "samples":
        x, y = np.asarray(case.problem.x), np.asarray(case.problem.y)
        hat = x @ np.linalg.solve(x.T @ x + 0.01 * len(x) * np.eye(x.shape[1]), x.T)
        assert estimate == approx(np.mean((y - hat @ y) ** 2) / (1 - np.trace(hat) / len(x)) ** 2)


def gcv_curve(case):
    arguments = case.make_optimizer(), case.steps
    curve = lc.gcv_curve(case.problem, *arguments, batch=case.batch)
    assert curve.train_loss == approx(
        case.compute_reference_loss(*arguments, loss=0), rel=case.rtol
    )
    assert curve.test_loss == approx_cross_validation(case, case.compute_reference_loss(*arguments))


def loss_terms(case):
    terms = lc.loss_terms(case.problem, case.make_rate(), case.steps, batch=case.batch)
    assert 0.5 < terms.total / case.compute_reference_loss(case.make_optimizer(), case.steps) < 2


def compute_optimal(case):
    flops, samples = 2e4, SAMPLES if case.problem_name == "samples" else None
    options = {"optimizer": case.make_optimizer()}
    if case.optimizer_name == "momentum" and case.schedule_name == "constant":
        options = {"momentum": 0.5}
    best = lc.compute_optimal(
        ALPHA, BETA, flops, batch=case.batch or 1, samples=samples, noise_variance=NOISE, **options
    )

    def compute_loss(width):
        steps = flops / (case.batch * width)
        adjacent_steps, problem = (
            np.floor(steps) + np.arange(2),
            best.family.problem(np.asarray(width)),
        )
        optimizer = options.get("optimizer") or lc.SGD(
            lc.max_stable_lr(problem, batch=case.batch, momentum=0.5) / 2, 0.5
        )
        return np.interp(
            steps,
            adjacent_steps,
            case.compute_reference_loss(optimizer, adjacent_steps, problem=problem),
        )

    assert best.loss == approx(compute_loss(best.width), rel=1e-3)
    assert best.loss < min(compute_loss(best.width / 1.2), compute_loss(best.width * 1.2))


# The studies, and then `predict` and `simulate`, which compile fastest and cover the other pairs.
CALLS = {
    check.__name__: check
    for check in (
        *(optimal_schedule, tune, compute_optimal, critical_batch, sensitivities, best_stop),
        *(
            gcv_curve,
            max_stable_lr,
            best_ridge,
            ridge_risk,
            gcv_risk,
            loss_terms,
            predict,
            simulate,
        ),
    )
}


def parse_support_page():
    """Each cell by its row's and its column's name."""
    text = (Path(__file__).parent.parent / "docs" / "support.md").read_text("utf-8")
    cells = {}
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = (
            [cell.strip().replace("`", "") for cell in line.strip("|").split("|")]
            for line in table.splitlines()
        )
        for name, *row in rows:
            cells |= {(name, column): cell for column, cell in zip(header[1:], row, strict=True)}
    return cells


CELLS = parse_support_page()
ABSENT = "\N{EN DASH}"


def get_pairs(case):
    return set(itertools.combinations(filter(None, case), 2))


def get_cases(call):
    axes = (
        [name for name in axis if CELLS.get((call, name), ABSENT) != ABSENT] or [None]
        for axis in (PROBLEMS, OPTIMIZERS, SCHEDULES)
    )
    return [Case(call, *names) for names in itertools.product(*axes)]


def get_rejection_reasons(case):
    """The accepted fragments of the error message for `case`. Empty if it is supported."""
    cells = [CELLS.get(pair, "yes") for pair in get_pairs(case)]
    rejecting_cells = [
        cell for cell in cells if cell != "yes" and not cell.startswith(f"only {case.call} ")
    ]
    return [CELLS[re.findall(r"\d+", cell)[0], "The message has"] for cell in rejecting_cells]


SUPPORTED_CASES = {
    call: [x for x in get_cases(call) if not get_rejection_reasons(x)] for call in CALLS
}


def generate_covering_cases(call, uncovered, is_required):
    """Greedy set cover: supported cases of `call` with all required pairs in `uncovered`."""

    def count_new_pairs(case):
        new = get_pairs(case) & uncovered
        return sum(map(is_required, new)), len(new)

    while count_new_pairs(case := max(SUPPORTED_CASES[call], key=count_new_pairs))[0]:
        uncovered.difference_update(get_pairs(case))
        yield case


def select_cases():
    """Cases that cover every supported pair."""
    pairs = {
        pair for cases in SUPPORTED_CASES.values() for case in cases for pair in get_pairs(case)
    }
    uncovered, cases = set(pairs), []
    for call in list(CALLS)[:-2]:
        first, *others = generate_covering_cases(
            call, uncovered, lambda pair, call=call: call in pair
        )
        cases.append(first)
        yield from others
    uncovered = {pair for pair in pairs if pair in uncovered or pair[0] not in CALLS}
    uncovered.difference_update(*map(get_pairs, cases))
    cases += generate_covering_cases("predict", uncovered, lambda pair: "predict" in pair)
    cases += generate_covering_cases("simulate", uncovered, bool)
    assert not uncovered
    yield from cases


def test_the_page_and_the_tests_use_the_same_names():
    known = {*CALLS, *PROBLEMS, *OPTIMIZERS, *SCHEDULES}
    verdicts = {
        pair for pair, cell in CELLS.items() if re.match(r"(yes|no \(|only simulate)", cell)
    }
    assert {name for pair in verdicts for name in pair} == known
    functions = (x for x in vars(lc).values() if type(x) is type(parse_support_page))
    on_problems = {x.__name__ for x in functions if x.__code__.co_varnames[0] == "problem"}
    # `compare_optimizers` supports what `tune` does.
    assert on_problems - {"compare_optimizers"} <= CALLS.keys()


@pytest.mark.parametrize("call", CALLS)
def test_unsupported_cases_raise_the_documented_error(call):
    mismatches = []
    for case in get_cases(call):
        if reasons := get_rejection_reasons(case):
            with pytest.raises(ValueError) as error_info:
                CALLS[call](case)
            if not any(reason in str(error_info.value).replace("`", "") for reason in reasons):
                mismatches.append(f"{case}: {error_info.value}")
    assert not mismatches, "\n".join(mismatches)


@pytest.mark.parametrize("case", list(select_cases()), ids=str)
def test_supported_cases_match_the_reference(case):
    CALLS[case.call](case)


def test_tune_under_vmap_and_grad():
    def compute_best_loss(noise_variance):
        problem = lc.LeastSquares(lc.power_law(ALPHA, BETA, 120.0), noise_variance=noise_variance)
        best = lc.tune(problem, lc.SGD(0.1), 400.0, batch=4.0)
        return best.loss, best.optimizer.lr

    case, noises = Case("tune", "one pass", "SGD", "constant"), jnp.array([0.05, -1.0, 0.5])
    (losses, rates), derivatives = jax.vmap(jax.value_and_grad(compute_best_loss, has_aux=True))(
        noises
    )
    assert np.isnan([losses[1], derivatives[1]]).all()
    for i in (0, 2):

        def compute_loss(lr_factor=1.0, added_noise=0.0, i=i):
            problem = eqx.tree_at(lambda p: p.noise_variance, case.problem, noises[i] + added_noise)
            return case.compute_reference_loss(lc.SGD(lr_factor * rates[i]), 400, problem=problem)

        assert losses[i] == approx(compute_loss(), rel=case.rtol) and compute_loss() < min(
            compute_loss(0.95), compute_loss(1.05)
        )
        # The loss is linear in the noise, and at the best lr that lr's own change adds nothing.
        assert derivatives[i] == approx(
            compute_loss(added_noise=1.0) - compute_loss(), rel=case.rtol
        )
