"""CUPTI detaches after a capture on a real GPU, unless that is unsafe."""

from importlib.util import find_spec

import pytest
from fresh_process import run_script

pytestmark = pytest.mark.usefixtures("gpu")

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
