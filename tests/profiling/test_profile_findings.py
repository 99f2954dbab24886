"""Findings, comparisons and what timestamps add, on timelines built to order."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.profiling import Profile
from workbench.profiling.names import base_name, short_name
from workbench.profiling.table import busy_time

UP, DOWN = "[CUDA memcpy HtoD]", "[CUDA memcpy DtoH]"


def loop(steps, period_us, *step):
    """A profile of equal steps, each a list of (name, start, duration) in microseconds."""
    one = pd.DataFrame(step, columns=["name", "start", "duration"])
    every = one.loc[np.tile(one.index, steps)].reset_index(drop=True)
    start = every.start + period_us * np.repeat(np.arange(steps), len(one))
    events = every[["name"]].astype("category")
    events["section"] = np.where(every["name"].str.startswith("cu"), "api", "gpu")
    events["start_ns"], events["end_ns"] = 1000 * start, 1000 * (start + every.duration)
    return Profile(wall_s=steps * period_us / 1e6).fill(events)


def messages(prof, level):
    rows = prof.findings().query("level == @level")
    return dict(zip(rows.rule, rows.message))


GRAPH = [(f"pass{at % 5}", 5 * at, 4) for at in range(80)]
HEALTHY = {
    "a large product": lambda: loop(
        1, 900_000, ("cudaMalloc", 0, 200_000), (UP, 200_000, 40_000), ("sgemm", 400_000, 300_000),
        ("cudaDeviceSynchronize", 400_000, 300_000), (DOWN, 700_000, 20_000),
    ),
    "a fed loop that logs each loss": lambda: loop(
        500, 5050, (UP, 0, 200), *[("gemm", 200 + 240 * at, 240) for at in range(20)],
        (DOWN, 5000, 2), ("cudaMemcpyAsync", 300, 4710),
    ),
    "a loop that copies during kernels": lambda: loop(100, 1000, (UP, 0, 900), ("gemm", 0, 990)),
    "graphs of small kernels": lambda: loop(300, 400, *GRAPH, ("cuGraphLaunch", 0, 390)),
    "launches held up by a full queue": lambda: loop(
        2000, 10, ("add", 0, 9), ("cudaLaunchKernel", 0, 10)
    ),
}  # fmt: skip
SICK = {
    "Frequent read-backs": lambda: loop(200, 100, ("sum", 0, 50), (DOWN, 50, 2)),
    "Launch-bound": lambda: loop(2000, 10, ("add", 5, 2), ("cudaLaunchKernel", 0, 6)),
    "Transfer-heavy": lambda: loop(100, 1900, (UP, 0, 900), ("gemm", 900, 990)),
    "Allocation churn": lambda: loop(
        200, 900, ("cuMemAlloc", 0, 300), ("gemm", 300, 400), ("cuMemFree", 700, 200)
    ),
    "Idle gaps": lambda: loop(100, 30_000, ("gemm", 0, 5000)),
}


@pytest.mark.parametrize("run", HEALTHY)
def test_healthy_runs_raise_no_warning(run):
    assert not messages(HEALTHY[run](), "warning")


@pytest.mark.parametrize("rule", SICK)
def test_each_fault_raises_its_own_warning(rule):
    assert list(messages(SICK[rule](), "warning")) == [rule]


def test_timestamps_say_more():
    idle = messages(SICK["Idle gaps"](), "warning")["Idle gaps"]
    assert "2.47500s" in idle and "25.000ms, follows gemm" in idle
    notes = messages(HEALTHY["a loop that copies during kernels"](), "note")
    assert "189.00ms of work took 99.000ms" in notes["Overlap"]
    assert "Wall time 3.00000s, GPU busy 500.00ms (16.7%)" in str(SICK["Idle gaps"]())


def test_real_work_raises_no_warning(gpu):
    data = wb.datasets.synthetic_movielens(30_000, 5000, 1_000_000)
    model = wb.Autoencoder.dsstne(device="cuda").fit(data, epochs=1)
    with wb.profile("cuda") as prof:
        model.fit(data, epochs=10)
    assert "Hot spots" in messages(prof, "note") and not messages(prof, "warning")


def test_the_dsstne_profile_is_read_closely():
    notes = messages(wb.read_profile(wb.datasets.profile("dsstne-movielens")), "note")
    assert "(82.6%), but the copies take 132.41ms" in notes["Copy call is waiting"]
    assert "19.6584s (58.3%)" in notes["Hot spots"]
    assert "5,410 steps, each with 6.2368ms of GPU work, 22 launches and 3 read" in notes["Steps"]
    assert "5 kernels" in notes["Worth fusing"] and "(24.3%)" in notes["Worth fusing"]
    assert "1.65609s" in notes["One-off cost"]
    assert "kClearUnit_kernel takes from 1.9840us to 270.73us" in notes["Mixed sizes"]


def test_without_gpu_rows_that_is_all_that_is_said():
    prof = wb.read_profile(Path(__file__).parent / "samples/nvprof-no-kernels.txt")
    assert list(prof.findings().rule) == ["No GPU work"]


def test_busy_time_counts_overlaps_once():
    random = np.random.default_rng(0)
    for count in (0, 1, 2, 30, 300):
        start = random.integers(0, 1000, count)
        end = start + random.integers(0, 30, count)
        events = pd.DataFrame({"name": "k", "start_ns": start, "end_ns": end})
        covered = {ns for first, last in zip(start, end) for ns in range(first, last)}
        assert busy_time(events) == pytest.approx(len(covered) / 1e9, abs=1e-15)


def test_launches_copies_and_ranges():
    events = loop(2, 100, (UP, 0, 10), ("scale", 10, 20), ("cuLaunchKernel", 5, 3)).events
    is_kernel = events["name"] == "scale"
    for column in ("grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "registers"):
        events[column] = 2 * is_kernel
    events["shared_bytes"], events["bytes"] = 0, 50_000 * (events["name"] == UP)
    events["range"] = pd.Categorical([None, "first", "first", None, None, None])
    prof = Profile().fill(events)
    launches = prof.launches[["name", "start_s", "time_s", "registers"]]
    assert launches.values.tolist() == [["scale", 10e-6, 20e-6, 2], ["scale", 110e-6, 20e-6, 2]]
    assert prof.ranges[["range", "name", "calls"]].values.tolist() == [["first", "scale", 1]]
    assert f"{UP} 100 kB at 5 GB/s" in str(prof)
    assert wb.parse_profile(str(prof)).launches.empty


@pytest.mark.parametrize(
    ("name", "short", "base"),
    [
        ("void a::b::map<4, c::Add<float>>(int, d::T)", "map<4, Add<float>>", "map"),
        ("void (anonymous namespace)::sum<(int)8>(long)", "sum<(int)8>", "sum"),
        ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pageable -> Device)", "memcpy HtoD"),
        ("[CUDA memcpy Device-to-Host]", "[CUDA memcpy Device-to-Host]", "memcpy DtoH"),
        ("k" * 200, "k" * 79 + "…", "k" * 200),
    ],
)
def test_short_names(name, short, base):
    assert (short_name(name), base_name(name)) == (short, base)


def test_compare_matches_spellings_and_keeps_strays():
    before = loop(
        2,
        99,
        ("void f<int=4>(float const *)", 0, 8),
        ("g<1>()", 0, 3),
        ("g<2>()", 0, 2),
        (UP, 0, 1),
    )
    after = loop(
        6,
        99,
        ("f", 0, 2),
        ("g<1>()", 0, 3),
        ("g<3>()", 0, 1),
        ("Memcpy HtoD (Pinned -> Device)", 0, 2),
    )
    rows = wb.compare(before, after).set_index("name")
    assert rows.found.to_dict() == {
        "f": "both",
        "g<1>()": "both",
        "Memcpy HtoD (Pinned -> Device)": "both",
        "g<2>()": "before",
        "g<3>()": "after",
    }
    assert rows.loc["f", ["speedup", "calls_before", "calls_after"]].tolist() == [4, 2, 6]
    assert set(wb.compare(before, wb.parse_profile("")).found) == {"before"}
    with pytest.raises(TypeError, match="two profiles"):
        wb.compare(before, "log.txt")
