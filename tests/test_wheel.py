"""The package as users get it: from a wheel, away from the checkout, with nowhere to write."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

USE = """
import pkgutil
from importlib import import_module

import workbench as wb

for module in pkgutil.walk_packages(wb.__path__, "workbench."):
    if module.name not in ("workbench.__main__", "workbench.torch"):
        import_module(module.name)
train, test = wb.datasets.ucr("GunPoint")
_, nearest = wb.knn(test, train, k=1)
print(wb.__path__[0], (train.labels[nearest[:, 0]] != test.labels).sum())
"""


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    builders = pytest.importorskip("hatchling.builders.wheel")
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder / "workbench"


@pytest.mark.parametrize("pattern", ["kernels/*.cu*", "data/*/*.*", "notebooks/*.ipynb"])
def test_it_holds_the_kernels_data_and_tutorials(package, pattern):
    def files(root):
        return {file.relative_to(root) for file in root.glob(pattern) if file.suffix != ".pyc"}

    assert files(package / "_bundled") == files(ROOT) != set()


def test_it_works_with_no_writable_cache(package):
    # Root ignores permissions, but cannot make a folder where there is a file.
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    homes = ["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "NUMBA_CACHE_DIR", "WORKBENCH_CACHE"]
    environment = os.environ | dict.fromkeys(homes, str(package / "__pycache__/home"))
    command = [sys.executable, "-c", USE]
    printed = subprocess.check_output(command, cwd=package.parent, env=environment, text=True)
    assert printed == f"{package} 13\n"  # the error rate that the UCR archive gives, 0.087
