"""Choosing a device, and living beside other threads and other contexts."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import workbench as wb
from workbench.runtime import DeviceError, select_device, selection
from workbench.runtime.graphs import Graph


def run_script(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_importing_loads_nothing_heavy():
    heavy = {"pycuda", "cuda", "numba", "pandas", "matplotlib", "scipy"}
    assert not heavy & set(run_script("import sys, workbench; print(*sys.modules)"))


@pytest.mark.parametrize("spec", ["gpu", "cuda:", "cuda:-1", "CPU", 0])
def test_an_unknown_device_is_refused(spec):
    with pytest.raises(ValueError, match="device must be"):
        select_device(spec)


def test_the_variable_chooses_the_default(monkeypatch):
    monkeypatch.setenv("WORKBENCH_DEVICE", "cpu")
    assert select_device().name == "cpu"
    assert wb.devices().query("note == 'in use'").device.tolist() == ["cpu"]


@pytest.fixture
def machine(monkeypatch):
    """Stands in a driver whose cuInit returns a given status, on a machine without PyCUDA."""

    def install(status):
        def load(name):
            if status is None:
                raise OSError(name)
            return SimpleNamespace(cuInit=lambda flags: status)

        monkeypatch.setattr(selection, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": load}))

    monkeypatch.delenv("WORKBENCH_DEVICE", raising=False)
    monkeypatch.setitem(sys.modules, "pycuda.driver", None)
    monkeypatch.setattr(selection, "opened", {})
    for name in ("_cards", "_default_device"):
        monkeypatch.setattr(selection, name, getattr(selection, name).__wrapped__)
    return install


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("status", "cause"), [(None, "No NVIDIA driver"), (100, "sees no GPU")])
def test_with_no_card_the_cpu_is_used_quietly(machine, status, cause):
    machine(status)
    assert select_device().name == "cpu"
    assert cause in wb.devices().note.iloc[-1]
    with pytest.raises(DeviceError, match=cause):
        select_device("cuda")


@pytest.mark.parametrize(("status", "cause"), [(0, "pycuda.*environment.yml"), (804, "error 804")])
def test_an_unusable_card_is_not_passed_over_in_silence(machine, status, cause):
    machine(status)
    with pytest.warns(UserWarning, match=cause):
        assert select_device().name == "cpu"


def test_a_missing_card_is_named(gpu):
    with pytest.raises(DeviceError, match="no cuda:99"):
        select_device("cuda:99")


def test_calls_from_four_threads(device):
    def agrees(seed):
        x = np.random.default_rng(seed).standard_normal((150 + seed, 40), np.float32)
        return np.allclose(wb.cdist(x, x[:70], "l1", device=device), cdist(x, x[:70], "cityblock"))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(16)))


def test_a_gpu_opened_in_a_thread_exits_cleanly(gpu):
    script = """
import threading, workbench as wb
work = lambda: print(wb.cdist([[1.0, 2]], [[4.0, 0]], "l1", device="cuda")[0, 0])
thread = threading.Thread(target=work); thread.start(); thread.join(); work()
"""
    assert run_script(script) == ["5.0", "5.0"]


@pytest.mark.parametrize("first", ["", "import pycuda.autoinit", "import pycuda.autoprimaryctx"])
def test_beside_a_pycuda_context_of_the_users(gpu, first):
    script = f"""
{first}
import numpy as np, workbench as wb
x = np.float32([[1, 2], [4, 0]])
print(wb.cdist(x, metric="l1", device="cuda")[0, 1])
{first or "import pycuda.autoinit"}
import pycuda.driver, pycuda.gpuarray
theirs, context = pycuda.gpuarray.to_gpu(x), pycuda.driver.Context.get_current().handle
print(wb.cdist(theirs, metric="l1").get()[0, 1], theirs.get()[1, 0])
print(pycuda.driver.Context.get_current().handle == context)
"""
    assert run_script(script) == ["5.0", "5.0", "4.0", "True"]


def test_a_refused_launch_raises(gpu):
    kernel = gpu.kernel("condense.cu", "condense", REAL="float")
    with pytest.raises(DeviceError, match="cuLaunchKernel"), gpu:
        kernel(gpu.default_stream, (0,), 32, None, 0, None, 0, 0, 0)


def test_after_running_out_of_memory_the_next_call_works(gpu):
    with pytest.raises(MemoryError, match="out of memory"), gpu:
        gpu.default_stream.empty((gpu.memory_bytes,))
    assert wb.cdist(np.float32([[1, 2], [4, 0]]), metric="l1", device="cuda")[0, 1] == 5


def test_freed_memory_is_reused(gpu):
    with gpu:
        pointers = {gpu.default_stream.empty((12345,)).pointer for _ in range(20)}
    assert len(pointers) == 1


def test_a_graph_runs_only_when_replayed(gpu):
    stream = gpu.default_stream
    with gpu:
        source, target = stream.upload(np.arange(6, dtype=np.float32)), stream.zeros((3,))
        graph = Graph(gpu, lambda main, side: main.copy(source[::2], target))
        assert target.get().tolist() == [0, 0, 0]
        graph.replay(stream)
    assert target.get().tolist() == [0, 2, 4]


@pytest.mark.parametrize("axes", range(6))
def test_a_copy_takes_any_strides(gpu, axes):
    random = np.random.default_rng(axes)
    values = random.random((4,) * axes, np.float32)
    choices = [slice(None), slice(1, 3), slice(2, 3), slice(None, None, -2)]
    for _ in range(12):
        part = tuple(choices[pick] for pick in random.integers(4, size=axes))
        with gpu:
            source, target = (
                gpu.default_stream.upload(values),
                gpu.default_stream.zeros(values.shape),
            )
            gpu.default_stream.copy(source[part], target[part])
        expected = np.zeros_like(values)
        expected[part] = values[part]
        assert np.array_equal(source[part].get(), values[part])
        assert np.array_equal(target.get(), expected)


def test_a_large_download_into_strided_memory(gpu):
    values = np.random.default_rng(0).random((4099, 4201), np.float32)
    into = np.zeros((4099, 4300), np.float32)
    with gpu:
        gpu.default_stream.download(gpu.default_stream.upload(values), into[:, :4201])
    assert np.array_equal(into[:, :4201], values)
    assert not into[:, 4201:].any()


def test_a_result_may_die_with_no_context_current(gpu):
    script = """
from workbench.runtime import select_device
with select_device("cuda") as gpu:
    array = gpu.default_stream.zeros((3,))
print(array.get().sum())
del array
"""
    assert run_script(script) == ["0.0"]
