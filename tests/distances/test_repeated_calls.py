"""A layout of device arrays is checked once. Every call must still give the usual answer."""

import numpy as np
import pytest

import workbench as wb
from workbench.distances import job


@pytest.fixture
def arrays(gpu):
    job._one_launch.cache_clear()
    random = np.random.default_rng(0)

    def arrays(*shape, dtype="float32"):
        values = random.standard_normal(shape).astype(dtype)
        with gpu:
            return values, gpu.default_stream.upload(values)

    return arrays


@pytest.mark.parametrize("metric", ["l1", "dtw", "cosine"])
@pytest.mark.parametrize("shape", [(8,), (2, 4)])
def test_new_values_in_a_known_layout(arrays, metric, shape):
    for dtype in ("float32", "float32", "float16"):
        (a, x), (b, y) = arrays(40, *shape), arrays(34, *shape, dtype=dtype)
        for host, resident in [
            ((a, b), (x, y)),
            ((a, None), (x, None)),
            ((a[::2], b), (x[::2], y)),
        ]:
            expected = wb.cdist(*host, metric, device="cuda")
            assert np.array_equal(wb.cdist(*resident, metric).get(), expected)


def test_a_bad_layout_is_refused_every_time(arrays):
    x, y = arrays(5, 8)[1], arrays(5, 9)[1]
    assert wb.cdist(x[:0], x).shape == (0, 5)
    for _ in range(2):
        with pytest.raises(ValueError, match="lengths differ"):
            wb.cdist(x, y)
        with pytest.raises(ValueError, match="a single series"):
            wb.cdist(x[0])


def test_a_large_job_is_still_cut_into_blocks(arrays, cut_into_blocks):
    values, x = arrays(70, 8)
    expected = wb.cdist(values, device="cuda")
    cut_into_blocks(32)
    assert job.matrix_at_once(x, None, job.Metric("euclidean"), None) is None
    assert np.array_equal(wb.cdist(x).get(), expected)
