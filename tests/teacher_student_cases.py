"""The reference cases: means of real SGD runs at a large dimension."""

import json
from pathlib import Path

import numpy as np
import optax

import losscast as lc

CASES = json.loads((Path(__file__).parent / "reference" / "dmft.json").read_text())["cases"]


def build(case, dim=1000):
    """The case's problem and optimizer, scaled to `dim`."""
    spectrum = lc.isotropic(dim)
    if case["eigenvalue_range"] is not None:
        eigenvalues = np.linspace(*case["eigenvalue_range"], dim)
        spectrum = lc.Spectrum(eigenvalues, np.full(dim, dim**-0.5))
    settings = {name: case[name] for name in ("loss", "ridge", "noise_variance", "init_scale")}
    problem = lc.TeacherStudent(spectrum, samples=case["samples"] * dim // 1000, **settings)
    if "adam" in case["optimizer"]:
        return problem, optax.adam(case["optimizer"]["adam"] * (1000 / dim) ** 0.5)
    return problem, lc.SGD(**case["optimizer"])


def predict_case(case, **options):
    fraction = case["batch_fraction"]
    return lc.predict(*build(case), case["steps"], batch_fraction=fraction, **options)


def make_values_only_solver(particles=None, **options):
    """A solver without pilots or response kernels, unless `options` enables them."""
    return lc.dmft.March(particles, **{"pilots": 0, "responses": False} | options)
