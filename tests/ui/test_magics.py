import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from traitlets.config import Config


@pytest.fixture
def shell(monkeypatch, tmp_path, device):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("WORKBENCH_DEVICE", device)
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell("%reload_ext workbench\nfrom workbench.runtime.cpu import timed")
    yield shell
    shell.cleanup()
    InteractiveShell.clear_instance()


def test_the_cell_shares_the_namespace_and_shows_its_value_then_the_table(shell):
    shell.user_ns["n"] = 2
    with capture_output() as shown:
        shell.run_cell_magic(
            "nvprof", "prof  # kept", "with timed('work'):\n  y = [n * i for i in (1, 2)]\ny"
        )
    assert shell.user_ns["y"] == [2, 4]
    assert list(shell.user_ns["prof"].kernels["name"]) == ["work"]
    value, table = shown.outputs
    assert value.data["text/plain"] == "[2, 4]"
    assert "<th>Time(%)</th>" in table.data["text/html"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_an_error_ends_the_capture_and_still_gives_the_table(shell, error):
    with pytest.raises(error):
        shell.run_cell_magic("nvprof", "prof", f"with timed('work'): raise {error.__name__}")
    assert list(shell.user_ns["prof"].kernels["name"]) == ["work"]
    shell.run_cell_magic("nvprof", "prof", "pass")
    assert shell.user_ns["prof"].kernels.empty


def test_options_are_refused_before_the_cell_runs(shell):
    with pytest.raises(UsageError, match="--csv"):
        shell.run_cell_magic("nvprof", "--csv", "ran = True")
    assert "ran" not in shell.user_ns
