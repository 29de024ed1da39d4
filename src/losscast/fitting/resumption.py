"""The learning rate before the first row of a resumed run, from the log that it continues."""

from collections.abc import Sequence

import numpy as np

from .log import Log, LoggedRates

# A run resumes from a checkpoint in this last fraction of the previous file, with an lr within
# this fraction of that file's peak.
_MAX_OVERLAP, _LR_TOLERANCE = 0.25, 0.05


def complete_schedules(logs: Sequence[Log]) -> list[Log]:
    """Give each resumed log its predecessor's earlier lr, or raise if it has no predecessor."""
    completed = list(logs)
    for index in sorted(range(len(logs)), key=lambda index: logs[index].first_lr_step):
        log = logs[index]
        candidates = [other for other in completed if _is_continuation(log, other)]
        if len(candidates) == 1:
            completed[index] = _prepend_schedule(log, candidates[0])
        elif log.is_resumed:
            raise ValueError(
                f"The lr of {log.name} starts at step {log.first_lr_step:.0f} of "
                f"{log.steps[-1]:.0f}, as in a resumed run, so its earlier lr is unknown. Give "
                "the whole schedule as `lr`, or add the run's first file: "
                "lc.read_log([first, second]) joins them."
            )
    return completed


def _is_continuation(log: Log, previous: Log) -> bool:
    start, end = log.first_lr_step, previous.steps[-1]
    if previous.steps.size < 2 or not previous.steps[0] < start or not end < log.steps[-1]:
        return False
    spacing = np.median(np.diff(previous.steps))
    lr_jump = abs(np.interp(start, previous.steps, previous.lr) - log.lr[0])
    is_adjacent = (1 - _MAX_OVERLAP) * end <= start <= end + 3 * spacing
    return bool(is_adjacent and lr_jump <= _LR_TOLERANCE * previous.lr.max())


def _prepend_schedule(log: Log, previous: Log) -> Log:
    # Evenly spaced steps resolve a schedule that was given as a function.
    steps = np.union1d(previous.steps, np.linspace(0, previous.steps[-1], 1025).round())
    steps = steps[steps < log.first_lr_step]
    knots = np.asarray(log.schedule.breakpoints())
    knots = knots[knots >= log.first_lr_step]
    values = np.append(previous.schedule(steps), log.schedule(knots))
    rates = LoggedRates(np.append(steps, knots), values)
    return Log(log.steps, rates, log.loss, name=log.name, averaged=log.averaged)
