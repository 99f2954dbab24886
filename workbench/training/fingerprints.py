"""A digest of a value that is the same in every process, and covers what a function depends on.

Pickles will not do: they name a function without its code, or with the number of its notebook cell.
"""

import copyreg
import dis
import sys
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, partial
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from scipy.sparse import issparse

from workbench.runtime import DeviceArray
from workbench.runtime.interop import host_view

_ATOMS = {type(None), type(...), bool, int, float, complex, str}
_CODE = ["code", "consts", "names", "varnames", "freevars", "argcount", "exceptiontable"]


def fingerprint(value: Any) -> str:
    return _digest(value, {}, ()).hex()


def _digest(value: Any, known: dict[int, tuple[Any, bytes]], above: tuple[int, ...]) -> bytes:
    """`known` also holds each value, so that its id is not reused."""
    kind = type(value)
    if id(value) in above:
        return sha256(b"cycle %d" % above[::-1].index(id(value))).digest()
    if id(value) not in known:
        total = sha256(f"{kind.__name__}:".encode())
        if kind in _ATOMS or kind in (bytes, memoryview):
            total.update(ascii(value).encode() if kind in _ATOMS else value)
            return total.digest()
        parts = [_digest(part, known, (*above, id(value))) for part in _parts(value)]
        total.update(b"".join(sorted(parts) if kind in (set, frozenset) else parts))
        known[id(value)] = value, total.digest()
    return known[id(value)][1]


def _parts(value: Any) -> Iterable[Any]:
    """What a value is made of. Installed code counts by its name, and the user's by its content."""
    kind = type(value)
    if kind in (tuple, list, set, frozenset):
        return value
    if kind is dict:
        return value.items()
    if kind in (np.ndarray, np.memmap, DeviceArray) and not value.dtype.hasobject:
        return value.dtype.descr, value.shape, np.ravel(value).view(np.uint8).data
    if kind is CodeType:
        return [getattr(value, f"co_{field}") for field in _CODE]
    if kind is FunctionType:
        return _function_parts(value)
    if isinstance(value, ModuleType | type):
        home = value.__module__ if isinstance(value, type) else value.__name__
        members = vars(value).items() if _is_own(home) else ()
        kept = [(k, v) for k, v in members if callable(v) or not k.startswith(("__", "_abc_"))]
        return home, value.__name__, getattr(value, "__bases__", ()), kept
    if kind in (property, cached_property):
        return [value.fget if kind is property else value.func]
    if issparse(value):  # it notes whether it is in order when first asked
        return value.shape, {k: v for k, v in vars(value).items() if not k.startswith("_has_")}
    if hasattr(kind, "detach") and hasattr(kind, "cpu"):  # a tensor's pickle holds an address
        return str(value.dtype), host_view(value.contiguous())
    if hasattr(value, "__wrapped__") and not (kind is partial or _is_own(kind.__module__)):
        return kind, value.__wrapped__, getattr(value, "__self__", None)  # a cache, or Numba
    try:
        recipe = copyreg.dispatch_table.get(kind, lambda value: value.__reduce_ex__(4))(value)
    except Exception as error:
        raise TypeError(
            f"cannot tell if saved rows are this sweep's: it uses a {kind.__name__}, which "
            "cannot be pickled. Make that inside the function, or leave out path"
        ) from error
    if isinstance(recipe, str):
        return getattr(value, "__module__", None), recipe
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]


def _function_parts(function: FunctionType) -> Iterator[Any]:
    space = function.__globals__
    yield [cell.cell_contents for cell in function.__closure__ or ()]
    if space.get("__spec__") and not _is_own(space["__name__"]):
        yield space["__name__"], function.__qualname__
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__, vars(function)
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, (action, name) in enumerate((step.opname, step.argval) for step in steps):
            if action in ("LOAD_GLOBAL", "LOAD_NAME") and name in space:
                yield name, space[name]
            elif action == "IMPORT_NAME" and (steps[at - 2].argval or _is_own(name)):
                yield __import__(name, space, None, steps[at - 1].argval, steps[at - 2].argval)


@cache
def _is_own(module: str) -> bool:
    """Whether code is the user's, and not Python's or an installed package's."""
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names or top == "workbench":
        return False
    if top == "__main__" or (top in sys.modules and sys.modules[top].__spec__ is None):
        return True
    spec = find_spec(top)
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return bool(place) and not any(Path(str(place)).parent.glob("*.dist-info"))
