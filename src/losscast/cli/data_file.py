"""Read a user's arrays from an .npz file."""

import os
import zipfile
import zlib
from pathlib import Path

import numpy as np

from ..problems.dataset import Dataset

_ARRAY_NAMES = ("x", "kernel", "y", "x_test", "kernel_test", "y_test")
_SAVE_HINT = "Save it with np.savez(file, x=x, y=y), and add x_test and y_test if you have them."


def read_dataset(path: Path, ridge: float) -> Dataset:
    """Read x (or kernel), y, and their _test counterparts. X and x_train are aliases of x."""
    if not os.path.isfile(path):
        raise ValueError(f"--data: there is no file '{path}'.")
    if not zipfile.is_zipfile(path):
        raise ValueError(f"--data: '{path}' is not an .npz file. {_SAVE_HINT}")
    arrays = {}
    with np.load(path, allow_pickle=False) as file:
        listing = ", ".join(file.files) or "no arrays"
        for stored_name in file.files:
            name = stored_name.lower().removesuffix("_train")
            if name in arrays:
                raise ValueError(f"--data: '{path}' holds {listing}, two of which mean {name}.")
            if name in _ARRAY_NAMES:
                try:
                    arrays[name] = file[stored_name]
                except (ValueError, zipfile.BadZipFile, zlib.error) as error:
                    raise ValueError(
                        f"--data: {stored_name} in '{path}' is not an array of numbers ({error})."
                    ) from None
    inputs = "kernel" if "kernel" in arrays else "x"
    if not {inputs, "y"} <= set(arrays) <= {inputs, "y", f"{inputs}_test", "y_test"}:
        raise ValueError(
            f"--data needs x (or kernel) and y, but '{path}' holds {listing}. {_SAVE_HINT}"
        )
    test = arrays.get(f"{inputs}_test"), arrays.get("y_test")
    return Dataset(arrays[inputs], arrays["y"], *test, ridge=ridge, kernel=inputs == "kernel")
