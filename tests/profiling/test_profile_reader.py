"""Logs as profilers print them and as people paste them. All the samples' figures are invented."""

import csv
import random
import re
import warnings
from pathlib import Path

import pandas as pd
import pytest

import workbench as wb
from workbench import cli
from workbench.profiling import Profile

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SAMPLES = Path(__file__).parent / "samples"
LOGS = {file.stem: file for file in sorted(SAMPLES.iterdir()) if ".expected" not in file.name}
LOGS["dsstne-movielens"] = wb.datasets.profile("dsstne-movielens")
WARNINGS = {
    "dsstne-movielens": ["Frequent read-backs"],
    "nvprof-quoted-wrapped": ["Frequent read-backs"],
    "nsys-csv": ["Frequent read-backs", "Launch-bound"],
    "nvprof-new": ["Launch-bound"],
    "nvprof-csv": ["Transfer-heavy"],
    "nsys-old": ["Allocation churn"],
}
HEADER = "Time(%) Time Calls Avg Min Max Name\n"


def text_of(name):
    return LOGS[name].read_text("utf-8")


def expected(name):
    return pd.read_csv(SAMPLES / f"{name}.expected.csv")


def figures(rows):
    rows = rows.assign(name=["".join(name.split()) for name in rows["name"]])
    rows = rows.astype({"section": str, "name": str}).set_index(["section", "name"])
    return rows[["calls", "total_s", "avg_s", "min_s", "max_s"]].astype(float).sort_index()


def assert_same(prof, rows, atol=0):
    actual = figures(prof.to_frame())
    pd.testing.assert_series_equal(actual.calls, figures(rows).calls, check_exact=True)
    pd.testing.assert_frame_equal(actual, figures(rows), rtol=1e-4, atol=atol)


@pytest.mark.parametrize("name", LOGS)
def test_samples_give_their_tables_and_warnings_and_read_back(name, tmp_path):
    prof = wb.read_profile(LOGS[name])
    assert_same(prof, expected(name))
    assert list(prof.findings().query("level == 'warning'").rule) == WARNINGS.get(name, [])

    printed = wb.parse_profile(str(prof))
    assert_same(printed, expected(name), atol=1e-9)  # nvprof's layout has whole nanoseconds
    assert printed.source == prof.source and set(prof.notes) <= set(printed.notes)
    prof.to_csv(tmp_path / "saved.csv")
    assert_same(wb.read_profile(tmp_path / "saved.csv"), expected(name))


PASTES = {
    "collapsed": lambda text: re.sub(" +", " ", text),
    "quoted twice": lambda text: re.sub("(?m)^", "> > ", text),
    "indented": lambda text: re.sub("(?m)^", "\t", text),
    "spaced out": lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
    "from a web page": lambda text: text.replace("  ", "\xa0 "),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "coloured": lambda text: re.sub("(?m)^(.+)$", "\x1b[0;32m\\1\x1b[0m", text),
    "in a chat": lambda text: f"Why 90% of the time?\n```\n{text}\n```\nThanks (again)\n",
}


@pytest.mark.parametrize("paste", PASTES)
def test_pasting_changes_nothing(paste):
    for name in LOGS:
        assert_same(wb.parse_profile(PASTES[paste](text_of(name))), expected(name))


@pytest.mark.parametrize("width", [80, 81, 87, 96, 100, 120, 132])
def test_names_wrapped_by_a_terminal(width):
    for name in ("dsstne-movielens", "nvprof-new", "nvprof-old", "nvprof-quoted-wrapped"):
        lines = str(wb.read_profile(LOGS[name])).splitlines()
        pieces = [line[at : at + width] for line in lines for at in range(0, len(line), width)]
        assert_same(wb.parse_profile("\n".join(pieces)), expected(name))


def test_lost_titles_and_a_header_glued_to_a_wrapped_name():
    prof = wb.parse_profile(
        "100.00% 2.0ms 2 1.0ms 1.0ms 1.0ms mix<pair<\n64, 8, 8, 4, 2\n"
        f">>(int,\nunsigned lo\nng){HEADER}"
        "100.00% 3.0ms 1 3.0ms 3.0ms 3.0ms cudaMemcpy\nThanks"
    )
    assert prof.to_frame()[["section", "name"]].values.tolist() == [
        ["gpu", "mix<pair<64, 8, 8, 4, 2>>(int, unsigned long)"],
        ["api", "cudaMemcpy"],
    ]


KERNEL_ROW = ["gpu", "step(int, float*)", 1200, 2.4]
CALL_ROW = ["api", "cudaFree", 1, 0.002]
FORMS = {
    "nsys, middle": (
        "CUDA Kernel Statistics:\n Time(%)  Total Time (ns)  Instances  Average  Minimum  Maximum"
        "  Name\n 100.0  2,400,000,000  1,200  2,000,000.0  1  3,000,000  step(int, float*)",
        [KERNEL_ROW],
    ),
    "nsys, French": (
        "Time (%)  Total Time (us)  Instances  Avg (us)  Name\n"
        "100,0  2\u202f400\u202f000,0  1\xa0200  2\u202f000,0  step(int, float*)",
        [KERNEL_ROW],
    ),
    "nsys, with borders": (
        "+---+\n| Time (%) | Total Time (sec) | Instances | Avg (sec) | Name |\n+---+\n"
        "| 100.0 | 2.4000 | 1,200 | 0.0020 | step(int, float*) |\n+---+",
        [KERNEL_ROW],
    ),
    "nsys, by grid and block": (
        "Time (%)  Total Time (ms)  Instances  Avg (ms)  GridXYZ  BlockXYZ  Name\n"
        "100.0  2400.0  1200  2.0   64 1 1   256 1 1  step(int, float*)",
        [KERNEL_ROW],
    ),
    "nsys, a combined report that repeats another": (
        "Time (%)  Total Time (ms)  Instances  Avg (ms)  Name\n100 2400 1200 2 step(int, float*)\n"
        "Time (%)  Total Time (ms)  Instances  Avg (ms)  Category  Operation\n"
        "99.9 2400 1200 2 CUDA_KERNEL step(int, float*)\n0.1 2 1 2 CUDA_API cudaFree",
        [KERNEL_ROW, CALL_ROW],
    ),
    "nsys, untitled tables of the OS and of ranges": (
        "Time (%),Total Time (ms),Num Calls,Avg (ms),Name\n100.0,5,1,5,poll\n"
        "Time (%),Total Time (ms),Instances,Avg (ms),Min (ms),Max (ms),Style,Range\n"
        "100.0,9,1,9,9,9,PushPop,epoch\n"
        "Time (%),Total Time (ms),Num Calls,Avg (ms),Name\n100.0,2,1,2,cudaFree",
        [CALL_ROW],
    ),
    "nsys, a table of the OS and then one with no title": (
        "** OS Runtime Summary (osrt_sum):\nTime (%) Total Time (ms) Num Calls Avg (ms) Name\n"
        f"100.0 5 1 5 poll\n{HEADER}100.00% 2ms 1 2ms 2ms 2ms cudaFree",
        [CALL_ROW],
    ),
    "nsys, a trace": (
        "Start (ns)  Duration (ns)  CorrId  GrdX  Bytes (MB)  Device  Ctx  GreenCtx  Strm  Name\n"
        "1,000,000  2,000,000  118  64     NVIDIA H100 80GB HBM3 (0)  1      7  step(int, float*)",
        [["gpu", "step(int, float*)", 1, 0.002]],
    ),
    "nvprof, old CSV from a German spreadsheet": (
        "Time(%);Time;Calls;Avg;Min;Max;Name\n%;s;;ms;ms;ms;\n100;2,4;1200;2;1;3;step(int, float*)"
        "\n;;;;;;\nTime(%);Time;Calls;Avg;Min;Max;Name\n%;ms;;us;us;us;\n"
        "100;2;1;2000;2000;2000;cudaFree",
        [KERNEL_ROW, CALL_ROW],
    ),
    "nvprof, a CSV trace": (
        '"Start","Duration","Grid X","Size","Device","Stream","Name","Correlation_ID"\n'
        's,ms,,MB,,,,\n0.31,2.0,64,,"Tesla T4 (0)","7","step(int, float*)",118',
        [["gpu", "step(int, float*)", 1, 0.002]],
    ),
    "nvprof, an API trace": (
        "Start Duration Name\n1.0s 2.0000ms cudaFree\n1.1s 1.0ms cudaLaunch (step(int) [9])",
        [CALL_ROW, ["api", "cudaLaunch", 1, 0.001]],
    ),
    "nvprof, OpenACC": (
        f"Type {HEADER}GPU activities: 100.00% 2.4s 1200 2ms 2ms 2ms step(int, float*)\n"
        "OpenACC (excl): 60.00% 3s 1 3s 3s 3s acc_wait\n40.00% 2s 1 2s 2s 2s acc_enter_data",
        [KERNEL_ROW],
    ),
    "torch, with memory and shapes": (
        "Name  Self CPU %  Self CPU  CPU total %  CPU total  CPU time avg  Self CUDA  Self CUDA %  "
        "CUDA total  CUDA time avg  CPU Mem  Self CUDA Mem  # of Calls  Input Shapes\n"
        "aten::add  9.00% 1ms  9.00% 1ms 1us  2.4s 100.00% 2.4s 2ms  0 b  4.00 Mb  1200  [[3]]\n"
        "step(int, float*)  0.00% 0us  0.00% 0us 0us  2.4s 100.00% 2.4s 2ms  0 B  0 B  1200  []",
        [KERNEL_ROW],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms(form):
    text, rows = FORMS[form]
    actual = wb.parse_profile(text).to_frame()[["section", "name", "calls", "total_s"]]
    assert actual.round(9).values.tolist() == rows


def test_a_damaged_row_is_never_lost_in_silence():
    dice = random.Random(0)
    for name in sorted(set(LOGS) - {"nvprof-metrics", "nvprof-nvtx-unified", "torch-profiler"}):
        lines, whole = text_of(name).splitlines(), expected(name).calls.sum()
        rows = [at for at, line in enumerate(lines) if re.search(r"\d.*cudaM|\d.*memcpy", line)]
        for at in dice.sample(rows[:5], 1):
            cut = dice.choice([*re.finditer(r"\d", lines[at])][4:12]).start()
            for damaged in (lines[at][:cut], f"{lines[at][:cut]}?{lines[at][cut + 1 :]}"):
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always")
                    prof = wb.parse_profile("\n".join([*lines[:at], damaged, *lines[at + 1 :]]))
                if prof.to_frame().calls.sum() != whole:
                    assert f"Line {at + 1} is damaged" in str(prof), damaged
                    assert prof.dropped == 1 and caught


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("60.00% 3ms 3 1ms 1ms 1ms first", "add up to 60%"),
        ("100.00% 3ms 300 1ms 1ms 1ms first", "not calls times average"),
        (f"{HEADER}100.00 3 3 1 1 1 no_units", "Line 2 is damaged"),
        ("Time(%) Time Ca#ls Avg Min Max Name\n100.00% 3ms 3 1ms 1ms 1ms first", "this header"),
    ],
)
def test_a_table_is_checked_against_itself(text, message):
    with pytest.warns(UserWarning, match=message):
        assert message in str(wb.parse_profile(text))


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("", "No timings found"),
        ("epoch 1 loss 0.5\n1 2 3 4 5 6\n50.00% done after 0.61s", "No timings found"),
        (text_of("nvprof-metrics"), "not timings"),
        ("==1== Profiling result:\nNo kernels were profiled.", "No kernels"),
    ],
)
def test_text_without_timings_says_why(text, why):
    prof = wb.parse_profile(text)
    assert prof.to_frame().empty and why in prof.note and why in str(prof)


def test_odd_text_never_raises():
    dice = random.Random(0)
    words = re.findall(r"\S+ *|\n", "".join(map(text_of, LOGS)))
    words += [*'"<>()|;,\n\t\0', "9" * 400, "1e99", "nan"] * 30
    for _ in range(15):
        text = list(re.findall(r"\S+|\s+", text_of(dice.choice(list(LOGS)))))
        for _ in range(20):
            text[dice.randrange(len(text))] = dice.choice(words)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            prof = wb.parse_profile("".join(text))
        assert (prof.to_frame().total_s >= 0).all() and str(prof) and len(prof.findings())


def test_csv_is_safe_in_a_spreadsheet_and_reads_back(tmp_path):
    names = ["=1+1", "+a", "-b", "@c", "'d", 'say "é", twice', "3d"]
    events = pd.DataFrame({"section": "gpu", "name": names, "start_ns": 0, "end_ns": 7})
    Profile().fill(events).to_csv(path := tmp_path / "names.csv")
    cells = [cell for row in csv.reader(path.read_text("utf-8-sig").splitlines()) for cell in row]
    assert not [cell for cell in cells if cell.startswith(tuple("=+-@"))]
    assert set(wb.read_profile(path).kernels["name"]) == set(names)


def test_what_is_not_a_log_is_refused(tmp_path):
    (path := tmp_path / "report.sqlite").write_bytes(b"SQLite format 3\0")
    with pytest.raises(ValueError, match=r"report\.sqlite is not UTF-8 text.*nsys stats"):
        wb.read_profile(path)
    with pytest.raises(TypeError, match="read_profile"):
        wb.parse_profile(path)
    with pytest.raises(ValueError, match="dsstne-movielens"):
        wb.datasets.profile("../README")


def test_explain_command(capsys, tmp_path):
    cli.main(["explain", str(LOGS["nvprof-new"])])
    assert re.search(r"(?s)wrap_edges.*warning: Launch-bound", capsys.readouterr().out)
    for path, why in (LOGS["nvprof-metrics"], "not timings"), (tmp_path / "none", "No such file"):
        with pytest.raises(SystemExit, match=why):
            cli.main(["explain", str(path)])


def test_tabs_after_a_wrapped_name_are_no_part_of_it():
    text = text_of("dsstne-movielens").replace("\n", "\t\n")
    assert not wb.parse_profile(text).to_frame()["name"].str.contains("\t").any()


def test_decimal_commas_beside_a_whole_share():
    header = "Time (%)\tTotal Time (ns)\tInstances\tAvg (ns)\tName\n"
    rows = wb.parse_profile(header + "98\t2396770\t2000\t1198,4\ta\n2\t49570\t1\t49570\tb\n").rows
    assert rows["avg_s"].tolist() == pytest.approx([1198.4e-9, 49570e-9])
