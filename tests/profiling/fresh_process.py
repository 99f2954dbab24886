"""Runs a test's script in a new process, where CUPTI has not been used."""

import os
import subprocess
import sys
from pathlib import Path

import workbench as wb

PRELUDE = """
import numpy as np
import workbench as wb
from workbench.profiling import attachment, cupti

def shown(prof):
    print(prof.kernels.to_csv(), *prof.notes)

def is_detached():
    return attachment.Attachment(cupti.load_cupti())._flags[attachment._LEFT]
"""


def run_script(script):
    """For what needs a new process. It follows PRELUDE."""
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", PRELUDE + script],
        cwd=Path(wb.__file__).parents[1],
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
