"""Classification of a table's columns by name: step, learning rate, loss, epoch and run."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence

# The step of a console line that has none of its own: that of an earlier line or progress bar.
PRECEDING_STEP = "preceding step"
# In order of preference.
_STEP_NAMES = (
    *("global step", "global steps", "trainer step", "train step", "training step"),
    *("optimizer step", "current step", "current steps", "completed steps", "step", "steps"),
    *("iteration", "iterations", "iter", "iters", "iter num", "it", "update", "updates"),
    *("num updates", "step number", "step num", "step count", "num steps", "batch idx", "batch"),
    PRECEDING_STEP,
)
_RUN_NAMES = ("run", "run name", "run id", "name", "experiment")
# "sec/step" is a rate, whereas "train/step" is a counter in a namespace.
_RATE_NUMERATOR = re.compile(
    r"\b(m?s|m?secs?|seconds?|time|timings?|tok|tokens?|samples?|examples?|images?|\w?flops?)$"
)
_LOSS = re.compile(r"\b(loss|losses|nll|cross entropy)\b(?! (scale|scaler|ppl)\b)")
_LR = re.compile(r"\b(lr\d*|learning ?rate)\b")
# Lightning logs "lr-AdamW-momentum", and configurations hold "peak_lr".
_NOT_LR = re.compile(r"\b(momentum|decay|betas?|min|max|peak|base|initial|final|warmup)\b")
VALIDATION_WORDS = "val|valid|validate|validation|validating|eval|evaluate|evaluation|test|dev"
_VALIDATION = re.compile(rf"\b({VALIDATION_WORDS})\b")


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return `name` in lower case, with single spaces, and without units in brackets.

    >>> normalize_name(" Train/learningRate (Adam)")
    'train learning rate'
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[(\[][^()\[\]]*[)\]]", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def split_run_prefix(name: str) -> tuple[str, str]:
    """Split a Weights & Biases column, "run - metric". Other columns have the run ""."""
    run, _, metric = name.rpartition(" - ")
    return run, metric


def find_step_columns(names: Iterable[str]) -> list[str]:
    """Return the columns that may count updates, in order of preference."""
    ranks = {}
    for name in names:
        metric = split_run_prefix(name)[1]
        namespace, _, leaf = metric.rpartition("/")
        leaf = normalize_name(leaf)
        if leaf in _STEP_NAMES and not _RATE_NUMERATOR.search(normalize_name(namespace)):
            ranks[name] = is_call_counter(name, ()), _STEP_NAMES.index(leaf), bool(namespace)
    return sorted(ranks, key=ranks.__getitem__)


def is_call_counter(name: str, names: Iterable[str]) -> bool:
    """Whether `name` is the counter that Weights & Biases increments in each call of `log`."""
    is_export = name == "Step" and any(split_run_prefix(other)[0] for other in names)
    return is_export or split_run_prefix(name)[1] == "_step"


def find_loss_columns(names: Iterable[str]) -> list[str]:
    return _filter_metrics(names, _LOSS.search)


def find_lr_columns(names: Iterable[str]) -> list[str]:
    return _filter_metrics(names, lambda name: _LR.search(name) and not _NOT_LR.search(name))


def find_epoch_columns(names: Iterable[str]) -> list[str]:
    return _filter_metrics(names, re.compile(r"(train(er)? |current )?(ep|epochs?)").fullmatch)


def find_run_columns(names: Iterable[str]) -> list[str]:
    return _filter_metrics(names, _RUN_NAMES.__contains__)


def _filter_metrics(names: Iterable[str], predicate: Callable[[str], object]) -> list[str]:
    # The run prefix is ignored, because runs are often named after their lr.
    found = [name for name in names if predicate(normalize_name(split_run_prefix(name)[1]))]
    # Weights & Biases exports a band with each curve.
    return [name for name in found if not name.endswith(("__MIN", "__MAX"))]


def is_validation_name(name: str) -> bool:
    return _VALIDATION.search(normalize_name(name)) is not None


def match_name(names: Sequence[str], expected: str) -> list[str]:
    """Return the column `expected`, or else those that differ in case, punctuation or run."""
    if expected in names:
        return [expected]
    normalized = normalize_name(expected)
    found = [name for name in names if normalize_name(name) == normalized]
    return found or _filter_metrics(names, normalized.__eq__)


def find_relevant_columns(names: Sequence[str], requested: Iterable[str]) -> list[str]:
    """Return the columns that are recognized by name, or that the caller has `requested`."""
    finders = find_loss_columns, find_lr_columns, find_step_columns, find_epoch_columns
    found = [name for expected in requested for name in match_name(names, expected)]
    return list(dict.fromkeys(found + [name for find in finders for name in find(names)]))


def format_names(names: Iterable[str]) -> str:
    """Quote every name in full: the user may have to copy one."""
    return ", ".join(map(repr, names))
