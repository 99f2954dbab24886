"""Detaches CUPTI after a capture, where that is safe. While attached, it slows every launch."""

import ctypes
import os
from functools import cache
from typing import Any

import numba
import numpy as np

_DRIVER, _RUNTIME, _RESOURCE = 1, 2, 3  # CUPTI's callback domains
# A graph is launched or uploaded, or it or its executable is made.
_GRAPH_CALLS = {_DRIVER: (514, 515, 580, 581), _RUNTIME: (311, 312, 348, 349), _RESOURCE: (9, 18)}
_ON_EXIT = 1
_STAYING, _LEAVING, _LEFT = range(3)


@cache  # CUPTI keeps the addresses of the callback and its flags
class Attachment:
    """CUPTI stays if this hears of a graph, which could fault without it, or of a busy thread."""

    def __init__(self, cupti: ctypes.CDLL) -> None:
        self._cupti, self._flags = cupti, np.zeros(3, np.intc)
        finalize, pointer = cupti["cuptiFinalize"], numba.types.CPointer(numba.intc)
        finalize.argtypes = []

        @numba.cfunc(numba.void(pointer, numba.intc, numba.uint32, pointer))
        def hear(flags: Any, domain: int, call: int, site: Any) -> None:
            if not flags[_LEAVING]:
                flags[_STAYING] = True
            elif site[0] == _ON_EXIT and finalize() == 0:  # only here can it hold threads back
                flags[_LEFT] = True

        self._hear = hear

    def subscribe(self) -> int:
        """Returns CUPTI's status, which is not 0 if another tool is subscribed."""
        self._flags[[_LEAVING, _LEFT]] = False
        self._handle, cupti = ctypes.c_void_p(), self._cupti
        listener = self._hear.ctypes, self._flags.ctypes
        self._refusal = cupti.cuptiSubscribe(ctypes.byref(self._handle), *listener)
        for domain, calls in _GRAPH_CALLS.items():
            for call in calls:
                if self._refusal or cupti.cuptiEnableCallback(1, self._handle, domain, call):
                    self.stay()
        return self._refusal

    def expect_quiet(self) -> None:
        """From now on this thread makes no CUDA call, so any call shows another thread at work."""
        for domain in (_DRIVER, _RUNTIME):
            if self._refusal or self._cupti.cuptiEnableDomain(1, self._handle, domain):
                self.stay()

    def stay(self) -> None:
        """For good, as nobody listens for graphs between captures."""
        self._flags[_STAYING] = True

    def leave(self, cuda: ctypes.CDLL) -> None:
        """Frees the names that records point to. Any later call to CUPTI attaches it again."""
        if not self._flags[_STAYING] and os.environ.get("TEARDOWN_CUPTI") != "0":  # as in PyTorch
            self._flags[_LEAVING] = True
            cuda.cuCtxSynchronize()
        if not self._flags[_LEFT]:
            self.stay()
            if not self._refusal:
                self._cupti.cuptiUnsubscribe(self._handle)
