"""The steps at which a curve is evaluated."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float

from .validation import as_nonempty_array, as_static_size, require_scalar

MAX_POINTS = 10**7


def log_steps(last: float, num: int = 100) -> Float[np.ndarray, " num"]:
    """Return `num` distinct integer steps from 0 to `last`, approximately log-spaced.

    If `last < num`, return every step. The dtype is float, so that steps can exceed 2^63.

    >>> lc.log_steps(1000, num=5).tolist()
    [0.0, 1.0, 10.0, 100.0, 1000.0]
    """
    require_scalar(last, "last")
    if not 0 <= last < math.inf:
        raise ValueError(f"`last` must be a finite number of steps, 0 or more; got {last}.")
    last = float(round(float(last)))
    num = int(min(as_static_size(num, "num"), last + 1))
    if num > MAX_POINTS:
        raise ValueError(f"`num` must be at most {MAX_POINTS:.0e}.")
    if num <= 2:
        return np.array([0.0, last])[-num:]
    # Use consecutive steps until the spacing of the geometric sequence is at least 1.
    candidate_starts = np.arange(1.0, num - 1)
    gaps = candidate_starts * np.expm1(
        np.log(last / candidate_starts) / (num - 1 - candidate_starts)
    )
    geometric_start = int(candidate_starts[np.argmax(gaps >= 1 - 1e-9)])
    return np.concatenate(
        [
            np.arange(geometric_start),
            np.rint(np.geomspace(geometric_start, last, num - geometric_start)),
        ]
    )


def as_steps(steps: Any) -> Any:
    return as_nonempty_array(steps, "steps", "a number of steps, or lc.log_steps(last)")
