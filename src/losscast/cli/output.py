"""Console output: a title, and a table of the prediction and any simulation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import typer

from .._core.curve import Curve, Status
from .._core.printing import format_number, format_table
from .._core.status import MAX_CLOSURE_ERROR
from .runtime import print_message


def format_title(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} {value if isinstance(value, str) else format_number(value)}"
        for name, value in settings.items()
        if value is not None
    )


def merge_columns(theory: Curve, simulated: Curve | None) -> dict[str, np.ndarray]:
    """Return both curves' columns, with those of `simulated` padded with None at the end."""
    columns = {name: np.asarray(field) for name, field in theory.columns().items()}
    for name, field in ({} if simulated is None else simulated.columns()).items():
        if name != "steps":
            padding = [None] * (theory.steps.size - field.size)
            columns[f"simulated_{name}"] = np.array([*field.tolist(), *padding], object)
    return columns


def print_table(columns: Mapping[str, Any], names: Sequence[str], rows: np.ndarray) -> None:
    """Print the columns in `names` that exist, at `rows`: a mask or an array of indices."""
    typer.echo(
        format_table({name: np.asarray(columns[name])[rows] for name in names if name in columns})
    )


def print_unsupported_steps(theory: Curve, theory_name: str, suggestion: str) -> None:
    steps = np.asarray(theory.steps)[np.asarray(theory.status) == Status.UNSUPPORTED]
    if steps.size:
        print_message(
            f"{theory_name} does not support {steps.size} steps, from step {steps[0]:.6g}: its "
            f"estimated error is over {MAX_CLOSURE_ERROR:.0%} of the test loss. {suggestion}"
        )


def suggest_simulation(*, is_simulated: bool) -> str:
    return "Use the simulated columns." if is_simulated else "Add --simulate to run real SGD."


def print_divergence(theory: Curve, simulated: Curve | None) -> None:
    for name, curve in {"The loss": theory, "Real SGD": simulated}.items():
        if curve is not None and (diverged := np.asarray(curve.status) == Status.DIVERGED).any():
            step = format_number(np.asarray(curve.steps)[diverged][0])
            print_message(f"{name} has diverged by step {step}. Lower --lr.")
