"""JSON and JSON Lines, including trainer_state.json and TensorBoard's JSON export."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from .records import tabulate_records

_PREAMBLE = re.compile(r"(?:\s|(?:#|//|```).*)*+")
_OPENING = re.compile(r'(\[\s*)?\{\s*["}]|\[\s*\]|\[\s*\[\s*[\w"]')
_WHITESPACE = re.compile(r"(?:\s|```)*+")
# pandas' parser reads NaN, which marks a divergence, as a missing value. Here it stays text.
_DECODER = json.JSONDecoder(parse_constant=str)


def is_json(text: str) -> bool:
    return _OPENING.match(text, _skip(_PREAMBLE, text, 0)) is not None


def parse_json(text: str, requested: Sequence[str]) -> pd.DataFrame:
    start = _skip(_PREAMBLE, text, 0)
    try:
        documents = _decode_documents(text, start)
    except json.JSONDecodeError as error:
        if not text.startswith('{"', start):
            raise ValueError(f"Line {error.lineno} is not valid JSON: {error.msg}.") from None
        documents = list(_decode_lines(text))
    content = documents[0] if len(documents) == 1 else documents
    if isinstance(content, dict) and "log_history" in content:
        table = _tabulate_list(content["log_history"], requested)
        table.attrs["trainer_loss"] = "loss"
        # The last entry's `train_loss` is a mean over the whole run.
        return table.drop(columns="train_loss", errors="ignore")
    if isinstance(content, dict):
        lists = {name: value for name, value in content.items() if isinstance(value, list)}
        if any(value and isinstance(value[0], dict) for value in lists.values()):
            return _tabulate_list([row for value in lists.values() for row in value], requested)
        if lists:
            return pd.DataFrame({name: pd.Series(x, dtype=object) for name, x in lists.items()})
        content = [content]
    return _tabulate_list(content, requested)


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return position if match is None else match.end()


def _decode_documents(text: str, position: int) -> list[Any]:
    documents = []
    while (position := _skip(_WHITESPACE, text, position)) < len(text):
        document, position = _DECODER.raw_decode(text, position)
        documents.append(document)
    return documents


def _decode_lines(text: str) -> Iterator[Any]:
    """Yield the records of JSON Lines, without comments and truncated records."""
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.count("{") > line.count("}") and not _is_valid(line):
            # A restarted run appends its first record to the line that the killed run truncated.
            line = line[line.rfind(line.partition(":")[0]) :]
            if not _is_valid(line):
                continue
        if line.startswith("{"):
            try:
                yield from _decode_documents(line, 0)
            except json.JSONDecodeError as error:
                raise ValueError(f"Line {number} is not valid JSON: {error.msg}.") from None


def _is_valid(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except json.JSONDecodeError:
        return False
    return True


def _tabulate_list(rows: Any, requested: Sequence[str]) -> pd.DataFrame:
    if isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
        return tabulate_records([_flatten_record(row) for row in rows], requested)
    if isinstance(rows, list) and all(isinstance(row, list) and len(row) == 3 for row in rows):
        return pd.DataFrame(rows, columns=["wall time", "step", "value"], dtype=object)
    raise ValueError(
        'Each JSON record must be an object, such as {"step": 1, "loss": 2.5}, or TensorBoard\'s '
        "[wall time, step, value]."
    )


def _flatten_record(record: dict[str, Any]) -> dict[str, Any]:
    """Join nested names with "/". `pd.json_normalize` would build every column first."""
    flat = {}
    for name, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{name}/{key}": cell for key, cell in _flatten_record(value).items()}
        else:
            flat[name] = str(value) if isinstance(value, list) else value
    return flat
