import io
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from results import RESULTS, curve

import losscast as lc


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_steps_are_sorted_and_step_zero_is_omitted():
    ax = curve([10, 0, 1], [1, 3, 2]).plot()
    (line,) = ax.lines
    assert line.get_xydata().tolist() == [[1, 2], [10, 1]]
    assert (ax.get_xscale(), ax.get_yscale(), ax.get_xlabel()) == ("log", "log", "step")
    assert not ax.collections


def test_train_loss_and_uncertainty_appear_when_they_matter():
    ax = curve([1, 10], [2, 1], train=[2, 0.5], error=0.1).plot(label="SGD", c="red", ls=":")
    assert [line.get_label() for line in ax.lines] == ["SGD, test", "SGD, train"]
    assert [line.get_linestyle() for line in ax.lines] == [":", "--"]
    assert len(ax.collections) == 1


def test_members_of_a_vmap_differ_without_colour():
    ax = curve([[1, 10]] * 3, [[2, 1], [3, 1], [4, 1]]).plot()
    assert len({line.get_marker() for line in ax.lines}) == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("steps", "losses"),
    [(0, 1), (5, 1), ([1, 2], [0, 0]), ([1, 2], [np.nan] * 2), ([1, 2, 3], [1, 1e305, np.inf])],
)
def test_degenerate_curves_plot_without_warnings(steps, losses):
    curve(steps, losses, error=np.inf).plot().figure.savefig(io.BytesIO())


def test_a_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"losscast\[plot\]"):
        curve(1, 1).plot()


PANEL_COUNTS = {"kernels": 4, "optimal_schedule": 2, "exponents": 2}


def get_greyscale_style(line):
    return (
        line.get_linestyle(),
        line.get_marker(),
        line.get_linewidth(),
        line.get_markerfacecolor() == "white",
    )


@pytest.mark.parametrize("name", RESULTS)
def test_every_plot_labels_the_axes_it_is_given_and_needs_no_colour(name):
    figure, axes = plt.subplots(PANEL_COUNTS.get(name, 1))
    assert RESULTS[name]().plot(ax=axes).figure is figure and len(plt.get_fignums()) == 1
    for ax in np.ravel(axes):
        assert ax.get_xlabel() and ax.get_ylabel() and (ax.lines or ax.images)
        labelled_styles = [
            get_greyscale_style(line) for line in ax.lines if not line.get_label().startswith("_")
        ]
        assert len(set(labelled_styles)) == len(labelled_styles)


@pytest.mark.parametrize("name", PANEL_COUNTS)
def test_one_axes_takes_the_first_panel(name):
    ax = plt.subplots()[1]
    RESULTS[name]().plot(ax)
    assert ax.get_xlabel() and (ax.lines or ax.images)


def test_cosines_on_the_same_axes_differ_without_colour():
    result = RESULTS["teacher_student_curve"]()
    ax = result.plot_cosine(result.plot_cosine(label="one"), label="two")
    assert (
        len({get_greyscale_style(line) for line in ax.lines})
        == len(ax.get_legend().get_texts())
        == 2
    )


def test_invalid_ax_raises():
    with pytest.raises(ValueError, match="`ax`"):
        curve(1, 1).plot("loss.png")


def test_y_limits_ignore_a_vanishing_train_loss():
    steps, train, test = np.array([[1, 10, 100], [1, 1e-9, 1e-20], [1, 0.1, 0.5]])
    ax = lc.Curve(steps, train, test, 0 * test, np.zeros(3, int)).plot()
    ax.figure.canvas.draw()
    assert ax.get_ylim() == pytest.approx((1e-4, 2))
