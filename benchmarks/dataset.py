"""Time and memory of SGD's curve on digits, and on a table of Fashion-MNIST's size."""

import jax
import numpy as np
from sklearn.datasets import load_digits
from timing import get_peak_gigabytes, measure_best_times, time_call

import losscast as lc


def time_dataset(name: str, arrays: tuple[np.ndarray, ...], repeats: int) -> None:
    steps = lc.log_steps(1e6)

    def predict_first_curve() -> tuple[lc.Dataset, float]:
        data = lc.Dataset(*arrays)
        lr = float(lc.max_stable_lr(data, batch=16)) / 2
        return jax.block_until_ready((data, lr, lc.predict(data, lc.SGD(lr), steps, batch=16)))[:2]

    (data, lr), first_seconds = time_call(predict_first_curve)
    print(f"{name}: stable lr and first curve, with compilation  {first_seconds:.1f} s")
    print(f"{name}: peak memory  {get_peak_gigabytes():.2f} GB")
    calls = {
        "curve": lambda: lc.predict(data, lc.SGD(lr), steps, batch=16),
        "curve with momentum": lambda: lc.predict(data, lc.SGD(lr / 2, 0.9), steps, batch=16),
        "gradient in lr": lambda: jax.grad(
            lambda lr: lc.predict(data, lc.SGD(lr), 1e6, batch=16).test_loss
        )(lr),
        "gradient descent": lambda: lc.predict(data, lc.SGD(lr), steps, batch_fraction=1),
        "max_stable_lr": lambda: lc.max_stable_lr(data, batch=16),
    }
    for label, seconds in zip(
        calls, measure_best_times(*calls.values(), repeats=repeats), strict=True
    ):
        print(f"{name}: {label}  {seconds:.3f} s", flush=True)
    if repeats > 1:
        print(f"{name}: new Dataset, compiled  {time_call(predict_first_curve)[1]:.2f} s")


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    pixels, digits = load_digits(return_X_y=True)
    time_dataset("digits", (pixels / 16, 2.0 * (digits % 2) - 1), repeats=5)
    rng = np.random.default_rng(0)
    x = rng.standard_t(5, size=(70_000, 784))
    x /= np.arange(1, 785) ** 0.6
    y = x @ rng.normal(size=(784, 10)) + rng.normal(size=(70_000, 10))
    time_dataset("60,000 x 784", (x[:60_000], y[:60_000], x[60_000:], y[60_000:]), repeats=1)


if __name__ == "__main__":
    main()
