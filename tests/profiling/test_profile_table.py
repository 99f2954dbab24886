"""The table, and profiles of the CPU."""

import threading

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.profiling import Profile
from workbench.profiling.table import format_time
from workbench.runtime import cpu


def profile_of(*events):
    frame = pd.DataFrame(events, columns=["section", "name", "end_ns"])
    return Profile().fill(frame.assign(start_ns=0))


@pytest.mark.parametrize(
    ("ns", "text"),
    [
        (0, "0ns"),
        (916.5, "916ns"),
        (1000, "1.0000us"),
        (13_386.5, "13.386us"),
        (999_999, "1000.0us"),
        (9_999_950, "10.000ms"),
        (1_234_567_890, "1.23457s"),
        (1.2e12, "1.2e+03s"),
    ],
)
def test_times_read_as_in_nvprof(ns, text):
    assert format_time(ns / 1e9) == text


def test_text_is_nvprofs_layout():
    prof = profile_of(
        *[("api", "cudaLaunchKernel", 5000)] * 2,
        ("gpu", "[CUDA memcpy HtoD]", 31_234),
        ("gpu", "[CUDA memcpy HtoD]", 32_834),
        *[("gpu", "scale(float*, int)", 1_234_567)] * 2,
    )
    assert str(prof).splitlines() == [
        "            Type  Time(%)      Time     Calls       Avg       Min       Max  Name",
        " GPU activities:   97.47%  2.4691ms         2  1.2346ms  1.2346ms  1.2346ms  "
        "scale(float*, int)",
        "                    2.53%  64.068us         2  32.034us  31.234us  32.834us  "
        "[CUDA memcpy HtoD]",
        "      API calls:  100.00%  10.000us         2  5.0000us  5.0000us  5.0000us  "
        "cudaLaunchKernel",
    ]
    assert list(prof.to_frame()) == [
        "section",
        "name",
        "share",
        "total_s",
        "calls",
        "avg_s",
        "min_s",
        "max_s",
    ]
    assert list(prof.kernels.section) == ["gpu", "gpu"]
    assert list(prof.api.total_s) == [1e-5]


def test_names_stay_whole_and_stay_text_in_html():
    tail = "x" * 300
    html = profile_of(("gpu", f"add<b>{tail}", 1))._repr_html_()
    assert f"add&lt;b&gt;{tail}" in html


def test_cpu_kernels_of_every_thread_are_listed_as_cpu_time():
    work = cpu.timed("work")(lambda: None)
    work()
    with wb.profile("cpu") as prof:
        thread = threading.Thread(target=work)
        thread.start()
        work()
        thread.join()
    work()
    assert prof.kernels[["section", "name", "calls"]].values.tolist() == [["cpu", "work", 2]]
    assert prof.api.empty
    assert "CPU time" in str(prof)
    assert "CPU time" in prof._repr_html_()


def test_an_empty_profile_says_why(device):
    with wb.profile(device) as prof, pytest.raises(RuntimeError, match="not finished"):
        prof.to_frame()
    assert prof.to_frame().empty  # on the GPU: none of the profiler's own calls
    assert "No kernels were profiled" in str(prof)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_ends_the_capture_and_keeps_its_rows(device, error):
    series = np.ones((40, 9), np.float32)
    with pytest.raises(error), wb.profile(device) as prof:
        wb.cdist(series, series + 1, "l1", device=device)
        raise error
    assert set(prof.kernels.section) == {"cpu" if device == "cpu" else "gpu"}
    assert not cpu.listeners


def test_nesting_is_refused_and_spares_the_outer_profile(device):
    with wb.profile(device) as outer:
        with pytest.raises(RuntimeError, match="do not nest"), wb.profile(device):
            pass
        with cpu.timed("after"):
            pass
    assert list(outer.kernels["name"]) == ["after"]


def test_unknown_device():
    with pytest.raises(ValueError, match="tpu"), wb.profile("tpu"):
        pass
