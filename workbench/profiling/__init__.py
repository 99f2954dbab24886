"""Where the time went: capture of any CUDA code in the process, and nvprof's table."""

from .capture import profile
from .table import Profile

__all__ = ["Profile", "profile"]
