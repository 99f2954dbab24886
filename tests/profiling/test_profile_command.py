"""`workbench profile SCRIPT`."""

import json
import sys

import pytest

from workbench import cli

SCRIPT = """
import os, sys
from beside_the_script import timed

assert os.path.isabs(__file__)
with timed("the work"):
    print(__name__, sys.argv[1:])
sys.exit(3)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DEVICE", "cpu")
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my script.py").write_text(SCRIPT)
    (tmp_path / "beside_the_script.py").write_text("from workbench.runtime.cpu import timed")


def test_the_script_gets_its_arguments_and_keeps_its_status(capsys, tmp_path):
    with pytest.raises(SystemExit) as ended:
        cli.main(["profile", "--trace", "t.json", "my script.py", "--trace", "-h", "x"])
    assert ended.value.code == 3
    shown = capsys.readouterr().out
    assert "__main__ ['--trace', '-h', 'x']" in shown and "the work" in shown
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"][-1]["name"] == "the work"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.py"], "no script absent.py"),
        (["--trace", "a/t", "my script.py"], "no folder"),
        (["--trace", "beside_the_script.py", "my script.py"], "takes a file to write"),
        (["--trace", ".", "my script.py"], "takes a file to write"),
    ],
)
def test_a_wrong_path_is_named_before_anything_runs(arguments, cause, capsys):
    with pytest.raises(SystemExit, match=cause):
        cli.main(["profile", *arguments])
    assert not capsys.readouterr().out
