"""The scalars of a TensorBoard event file."""

import math
import struct
from collections.abc import Iterator
from typing import Any

import pandas as pd

# A TFRecord is the payload's length and its checksum, then the payload and its checksum.
_HEADER, _CHECKSUM_SIZE = struct.Struct("<QI"), 4
# By TensorFlow's DataType: DT_FLOAT and DT_DOUBLE.
_TENSOR_FORMATS = {1: struct.Struct("<f"), 2: struct.Struct("<d")}


def is_event_file(content: bytes) -> bool:
    """Whether the first record holds the version string that every writer starts with."""
    return b"brain.Event:" in content[:64]


def parse_events(content: bytes) -> pd.DataFrame:
    """Return rows of step, tag and value. A truncated last record is dropped."""
    from google.protobuf.message import DecodeError
    from tensorboardX.proto import event_pb2

    rows = []
    try:
        for payload in _split_records(content):
            event = event_pb2.Event.FromString(payload)  # pyright: ignore[reportAttributeAccessIssue]
            for value in event.summary.value:
                if (scalar := _get_scalar(value)) is not None:
                    rows.append((event.step, value.tag, "NaN" if math.isnan(scalar) else scalar))
    except DecodeError:
        raise ValueError("The event file is corrupt. Copy it from the run again.") from None
    return pd.DataFrame(rows, columns=["step", "tag", "value"], dtype=object)


def _split_records(content: bytes) -> Iterator[bytes]:
    position = 0
    while (start := position + _HEADER.size) <= len(content):
        end = start + _HEADER.unpack_from(content, position)[0]
        if (position := end + _CHECKSUM_SIZE) <= len(content):
            yield content[start:end]


def _get_scalar(value: Any) -> float | None:
    """PyTorch writes a `simple_value`, and TensorFlow 2 and Flax a tensor of rank 0."""
    if value.HasField("simple_value"):
        return value.simple_value
    tensor = value.tensor
    if tensor.tensor_shape.dim or (layout := _TENSOR_FORMATS.get(tensor.dtype)) is None:
        return None
    if len(tensor.tensor_content) == layout.size:
        return layout.unpack(tensor.tensor_content)[0]
    return next(iter(tensor.float_val or tensor.double_val), None)
