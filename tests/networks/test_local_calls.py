"""The ways into a layer: kinds and layouts of array, threads, streams, and bad input."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from local_formulas import Case, assert_close

import workbench as wb
from workbench.networks import cpu
from workbench.networks.geometry import fit_window
from workbench.runtime import DeviceArray

CASE = Case((33, 7, 5, 5), 17, (3, 3), (2, 2), ((1, 1), (1, 1)), activation="ramp")
X, WEIGHT, BIAS, DY = CASE.arrays()
Y = CASE.forward(X, WEIGHT, BIAS).astype(np.float32)
EXPECTED = Y, *CASE.backward(DY, X, WEIGHT, Y)


def step(x=X, weight=WEIGHT, bias=BIAS, dy=DY, accumulate=None, **options):
    options = CASE.settings | options
    y = wb.local2d(x, weight, bias, **options)
    return y, *wb.local2d_backward(dy, x, weight, y, accumulate=accumulate, **options)


def assert_right(results, kind=np.ndarray):
    for result, expected in zip(results, EXPECTED, strict=True):
        assert type(result) is kind
        assert_close(result, expected)


def upload(gpu, *arrays):
    with gpu:
        return [gpu.default_stream.upload(array) for array in arrays]


def read_only(array):
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    "convert",
    [np.asfortranarray, np.float64, np.ndarray.tolist, read_only, lambda a: a.astype(">f4")],
)
def test_host_data_in_any_form(device, convert):
    assert_right(step(*map(convert, (X, WEIGHT, BIAS, DY)), device=device))


def test_inputs_are_left_alone(device):
    copies = [each.copy() for each in (X, WEIGHT, BIAS, DY)]
    step(*copies, device=device)
    assert [each.tobytes() for each in copies] == [each.tobytes() for each in (X, WEIGHT, BIAS, DY)]


def test_device_data_gives_device_data(gpu):
    assert_right(step(*upload(gpu, X, WEIGHT, BIAS, DY)), DeviceArray)
    assert_right(step(*upload(gpu, np.float64(X))), DeviceArray)
    with pytest.raises(ValueError, match="the call runs on cpu"):
        step(*upload(gpu, X), device="cpu")


def test_strided_device_data(gpu):
    def cropped(array):
        (larger,) = upload(gpu, np.pad(array, 1, constant_values=np.nan))
        return larger[(slice(1, -1),) * array.ndim]

    assert_right(step(*map(cropped, (X, WEIGHT, BIAS, DY))), DeviceArray)
    (last,) = upload(gpu, X.transpose(0, 2, 3, 1))
    assert_right(step(last.view(X.shape, tuple(map(last.stride, (0, 3, 1, 2))))), DeviceArray)


def test_accumulation_on_the_device(gpu):
    sums = upload(gpu, X, WEIGHT, BIAS)
    results = step(*upload(gpu, X, WEIGHT), accumulate=sums)[1:]
    for result, total, start, change in zip(results, sums, (X, WEIGHT, BIAS), EXPECTED[1:]):
        assert result is total
        assert_close(result, start + change)
    with pytest.raises(ValueError, match="shares memory"):
        step(sums[0], accumulate=sums)


def test_an_empty_batch(device):
    y, dx, dweight, dbias = step(X[:0], dy=DY[:0], device=device)
    assert (y.shape, dx.shape) == (Y[:0].shape, X[:0].shape)
    assert_close(dweight, 0 * WEIGHT)
    assert_close(dbias, 0 * BIAS)
    results = step(X[:0], dy=DY[:0], accumulate=[None, WEIGHT.copy(), None], device=device)
    assert_close(results[2], WEIGHT, 0)


def test_two_threads_at_once(device):
    def scaled(scale):
        return [step(dy=DY * scale, device=device)[2] / scale for _ in range(5)]

    with ThreadPoolExecutor(2) as pool:
        for results in pool.map(scaled, [1, 4]):
            for dweight in results:
                assert_close(dweight, EXPECTED[2])


def test_two_streams_at_once(gpu):
    def scaled(scale):
        arrays, stream = upload(gpu, X, WEIGHT, BIAS, DY * scale), gpu.stream(("local", scale))
        return [step(*arrays, stream=stream.handle)[2] for _ in range(5)]

    with ThreadPoolExecutor(2) as pool:
        for scale, results in zip([1, 4], pool.map(scaled, [1, 4])):
            for dweight in results:
                assert_close(dweight, EXPECTED[2] * scale)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        CASE,
        Case((70, 90, 4, 5), 50, (3, 3)),
        Case((3, 1300, 1, 1), 31, (1, 1)),
        Case((5, 9, 6, 7), 4, (3, 3)),
        Case((23, 2, 1, 90), 1, (1, 9), (1, 6), ((0, 0), (4, 4))),
    ],
    ids=str,
)
def test_the_cpu_gives_the_same_bits_on_any_number_of_threads(monkeypatch, case, shared):
    x, weight, bias, dy = case.arrays()
    layer = fit_window(case.x[1:], case.filters, case.window, case.stride, case.padding, 1, shared)
    ours = (weight[0, 0], bias[:, 0, 0].copy()) if shared else (weight, bias)
    if shared:
        weight, bias = np.broadcast_to(ours[0], weight.shape), ours[1][:, None, None]
    y = case.forward(x, weight, bias).astype(np.float32)
    dx, dweight, dbias = case.backward(dy, x, weight, y)
    expected = y, dx, *((dweight.sum((0, 1)), dbias.sum((1, 2))) if shared else (dweight, dbias))

    monkeypatch.setattr(cpu, "_TASK", 1)
    bits = set()
    for threads in 1, 2, 7, 16:
        monkeypatch.setattr(cpu, "thread_count", lambda threads=threads: threads)
        results = [cpu.forward(layer, case.activation, x, *ours)]
        results += cpu.backward(layer, case.activation, dy, x, ours[0], y, True)
        for result, exact in zip(results, expected, strict=True):
            assert_close(result, exact)
        bits.add(b"".join(result.tobytes() for result in results))
    assert len(bits) == 1


@pytest.mark.parametrize(
    ("settings", "before", "output"),
    [
        ({"padding": "same"}, (1, 1), (9, 8)),
        ({"padding": "same", "stride": 2}, (1, 1), (5, 4)),
        ({"padding": "same", "stride": 5}, (0, 0), (2, 2)),
        ({"padding": "same", "dilation": [2, 1]}, (2, 1), (9, 8)),
        ({"padding": (2, 0)}, (2, 0), (11, 5)),
        ({"padding": ((0, 3), "causal")}, (0, 3), (10, 8)),
    ],
)
def test_padding(settings, before, output):
    layer = fit_window((1, 9, 8), 1, (3, 4), **settings)
    assert (layer.padding, layer.output) == (before, output)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": WEIGHT[0, 0]}, r"weight \(OH, OW, filters, channels, kh, kw\)"),
        ({"weight": WEIGHT.transpose(2, 3, 0, 1, 4, 5)}, r"weight is \(17, 7, 3, 3, 3, 3\)"),
        ({"stride": 1}, r"give positions \(5, 5\)"),
        ({"x": X[0]}, r"x is \(7, 5, 5\)"),
        ({"x": X * 1j}, "x must be an array of real numbers"),
        ({"x": np.ma.masked_less(X, 0)}, "x has masked values"),
        ({"x": np.broadcast_to(X[0], (2**24, *X.shape[1:]))}, r"input must hold under 2\^31"),
        ({"weight": None}, "weight must be an array of real numbers, not None"),
        ({"bias": BIAS.T}, r"bias must have shape \(17, 3, 3\)"),
        ({"dy": DY[1:]}, "dy must have shape"),
        ({"stride": 0}, "stride must be"),
        ({"stride": 2.0}, "stride must be a whole number"),
        ({"stride": (2, 2, 2)}, "stride must be one value or two"),
        ({"padding": -1}, "padding must be"),
        ({"padding": "full"}, "'valid' or 'same'"),
        ({"padding": 2**30}, "a padded axis"),
        ({"dilation": 4}, "the window spans 9 pixels"),
        ({"activation": "swish"}, "activation must be"),
        ({"precision": "half"}, "precision must be"),
        ({"stream": 0}, "the call runs on the CPU"),
        ({"accumulate": X}, r"accumulate must be \(dx, dweight, dbias\)"),
        ({"accumulate": [X, None, None]}, r"accumulate\[0\] shares memory"),
        ({"accumulate": [None, None, Y.copy()]}, r"accumulate\[2\] must have shape"),
        ({"accumulate": [np.float64(X), None, None]}, "C-contiguous float32"),
        ({"accumulate": [np.asfortranarray(X), None, None]}, "C-contiguous float32"),
        ({"accumulate": [read_only(X.copy()), None, None]}, "writable"),
        ({"accumulate": [None, None, BIAS.tolist()]}, "writable"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        step(device="cpu", **change)


def test_backward_needs_y_and_a_use_for_dx():
    with pytest.raises(TypeError, match="y must be an array"):
        wb.local2d_backward(DY, X, WEIGHT, None, **CASE.settings)
    with pytest.raises(ValueError, match="need_dx is False"):
        sums = [X.copy(), None, None]
        wb.local2d_backward(DY, X, WEIGHT, Y, need_dx=False, accumulate=sums, **CASE.settings)


def test_the_functions_can_be_sent_to_workers():
    assert pickle.loads(pickle.dumps(wb.local1d_backward)) is wb.local1d_backward
