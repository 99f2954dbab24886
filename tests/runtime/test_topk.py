"""The GPU's top-k against a stable sort, for each of its three methods."""

import numpy as np
import pytest

from workbench.runtime.topk_cuda import Lists, smallest


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [1, 32, 33, 256, 257, 1500, 17_000, 20_010])
def test_two_blocks_of_columns_give_the_stable_order(gpu, k, dtype):
    rng = np.random.default_rng(k)
    values = rng.integers(-3000, 3000, (3, 20_011)).astype(dtype)  # with many ties
    values[0] = np.sort(values[0])[::-1]
    values[1, rng.random(20_011) < 0.3] = np.nan
    values[2, :99] = np.inf
    stream = gpu.default_stream
    with gpu:
        lists, on_device = Lists.empty(stream, 3, k, values.dtype), stream.upload(values)
        smallest(stream, on_device[:, :701], lists, skip=700)
        smallest(stream, on_device[:, 701:], lists, first=701, skip=700, merge=True)
    order = np.argsort(values, kind="stable")
    expected = np.array([row[row != 700 + i][:k] for i, row in enumerate(order)])
    assert np.array_equal(lists.indices.get(), expected)
    assert np.array_equal(
        lists.values.get(), np.take_along_axis(values, expected, 1), equal_nan=True
    )
