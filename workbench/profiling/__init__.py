"""Where the time went: capture of any CUDA code in the process, and nvprof's table."""

from workbench.profiling.capture import profile
from workbench.profiling.table import Profile

__all__ = ["Profile", "profile"]
