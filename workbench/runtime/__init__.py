"""Devices, arrays, streams and kernel launches. Importing this touches no GPU."""

from workbench.runtime.arrays import DeviceArray
from workbench.runtime.cpu import Cpu
from workbench.runtime.errors import DeviceError
from workbench.runtime.gpu import Gpu
from workbench.runtime.selection import devices, select_device
from workbench.runtime.streams import Stream

__all__ = ["Cpu", "DeviceArray", "DeviceError", "Gpu", "Stream", "devices", "select_device"]
