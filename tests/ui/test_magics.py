import sys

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


def test_cuda_makes_each_kernel_a_function(shell, capsys):
    pytest.importorskip("cuda.bindings")
    cell = "__global__ void a(T* x) { int unused; }\n__global__ void b() {}"
    shell.run_cell_magic("cuda", "T='unsigned char'  # a macro", cell)
    assert shell.user_ns["a"].parameters[0].dtype == "uint8" and not shell.user_ns["b"].parameters
    assert "line 2: warning" in (shown := capsys.readouterr().out) and "registers" in shown
    shell.run_cell_magic("cuda", "c<float>", "template <class T> __global__ void c(T x) {}")
    assert shell.user_ns["c"].parameters[0].dtype == "float32"


def test_a_compile_error_points_at_the_cells_line(shell):
    pytest.importorskip("cuda.bindings")
    result = shell.run_cell("%%cuda\n\n__global__ void k(int* x) {\n    *x = y;\n}")
    assert "line 4: error" in str(result.error_in_exec)


def test_without_nvrtc_a_cuda_cell_says_what_to_install(shell, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    shell.run_cell_magic("cuda", "", "__global__ void never_built() {}")
    assert "nvidia-cuda-nvrtc" in capsys.readouterr().err and "never_built" not in shell.user_ns
