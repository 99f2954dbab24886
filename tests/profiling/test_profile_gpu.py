"""Capture on a real GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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


def test_the_first_use_of_cuda_may_be_inside_the_block():
    script = (
        "import numpy as np, workbench as wb\n"
        "with wb.profile('cuda') as prof:\n"
        "    wb.cdist(np.ones((300, 70), 'f'), np.ones((200, 70), 'f'), 'l1', device='cuda')\n"
        "print(prof)"
    )
    root = Path(wb.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=120
    )
    assert "pairwise" in done.stdout, done.stdout + done.stderr


def test_pytorch_before_and_after_its_own_profiler():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    x = torch.ones(1 << 26, device="cuda").neg_()

    def measure():
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        with wb.profile("cuda") as prof:  # nothing in here waits for the GPU
            events[0].record()
            for _ in range(100):
                x.neg_()
            events[1].record()
        assert calls(prof.kernels, "at::native::") == calls(prof.api, "LaunchKernel") == 100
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
