"""The prior on a `LossModel`, in the coordinates of `LossModel.from_coordinates`."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from .loss_model import MIN_TIMESCALE_STEPS, LossModel

# The standard deviation of log(delay) between runs of one model, which leave the initial plateau at
# slightly different times.
RUN_LOG_DELAY_STD = 0.1
# Most real logs come from Adam or a similar optimizer.
ODDS_AGAINST_SGD = 3.0
# The prior standard deviation of a parameter that is not fitted.
FIXED_PRIOR_WIDTH = 1e-6


class Prior(NamedTuple):
    """Independent normal distributions with standard deviation `width`, truncated at the bounds."""

    centre: Float[np.ndarray, " parameters"]
    width: Float[np.ndarray, " parameters"]
    lower: Float[np.ndarray, " parameters"]
    upper: Float[np.ndarray, " parameters"]


def build_prior(steps: float, sgd: bool) -> Prior:
    """Return the prior for logs of up to `steps` updates. It is independent of loss and lr units.

    SGD's progress is proportional to its lr, its noise grows slightly faster and decays quickly,
    and it has no plateau. For Adam, progress and noise saturate, by amounts that come from the
    language model of 25M parameters in arXiv:2503.12811.
    """
    # A time scale may be anywhere from one step to the whole run.
    timescale = (steps**-0.5, max(np.log(steps) / 3, 1.0), MIN_TIMESCALE_STEPS / steps, 10.0)
    priors = {
        # The median, the standard deviation of the logarithm, and the bounds. For `noise` these
        # describe its odds, and for a saturation they describe 1 plus it.
        "floor": (0.5, 3.0, 1e-9, 10.0),
        "excess": (0.2, 3.0, 1e-30, 1e3),
        "exponent": (0.5, 1.0, 0.02, 8.0),
        "onset": timescale,
        "delay": (3 / steps, 1.5, *timescale[2:]) if sgd else timescale,
        "progress_saturation": (1.0, FIXED_PRIOR_WIDTH, 0.5, 2.0) if sgd else (3.0, 0.2, 0.5, 50.0),
        "noise": (0.05, 1.5, 1e-6, 20.0),
        "memory": (5 / steps, 2.0, *timescale[2:]) if sgd else timescale,
        "memory_exponent": (1.4, 0.3, 0.2, 8.0) if sgd else (2.0, 0.5, 0.2, 8.0),
        "noise_saturation": (0.9, 0.1, 0.1, 1.01) if sgd else (1.3, 0.3, 0.1, 20.0),
    }
    centre, width, lower, upper = np.array([priors[name] for name in LossModel._fields]).T
    return Prior(np.log(centre), width, np.log(lower), np.log(upper))
