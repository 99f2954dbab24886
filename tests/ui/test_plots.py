import numpy as np
import pandas as pd
import pytest

import workbench as wb

BAD_MATH = r"$\nothing{$"  # matplotlib raises if it reads this as mathematics


def pixels(plot):
    assert plot.png().startswith(b"\x89PNG")
    return plot.axes[0].images[0].get_array().filled(np.nan)


def gaps(values):
    return np.abs(np.subtract.outer(values, values)).astype(float)


def test_heatmap_groups_by_class_and_keeps_labels_as_text():
    plot = wb.ui.heatmap(gaps([5, 0, 6, 1]), ["b", BAD_MATH, "b", BAD_MATH], title=BAD_MATH)
    assert np.array_equal(pixels(plot), gaps([0, 1, 5, 6]))
    assert list(plot.axes[0].get_xticks()) == [1, 3]


def test_heatmap_groups_by_cluster_despite_nan():
    distances = gaps([0, 10, 1, 11, 3, np.nan])
    beside = np.diagonal(pixels(wb.ui.heatmap(distances, cluster=True)), 1)
    assert np.count_nonzero(beside <= 3) == 3


def test_heatmap_samples_a_huge_matrix_and_says_so():
    distances = np.broadcast_to(np.arange(200_000.0), (200_000, 200_000))
    plot = wb.ui.heatmap(distances, np.arange(200_000) % 3)
    assert list(pixels(plot)[0, [0, -1]] % 3) == [0, 2]
    assert "500 of 200,000" in plot.axes[0].get_xlabel()


def test_heatmap_reads_a_matrix_on_the_gpu(gpu):
    torch = pytest.importorskip("torch")
    distances, labels = gaps(np.arange(700) ** 2), np.arange(700) % 3
    plot = wb.ui.heatmap(torch.as_tensor(distances, device=gpu.name), labels)
    assert np.array_equal(pixels(plot), pixels(wb.ui.heatmap(distances, labels)))


@pytest.mark.parametrize(
    ("shape", "labels", "cause"),
    [((3,), None, "matrix"), ((2, 3), [1, 2], "against itself"), ((2, 2), [1, 2, 3], "3 labels")],
)
def test_heatmap_refuses(shape, labels, cause):
    with pytest.raises(ValueError, match=cause):
        wb.ui.heatmap(np.ones(shape), labels)


def test_nearest_draws_ragged_neighbours_but_not_the_series_itself(device):
    nan = np.nan
    series = wb.SeriesSet([[0, 1, nan], [9, 9, 9], [0, 1, 2], [0, 1, 1]], labels=[BAD_MATH] * 4)
    plot = wb.ui.nearest(series, 0, k=2, metric="dtw", device=device)
    plot.png()
    assert [list(line.get_ydata()) for line in plot.axes[0].lines] == [[0, 1], [0, 1, 1], [0, 1, 2]]
    from_end = wb.ui.nearest(series, -4, k=1, metric="dtw", device=device)
    assert list(from_end.axes[0].lines[1].get_ydata()) == [0, 1, 1]


def test_local_filters_puts_each_filter_at_its_position():
    weight = np.random.default_rng(0).normal(size=(3, 4, 2, 2, 2, 3))
    picture = wb.ui.local_filters(weight, 1).axes[0].images[0].get_array()
    assert picture.shape == (6, 12) and (picture[4:, 3:6] == weight[2, 1, 1, 0]).all()
    with pytest.raises(ValueError, match="OH, OW"):
        wb.ui.local_filters(weight[0, 0])


def test_curves_show_the_run_and_the_baseline():
    run = pd.DataFrame({"epoch": [1, 2], "loss": [9, 7], "ndcg@100": [0.1, 0.3], "seconds": 1})
    plot = wb.ui.curves(run, baseline=0.5)
    plot.png()
    loss, metric = ([list(line.get_ydata()) for line in axes.lines] for axes in plot.axes)
    assert (loss, metric[0], metric[-1]) == ([[9, 7]], [0.5, 0.5], [0.1, 0.3])
    assert plot.axes[1].get_ylim()[1] > 0.5
    with pytest.raises(ValueError, match="validation"):
        wb.ui.curves(run[["epoch", "loss"]], baseline=0.5)


def test_sweep_heatmap_averages_other_settings_and_marks_failures():
    def score(lr, kind, seed):
        return {"score": seed + 1 / lr if kind == "a" else seed}

    results = wb.sweep(score, {"lr": [0, 0.5], "kind": ["a", BAD_MATH], "seed": [0, 2]})
    plot = wb.ui.sweep_heatmap(results, "lr", "kind", "score")
    assert np.array_equal(pixels(plot), [[np.nan, 3], [1, 1]], equal_nan=True)
    assert "failed" in [text.get_text() for text in plot.axes[0].texts]
