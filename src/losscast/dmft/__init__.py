"""Dynamical mean-field theory of multi-pass SGD on any loss (arXiv:2210.06591)."""

from ..problems.kernels import Kernels as Kernels
from .iteration import (
    Samples as Samples,
    iterate as iterate,
    march as march,
    sample_process as sample_process,
    weight_process as weight_process,
    zero_kernels as zero_kernels,
)
from .solver import March as March
