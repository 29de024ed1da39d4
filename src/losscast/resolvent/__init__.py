"""Deterministic equivalents of the Hessian's resolvent (arXiv:2502.05074)."""

from .equivalents import (
    FixedPoint as FixedPoint,
    degrees_of_freedom as degrees_of_freedom,
    edges as edges,
    fixed_point as fixed_point,
    response as response,
    risk_form as risk_form,
    s_transform as s_transform,
    spectral_density as spectral_density,
)
from .matrices import one_point as one_point, two_point as two_point
