"""A fit as a JSON file."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._core.validation import as_path
from .forecast import Limits, Posterior
from .loss_model import LossModel, Units

FORMAT, VERSION = "losscast-fit", 1
_SCALAR_FIELDS = ("misfit", "scatter", "reach", "warmup_steps", "lowest_lr")
_RUN_COLUMNS = ("steps", "loss", "fitted")


def write_fit(
    path: str | os.PathLike[str],
    belief: Posterior,
    runs: Sequence[dict[str, Any]],
    sgd: bool,
    notes: Sequence[str],
) -> None:
    fields = {"format": FORMAT, "version": VERSION} | belief._asdict()
    fields["coordinates"] = dict(zip(LossModel._fields, belief.coordinates, strict=True))
    fields |= {"units": belief.units._asdict(), "limits": belief.limits._asdict()}
    fields |= {"sgd": sgd, "notes": notes, "runs": runs}
    text = json.dumps(fields, default=lambda array: array.tolist(), allow_nan=False)
    as_path(path).write_text(text + "\n", encoding="utf-8")


def read_fit(
    path: str | os.PathLike[str],
) -> tuple[Posterior, list[dict[str, Any]], bool, tuple[str, ...]]:
    """Return the arguments that `write_fit` was given."""
    path = as_path(path)
    if not path.is_file():
        raise ValueError(f"There is no such file as '{path}'. Check `path`.")
    try:
        fields = json.loads(path.read_bytes())
    except ValueError:
        fields = None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(f"'{path}' is not a saved fit. Make one with CurveFit.save.")
    if fields.get("version") != VERSION:
        raise ValueError(
            f"'{path}' has version {fields.get('version')} of the format, and this losscast reads "
            f"version {VERSION}. Fit the logs again, or load it with the losscast that saved it."
        )
    try:
        size = len(LossModel._fields)
        belief = Posterior(
            _parse_array([fields["coordinates"][name] for name in LossModel._fields], size),
            _parse_array(fields["covariance"], size, size),
            Units(*(_parse_array(fields["units"][name]) for name in Units._fields)),
            **{name: _parse_array(fields[name]) for name in _SCALAR_FIELDS},
            limits=Limits(*map(_parse_array, Limits(**fields.get("limits", {})))),
        )
        for name in ("early_misfit", "peaks"):
            default = getattr(belief, name)
            belief = belief._replace(
                **{name: _parse_array(fields.get(name, default), default.size)}
            )
        runs = [
            {"name": str(run["name"])}
            | {name: _parse_array(run[name], len(run["steps"])) for name in _RUN_COLUMNS}
            for run in fields["runs"]
        ]
        return belief, runs, bool(fields["sgd"]), tuple(map(str, fields["notes"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"The fit in '{path}' is damaged ({error!r}). Save it again.") from None


def _parse_array(values: Any, *shape: int) -> Any:
    array = np.asarray(values, float).reshape(shape)
    if not np.isfinite(array).all():
        raise ValueError("a number is missing")
    return array
