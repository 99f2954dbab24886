"""Distance jobs on two worker processes, against the same job in this one."""

import os
import time

import numpy as np
import pytest

import workbench as wb

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


@pytest.fixture(autouse=True)
def small_shards():
    with dask.config.set({"array.chunk-size": "6 KiB"}):  # 32 series of 12 float32 samples
        yield


def tied(count, *shape, seed=0):
    """So few values that most distances are tied."""
    return np.random.default_rng(seed).integers(0, 2, (count, *(shape or (12,)))).astype("float32")


def assert_same(actual, expected):
    for ours, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, wanted, strict=True)


def flawed(values):
    values[5:45] = values[5]  # more duplicates than a list holds
    values[[3, 60]] = np.nan
    values[70, 0] = np.inf
    return values


CASES = {
    "ties": (tied(75), tied(300, seed=1), {"metric": "l1"}),
    "itself": (flawed(tied(100)), None, {"metric": "l1"}),
    "nan": (flawed(tied(75)), flawed(tied(80)), {"metric": "l1"}),
    "channels": (tied(40, 2, 6), tied(90, 2, 6, seed=1), {"metric": "l1", "normalize": True}),
    "integers": (tied(40).astype("int64"), tied(50, seed=1), {"metric": "l1"}),
    "narrowed": (tied(40).astype(float) / 3, None, {"metric": "l1", "dtype": "float32"}),
    "ragged": (
        [series[: 12 if row < 40 else 3 + row % 9] for row, series in enumerate(tied(70))],
        None,
        {"metric": "dtw", "radius": "20%"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_workers_give_the_one_process_answer(client, device, case):
    x, y, options = CASES[case]
    options = options | {"device": device}
    expected = wb.cdist(x, y, **options)
    assert_same([wb.cdist(x, y, client=client, **options)], [expected])
    everyone = len(x) - 1 if y is None else len(y)
    for k in (7, everyone):
        assert_same(wb.knn(x, y, k, client=client, **options), wb.knn(x, y, k, **options))


@pytest.mark.parametrize("chunks", [(7, 5), (200, 12), ((1, 0, 150, 49), 12)], ids=str)
def test_dask_arrays_in_any_chunks(client, device, chunks):
    x, y = tied(50), tied(200, seed=1)
    lazy, options = da.from_array(y, chunks), {"metric": "l1", "device": device}
    assert_same(wb.knn(x, lazy, client=client, **options), wb.knn(x, y, **options))
    assert_same(wb.knn(lazy, **options), wb.knn(y, **options))
    matrices = wb.cdist(x, lazy, client=client, **options), wb.cdist(lazy, **options)
    assert all(isinstance(matrix, da.Array) and matrix.npartitions > 1 for matrix in matrices)
    expected = wb.cdist(x, y, **options), wb.cdist(y, **options)
    assert_same(client.compute(matrices, sync=True), expected)


def test_a_lazy_matrix_goes_from_zarr_to_zarr(client, device, tmp_path):
    pytest.importorskip("zarr")
    x = tied(100)
    da.from_array(x, (10, 12)).to_zarr(tmp_path / "x")
    matrix = wb.cdist(da.from_zarr(tmp_path / "x"), metric="l1", device=device)
    client.compute(matrix.to_zarr(tmp_path / "matrix", compute=False), sync=True)
    expected = wb.cdist(x, metric="l1", device=device)
    assert_same([da.from_zarr(tmp_path / "matrix").compute()], [expected])


def test_a_huge_lazy_matrix_reads_nothing_and_has_few_tiles():
    with dask.config.set({"array.chunk-size": "128 MiB"}):
        unreadable = da.zeros((1_000_000, 128), chunks=(500, 128), dtype="int64").map_blocks(
            lambda block: pytest.fail("read"), meta=np.empty((0, 0), "int64")
        )
        matrix = wb.cdist(unreadable, dtype="float32")
        assert wb.cdist(unreadable[:9]).dtype == np.float64
    assert matrix.shape == (1_000_000, 1_000_000)
    assert matrix.npartitions < 40_000


def test_out_and_empty_input(client, tmp_path):
    x = tied(70)
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "float32", (70, 70))
    assert wb.cdist(x, metric="l1", out=out, client=client) is out
    assert_same([np.asarray(out)], [wb.cdist(x, metric="l1")])
    assert wb.cdist(x[:0], x, client=client).shape == (0, 70)
    assert wb.cdist(da.from_array(x), x[:0]).compute().shape == (70, 0)
    assert_same(wb.knn(x[:0], x, client=client), wb.knn(x[:0], x))


@pytest.mark.parametrize(
    "arguments",
    [
        {"k": 70},
        {"k": 2.0},
        {"Y": tied(9, 5)},
        {"Y": tied(9)[0]},
        {"Y": np.full((9, 12), 2**60)},
        {"Y": np.ones((9, 12), complex)},
        {"dtype": "float16"},
        {"device": "abacus"},
    ],
)
def test_errors_are_those_of_one_process(client, arguments):
    with pytest.raises((TypeError, ValueError)) as expected:
        wb.knn(tied(70), **arguments)
    lazy = {name: da.from_array(a) if name == "Y" else a for name, a in arguments.items()}
    for given in (arguments, lazy):
        with pytest.raises(expected.type) as actual:
            wb.knn(tied(70), client=client, **given)
        assert str(actual.value) == str(expected.value)


def test_what_workers_cannot_do_is_refused(client):
    lazy = da.from_array(tied(9))
    with pytest.raises(TypeError, match="client must be"):
        wb.knn(tied(9), client="scheduler")
    with pytest.raises(ValueError, match="streams"):
        wb.cdist(tied(9), stream=0, client=client)
    with pytest.raises(ValueError, match="to_zarr"):
        wb.cdist(lazy, out=np.empty((9, 9), "float32"))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        wb.cdist(lazy[lazy[:, 0] > 0])


def test_a_workers_warning_arrives_with_the_row_in_the_whole_input(client, recwarn):
    y = tied(100) + 1
    y[77] = 0
    wb.knn(y[:5], y, metric="cosine", client=client)
    deadline = time.monotonic() + 30  # warnings travel apart from results
    while not any("row 77 of Y" in str(warning.message) for warning in recwarn):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_worker_may_die_part_way(client, device, tmp_path):
    def die_once(block, block_id=None):
        if block_id[0] == 7 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return block

    x, y = tied(100), tied(320, seed=1)
    lazy = da.from_array(y, (32, 12)).map_blocks(die_once, meta=y[:0])
    found = wb.knn(x, lazy, 9, "l1", device=device, client=client)
    assert (tmp_path / "died").exists()
    assert_same(found, wb.knn(x, y, 9, "l1", device=device))
