"""Finds the folders that ship beside the code: kernels, data and notebooks."""

from pathlib import Path


def resource_dir(name: str) -> Path:
    """A wheel holds these folders inside the package; a checkout holds them beside it."""
    package = Path(__file__).parent
    bundled = package / "_bundled"
    return (bundled if bundled.is_dir() else package.parent) / name
