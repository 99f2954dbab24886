"""Compiles a user's kernel, and reads what the compiler says of it. Needs no GPU."""

import re
from functools import lru_cache

from workbench.resources import resource_dir
from workbench.runtime import compiler
from workbench.runtime.errors import DeviceError


class NoCompilerError(DeviceError):
    """NVRTC is not installed."""


@lru_cache(256)
def build(source: str, name: str, macros: str, target: str) -> compiler.Build:
    """Its symbols are the kernel's own and the one that describes its parameters."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory

        version = compiler.compiler_version()
    except (ImportError, RuntimeError) as error:
        raise NoCompilerError(
            "Compiling CUDA C++ needs NVRTC, but no GPU. On Linux or Windows, run "
            "`pip install cuda-bindings cuda-pathfinder nvidia-cuda-nvrtc`."
        ) from error
    folders = filter(None, map(find_nvidia_header_directory, ("cudart", "cccl", "nvcc")))
    options = ["--ptxas-options=-v", *(f"-I{folder}" for folder in folders)]
    options += ["--no-cache"] * (version >= (12, 9))  # a cached build reports no registers
    prelude = (resource_dir("kernels") / "lab.cuh").read_text(encoding="utf-8")
    source = re.sub(r"#include *<c?(stdio|stdint|math|assert)(\.h)?>", "", source)  # built in
    # Macros come after the opening includes, which one named T or N would break.
    includes = "".join(re.findall(r"\A(?:\s*+(?:#include *<|//).*\n)*", source))
    resume = f'#line {len(includes.splitlines()) + 1} "line"\n{source.removeprefix(includes)}'
    text = f'{prelude}#line 1 "line"\n{includes}#line 1 "defines"\n{macros}{resume}\n'
    names = [name, f"workbench_lab::signature<decltype(workbench_lab::codes({name}))>"]
    try:
        result = compiler.run_nvrtc(text, "The kernel", target, options, names)
    except DeviceError as error:
        raise ValueError(_with_lines(str(error), name)) from None
    return result._replace(log=_with_lines(result.log, name))


def _with_lines(log: str, name: str) -> str:
    own, *about_name = re.split(r"^__nv_name_map\(\d+\): ", log, flags=re.MULTILINE)
    if about_name and "error" not in own:
        return f"{name} is not one kernel of the source (a template is named as in scale<float>)."
    return re.sub(r"^line\((\d+)\)", r"line \1", own, flags=re.MULTILINE).strip()


def resources(built: compiler.Build) -> dict[str, int]:
    """From the assembler's report on this kernel, which leaves out a count of zero."""
    report = built.log.split(f"entry function '{built.symbols[0]}'")[1].split("entry function")[0]
    wording = {"registers": "registers", "shared_bytes": "bytes smem"}
    wording |= {"spill_bytes": "bytes spill stores", "local_bytes": "bytes stack frame"}
    counts = {key: re.search(rf"(\d+) {words}", report) for key, words in wording.items()}
    return {key: int(count[1]) if count else 0 for key, count in counts.items()}
