"""Capture on a real GPU."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import workbench as wb

pytestmark = pytest.mark.usefixtures("gpu")

X = np.random.default_rng(0).random((300, 70), np.float32)


def distances():
    return wb.cdist(X, X[:200], "l1", device="cuda")


def calls(rows, pattern):
    return rows.calls[rows["name"].str.contains(pattern)].sum()


def test_kernels_copies_and_calls_are_counted_capture_after_capture():
    distances()
    counts = []
    for repeats in (1, 3, 2):
        with wb.profile("cuda") as prof:
            for _ in range(repeats):
                distances()
        assert not prof.notes
        assert calls(prof.kernels, "CUDA memcpy HtoD") and calls(prof.kernels, "DtoH")
        assert calls(prof.api, "cuLaunchKernel") == prof.kernels.calls.sum() - calls(
            prof.kernels, "CUDA mem"
        )
        assert (prof.kernels.min_s > 0).all()
        counts.append(calls(prof.kernels, "pairwise") / repeats)
    assert counts[0] == counts[1] == counts[2] > 0


def test_other_threads_are_seen():
    with wb.profile("cuda") as prof, ThreadPoolExecutor(1) as pool:
        pool.submit(distances).result()
    assert calls(prof.kernels, "pairwise")


def test_each_replay_of_a_graph_is_seen():
    rows = scipy.sparse.random(512, 300, 0.05, "csr", random_state=0)
    model = wb.Autoencoder(batch_size=32, device="cuda").fit(rows, epochs=1)
    with wb.profile("cuda") as prof:
        model.fit(rows, epochs=2)
    assert calls(prof.kernels, r"\bencode\b") >= 2 * 512 // 32


PRELUDE = """
import numpy as np
import workbench as wb
from workbench.profiling import attachment, cupti

def shown(prof):
    print(prof.kernels.to_csv(), *prof.notes)

def is_detached():
    return attachment.Attachment(cupti.load_cupti())._flags[attachment._LEFT]
"""


def run_script(script):
    """For what needs a new process. It follows PRELUDE."""
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", PRELUDE + script],
        cwd=Path(wb.__file__).parents[1],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def test_the_first_use_of_cuda_may_be_inside_the_block():
    assert "pairwise" in run_script("""
with wb.profile("cuda") as prof:
    wb.cdist(np.ones((300, 70), "f"), np.ones((200, 70), "f"), "l1", device="cuda")
shown(prof)""")


def test_pytorch_alone_is_enough(torch):
    assert "at::native::" in run_script("""
import sys
sys.modules["pycuda"] = sys.modules["cuda.pathfinder"] = None
with wb.profile("cuda") as prof:
    import torch
    torch.ones(8, device="cuda")
shown(prof)""")


def test_numba_is_seen():
    pytest.importorskip("numba_cuda")
    assert "numbas_kernel" in run_script("""
np.row_stack = np.vstack  # some releases of numba-cuda need this alias, which NumPy has dropped
from numba import cuda
@cuda.jit
def numbas_kernel(x):
    x[0] = 1
with wb.profile("cuda") as prof:
    numbas_kernel[1, 1](cuda.device_array(1))
shown(prof)""")


def test_jax_is_seen():
    if not find_spec("jax_plugins"):
        pytest.skip("JAX for CUDA is not installed")
    assert "fusion" in run_script("""
import jax, jax.numpy as jnp
work, x = jax.jit(lambda x: jnp.sin(x) * 2 + x), jnp.ones(1000)
work(x).block_until_ready()
with wb.profile("cuda") as prof:
    work(x).block_until_ready()
shown(prof)""")


def test_a_launch_has_its_shape_and_a_copy_its_bytes(gpu, tmp_path):
    kernel = wb.Kernel(
        """template <int N> __global__ void shaped(float* x) {
            __shared__ float s[N];
            s[threadIdx.x] = x[threadIdx.x];
            __syncthreads();
            x[0] = s[N - 1 - threadIdx.x];
        }""",
        "shaped<32>",
    )
    kernel(x := np.ones(1000, np.float32), grid=1, block=32)
    with wb.profile("cuda") as prof, gpu:
        kernel(x, grid=(5, 3, 2), block=(32, 4), shared=256)
        gpu.stream("another").zeros((300,))
    (launch,) = prof.launches.to_dict("records")
    assert launch["name"] == "void shaped<32>(float*)"
    shape = [launch[f"{part}_{axis}"] for part in ("grid", "block") for axis in "xyz"]
    assert shape == [5, 3, 2, 32, 4, 1] and launch["shared_bytes"] >= 128 + 256
    assert 0 <= launch["registers"] - kernel.resources["registers"] <= 16  # cards round it up
    sizes = {"[CUDA memcpy HtoD]": 4000, "[CUDA memcpy DtoH]": 4000, "[CUDA memset]": 1200}
    assert dict(zip(prof.copies["name"], prof.copies.bytes)) == sizes
    assert prof.source == gpu.model and 0 < prof.kernels.total_s.sum() < prof.wall_s
    assert prof.events.query("section == 'gpu'").stream.nunique() == 2
    assert -1e6 < prof.events.start_ns.min() < prof.events.end_ns.max() < prof.wall_s * 1e9 + 1e6
    assert prof.timeline().png()
    prof.save_trace(tmp_path / "trace.json")
    assert "shaped<32>" in (tmp_path / "trace.json").read_text()


def test_ctrl_c_ends_the_capture_and_nesting_is_refused():
    with pytest.raises(KeyboardInterrupt), wb.profile("cuda") as prof:
        distances()
        with pytest.raises(RuntimeError, match="do not nest"), wb.profile("cuda"):
            pass
        raise KeyboardInterrupt
    assert calls(prof.kernels, "pairwise")
    with wb.profile("cuda") as prof:
        pass
    assert prof.kernels.empty and "No kernels" in prof.note


RANGES = {
    "torch": ("torch.cuda.nvtx.range_push", "torch.cuda.nvtx.range_pop"),
    "cupy": ("cupy.cuda.nvtx.RangePush", "cupy.cuda.nvtx.RangePop"),
    "nvtx": ("partial(nvtx.push_range, domain='d')", "partial(nvtx.pop_range, domain='d')"),
}
RANGED_WORK = """
import {library}
from functools import partial
kernel = wb.Kernel("__global__ void k() {{}}")
def work():
    for name in ("outer", "inner"):
        {push}(name)
        kernel(grid=1, block=1)
    for _ in range(2):
        {pop}()
        kernel(grid=1, block=1)
work()
for _ in range(2):
    with wb.profile("cuda") as prof:
        work()
    print(list(prof.gpu_events("range").sort_values("start_ns")["range"]), *prof.notes)
    assert is_detached()
    work()
"""


def ranges_of(library, first, monkeypatch):
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")
    monkeypatch.delenv("NVTX_INJECTION64_PATH", raising=False)
    push, pop = RANGES[library]
    return run_script(first + RANGED_WORK.format(library=library, push=push, pop=pop))


@pytest.mark.parametrize("library", RANGES)
def test_ranges_group_the_kernels_that_they_launch(library, monkeypatch):
    first = "from unittest.mock import Mock\nwb.load_ipython_extension(Mock())"
    assert ranges_of(library, first, monkeypatch) == "['outer', 'inner', 'outer', '']\n" * 2


def test_ranges_used_too_early_give_the_cure(monkeypatch):
    assert "Ranges from cupy.cuda.nvtx are not seen" in ranges_of("cupy", "", monkeypatch)


def test_a_mixed_cell_has_the_calls_that_torch_profiler_counts(torch):
    pytest.importorskip("cupy")
    from benchmarks.gpu_profiler import mixed_cell, side_by_side

    rows = side_by_side(mixed_cell())
    assert (rows.calls == rows.their_calls).all(), rows.to_csv()
    for library in ("at::native::", "cupy_", "pairwise", "gemm|nvjet"):
        assert rows.index.str.contains(library).any(), rows.to_csv()


def test_pytorch_before_and_after_its_own_profiler(torch):
    x = torch.ones(1 << 26, device="cuda").neg_()

    def measure():
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        with wb.profile("cuda") as prof:  # nothing in here waits for the GPU
            events[0].record()
            for _ in range(100):
                x.neg_()
            events[1].record()
        assert calls(prof.kernels, "at::native::") == calls(prof.api, "LaunchKernel") == 100
        assert not calls(prof.api, "cudaGetDevice$|cudaGetLastError") and not prof.notes
        # A check on the unit, not on speed: kernels cannot outlast the events around them.
        assert 0 < prof.kernels.total_s.sum() * 1e3 < 1.05 * events[0].elapsed_time(events[1])

    measure()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
        x.neg_()
        torch.cuda.synchronize()
        with pytest.raises(RuntimeError, match="Another tool"):
            measure()
    assert any("at::native::" in event.key for event in theirs.key_averages())
    measure()


COUNTING = """
from workbench.runtime import select_device
from workbench.runtime.graphs import Graph
gpu = select_device("cuda")
add = wb.Kernel("__global__ void add(float* x) { *x += 1; }")
with gpu:
    stream = gpu.stream("counting")
    total = stream.zeros((1,))
    launch = add._launcher(gpu, [total], 1, 1, 0)

def capture():
    with wb.profile("cuda") as prof:
        add(np.zeros(1, "f"), grid=1, block=1)
    assert "add" in str(prof), prof
    return prof

def record():
    return Graph(gpu, lambda main, side: [launch(main) for _ in range(10)])

def replay(graph):
    with gpu:
        stream.clear(total)
        for _ in range(3):
            graph.replay(stream)
        assert stream.download(total) == 30
"""


def test_cupti_detaches_and_attaches_many_times():
    run_script(f"""{COUNTING}
for _ in range(20):
    assert len(capture().launches) == 1 and is_detached()""")


@pytest.mark.parametrize("first", ["", "import cupy; cupti.load_cupti(); cupy.cuda.nvtx.Mark('')"])
def test_a_graph_that_no_capture_met_outlives_detaching(first):
    if first and not find_spec("cupy"):
        pytest.skip("cupy is not installed")
    run_script(f"""{first}{COUNTING}
graph = record()
replay(graph)
for _ in range(3):
    capture()
    assert is_detached()
    replay(graph)""")


@pytest.mark.parametrize("during", ["replay(graph)", "graph = record()"])
def test_cupti_stays_for_a_graph_that_a_capture_met(during):
    run_script(f"""{COUNTING}
graph = record()
capture()
with wb.profile("cuda"):
    {during}
for _ in range(2):
    assert not is_detached()
    replay(graph)
    capture()""")


def test_cupti_stays_for_a_graph_of_pytorch(torch):
    run_script("""
import torch
x, graph = torch.zeros(1, device="cuda").add_(1), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x.add_(1)
with wb.profile("cuda"):
    graph.replay()
graph.replay()
assert x.item() == 3 and not is_detached()""")


def test_captures_leave_a_training_thread_unharmed():
    run_script(f"""{COUNTING}
import scipy.sparse, threading
from concurrent.futures import ThreadPoolExecutor
rows = scipy.sparse.random(512, 300, 0.05, "csr", random_state=0)
def train():  # each new model records its graphs
    return wb.Autoencoder(batch_size=32, device="cuda").fit(rows, epochs=5).history.loss
def keep_training():
    while not done.is_set():
        np.testing.assert_allclose(train(), alone, rtol=1e-4, equal_nan=False)
alone, done = train(), threading.Event()
with ThreadPoolExecutor(1) as pool:
    training = pool.submit(keep_training)
    try:
        for _ in range(5):
            capture()
    finally:
        done.set()
training.result()
assert not is_detached()""")


@pytest.mark.parametrize("pause", [0, 0.3])  # heard in time, or likely to arrive amid detaching
def test_captures_leave_a_launching_thread_unharmed(pause):
    run_script(f"""{COUNTING}
import threading
def keep_launching():
    with gpu:
        while not done.wait({pause}):
            launch(stream)
            launched.append(1)
launched, done = [], threading.Event()
(thread := threading.Thread(target=keep_launching, daemon=True)).start()
for _ in range(6):
    capture()
done.set()
thread.join()
with gpu:
    assert stream.download(total) == len(launched) > 0
assert {pause} or not is_detached()""")


def test_torch_profiler_works_after_detaching_and_then_keeps_cupti(torch):
    run_script("""
import torch
x = torch.ones(8, device="cuda", requires_grad=True)
def work():
    x.sin().sum().backward()  # on a thread of PyTorch's, which is idle afterwards
    torch.cuda.synchronize()
for is_first in (True, False):
    with wb.profile("cuda") as prof:
        work()
    assert "cos_kernel" in str(prof) and is_detached() == is_first
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
        work()
    assert any("cos_kernel" in event.key for event in theirs.key_averages())""")


def assert_no_alarm(work):
    work()
    with wb.profile("cuda") as prof:
        work()
    findings = prof.findings()
    assert "Hot spots" in set(findings.rule)
    assert "warning" not in set(findings.level), f"{prof}\n{findings}"


def test_a_large_product_raises_no_alarm(torch):
    a = torch.ones(8192, 8192)
    assert_no_alarm(lambda: (a.cuda() @ a.cuda()).cpu())


def test_a_well_fed_training_loop_raises_no_alarm(torch):
    nn = torch.nn
    net = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)).cuda()
    optimizer = torch.optim.Adam(net.parameters())
    x, y = torch.randn(4096, 2048, device="cuda"), torch.randint(10, (4096,), device="cuda")

    def train():
        for _ in range(120):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()

    assert_no_alarm(train)


@pytest.mark.parametrize("metric", ["l1", "dtw"])
def test_distances_raise_no_alarm(metric):
    series = np.random.default_rng(0).random((2000, 256), np.float32)
    assert_no_alarm(lambda: wb.cdist(series, series[:1000], metric, device="cuda"))


def test_the_autoencoder_raises_no_alarm():
    model = wb.Autoencoder(device="cuda")
    rows = scipy.sparse.random(8192, 2000, 0.02, "csr", random_state=0)
    assert_no_alarm(lambda: model.fit(rows, epochs=10))


def test_a_network_raises_no_alarm():
    digits = wb.datasets.mnist()
    net = wb.Network((1, 28, 28), [wb.Local(8, 5, stride=2), wb.Dense(10)], device="cuda")
    assert_no_alarm(lambda: net.fit(*digits, epochs=10))
