"""Console output: lines of key-value pairs, such as "iter 50: loss 3.2, lr=1e-4".

A line is split at its numbers, and the text before each number ends with that number's key.
"""

import collections
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from ..columns import (
    PRECEDING_STEP,
    VALIDATION_WORDS,
    find_epoch_columns,
    find_loss_columns,
    find_lr_columns,
    find_step_columns,
    is_validation_name,
    match_name,
)
from ..numbers import drop_truncated_row
from .records import tabulate_records

# A number, then its unit. Multipliers and unfinished exponents stay in the number, which is then
# rejected if its column is used.
_NUMBER = re.compile(
    r"(?<![\w.])([-+]?(?:[1-9]\d{0,2}(?:,\d{3})++(?!\d)|\d++|(?=\.\d))(?:\.\d*+)?"
    r"(?:[eE][-+]?\d*+(?![a-zA-Z])|[kKM]\b)?"
    r"|[-+]?(?i:nan|inf|infinity)\b(?! iter))(?:[a-zA-Z%]++(?:/[a-zA-Z]++)?)?"
)
_TEXT_PAIR = re.compile(
    r"""\b(\w++)['"]?(?:=['"]?|: ?['"]|: (?=[\w.-]++ ?[,;|]))([a-zA-Z][\w.-]*+)(?![\w(])['"]?"""
)
# What stands between a key and its number: `loss (nats)': tensor([`.
_ASSIGNMENT = re.compile(r"""(?:\([^()]*\)|\b(?:tensor|[aA]rray|np\.float\d+)\(|[\s:=#'"(\[])*$""")
_KEY = re.compile(r"(?:[^\W\d][\w/.@-]* ){0,5}[^\W\d][\w/.@-]*$")
_MAX_KEY_LENGTH = 100
# "Saved at step" and "INFO step" name the counter, but "time per step" does not.
_COUNTER = re.compile(
    r"(?<!per )(?<!micro )(?<![^ ])((?:global )?step|iter|iteration|epoch|update)$"
)
_VALIDATION_LABEL = re.compile(rf"(?i)(?<![\w/.-])({VALIDATION_WORDS})(?![\w/.-])")


class _Prefix(NamedTuple):
    """The text before a number: its key, pairs with text values, and what the key denotes."""

    key: str
    text_pairs: dict[str, str]
    is_step: bool
    is_loss: bool
    is_lr: bool
    has_validation_label: bool


def parse_console(lines: Sequence[str], requested: Sequence[str]) -> pd.DataFrame:
    """Return a row for each line that has a step, or that has a metric and follows a step."""
    # Lines repeat their keys, so the cache leaves one regular expression call for each line.
    parse_prefix = functools.lru_cache(4096)(functools.partial(_parse_prefix, requested=requested))
    records, preceding_step, last_key = [], None, None
    bar_total = training_bar_total = None
    for line in lines:
        parts = _NUMBER.split(line)
        record, key, is_validation, has_step, has_metric, last_key = (
            {},
            "",
            False,
            False,
            False,
            None,
        )
        for index in range(1, len(parts), 2):
            text, number = parts[index - 1], parts[index].replace(",", "")
            prefix = parse_prefix(text[-_MAX_KEY_LENGTH:])
            record |= prefix.text_pairs
            is_validation |= prefix.has_validation_label
            following, has_counter = parts[index + 1], has_step or "epoch" in record
            is_bar = following.startswith(" [") or (following.startswith("]") and not has_counter)
            if is_bar and text.strip() == "/":
                # "200/2000 [" or "[200/2000]". Bars of another length belong to evaluation.
                if training_bar_total in (None, number):
                    preceding_step, bar_total = parts[index - 2], number
                continue
            if text.strip() == "/" and key:
                key = f"{key} total"
            elif text.strip() == "][" and key == "epoch":
                key, has_step = "step", True
            else:
                key = prefix.key
            if prefix.is_loss and is_validation and not re.search(f"train|{VALIDATION_WORDS}", key):
                key = f"validation {key}"
            if key and key not in record:
                record[key] = number
                has_step |= prefix.is_step
                # Before the first step, an lr is part of the configuration.
                has_metric |= prefix.is_loss or (prefix.is_lr and bool(records))
                if prefix.is_step and _COUNTER.match(key):
                    preceding_step = number
        if has_metric and not has_step:
            training_bar_total = training_bar_total or bar_total
            if preceding_step is not None:
                record[PRECEDING_STEP] = preceding_step
        if has_step or (has_metric and (preceding_step is not None or find_epoch_columns(record))):
            records.append(record | parse_prefix(parts[-1][:_MAX_KEY_LENGTH]).text_pairs)
            last_key = "" if parts[-1] else key
    table = tabulate_records(records, requested)
    if last_key is not None and len(records) > 1:
        # The file ends in a record, with no newline after it.
        table = drop_truncated_row(table, last_key if last_key in table else None)
    table.attrs["default_loss"] = _find_default_loss(table)
    return table


def _parse_prefix(text: str, requested: Sequence[str]) -> _Prefix:
    text_pairs = dict(_TEXT_PAIR.findall(text))
    text = _TEXT_PAIR.sub("|", text).replace("\xa0", " ")
    match = _KEY.search(_ASSIGNMENT.sub("", text))
    key = "" if match is None else re.sub(r"(?<=[a-z])(?=[A-Z])", "_", match[0]).lower()
    if counter := _COUNTER.search(key):
        key = counter[1]
    is_requested = any(match_name([key], name) for name in requested)
    is_step = bool(find_step_columns([key])) or (is_requested and not find_loss_columns([key]))
    is_loss, is_lr = bool(find_loss_columns([key])), bool(find_lr_columns([key]))
    return _Prefix(key, text_pairs, is_step, is_loss, is_lr, bool(_VALIDATION_LABEL.search(text)))


def _find_default_loss(table: pd.DataFrame) -> str | None:
    """Return the training loss that is printed more often than any other."""
    names = [name for name in find_loss_columns(table.columns) if not is_validation_name(name)]
    counts = collections.Counter({name: table[name].count() for name in names}).most_common(2)
    return counts[0][0] if counts and (len(counts) == 1 or counts[0][1] > counts[1][1]) else None
