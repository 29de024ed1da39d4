import pytest


def approx(expected, **tolerances):
    """`pytest.approx`, which cannot take a JAX array."""
    return pytest.approx(float(expected), **tolerances)
