"""The error of Adam's, sign SGD's and Lion's theory on random cases, against real training.

Usage: python benchmarks/closure_error.py [CASE_COUNT]
"""

import sys

import jax
import numpy as np

import losscast as lc

STEPS = np.array([1, 3, 10, 30, 100, 300, 1000, 2000, 3000])
WEIGHT_COUNT = 200


def compare_random_case(seed: int, has_features: bool) -> tuple[np.ndarray, ...]:
    """Return alpha, and each step's status, error beyond two standard errors, and uncertainty."""
    rng = np.random.default_rng(seed)

    def draw_log_uniform(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    alpha, key = rng.uniform(0.1, 1.4), jax.random.key(seed)
    problem = lc.LeastSquares(
        lc.power_law(alpha, rng.uniform(0, 1.2), WEIGHT_COUNT * (4 if has_features else 1)),
        width=WEIGHT_COUNT if has_features else None,
        noise_variance=draw_log_uniform(1e-4, 1) * (rng.random() < 0.4),
    )
    problem = problem.draw(key) if has_features else problem
    rule = rng.choice(np.array([lc.Adam, lc.Adam, lc.Adam, lc.SignSGD, lc.Lion]))
    peak = draw_log_uniform(1e-4, 3e-2) * (0.2 if rule is lc.Lion else 1)
    warmup_steps, final = (200.0, 0.0) if rng.random() < 0.4 else (0.0, peak)
    lr = lc.schedules.warmup_cosine(peak, warmup_steps, STEPS[-1], final)
    decays = {
        lc.Adam: ([0, 0.5, 0.9, 0.9, 0.9, 0.95, 0.99], [0.9, 0.95, 0.99, 0.999]),
        lc.Lion: ([0.8, 0.9, 0.95], [0.9, 0.98, 0.99]),
    }
    options = [float(rng.choice(values)) for values in decays.get(rule, ())]
    weight_decay = {"weight_decay": float(rng.choice([0, 0, 0, 0.1, 1]))} if options else {}
    run = problem, rule(lr, *options, **weight_decay), STEPS
    batch = round(draw_log_uniform(1, 1024))
    theory = lc.predict(*run, batch=batch, throw=False)
    real = lc.simulate(*run, batch=batch, key=key, runs=32)
    excess = np.maximum(np.abs(theory.test_loss - real.test_loss) - 2 * real.uncertainty, 0)
    is_ok = np.asarray(theory.status == lc.Status.OK)
    return alpha, is_ok, excess / real.test_loss, theory.uncertainty / real.test_loss


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    case_count = int(sys.argv[1]) if sys.argv[1:] else 100
    for has_features in True, False:
        cases = [compare_random_case(seed, has_features) for seed in range(case_count)]
        alpha, is_ok, error, uncertainty = map(np.array, zip(*cases, strict=True))
        for label, selected in ("alpha <= 1", alpha <= 1), ("alpha > 1", alpha > 1):
            is_counted = selected[:, None] & (STEPS >= 100)
            errors, last = error[is_counted & is_ok], error[selected & is_ok[:, -1], -1]
            is_covered = (error <= 2 * uncertainty)[selected[:, None] & is_ok]
            print(
                f"features {has_features}, {label}: {selected.sum()} cases; "
                f"OK {is_ok[is_counted].mean():.1%}; within 10% {np.mean(errors < 0.1):.1%}; "
                f"worst {errors.max():.1%}; last within 5% {np.mean(last < 0.05):.1%}; "
                f"covered {is_covered.mean():.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
