"""The sweeps in reference/sweep-v1-partial.zarr and reference/sweep-v1-outdated.zarr.

Commit 06252c7 wrote both with `chunk=4`, and was interrupted after the first chunk.
"""

import jax
import jax.numpy as jnp

import losscast as lc

GRID = {"lr": [0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3]}


def predict_power_law(lr):
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=800), width=200)
    return lc.predict(problem, lc.SGD(lr), [0, 1, 30, 1e4])


class Sign(lc.Optimizer):
    lr: float

    def init(self, weights):
        return (weights,)

    def change(self, state, gradient, step):
        return (-self.lr * jnp.sign(gradient),)


def simulate_sign(lr):
    problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=40), width=10)
    return lc.simulate(problem, Sign(lr), 30, key=jax.random.key(0), runs=2).test_loss
