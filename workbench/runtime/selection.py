"""Chooses the device for a call, and explains why a GPU cannot be used."""

import ctypes
import os
import re
import sys
import threading
import warnings
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from workbench.runtime.compiler import compiler_version
from workbench.runtime.cpu import Cpu
from workbench.runtime.errors import DeviceError
from workbench.runtime.gpu import Gpu

if TYPE_CHECKING:
    import pandas as pd

_INSTALL = (
    "In the checkout, run `conda env create -f environment.yml`, "
    'or `pip install ".[gpu]"` where the CUDA toolkit is installed.'
)
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_CPU = Cpu()
opened: dict[int, Gpu] = {}
_opening = threading.Lock()


class NoGpuError(DeviceError):
    """There is no card to use, so falling back to the CPU needs no warning."""


def select_device(spec: str | None = None) -> Cpu | Gpu:
    """None means WORKBENCH_DEVICE, else a GPU when one works, else the CPU."""
    choice = parse_device(spec)
    if choice is None:
        return _default_device()
    return open_gpu(choice) if isinstance(choice, int) else _CPU


def parse_device(spec: str | None) -> int | str | None:
    """A card's number, or "cpu", or None if neither the caller nor WORKBENCH_DEVICE chose."""
    if spec is None:
        spec = os.environ.get("WORKBENCH_DEVICE") or None
    if spec is None or spec == "cpu":
        return spec
    match = isinstance(spec, str) and re.fullmatch(r"cuda(?::(\d+))?", spec)
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {spec!r}")
    return int(match[1] or 0)


def open_gpu(index: int) -> Gpu:
    if index not in opened:
        with _opening:
            if index not in opened:
                _check_card(index)
                opened[index] = Gpu(index)
    return opened[index]


def devices() -> "pd.DataFrame":
    """Every device: whether it is usable, or why not and the cure. Opens no GPU context."""
    import pandas as pd

    rows = [("cpu", _CPU.model, True, "")]
    try:
        cards = _cards()
    except DeviceError as error:
        cards = []
        rows.append(("cuda", "", False, str(error)))
    for index, (model, _) in enumerate(cards):
        try:
            _check_card(index)
            rows.append((f"cuda:{index}", model, True, ""))
        except DeviceError as error:
            rows.append((f"cuda:{index}", model, False, str(error)))
    table = pd.DataFrame(rows, columns=["device", "model", "usable", "note"])
    usable = list(table.device[table.usable])
    chosen = os.environ.get("WORKBENCH_DEVICE") or usable[min(1, len(usable) - 1)]
    table.loc[table.usable & table.device.isin([chosen, f"{chosen}:0"]), "note"] = "in use"
    return table


@cache
def _default_device() -> Cpu | Gpu:
    problems = []
    try:
        for index in range(len(_cards())):
            try:
                return open_gpu(index)
            except DeviceError as error:
                problems.append(str(error))
    except NoGpuError:
        return _CPU
    except DeviceError as error:
        problems.append(str(error))
    warnings.warn(f"Running on the CPU, though a GPU is present. {problems[0]}", stacklevel=4)
    return _CPU


def start_driver() -> ctypes.CDLL:
    """NVIDIA's driver. It needs no GPU package, so a card is noticed where those are missing."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise NoGpuError(
            f"No NVIDIA driver found. A GPU needs the driver, then the GPU packages. {_INSTALL}"
        ) from None
    status = library.cuInit(0)
    if status == _NO_DEVICE:
        raise NoGpuError(
            "The NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    if status:
        raise DeviceError(f"The NVIDIA driver failed to start (error {status}). Check nvidia-smi.")
    return library


@cache
def _cards() -> list[tuple[str, tuple[int, int]]]:
    """Each card's name and compute capability."""
    start_driver()
    try:
        driver = import_module("pycuda.driver")
        major, _ = compiler_version()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"A GPU package is missing or broken ({error}). {_INSTALL}") from error
    driver.init()
    if driver.get_driver_version() // 1000 < major:
        raise DeviceError(
            f"The NVIDIA driver is too old for the installed CUDA {major} packages. "
            "Update the driver, or install the packages of its CUDA version."
        )
    cards = map(driver.Device, range(driver.Device.count()))
    return [(card.name(), card.compute_capability()) for card in cards]


def _check_card(index: int) -> None:
    cards = _cards()
    if index >= len(cards):
        raise DeviceError(f"There is no cuda:{index}: this machine has {len(cards)} GPU(s).")
    model, capability = cards[index]
    if capability < (7, 5):
        raise DeviceError(
            f"{model} has compute capability {capability[0]}.{capability[1]}; "
            "the kernels need 7.5 (a T4 or RTX 20) or later."
        )
