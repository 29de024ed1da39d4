"""A table from records, each a mapping from names to cells."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ..columns import find_relevant_columns

# Every name becomes a dense column, so an unbounded count would take quadratic memory.
MAX_COLUMNS = 256


def tabulate_records(
    records: Sequence[Mapping[str, Any]], requested: Sequence[str]
) -> pd.DataFrame:
    """Keep up to `MAX_COLUMNS` names: the relevant ones, then the most frequent."""
    counts = collections.Counter(itertools.chain.from_iterable(records))
    frequent = [name for name, _ in counts.most_common()]
    kept = set([*find_relevant_columns(frequent, requested), *frequent][:MAX_COLUMNS])
    return pd.DataFrame(records, columns=[name for name in counts if name in kept], dtype=object)
