"""wb.Kernel. Compiling and checking arguments need NVRTC but no GPU."""

import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from workbench.runtime import DeviceError

pathfinder = pytest.importorskip("cuda.pathfinder", reason="NVRTC is packaged for Linux only")

AXPY = """
__global__ void axpy(float a, const float* __restrict__ x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n - SKIP) y[i] += a * x[i];
}"""
X = np.random.default_rng(0).random(1000, np.float32) + 1
LAUNCH = {"grid": 4, "block": 256}


@pytest.fixture
def axpy():
    return wb.Kernel(AXPY, "axpy", {"SKIP": 0})


def types(kernel):
    return {
        p.name: "const " * (p.is_array > p.is_written) + str(p.dtype) for p in kernel.parameters
    }


def test_types_are_the_compilers_own():
    source = """#include <stdint.h>
    typedef unsigned short Id;
    struct Pair { int a; double b; };
    // __global__ void commented_out(int x) {}
    template <class T> __global__ void __launch_bounds__((64)) k(
        T const* in, REAL out[], const float4* wide, void* any, Id id, size_t n, const int8_t c,
        bool flag, Pair pair /* by value, */) {}"""
    assert types(wb.Kernel(source, "k<long long>", {"REAL": "double"})) == {
        "in": "const int64",
        "out": "float64",
        "wide": "const float32",
        "any": "|V1",
        "id": "uint16",
        "n": "uint64",
        "c": "int8",
        "flag": "bool",
        "pair": "|V16",
    }


def test_cudas_headers_are_found_and_macros_do_not_break_them():
    if not pathfinder.find_nvidia_header_directory("cudart"):
        pytest.skip("CUDA's headers are not installed")
    source = "#include <cuda_fp16.h>\n#include <mma.h>\n__global__ void k(T* x, half h) { *x = h; }"
    assert types(wb.Kernel(source, defines={"T": "half"})) == {"x": "float16", "h": "float16"}


def test_resources_are_those_of_the_named_kernel():
    source = """
    __global__ void small(float* x) { *x = 1; }
    extern "C" __global__ void __launch_bounds__(1024) large(float* x, int n) {
        __shared__ float s[100];
        float a[N];
        x += N * threadIdx.x;
        s[threadIdx.x % 100] = x[0];
        __syncthreads();
        _Pragma("unroll") for (int i = 0; i < N; i++) a[i] = x[i];
        for (int j = 0; j < n; j++)
            _Pragma("unroll") for (int i = 0; i < N; i++) a[i] += a[(i + 1) % N] * s[j];
        _Pragma("unroll") for (int i = 0; i < N; i++) x[i] = a[i];
    }"""
    small, large = (wb.Kernel(source, name, {"N": 80}) for name in ("small", "large"))
    assert small.resources["shared_bytes"] == small.resources["spill_bytes"] == 0
    assert large.resources["shared_bytes"] >= 400 and large.resources["spill_bytes"] > 0
    assert 0 < small.resources["registers"] < large.resources["registers"] <= 64
    assert large.with_defines(N=4).resources["spill_bytes"] == 0
    assert "for sm_75" in repr(wb.Kernel(source, "small", {"N": 1}, target="sm_75"))


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        ("// a comment\n\n__global__ void k(int* x) {\n *x = y; }", "k", 'line 4: error.*"y"'),
        ("__global__ void k() {}", "other", "other is not one kernel"),
        ("template <int N> __global__ void k() {}", None, "template is named"),
        ("__global__ void a() {} __global__ void b() {}", None, "defines a, b"),
    ],
)
def test_a_fault_in_the_source_is_named(source, name, cause):
    with pytest.raises(ValueError, match=cause):
        wb.Kernel(source, name, {"UNUSED": 1})


@pytest.mark.parametrize(
    ("args", "error", "cause"),
    [
        ((2, X, X), TypeError, r"axpy\(a, x, y, n\) takes 4 arguments, not 3"),
        ((2, X.astype(float), X, 9), TypeError, "x must be an array of float32, not float64"),
        ((2, [1.0], X, 9), TypeError, "x must be a NumPy or device array, not list"),
        ((X, X, X, 9), TypeError, "a must be one float32"),
        ((2, X, X, 9.0), TypeError, "n must be one int32, not float"),
        ((2, X, X, np.int64(2**31)), ValueError, "n is int32, which cannot hold"),
        ((1e39, X, X, 9), ValueError, "a is float32, which cannot hold"),
        ((2, X, np.broadcast_to(X, 1000), 9), ValueError, "y is read-only"),
    ],
)
def test_arguments_are_checked(axpy, args, error, cause):
    with pytest.raises(error, match=cause):
        axpy(*args, **LAUNCH)


@pytest.mark.parametrize("args", [("__global__ void k() {}", 3), (b"__global__ void k() {}",)])
def test_source_and_name_are_text(args):
    with pytest.raises(TypeError, match="source and name must be text"):
        wb.Kernel(*args)


def test_running_needs_a_gpu():
    with pytest.raises(DeviceError, match="needs a GPU"):
        wb.Kernel("__global__ void k() {}", device="cpu")(grid=1, block=1)


def test_numpy_arrays_are_copied_back(gpu, axpy):
    y = np.ones(2000, np.float32)
    axpy(2, np.broadcast_to(X, 1000), y[::2], 1000, **LAUNCH)
    assert (y[::2] == 1 + 2 * X).all() and (y[1::2] == 1).all()


def test_an_array_passed_twice_is_one_array(gpu):
    x = np.zeros(2, np.int32)
    wb.Kernel("__global__ void k(int* a, int* b) { a[0] = 1; b[1] = 2; }")(x, x, grid=1, block=1)
    assert list(x) == [1, 2]


def test_values_of_every_size_arrive(gpu):
    source = """struct Pair { int a; double b; };
    __global__ void k(char c, double d, short s, Pair p, bool b, size_t n, int* none, double* out) {
        double all[] = {1. * c, d, 1. * s, p.a + p.b, 1. * b, 1. * n, 1. * !none};
        for (int i = 0; i < 7; i++) out[i] = all[i];
    }"""
    pair, out = np.array((4, 0.5), np.dtype("i4, f8", align=True)), np.zeros(7)
    wb.Kernel(source)(-1, 0.1, 300, pair, True, 2**40, None, out, grid=1, block=1)
    assert list(out) == [-1, 0.1, 300, 4.5, 1, 2**40, 1]


def test_three_axes_and_large_shared_memory(gpu):
    source = """__global__ void k(int* out) {
        extern __shared__ int s[];
        if (threadIdx.x + threadIdx.y + threadIdx.z + blockIdx.x + blockIdx.y + blockIdx.z) return;
        s[15000] = 100 * gridDim.x + 10 * gridDim.y + gridDim.z;
        out[0] = ((volatile int*)s)[15000];
        out[1] = 100 * blockDim.x + 10 * blockDim.y + blockDim.z;
    }"""
    kernel, out = wb.Kernel(source), np.zeros(2, np.int32)
    with pytest.raises(DeviceError, match="at most 1,024 threads"):
        kernel(out, grid=1, block=(64, 64))
    for grid in (0, 2.5, (), (1, 1, 1, 1)):
        with pytest.raises(ValueError, match="grid must be"):
            kernel(out, grid=grid, block=1)
    kernel(out, grid=(2, 3, 4), block=(5, 6, 7), shared=60_004)
    assert list(out) == [234, 567]


def test_device_arrays_are_changed_in_place_on_their_stream(gpu, axpy):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        y = torch.ones(1000, device="cuda")
        axpy(2, cupy.asarray(X), y, 1000, **LAUNCH, stream=stream)
        axpy.benchmark(2, X, y, 1000, **LAUNCH, expected={"y": 1 + 4 * X})
        assert (y.cpu().numpy() == 1 + 2 * X).all()
    with pytest.raises(ValueError, match="C-contiguous"):
        axpy(2, X, y[::2], 500, **LAUNCH)
    with pytest.raises(TypeError, match="bfloat16"):
        axpy(2, X, y.bfloat16(), 1000, **LAUNCH)


def test_a_sweep_times_right_variants_and_names_wrong_ones(gpu, axpy):
    y = np.zeros_like(X)

    def trial(**defines):
        variant = axpy.with_defines(**defines)
        return variant.benchmark(2, X, y, 1000, **LAUNCH, expected={"y": 2 * X})

    right, wrong, broken = wb.sweep(trial, {"SKIP": [0, 1, "?"]}).to_dict("records")
    assert right["time_s"] > 0 and right["registers"] > 0 and not y.any()
    assert "y is wrong: 1 of 1,000 values; (999,)" in wrong["error"]
    assert "line 4: error" in broken["error"]


def test_a_check_that_proves_nothing_is_refused_and_nan_fails(gpu, axpy):
    with pytest.raises(ValueError, match="right before the launch"):
        axpy.benchmark(0, X, X.copy(), 1000, **LAUNCH, expected={"y": X})
    with pytest.raises(ValueError, match="writes y, not 'x'"):
        axpy.benchmark(1, X, X.copy(), 1000, **LAUNCH, expected={"x": X})
    with pytest.raises(AssertionError, match="1,000 of 1,000"):
        axpy.benchmark(np.nan, X, X.copy(), 1000, **LAUNCH, expected={"y": X * np.nan})


def test_an_illegal_access_asks_for_a_restart_and_so_does_the_next_call(gpu):
    script = """
import numpy as np, workbench as wb
kernel = wb.Kernel("__global__ void k(int* x) { *x = 1; }", device="cuda")
for x in (None, np.zeros(1, np.int32)):
    try:
        kernel(x, grid=1, block=1)
    except RuntimeError as error:
        print(error, flush=True)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.count("Restart the notebook's kernel") == 2, done.stdout + done.stderr
