"""Where the time went: capture of any CUDA code in the process, and nvprof's table."""

from workbench.profiling.capture import profile
from workbench.profiling.comparison import compare
from workbench.profiling.reader import parse_profile, read_profile
from workbench.profiling.table import Profile

__all__ = ["Profile", "compare", "parse_profile", "profile", "read_profile"]
