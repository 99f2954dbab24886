"""The timeline's picture and its trace file."""

import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.profiling import Profile
from workbench.runtime.cpu import timed
from workbench.ui.timeline_plot import MOST_LANES, _busy_share

ODD_NAME = r'void ns::k<"$\frac{$">(float*)'


def profile_of(rows):
    columns = ["section", "name", "start_ns", "end_ns", "stream", "thread", "bytes"]
    return Profile().fill(pd.DataFrame(rows, columns=columns).astype({"name": "category"}))


@pytest.fixture
def prof():
    return profile_of(
        [
            ("api", "cuLaunchKernel", 1000, 1500, 0, 1, 0),
            ("gpu", ODD_NAME, 2000, 5000, 7, 0, 0),
            ("gpu", "overlapping", 4000, 6000, 7, 0, 0),
            ("gpu", "[CUDA memcpy HtoD]", 2500, 4500, 9, 0, 50_000),
        ]
    )


def labels(plot):
    return [label.get_text() for label in plot.axes[0].get_yticklabels()]


def test_each_stream_and_thread_has_a_lane_and_names_stay_text(prof):
    plot = prof.timeline()
    assert labels(plot) == ["GPU stream 7", "GPU stream 9", "API thread 1"]
    assert plot.png()  # mathematics would fail to parse here
    assert prof.timeline(start=1e-6, end=2e-6).axes[0].get_xlim() == pytest.approx((1, 2))
    with pytest.raises(ValueError, match="start must come before end"):
        prof.timeline(start=1)


def test_only_the_busiest_lanes_are_drawn():
    plot = profile_of([("gpu", "k", 0, 1 + i, i, 0, 0) for i in range(40)]).timeline()
    assert labels(plot) == [f"GPU stream {i}" for i in range(40 - MOST_LANES, 40)]


def test_heights_are_the_time_covered():
    rng = np.random.default_rng(0)
    starts = rng.uniform(0, 10, 200)
    times = pd.DataFrame({"start_ns": starts, "end_ns": starts + rng.exponential(0.2, 200)})
    edges = np.linspace(2, 9, 30)
    covered = [np.diff(times.clip(a, b)).sum() / (b - a) for a, b in pairwise(edges)]
    np.testing.assert_allclose(_busy_share(times, edges), covered, atol=1e-6, equal_nan=False)


def test_a_cpu_profile_is_drawn_by_thread():
    with wb.profile("cpu") as prof, timed("work"):
        pass
    assert labels(prof.timeline()) == ["CPU thread 1"]
    assert 0 <= prof.events.start_ns[0] <= prof.events.end_ns[0] <= prof.wall_s * 1e9 + 1000


def test_the_trace_holds_every_event_and_none_overlap_in_a_row(prof, tmp_path):
    prof.save_trace(tmp_path / "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    events = {event["args"]["name"]: event for event in trace if event["ph"] == "X"}
    assert set(events) == set(prof.events["name"])
    kernel, other = events[ODD_NAME], events["overlapping"]
    assert (kernel["ts"], kernel["dur"]) == (1, 3)
    assert kernel["pid"] == other["pid"] and kernel["tid"] != other["tid"]
    assert events["[CUDA memcpy HtoD]"]["args"]["GB/s"] == 25


def test_a_profile_with_no_timestamps_says_so(tmp_path):
    with wb.profile("cpu") as prof:
        pass
    for call in (prof.timeline, lambda: prof.save_trace(tmp_path / "trace.json")):
        with pytest.raises(ValueError, match="no timestamps"):
            call()
    assert not list(tmp_path.iterdir())
