"""Progress bars, including one that compiled code updates."""

import functools
import sys
import threading
from typing import Any

import jax
from jaxtyping import Array

# A log file keeps every redraw of a bar, so it gets at most one in this many seconds.
_LOG_FILE_INTERVAL = 60.0


def is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook, where a bar redraws in place."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def make_progress_bar(**options: Any) -> Any:
    """Return `tqdm(**options)`, without the semaphore that tqdm allocates for multiprocessing."""
    from tqdm import tqdm

    if "ipykernel" in sys.modules and not options.get("disable"):
        from tqdm.auto import tqdm
    if not is_interactive():
        options |= {"mininterval": _LOG_FILE_INTERVAL, "maxinterval": _LOG_FILE_INTERVAL}
    # Unlike the default class, this one starts no monitor thread, which would outlive the bar.
    bar_class: Any = type("ProgressBar", (tqdm,), {"monitor_interval": 0})
    bar_class.set_lock(threading.RLock())
    return bar_class(miniters=0, **options)


def report_progress(fraction: Array, label: str = "Simulating") -> None:
    """From traced code, show that `fraction` of the work is done. 0 opens a bar, and 1 closes it.

    If standard error is not interactive, it gets `label` on one line and no bar.
    """
    jax.debug.callback(_get_reporter(label).update, fraction)


class _Reporter:
    """The bar of one label, between the callbacks of a computation."""

    def __init__(self, label: str) -> None:
        self._label, self._bar = label, None

    def update(self, fraction: Array) -> None:
        completed = float(fraction)
        # An interrupted computation leaves its bar open.
        if self._bar is not None and (completed >= 1 or (completed == 0 and self._bar.n > 0)):
            self._bar.close()
            self._bar = None
        if self._bar is None and completed == 0:
            bar_format = self._label + " {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
            self._bar = make_progress_bar(
                total=1.0,
                bar_format=bar_format,
                smoothing=0,
                leave=False,
                disable=not is_interactive(),
            )
            if self._bar.disable:
                print(f"{self._label}...", file=sys.stderr)
        if self._bar is not None:
            self._bar.update(max(completed - self._bar.n, 0))


# The calls that open, update and close a bar are traced separately, and share it by its label.
_get_reporter = functools.cache(_Reporter)
