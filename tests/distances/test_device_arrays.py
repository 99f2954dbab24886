"""Distances on data that is already on the GPU, and the tilings that only large jobs reach."""

import numpy as np
import pytest
from scipy.spatial import distance

import workbench as wb
from workbench.distances import blocks, cuda, cuda_plans


@pytest.fixture
def torch(gpu):
    return pytest.importorskip("torch")


@pytest.fixture
def upload(gpu):
    def upload(values):
        with gpu:
            return gpu.default_stream.upload(values)

    return upload


def series(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("work", [10**9, 20_000])
def test_device_data_gives_the_hosts_answers_on_the_device(upload, monkeypatch, work):
    x = series(300, 40)
    on_host = [wb.cdist(x, device="cuda"), wb.pdist(x, device="cuda"), *wb.knn(x, device="cuda")]
    monkeypatch.setattr(blocks, "WORK_PER_MULTIPROCESSOR", work)
    x = upload(x)
    for result, expected in zip([wb.cdist(x), wb.pdist(x), *wb.knn(x)], on_host, strict=True):
        assert hasattr(result, "__cuda_array_interface__")
        assert np.array_equal(result.get(), expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "int64"])
def test_strides_and_types(upload, dtype):
    x = (np.abs(series(70, 2, 90)) * 50).astype(dtype)
    flat = x[::-2, :, 1::3].reshape(35, -1)
    result = wb.cdist(upload(x)[::-2, :, 1::3], x[:9, :, 1::3], "l1")
    assert result.dtype == ("float32" if dtype.startswith("float") else "float64")
    assert_close(result.get(), distance.cdist(flat, x[:9, :, 1::3].reshape(9, -1), "cityblock"))


def test_out_may_be_part_of_a_device_array(upload):
    x, whole = series(70, 40), upload(np.zeros((70, 99), np.float32))
    wb.cdist(x, out=whole[:, 3:73])
    assert_close(whole.get(), np.pad(distance.cdist(x, x), [(0, 0), (3, 26)]))


def test_what_cannot_be_done_with_device_data(upload):
    x = upload(series(8, 8))
    with pytest.raises(ValueError, match="shares memory"):
        wb.cdist(x, out=x)
    with pytest.raises(ValueError, match="runs on cpu"):
        wb.cdist(x, device="cpu")


def test_pytorch_tensors_in_and_out(torch):
    x = torch.randn(40, 70, device="cuda", requires_grad=True)
    result = wb.cdist(x.T, x.T[:50].bfloat16(), "l1")
    tensor = torch.as_tensor(result, device="cuda")
    assert tensor.data_ptr() == result.pointer
    assert_close(tensor.cpu(), torch.cdist(x.T, x.T[:50].bfloat16().float(), p=1).detach().cpu())


@pytest.mark.parametrize("explicit", [False, True])
def test_work_keeps_its_place_on_the_callers_stream(torch, explicit):
    x, stream = torch.zeros(3000, 512, device="cuda"), torch.cuda.Stream()
    y = torch.zeros_like(x)
    torch.as_tensor(wb.cdist(x, y, "l1", stream=stream), device="cuda").sum()  # loads the kernels
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
    with torch.cuda.stream(None if explicit else stream):
        result = wb.cdist(x, y, "l1", stream=stream if explicit else None)
    with torch.cuda.stream(stream):
        assert (torch.as_tensor(result, device="cuda") == 512).all()


def test_cupy_arrays_in_and_out(gpu):
    cupy = pytest.importorskip("cupy")
    x = series(70, 80)
    with cupy.cuda.Stream(non_blocking=True):
        result = wb.cdist(cupy.asarray(x)[:, ::2])
        in_cupy = cupy.asarray(result).get()
    assert_close(in_cupy, distance.cdist(x[:, ::2], x[:, ::2]))
    assert np.array_equal(result.get(), in_cupy)  # though its stream is gone


def test_more_than_two_billion_distances(gpu, upload):
    n = 46_400
    if gpu.memory_bytes < 12 << 30:
        pytest.skip("needs 12 GB of GPU memory")
    x = np.arange(n, dtype=np.float32)[:, None]
    result = wb.cdist(upload(x), metric="l1")
    assert result[46_340, 41_708:].get()[0] == 4632
    assert np.array_equal(result[n - 3 :].get(), abs(x[n - 3 :] - x.T))


@pytest.mark.parametrize(
    "name", [n for n, t in vars(cuda_plans).items() if type(t) is cuda_plans.Tiling]
)
@pytest.mark.parametrize(("metric", "length"), [("l1", 15), ("euclidean", 260), ("l1", 4100)])
def test_every_tiling_gives_the_same_bits(gpu, monkeypatch, name, metric, length):
    x, y = series(203, length), series(391, length, seed=1)
    if name == "MEDIUM_SHORT":
        x = x.astype(np.float64)  # the one that float64 gets
    y[100:140] = x[:40] = 0
    y[7] *= 1e20

    tiling = getattr(cuda_plans, name)
    if tiling.packed and gpu.target != "sm_90a":
        pytest.skip("needs Hopper's copy engine")

    def forget_plans():
        cuda_plans.plan_pairwise.cache_clear()
        cuda.bind_pairwise.cache_clear()

    def results():
        forget_plans()
        found = [wb.cdist(x, y, metric, device="cuda"), wb.cdist(y, metric=metric, device="cuda")]
        if name.startswith("LARGE"):
            found += wb.knn(x, y, 7, metric, device="cuda")
        forget_plans()
        return found

    monkeypatch.setattr(cuda, "keeps_lists", lambda *_: True)
    expected = results()
    assert_close(expected[0], distance.cdist(x, y, metric.replace("l1", "cityblock")))
    monkeypatch.setattr(cuda_plans, "choose_tiling", lambda *job: tiling)
    for result, wanted in zip(results(), expected, strict=True):
        assert np.array_equal(result, wanted)


@pytest.mark.parametrize("radius", [None, 40])
def test_every_wavefront_gives_the_same_bits(gpu, monkeypatch, radius):
    x = [series(length, seed=length) for length in (1, 37, 300, 600, 2100)]
    x += [x[2].copy(), x[2] * np.float32(1e-30), x[1] * np.float32(1e-30)]
    expected = wb.cdist(x, metric="dtw", radius=radius, device="cuda")
    assert_close(expected, wb.cdist(x, metric="dtw", radius=radius, device="cpu"))
    for choice in [(1, 8), (4, 26), (32, 4), (128, 4), (512, 4)]:
        monkeypatch.setattr(cuda, "plan_wavefront", lambda *job, choice=choice: choice)
        assert np.array_equal(wb.cdist(x, metric="dtw", radius=radius, device="cuda"), expected)
