"""Several optimizers on one problem, each with tuned hyperparameters."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.printing import format_table
from .._core.result import AbstractResult
from .._core.validation import Scalar, raise_on_failed_check, require_flags
from .._core.xarray_export import Variables, assign_dimensions
from .._predict import make_run_spec
from ..optimizers.rates import Rate
from .search import check_budget
from .tune import Tuned, require_parameter_tree, select_tuned_names, tune

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Names = str | Iterable[str]


class Comparison(AbstractResult):
    """What `compare_optimizers` returns. `result["adam"]` is that optimizer's `Tuned`."""

    results: tuple[Tuned, ...]
    names: tuple[str, ...] = eqx.field(static=True)

    def __getitem__(self, name: str) -> Tuned:
        if name not in self.names:
            raise KeyError(f"{name!r} is not one of: {', '.join(self.names)}.")
        return self.results[self.names.index(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def keys(self) -> tuple[str, ...]:
        return self.names

    def items(self) -> list[tuple[str, Tuned]]:
        return list(zip(self.names, self.results, strict=True))

    def columns(self) -> dict[str, Any]:
        """A row for each optimizer: its tuned values, its loss, and that over the lowest loss.

        A parameter that only other optimizers tuned is NaN.
        """

        def stack(values: Iterable[Any]) -> Array:
            return jnp.stack(jnp.broadcast_arrays(*values), axis=-1)

        parameters = dict.fromkeys(name for result in self.results for name in result.values)
        columns = {
            name: stack(result.values.get(name, result.loss * np.nan) for result in self.results)
            for name in sorted(parameters, key=lambda name: name != "lr")
        }
        loss = stack(result.loss for result in self.results)
        min_loss = jnp.nanmin(loss, axis=-1, keepdims=True)
        return {
            "optimizer": np.array(self.names),
            **columns,
            "loss": loss,
            "ratio": jnp.where(loss == min_loss, 1.0, loss / min_loss),
            "converged": stack(result.converged for result in self.results),
        }

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the test loss of every tuned run. UNSUPPORTED steps are omitted."""
        from ..plotting.studies import plot_comparison

        self._require_single()
        return plot_comparison(self, ax)

    def _is_single(self) -> bool:
        return np.ndim(self.results[0].loss) == 0

    def _describe(self) -> str:
        columns = self.columns()
        names, converged = columns.pop("optimizer").tolist(), np.asarray(columns.pop("converged"))
        cells = {
            name: [None if np.isnan(x) else x for x in np.asarray(values)]
            for name, values in columns.items()
        }
        notes = [
            f"\nThe search for {name} did not converge."
            for name, has_converged in zip(names, converged, strict=True)
            if not has_converged
        ]
        return format_table({"optimizer": names} | cells) + "".join(notes)

    def _get_variables(self) -> Variables:
        return assign_dimensions("optimizer", self.columns())


def compare_optimizers(
    problem: Any,
    optimizers: Mapping[str, Any],
    steps: Scalar,
    *,
    batch: Rate | None = 1,
    over: Names | Mapping[str, Names] = "lr",
    throw: bool = True,
) -> Comparison:
    """Tune each of several optimizers for the lowest test loss after `steps`.

    Arguments:
        optimizers: a dict from a name to an optimizer, which is the start of its search.
        over: what to tune, as in `tune`. A dict gives that by optimizer, and the others tune "lr".
        problem, batch, throw: as in `predict`.

    >>> problem = lc.LeastSquares(lc.power_law(0.7, 0.7, dim=6400), width=1600)
    >>> optimizers = {"sgd": lc.SGD(0.1), "adam": lc.Adam(1e-3)}
    >>> comparison = lc.compare_optimizers(problem, optimizers, 20_000)
    >>> f"{comparison['sgd'].loss:.1e}", comparison.to_pandas().optimizer.tolist()
    ('3.9e-04', ['sgd', 'adam'])
    """
    is_named = isinstance(optimizers, Mapping) and all(isinstance(x, str) for x in optimizers)
    if not (is_named and optimizers):
        raise ValueError(
            '`optimizers` must be a dict by name, such as {"adam": lc.Adam(1e-3)}; '
            f"got {optimizers!r:.60}."
        )
    if not isinstance(over, Mapping):
        over = dict.fromkeys(optimizers, list(over) if isinstance(over, Iterator) else over)
    for name in over.keys() - optimizers.keys():
        raise ValueError(f"`over` has the key {name!r}, which is not in `optimizers`.")
    require_flags(throw=throw)
    steps_check = check_budget(steps, "steps")
    if throw:
        raise_on_failed_check([steps_check])

    tuned_names, results, name = {}, [], ""
    try:
        # Every optimizer is validated before the first search compiles.
        for name, optimizer in optimizers.items():
            require_parameter_tree(optimizer)
            spec = make_run_spec(problem, optimizer, batch).fill_default_batch()
            spec.validate(steps, throw=throw)
            tuned_names[name] = select_tuned_names(spec, over.get(name, "lr"))
        for name, optimizer in optimizers.items():
            results.append(
                tune(problem, optimizer, steps, over=tuned_names[name], batch=batch, throw=throw)
            )
    except ValueError as error:
        raise ValueError(f"For {name!r} in `optimizers`: {error}") from None
    return Comparison(tuple(results), tuple(optimizers))
