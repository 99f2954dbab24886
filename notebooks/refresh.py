"""Runs the tutorials on the CPU and saves their outputs: python notebooks/refresh.py [FILE...]"""

import base64
import os
import sys
from io import BytesIO
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image


def with_palette(png: str) -> str:
    """The same picture in fewer bytes."""
    picture = Image.open(BytesIO(base64.b64decode(png))).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(
        file := BytesIO(), "png", optimize=True
    )
    return base64.b64encode(file.getvalue()).decode()


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": path.parent}}
    client = NotebookClient(
        notebook, record_timing=False, store_widget_state=False, resources=resources
    )
    client.execute()
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        if "nbval-ignore-output" in cell.metadata.get("tags", []):  # drop progress bars
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        for data in (output.get("data", {}) for output in cell.outputs):
            # A widget's id dies with its kernel. Without one, JupyterLab shows the picture.
            data.pop("application/vnd.jupyter.widget-view+json", None)
            if "image/png" in data:
                data["image/png"] = with_palette(data["image/png"])
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ["WORKBENCH_DEVICE"] = "cpu"
    for name in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        refresh(Path(name))
