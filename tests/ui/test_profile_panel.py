"""Profiles on the screen: plots, and the panel."""

import pandas as pd
import pytest

import workbench as wb
from workbench.profiling import Profile

HOSTILE = r"$\frac$<img src=x>"
LOG = f"75.00% 3ms 1 3ms 3ms 3ms slow\n25.00% 1ms 2 500us 500us 500us {HOSTILE}"


@pytest.fixture(scope="module")
def dsstne():
    return wb.read_profile(wb.datasets.profile("dsstne-movielens"))


def labels(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


def test_bars_keep_the_sections_apart(dsstne):
    gpu, api = dsstne.plot(top=5).axes
    assert labels(gpu)[4] == "kSGDUpdateWeights_kernel" and len(labels(api)) == 5
    assert api.patches[0].get_width() == pytest.approx(82.61, abs=0.01)
    with pytest.raises(ValueError, match="no rows"):
        wb.parse_profile("").plot()


def test_names_stay_text_in_plots_and_findings(dsstne):
    prof = wb.parse_profile(LOG)
    for plot in (prof.plot(), wb.compare(dsstne, prof).plot(top=2)):
        assert labels(plot.axes[0])[-1] == HOSTILE.replace("$", r"\$") and plot.png()
    for html in (prof._repr_html_(), prof.findings()._repr_html_()):
        assert "&lt;img src=x&gt;" in html and "<img" not in html


def test_a_comparisons_plot_starts_with_the_totals(dsstne):
    before, after = wb.compare(dsstne, wb.parse_profile(LOG)).plot().axes[0].lines
    assert [before.get_xdata()[0], after.get_xdata()[0]] == pytest.approx([33.741, 0.004], 1e-4)


def test_the_panel_filters_sorts_and_takes_a_log(dsstne):
    panel = wb.ui.ProfilePanel(dsstne)
    panel.controls["filter"].value = "MEMSET"
    panel.controls["sort"].value = "Avg"
    assert list(panel.wait().rows["name"]) == ["[CUDA memset]", "cudaMemset", "cudaMemsetAsync"]
    panel.controls["filter"].value = "(*"
    assert panel.wait().rows.empty
    panel.controls["filter"].value = ""
    panel.controls["log"].value = LOG
    assert list(panel.wait().rows["name"]) == ["slow", HOSTILE]
    panel.controls["log"].value = ""
    assert panel.wait().profile is dsstne


def test_the_panel_with_nothing_too_much_or_the_wrong_thing():
    assert wb.ui.ProfilePanel().rows.empty
    events = pd.DataFrame({"section": "gpu", "name": map(str, range(999)), "start_ns": 0})
    assert "200 of 999" in wb.ui.ProfilePanel(Profile().fill(events.assign(end_ns=5))).status.value
    with pytest.raises(TypeError, match="read_profile"):
        wb.ui.ProfilePanel("log.txt")
