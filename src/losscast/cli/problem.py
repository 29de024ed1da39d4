"""A least-squares problem, from options."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from .._core.validation import MAX_MAGNITUDE, check_nonnegative, check_range, raise_on_failed_check
from ..problems.dataset import Dataset
from ..problems.least_squares import LeastSquares
from ..problems.spectrum import power_law
from . import options
from .data_file import read_dataset
from .options import PROBLEM, Number, as_static_zero, make_option

_DIM_PER_WIDTH, _DIM_WITHOUT_WIDTH = 4, 1000.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProblemOptions:
    alpha: options.Alpha = None
    beta: options.Beta = None
    width: Annotated[
        Number, make_option(PROBLEM, "Random features.", show_default="train on the inputs")
    ] = None
    dim: Annotated[
        Number,
        make_option(PROBLEM, "The inputs' dimension, or inf.", show_default="4 x width, or 1000"),
    ] = None
    samples: options.Samples = None
    noise_variance: options.NoiseVariance = 0.0
    ridge: options.Ridge = 0.0
    data: Annotated[
        Path | None,
        make_option(PROBLEM, "Instead of a power law: an .npz of x, y, and maybe x_test, y_test."),
    ] = None

    def build_problem(self) -> tuple[LeastSquares | Dataset, dict[str, Any]]:
        """Return the problem, and its settings for the title."""
        power_law_options = {
            "alpha": self.alpha,
            "beta": self.beta,
            "dim": self.dim,
            "width": self.width,
        }
        power_law_options |= {
            "samples": self.samples,
            "noise_variance": self.noise_variance or None,
        }
        ridge = {"ridge": self.ridge or None}
        if self.data is None:
            problem = self.build_power_law()
            return problem, power_law_options | {"dim": problem.spectrum.dim} | ridge
        options.reject_options(
            power_law_options, "describes a power law, and cannot be used with `data`."
        )
        raise_on_failed_check([check_nonnegative(self.ridge, "ridge")])
        data = read_dataset(self.data, as_static_zero(self.ridge))
        rows, columns = data.x.shape
        return data, {"data": self.data.name, "rows": rows, "columns": columns} | ridge

    def build_power_law(self) -> LeastSquares:
        """Return the power-law problem, for when there is no `data`. Its numbers can be traced."""
        if self.alpha is None or self.beta is None:
            raise ValueError("Give `alpha` and `beta`, such as 0.7 and 0.7, or arrays with `data`.")
        dim = _DIM_WITHOUT_WIDTH if self.dim is None else self.dim
        if self.dim is None and self.width is not None:
            raise_on_failed_check(
                [check_range(self.width, "width", 1, MAX_MAGNITUDE / _DIM_PER_WIDTH)]
            )
            dim = _DIM_PER_WIDTH * self.width
        problem = LeastSquares(
            power_law(self.alpha, self.beta, dim),
            width=self.width,
            samples=self.samples,
            noise_variance=as_static_zero(self.noise_variance),
            ridge=as_static_zero(self.ridge),
        )
        raise_on_failed_check(problem.checks())
        return problem
