"""Runs the kernel tutorial on a GPU, and records its checks and times for readers with none.

python data/record_kernel_lab.py [FOLDER]      (by default, data/profiles)
"""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

DATA = Path(__file__).resolve().parent

if __name__ == "__main__":
    target = Path(sys.argv[1] if sys.argv[1:] else DATA / "profiles").resolve() / "kernel_lab.json"
    os.environ["WORKBENCH_DEVICE"] = "cuda"
    notebook = nbformat.read(DATA.parent / "notebooks/05_write_a_kernel.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("print(json.dumps(results, indent=1))"))
    NotebookClient(notebook).execute()
    target.write_text("".join(output.text for output in notebook.cells[-1].outputs))
    print(f"Wrote {target}")
