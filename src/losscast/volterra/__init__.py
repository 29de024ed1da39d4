"""Loss curves from modes and an optimizer, and the convolution equation (arXiv:2405.15074)."""

from .convolution import solve as solve
from .kernels import Terms as Terms, terms as terms
