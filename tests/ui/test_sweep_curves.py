import numpy as np
import pytest

import workbench as wb


def test_curves_average_other_settings_and_leave_a_gap_for_failures():
    grid = {"lr": [0, 0.5, 1], "kind": ["_a", r"$\frac$"], "seed": [0, 2]}
    results = wb.sweep(lambda lr, kind, seed: {"score": len(kind) / lr + seed}, grid)
    plot = wb.ui.sweep_curves(results, "lr", "score", by="kind")
    curves = [line.get_ydata() for line in plot.axes[0].lines]
    np.testing.assert_array_equal(curves, [[np.nan, 15, 8], [np.nan, 5, 3]])
    assert len(plot.legends[0].texts) == 2
    assert plot.png()
    (line,) = wb.ui.sweep_curves(results, "kind", "score").axes[0].lines
    assert line.get_ydata().tolist() == [4, 11.5]
    with pytest.raises(ValueError, match="no column 'loss'"):
        wb.ui.sweep_curves(results, "lr", "loss")
