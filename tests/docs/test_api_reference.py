"""docs/api.md names everything public, and gives each call its true signature."""

import inspect
import re
from functools import reduce
from pathlib import Path

import pytest

import workbench as wb
from workbench.profiling import Profile
from workbench.runtime import DeviceArray
from workbench.training import Model

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
# A table's first column: `name` or `name(parameters)`.
ENTRIES = dict(re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", PAGE, re.MULTILINE))
RETURNED = {kind.__name__: kind for kind in (Profile, DeviceArray, Model)}
# For IPython, or for the package's own use.
UNLISTED = {"load_ipython_extension", "fill", "gpu_events", "headlines"}


def find(name):
    first, *rest = name.removeprefix("wb.").split(".")
    if first == "workbench":
        return getattr(pytest.importorskip("workbench.torch"), rest[-1])
    home = wb.ui if first in wb.ui.__all__ else wb
    return reduce(getattr, rest, RETURNED.get(first) or getattr(home, first))


def signature(call):
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(call).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("'", '"')


def public(owner, module):
    """The names of its functions and classes that come from that module, or from below it."""
    return {
        name
        for name, value in inspect.getmembers(owner, callable)
        if (getattr(value, "__module__", None) or "").startswith(module)
        and not name.startswith("_")
        and name not in UNLISTED
    }


@pytest.mark.parametrize("name", ENTRIES)
def test_the_signature_is_true(name):
    value = find(name)
    is_call = callable(value) and name != "wb.DivergenceError"
    assert ENTRIES[name] == (signature(value) if is_call else "")


def test_every_function_and_class_is_listed():
    names = {f"wb.{name}" for name in public(wb, "workbench")}
    names |= {f"wb.ui.{name}" for name in wb.ui.__all__}
    names |= {f"wb.datasets.{name}" for name in public(wb.datasets, wb.datasets.__name__)}
    assert names - set(ENTRIES) == set()


@pytest.mark.parametrize(
    "kind", ["Autoencoder", "Network", "Interactions", "Kernel", "Profile", "TrainingPanel"]
)
def test_every_method_is_listed(kind):
    bases = [base.__name__ for base in find(kind).__mro__]
    methods = public(find(kind), "workbench")
    assert methods
    assert [name for name in methods if not any(f"{b}.{name}" in ENTRIES for b in bases)] == []
