"""Compiles kernels/*.cu with NVRTC and caches the result on disk. Needs no GPU."""

import hashlib
import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.resources import resource_dir
from workbench.runtime.errors import DeviceError, checked

Defines = Mapping[str, int | str]

# Letters of the struct module; every pointer is "P".
_FORMATS = {"int": "i", "unsigned": "I", "long long": "q", "float": "f", "double": "d"}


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
    """A cubin for a target such as sm_80; PTX for one such as compute_75."""
    folder = resource_dir("kernels")
    source = (folder / file).read_text(encoding="utf-8")
    options = ["-std=c++17", "-default-device", f"-arch={target}"]
    for name, value in sorted(defines.items()):
        options.append(f"-D{name}={value if isinstance(value, str) else int(value)}")
    headers = [path.read_bytes() for path in sorted(folder.glob("*.cuh"))]
    key = hashlib.sha256(repr((source, headers, options, compiler_version())).encode())
    cached = cache_dir() / f"{Path(file).stem}-{key.hexdigest()[:32]}"
    with suppress(OSError):
        return cached.read_bytes()
    code = _run_nvrtc(source, file, [*options, f"-I{folder}"], ptx=target.startswith("compute_"))
    with suppress(OSError):  # a read-only cache only costs time
        _write_atomically(cached, code)
    return code


def _run_nvrtc(source: str, name: str, options: list[str], *, ptx: bool) -> bytes:
    from cuda.bindings import nvrtc

    def fetch(size: Any, content: Any) -> bytes:
        buffer = bytearray(checked(size(program)))
        checked(content(program, buffer))
        return bytes(buffer)

    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], []))
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        if failed:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise DeviceError(f"{name} does not compile:\n{log[:-1].decode(errors='replace')}")
        if ptx:
            return fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def argument_format(file: str, name: str) -> str:
    """How to pack a kernel's arguments, read from its signature so that the two cannot differ."""
    source = (resource_dir("kernels") / file).read_text(encoding="utf-8")
    signature = re.search(rf"\b{name}\(([^()]*)\)\s*{{", re.sub(r"//.*", "", source))
    if signature is None:
        raise ValueError(f"{file} has no kernel named {name}")
    return "".join(
        "P" if "*" in parameter else _FORMATS[" ".join(parameter.split()[:-1])]
        for parameter in signature[1].split(",")
    )


def _write_atomically(path: Path, content: bytes) -> None:
    """Another process compiling the same kernel sees the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_bytes(content)
        draft.replace(path)
