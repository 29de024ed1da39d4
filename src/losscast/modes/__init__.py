"""Reduction of a least-squares problem to real nodes and weights, the integrator's input."""

from ..problems.diagonal import Diagonalized
from ..problems.least_squares import LeastSquares
from .discrete import compute_instance_modes
from .equivalent import compute_equivalent_modes
from .modes import Modes as Modes
from .panels import Resolution as Resolution
from .preconditioning import precondition_modes


def build_modes(problem: LeastSquares | Diagonalized, resolution: Resolution) -> Modes:
    if isinstance(problem, Diagonalized):
        return precondition_modes(compute_instance_modes(problem, resolution), resolution)
    return precondition_modes(compute_equivalent_modes(problem, resolution), resolution)
