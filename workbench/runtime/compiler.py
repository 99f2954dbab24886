"""Compiles CUDA C++ with NVRTC, and caches kernels/*.cu on disk. Needs no GPU."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workbench.files import write_atomically
from workbench.resources import resource_dir
from workbench.runtime.errors import DeviceError, checked

Defines = Mapping[str, int | str]

_OPTIONS = ["-std=c++17", "-default-device"]
# Letters of the struct module; every pointer is "P".
_FORMATS = {"int": "i", "unsigned": "I", "long long": "q", "float": "f", "double": "d"}


class Build(NamedTuple):
    code: bytes  # a cubin for a target such as sm_80; PTX for one such as compute_75
    log: str
    symbols: list[str]  # the mangled form of each name asked for


def compiler_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def native_target(capability: int) -> str:
    """Machine code for the card, or portable code if the card is newer than the compiler."""
    from cuda.bindings import nvrtc

    known = checked(nvrtc.nvrtcGetSupportedArchs())
    if capability not in known:
        return f"compute_{max(arch for arch in known if arch < capability)}"
    return "sm_90a" if capability == 90 else f"sm_{capability}"  # "a" unlocks wgmma


def cache_dir() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("WORKBENCH_CACHE") or user_cache_path("gpu-workbench")) / "kernels"


def compile_kernels(file: str, defines: Defines, target: str) -> bytes:
    """The code of kernels/<file>, from the cache if it is there."""
    folder = resource_dir("kernels")
    source = (folder / file).read_text(encoding="utf-8")
    options = [f"-D{macro}={value}" for macro, value in macros(defines)]
    headers = [path.read_bytes() for path in sorted(folder.glob("*.cuh"))]
    inputs = (source, headers, options, _OPTIONS, target, compiler_version())
    key = hashlib.sha256(repr(inputs).encode())
    cached = cache_dir() / f"{Path(file).stem}-{key.hexdigest()[:32]}"
    with suppress(OSError):
        return cached.read_bytes()
    code = run_nvrtc(source, file, target, [*options, f"-I{folder}"]).code
    with suppress(OSError):  # a read-only cache only costs time
        cached.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cached, [code])
    return code


def macros(defines: Defines) -> list[tuple[str, str]]:
    """In order of name, with True and False as C writes them."""
    truths = {"True": "1", "False": "0"}
    return [(name, truths.get(str(value), str(value))) for name, value in sorted(defines.items())]


def run_nvrtc(
    source: str, file: str, target: str, options: Sequence[str], names: Sequence[str] = ()
) -> Build:
    """`names` are kernels as C++ writes them, such as scale<float>."""
    from cuda.bindings import nvrtc

    def fetch(what: str) -> bytes:
        buffer = bytearray(checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    flags = [*map(os.fsencode, [*_OPTIONS, f"-arch={target}", *options])]
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), file.encode(), 0, [], []))
    try:
        for name in names:
            checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch("ProgramLog")[:-1].decode(errors="replace")
        if failed:
            raise DeviceError(f"{file} does not compile:\n{log}")
        symbols = [checked(nvrtc.nvrtcGetLoweredName(program, name.encode())) for name in names]
        code = fetch("PTX" if target.startswith("compute_") else "CUBIN")
        return Build(code, log, [symbol.decode() for symbol in symbols])
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def signatures(source: str) -> dict[str, list[str]]:
    """Each kernel that the source defines, with its parameters as they are written."""
    source = re.sub(r"//[^\n]*|/\*.*?\*/", " ", source, flags=re.DOTALL)
    found = re.findall(r"__global__[^{};]*?\b(\w+)\s*\(([^(){};]*)\)\s*{", source)
    return {name: [" ".join(part.split()) for part in listed.split(",")] for name, listed in found}


def argument_format(file: str, name: str) -> str:
    """How to pack a kernel's arguments, read from its signature so that the two cannot differ."""
    kernels = signatures((resource_dir("kernels") / file).read_text(encoding="utf-8"))
    if name not in kernels:
        raise ValueError(f"{file} has no kernel named {name}")
    return "".join(
        "P" if "*" in parameter else _FORMATS[parameter.rpartition(" ")[0]]
        for parameter in kernels[name]
    )
