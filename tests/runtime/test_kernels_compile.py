"""Every kernel compiles for every supported generation of card. Needs NVRTC, but no GPU."""

import re
import subprocess
import sys

import pytest

from workbench.distances import cuda_plans
from workbench.networks.cuda_tilings import Forward, Input, Thin, Weights
from workbench.resources import resource_dir
from workbench.runtime import DeviceError, compiler

pytest.importorskip("cuda.bindings", reason="NVRTC is packaged for Linux only")

TARGETS = ["sm_75", "sm_80", "sm_90", "sm_90a", "sm_100"]


def pairwise(tiling, **defines):
    usual = {"REAL": "float", "ALIGNED": 1, "LONG": 1, "OUTPUT": "DISTANCES"}
    return usual | macros(tiling) | defines


LAYOUT = {"CHUNKS": 1, "WIDTH": 64, "PARTS": 1, "RULE": "SGD"}
PASS = LAYOUT | {"STAGES": 2, "KEEPS_OWN": 1, "RESIDENT": 2, "MULTINOMIAL": 0, "WEIGHTED": 0}
WINDOWS = {"DOWN": "9,3,1,1,1,9", "ACROSS": "8,3,2,1,0,3", "CHANNELS": 3, "FILTERS": 5, "SHARED": 0}
WINDOWS |= {"THREADS": 64}
PRODUCT = WINDOWS | {"STAGES": 2, "RESIDENT": 1, "MIXED": 0, "BATCH_UNIT": 4, "WEIGHT_UNIT": 1}
PRODUCT |= {"LONG": 0}


def macros(tiling):
    return {name.upper(): value for name, value in tiling._asdict().items()}


BUILDS = {
    "combine.cu": [{"REAL": "float", "METRIC": "MINKOWSKI"}],
    "condense.cu": [{"REAL": "double"}],
    "convert.cu": [{"SOURCE": "Half", "TARGET": "float"}],
    "dtw.cu": [
        {"REAL": "float", "CELL": "float", "CHANNELS": 1, "BANDED": 0, "LANES": 4, "WIDTH": 8},
        {"REAL": "float", "CELL": "unsigned", "CHANNELS": 2, "BANDED": 1, "LANES": 2, "WIDTH": 4},
        {"REAL": "float", "CELL": "double", "CHANNELS": 0, "BANDED": 1, "LANES": 128, "WIDTH": 4},
    ],
    "hidden.cu": [LAYOUT | {"TANH": 1}],
    "hidden_gradient.cu": [
        PASS,
        PASS | {"MULTINOMIAL": 1, "CHUNKS": 2, "KEEPS_OWN": 0, "STAGES": 1},
    ],
    "local_forward.cu": [PRODUCT | macros(Forward(2, 1, 1, 1, 2, 16))],
    "local_input.cu": [PRODUCT | macros(Input(2, 2, 2, 1, 1, 1, 1, 32, 2)) | {"MIXED": 1}],
    "local_layout.cu": [{"IMAGES": 8, "ACTIVATION": "selu", "MIXED": 1, "SPLITS": 2}],
    "local_thin.cu": [WINDOWS | macros(Thin(64, 2, 1, 1, 1, 2, 2, 1)) | {"ACTIVATION": "stair"}],
    "local_weights.cu": [PRODUCT | macros(Weights(1, 1, 1, 2, 2)) | {"SHARED": 1}],
    "network.cu": [{"RULE": "ADAM"}],
    "output.cu": [PASS],
    "pairwise.cu": [
        pairwise(cuda_plans.LARGE, METRIC="CITYBLOCK"),
        pairwise(cuda_plans.MEDIUM, METRIC="EUCLIDEAN", OUTPUT="NEIGHBOURS", ALIGNED=0),
        pairwise(cuda_plans.ROW, METRIC="CHEBYSHEV", OUTPUT="SUMS", REAL="double", LONG=0),
    ],
    "pool.cu": [WINDOWS | {"MAXIMUM": 1}],
    "rescale.cu": [{"REAL": "float", "MODE": "Z"}],
    "topk.cu": [{"REAL": "float"}],
    "update_decoder.cu": [PASS | {"PARTS": 2, "WEIGHTED": 1, "RULE": "ADAM"}],
    "update_encoder.cu": [PASS | {"RULE": "NESTEROV"}],
}


def test_every_file_is_listed():
    assert sorted(BUILDS) == sorted(path.name for path in resource_dir("kernels").glob("*.cu"))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("file", BUILDS)
def test_compiles(file, target):
    source = (resource_dir("kernels") / file).read_text(encoding="utf-8")
    source = re.sub(r"#if PACKED.*?#endif", "", source, flags=re.DOTALL)
    names = re.findall(r"__global__ void (?:__launch_bounds__\(.*\)\s+)?(\w+)\(", source)
    assert names
    for defines in BUILDS[file]:
        cubin = compiler.compile_kernels(file, defines, target)
        for name in names:
            assert f".text.{name}".encode() in cubin
            assert compiler.argument_format(file, name)


def test_packed_slabs_compile_for_hopper():
    defines = pairwise(cuda_plans.PACKED_LONG, METRIC="CITYBLOCK")
    assert b".text.pack_slabs" in compiler.compile_kernels("pairwise.cu", defines, "sm_90a")


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """A folder of one small kernel and its header, with an empty cache."""
    (tmp_path / "value.cuh").write_text("#define VALUE 11111\n")
    (tmp_path / "put.cu").write_text(
        '#include "value.cuh"\n'
        'extern "C" __global__ void put(int* out, long long at, float) { out[at] = VALUE + ADD; }'
    )
    monkeypatch.setattr(compiler, "resource_dir", lambda name: tmp_path)
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path


def build(add=0, target="compute_75"):
    return compiler.compile_kernels("put.cu", {"ADD": add}, target)


def test_the_cache_answers_without_compiling(kernels, monkeypatch):
    first = build()
    monkeypatch.setattr(compiler, "run_nvrtc", None)
    assert build() == first


def test_the_cache_notices_every_change(kernels, monkeypatch):
    assert b"11111" in build()
    assert b"11112" in build(add=1)
    assert b"sm_80" in build(target="compute_80")
    (kernels / "value.cuh").write_text("#define VALUE 22222\n")
    assert b"22222" in build()
    source = kernels / "put.cu"
    source.write_text(source.read_text().replace("+ ADD", "* 2"))
    assert b"44444" in build()
    monkeypatch.setattr(compiler, "compiler_version", lambda: (99, 0))
    build()
    assert len(list(compiler.cache_dir().iterdir())) == 6


def test_an_unwritable_cache_still_compiles(kernels):
    (kernels / "cache").write_text("a file where the folder should be")
    assert b"11111" in build()


def test_an_error_names_its_line(kernels):
    with pytest.raises(DeviceError, match=r"put\.cu\(2\).*nonsense"):
        build(add="nonsense")


def test_processes_compile_at_once(kernels):
    script = (
        "import hashlib; from workbench.runtime.compiler import compile_kernels as c;"
        "print(hashlib.sha256(c('condense.cu', {'REAL': 'float'}, 'sm_75')).hexdigest())"
    )
    command = [sys.executable, "-c", script]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    outputs = {process.communicate()[0] for process in running}
    assert [process.returncode for process in running] == [0, 0, 0]
    assert len(outputs) == len(list(compiler.cache_dir().iterdir())) == 1
