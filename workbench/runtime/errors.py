"""What can go wrong on a GPU."""

from typing import Any


class DeviceError(RuntimeError):
    """A GPU is missing, unusable or has failed. The message says what to do."""


def checked(reply: tuple[Any, ...]) -> Any:
    """Unpacks the (status, value) that a cuda.bindings call returns."""
    if reply[0]:
        raise DeviceError(f"CUDA reported {reply[0].name}")
    return reply[-1]
