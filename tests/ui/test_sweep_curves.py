from dataclasses import make_dataclass

import numpy as np
import pytest

import workbench as wb


def test_curves_average_other_settings_and_leave_a_gap_for_failures():
    grid = {"lr": [0, 0.5, 1], "kind": ["_a", r"$\frac$"], "seed": [0, 2]}
    results = wb.sweep(lambda lr, kind, seed: {"score": len(kind) / lr + seed}, grid)
    plot = wb.ui.sweep_curves(results, "lr", "score", by="kind")
    curves = [line.get_ydata() for line in plot.axes[0].lines]
    np.testing.assert_array_equal(curves, [[np.nan, 5, 3], [np.nan, 15, 8]])
    assert len(plot.legends[0].texts) == 2
    assert plot.png()
    (line,) = wb.ui.sweep_curves(results, "kind", "score").axes[0].lines
    assert line.get_ydata().tolist() == [4, 11.5]
    with pytest.raises(ValueError, match="no column 'loss'"):
        wb.ui.sweep_curves(results, "lr", "loss")


@pytest.mark.parametrize(
    "values",
    [["2%", "10%"], [None, "a", 2], [0, 3, None], [[8, 4], [2]], [wb.SGD(0.1), wb.Adam(0.1)]],
)
def test_settings_of_any_kind_are_drawn_in_the_grids_order(values):
    results = wb.sweep(lambda a, b: {"score": values.index(a) + b}, {"a": values, "b": [0, 10]})
    scores = np.add.outer([0, 10], range(len(values))).tolist()
    curves = wb.ui.sweep_curves(results, "a", "score", by="b").axes[0]
    heatmap = wb.ui.sweep_heatmap(results, "a", "b", "score").axes[0]
    assert [line.get_ydata().tolist() for line in curves.lines] == scores
    assert heatmap.images[0].get_array().tolist() == scores
    for axes in (curves, heatmap):
        names = ["SGD lr=0.1", "Adam lr=0.1"] if hasattr(values[0], "lr") else [*map(str, values)]
        assert [label.get_text().replace("\n", " ") for label in axes.get_xticklabels()] == names


@pytest.mark.parametrize(
    "values", [[wb.SGD, wb.Adam], [*map(make_dataclass("Mask", ["cells"]), np.eye(2))]]
)
def test_classes_and_users_own_dataclasses_are_settings_too(values):
    results = wb.sweep(lambda a, b: {"score": b}, {"a": values, "b": [4]})
    assert wb.ui.sweep_curves(results, "a", "score").axes[0].lines[0].get_ydata().tolist() == [4, 4]
