"""What a sweep keeps, and when it may use it again."""

import json
import subprocess
import sys
import threading
from contextlib import nullcontext
from functools import partial, update_wrapper

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.training.fingerprints import fingerprint

NOTEBOOK = """
import dataclasses, functools
import numpy as np, pandas as pd, scipy.sparse
import workbench as wb
import shapes

NAMES = {"a", "b", "c"}
TABLE = pd.DataFrame({"name": ["x", "y"], "size": np.array([0.5, 7.0])})
MATRIX = scipy.sparse.csr_array(np.eye(3))
unused = 1

@dataclasses.dataclass
class Scale:
    factor: int = 2

    @property
    def twice(self):
        return self.factor + self.factor

@functools.cache
def factorial(n):
    return n * factorial(n - 1) if n else 1

def make(offset):
    def trial(n, power=3, *, optimizer=wb.SGD(0.1)):
        from sizes import WIDTH
        parts = [len(NAMES), TABLE["size"].sum(), MATRIX.max(), Scale().twice, shapes.sides()]
        return {"total": sum(factorial(n) * part**power for part in parts) + offset + WIDTH}
    return trial

trial = make(10)
"""
SOURCES = {"notebook": NOTEBOOK, "shapes": "def sides(): return 44", "sizes": "WIDTH = 55"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.jsonl"


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Runs the notebook, and the modules beside it, after an edit."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def define(old="", new=""):
        for name, source in SOURCES.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            sys.modules.pop(name, None)
        exec(NOTEBOOK.replace(old, new), space := {"__name__": "__main__"})
        return space["trial"]

    return define


def rerun(*arguments):
    """The table, and the rows that had to be computed."""
    new = []
    return wb.sweep(*arguments, callback=new.append), new


def invert(n, scale=1):
    return {"inverse": np.float32(scale / n), "pair": np.array([n, np.nan])}


@pytest.mark.parametrize(
    "edit",
    [
        ("+ offset", "- offset"),
        ("power=3", "power=4"),
        ("SGD(0.1)", "SGD(0.2)"),
        ("make(10)", "make(10.0)"),
        ('"c"}', '"d"}'),
        ("7.0", "7.5"),
        ("eye(3)", "eye(3, k=1)"),
        ("int = 2", "int = 3"),
        ("factor + self", "factor * self"),
        ("else 1", "else 2"),
        ("44", "45"),
        ("55", "56"),
    ],
    ids=str,
)
def test_whatever_a_function_uses_is_part_of_it(define, edit):
    assert fingerprint(define()) != fingerprint(define(*edit))


def test_a_named_partial_is_known_by_its_arguments(path):
    for scale in (1, 2):
        trial = update_wrapper(partial(invert, scale=scale), invert)
        with pytest.warns(match="another function") if scale == 2 else nullcontext():
            assert wb.sweep(trial, {"n": [1]}, path=path).inverse.tolist() == [scale]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_is_known_by_its_values(dtype):
    torch = pytest.importorskip("torch")
    a, twin, other = (torch.tensor([1, x], dtype=getattr(torch, dtype)) for x in (2, 2, 3))
    assert fingerprint(a) == fingerprint(twin) != fingerprint(other)
    assert fingerprint(a) != fingerprint(a.double())


def test_a_failure_does_not_hide_a_setting_named_error():
    row = wb.sweep(lambda error: 1 / error, {"error": [0]}).iloc[0]
    assert row["error"] == 0 and row["error_result"].startswith("ZeroDivisionError")


def test_what_it_does_not_use_is_not(define):
    trial = define()
    before = fingerprint(trial)
    trial(3)
    assert fingerprint(trial) == before
    assert fingerprint(define("unused = 1", "# a remark\n\nunused = 2")) == before


def test_a_new_process_goes_on_after_a_crash(define, path):
    trial = define()
    crash = "lambda row: row['n'] == 2 and __import__('os')._exit(9)"
    script = f"{NOTEBOOK}\nwb.sweep(trial, dict(n=[1, 2, 3]), path='{path.name}', callback={crash})"
    assert subprocess.run([sys.executable, "-c", script], cwd=path.parent).returncode == 9
    table, new = rerun(trial, {"n": [1, 2, 3]}, None, path)
    assert [row["n"] for row in new] == [3]
    pd.testing.assert_frame_equal(table, wb.sweep(trial, {"n": [1, 2, 3]}))


def test_rows_follow_their_settings_into_another_grid(path):
    wb.sweep(invert, {"n": [0, 1, 2]}, path=path)
    table, new = rerun(invert, {"n": [4, 2, 2, 1.0, 0]}, None, path)
    assert [row["n"] for row in new] == [4, 2, 1.0]
    assert table["inverse"][:4].tolist() == [0.25, 0.5, 0.5, 1]
    assert table["error"][4].startswith("ZeroDivisionError")


def test_other_inputs_get_rows_of_their_own_and_the_old_stay(path):
    first = wb.sweep(invert, {"n": [3]}, {"scale": 1}, path)
    with pytest.warns(UserWarning, match="another function or inputs"):
        assert wb.sweep(invert, {"n": [3]}, {"scale": 6}, path)["inverse"][0] == 2
    table, new = rerun(invert, {"n": [3]}, {"scale": 1}, path)
    assert not new
    pd.testing.assert_frame_equal(table, first, check_exact=True)


def test_a_torn_write_loses_only_its_own_row(path):
    expected = wb.sweep(invert, {"n": [1, 2]}, path=path)
    whole = path.read_bytes()
    for end in range(whole.rindex(b"\n"), len(whole), 13):
        path.write_bytes(whole[:end])
        for missing in ([2], []):
            table, new = rerun(invert, {"n": [1, 2]}, None, path)
            assert [row["n"] for row in new] == missing
            pd.testing.assert_frame_equal(table, expected)


def test_a_file_saved_again_by_an_editor_still_counts(path):
    wb.sweep(invert, {"n": [1, 2]}, path=path)
    path.write_text(path.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert not rerun(invert, {"n": [1, 2]}, None, path)[1]


@pytest.mark.parametrize(
    "content", [b"n,x\n1,2\n", b"\x80\x04\xff", b'{"format": "workbench sweep", "version": 2}']
)
def test_another_kind_of_file_is_refused_and_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="results file of version 1"):
        wb.sweep(invert, {"n": [1]}, path=path)
    assert path.read_bytes() == content


def test_only_a_path_needs_what_can_be_saved(path):
    lock = threading.Lock()

    def trial(n):
        return {"lock": lock}

    assert wb.sweep(trial, {"n": [1]})["lock"][0] is lock
    with pytest.raises(TypeError, match="uses a lock"):
        wb.sweep(trial, {"n": [1]}, path=path)
    with pytest.raises(TypeError, match="numbers, text or lists, not set"):
        wb.sweep(lambda n: {"set": {n}}, {"n": [1]}, path=path)
    assert json.loads(path.read_text())["version"] == 1


def test_results_may_have_numpys_keys(path):
    table = wb.sweep(lambda n: {"by class": {np.int64(n): 0.5}}, {"n": [3]}, path=path)
    assert table["by class"].tolist() == [{"3": 0.5}]


def test_ctrl_c_returns_the_rows_that_are_done():
    def trial(n):
        if n == 3:
            raise KeyboardInterrupt
        return {}

    with pytest.warns(UserWarning, match="2 of 4"):
        assert wb.sweep(trial, {"n": [1, 2, 3, 4]})["n"].tolist() == [1, 2]
