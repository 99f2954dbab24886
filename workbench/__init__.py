"""Workbench: a JupyterLab workbench for GPU experiments.

Public names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_SUBMODULES = {"datasets": "io.datasets", "ui": "ui"}
_NAMES = {
    "runtime": ["devices"],
    "runtime.lab": ["Kernel"],
    "distances": ["cdist", "pdist", "knn"],
    "io": ["read_series", "read_interactions", "Interactions", "SeriesSet"],
    "training": ["SGD", "Adam", "RMSProp", "AdaGrad", "DivergenceError", "sweep"],
    "autoencoder": ["Autoencoder", "Popularity", "evaluate"],
    "networks.local": ["local1d", "local1d_backward", "local2d", "local2d_backward"],
    "networks.layers": ["Local", "Conv", "Dense", "MaxPool", "AvgPool", "Dropout"],
    "networks.model": ["Network"],
    "networks.stages": ["Schedule"],
    "loading": ["load"],
    "profiling": ["profile", "read_profile", "parse_profile", "compare"],
    "ui.magics": ["load_ipython_extension"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

__all__ = [*_SUBMODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        value = import_module(f"{__name__}.{_SUBMODULES[name]}")
    elif name in _HOMES:
        value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
