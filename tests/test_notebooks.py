"""Each notebook runs in a real kernel, and is saved with the outputs of a complete run."""

import os
import re
from pathlib import Path

import jax
import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
for_each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
WIDGET_TEST_CODE = """
import numpy as np

for name, slider in sliders.items():
    before = bytes(picture.value)
    slider.value *= 1.5
    assert bytes(picture.value) != before, name

# An exception in a widget's callback does not fail the cell, but leaves the picture unchanged.
pictures = set()
with jax.no_tracing():
    for optimizer in selectors["optimizer"].options:
        for schedule in selectors["schedule"].options:
            selectors["optimizer"].value, selectors["schedule"].value = optimizer, schedule
            assert np.isfinite(line.get_ydata()).all(), (optimizer, schedule)
            assert bytes(picture.value) not in pictures, (optimizer, schedule)
            pictures.add(bytes(picture.value))
"""


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def count_plots(notebook):
    """Return the number of plots in each code cell."""
    return [
        sum("image/png" in output.get("data", {}) for output in cell.outputs)
        for cell in get_code_cells(notebook)
    ]


def get_output_text(notebook):
    outputs = [output for cell in get_code_cells(notebook) for output in cell.outputs]
    return "\n".join(
        output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs
    )


@for_each_notebook
def test_notebook_runs_and_reproduces_saved_plot_counts(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    saved = count_plots(notebook)
    if "sliders = " in "".join(cell.source for cell in notebook.cells):
        notebook.cells.append(nbformat.v4.new_code_cell(WIDGET_TEST_CODE))
        saved.append(0)
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": jax.config.values["jax_compilation_cache_dir"] or "",
        "IPYTHONDIR": str(tmp_path / "ipython"),
        "MPLBACKEND": "inline",
    }
    NotebookClient(notebook, timeout=900).execute(cwd=str(tmp_path), env=environment)
    assert count_plots(notebook) == saved
    assert not re.search(r"\bnan\b", get_output_text(notebook))


@for_each_notebook
def test_notebook_is_saved_with_plots_and_clean_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = get_code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert sum(count_plots(notebook)) >= 2
    assert not any(output.get("name") == "stderr" for cell in cells for output in cell.outputs)
    assert not any("execution" in cell.metadata for cell in cells)
    assert not re.search(r"(?<![\w.)])/\w+/\w+", get_output_text(notebook)), "an absolute path"
    assert path.stat().st_size < 500_000
