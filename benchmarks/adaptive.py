"""Time and memory of Adam, sign SGD and Lion, against SGD's curve and against simulation."""

import functools

import jax
from timing import get_peak_gigabytes, measure_best_times, time_call

import losscast as lc

BATCH = 8
# Each lr is this over sqrt(width), which keeps the top mode's step the same.
BASE_LRS = {lc.Adam: 1e-2, lc.SignSGD: 1e-2, lc.Lion: 1e-3}


def make_problem(width: float) -> lc.LeastSquares:
    return lc.LeastSquares(lc.power_law(0.7, 0.7, 4 * width), width=width)


def predict_curve(rule: type, width: float, horizon: float, lr: float | None = None) -> jax.Array:
    lr = BASE_LRS[rule] / width**0.5 if lr is None else lr
    return lc.predict(
        make_problem(width), rule(lr), lc.log_steps(horizon), batch=BATCH, throw=False
    ).test_loss


def time_gradient(rule: type) -> None:
    def compute_loss(lr: float) -> jax.Array:
        return lc.predict(make_problem(1e6), rule(lr), 1e9, batch=BATCH).test_loss

    functions = jax.jit(compute_loss), jax.jit(jax.grad(compute_loss))
    value, gradient = measure_best_times(
        *(functools.partial(function, BASE_LRS[rule] / 1e3) for function in functions), repeats=5
    )
    print(f"{rule.__name__}: jit {1e3 * value:.0f} ms, gradient {gradient / value:.1f}x")


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    seconds = time_call(lambda: predict_curve(lc.Adam, 1e6, 1e9))[1]
    print(f"Adam: first curve {seconds:.1f} s, peak memory {get_peak_gigabytes():.2f} GB")
    sizes = (1e6, 1e9), (1e3, 1e9), (1e9, 1e9), (1e6, 1e6), (1e6, 1e12), (1600, 1e6)
    for rule in BASE_LRS:
        sgd, *times = measure_best_times(
            functools.partial(predict_curve, lc.SGD, 1e6, 1e9, 0.2),
            *(functools.partial(predict_curve, rule, *size) for size in sizes),
            repeats=5,
        )
        for (width, horizon), seconds in zip(sizes, times, strict=True):
            label = f"{rule.__name__}: width {width:g}, {horizon:g} steps"
            print(f"{label}  {1e3 * seconds:.0f} ms, {seconds / sgd:.1f}x SGD", flush=True)
        time_gradient(rule)

    instance, adam = make_problem(1600).draw(jax.random.key(0)), lc.Adam(BASE_LRS[lc.Adam] / 40)
    simulate = functools.partial(lc.simulate, batch=BATCH, key=jax.random.key(1), runs=16)
    short, long, theory = measure_best_times(
        *(functools.partial(simulate, instance, adam, steps) for steps in (200, 1200)),
        functools.partial(predict_curve, lc.Adam, 1600, 1e6),
        repeats=2,
    )
    seconds = (long - short) * 1e3
    print(f"16 runs of 1e6 steps, extrapolated: {seconds:.0f} s, {seconds / theory:,.0f}x theory")


if __name__ == "__main__":
    main()
