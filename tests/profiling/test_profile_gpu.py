"""Capture on a real GPU."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
import scipy.sparse
from fresh_process import run_script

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
