"""Real JupyterLab in a real browser."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec

import nbformat
import pytest

PATIENCE_MS = 180_000  # a first run compiles kernels
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"


@pytest.fixture(scope="module")
def chromium():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    missing = [name for name in ("jupyterlab", "playwright") if not find_spec(name)]
    if missing or not path:
        reason = f"the browser tests need {' and '.join(missing) or 'chromium on PATH'}"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def lab(chromium, tmp_path_factory):
    """A JupyterLab on localhost: (its folder, its address, its token)."""
    home, folder = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("notebooks")
    settings = home / "lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    places = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    token = secrets.token_hex()
    environment = os.environ | dict.fromkeys(places, str(home)) | {"JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
    command += ["--ip=127.0.0.1", "--port=0", "--expose-app-in-browser", "--LabApp.news_url=None"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command += ["--LabApp.extension_manager=readonly"]  # the default one asks PyPI for a list
    log = home / "log"
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=environment, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while "is running at" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        address = json.loads(next(home.glob("jpserver-*.json")).read_text())["url"]
        yield folder, address, token
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture
def run_all(chromium, lab):
    """Opens a notebook, runs all of it, and gives the page."""
    folder, address, token = lab
    page = chromium.new_page(viewport={"width": 1300, "height": 1000})
    page.set_default_timeout(PATIENCE_MS)

    def run(name, notebook):
        nbformat.write(notebook, folder / f"{name}.ipynb")
        page.goto(f"{address}lab/workspaces/{name}/tree/{name}.ipynb?token={token}")
        page.wait_for_function(f"{KERNEL}?.status === 'idle'")
        finished = page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        cells = page.evaluate("jupyterapp.shell.currentWidget.content.model.toJSON().cells")
        assert finished, [cell.get("outputs") for cell in cells]
        return page, cells

    yield run
    page.close()
