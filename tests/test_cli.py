import json
import os
import subprocess
import sys
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from workbench import cli


def test_devices_lists_the_cpu(capsys):
    cli.main(["devices"])
    assert "cpu     usable" in capsys.readouterr().out


def test_tutorials_never_replace_edits(tmp_path, monkeypatch):
    for name in ("00_tour.ipynb", "01_next.ipynb"):
        (tmp_path / name).write_text("original")
    monkeypatch.setattr(cli, "resource_dir", lambda name: tmp_path)
    folder = tmp_path / "my/work"
    cli.copy_tutorials(folder)
    (folder / "00_tour.ipynb").write_text("edited")
    (folder / "01_next.ipynb").unlink()
    cli.copy_tutorials(folder)
    assert [file.read_text() for file in sorted(folder.iterdir())] == ["edited", "original"]


@pytest.mark.parametrize("home", ["home", "file/read-only"])  # not even root can write under a file
def test_lab_serves_the_folder_on_loopback_behind_a_token(tmp_path, home):
    pytest.importorskip("jupyterlab")
    (tmp_path / "file").touch()
    homes = dict.fromkeys(["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"], str(tmp_path / home))
    command = [sys.executable, "-m", "workbench", "lab", tmp_path / "work", "--port=0"]
    command += ["--LabApp.extension_manager=readonly"]  # the default one asks PyPI for a list
    environment = os.environ | homes | {"TMPDIR": str(tmp_path)}
    environment.pop("JUPYTER_RUNTIME_DIR", None)
    server = subprocess.Popen([*command, "--no-browser", "--allow-root"], env=environment)
    try:
        deadline = time.monotonic() + 120
        while not list(tmp_path.rglob("jpserver-*.html")):  # written after the .json
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        info = json.loads(next(tmp_path.rglob("jpserver-*.json")).read_text())
        assert (info["hostname"], info["root_dir"]) == ("127.0.0.1", str(tmp_path / "work"))
        fetch = build_opener(ProxyHandler({})).open
        with pytest.raises(HTTPError, match="403"):
            fetch(f"{info['url']}api/contents")
        assert fetch(f"{info['url']}api/contents?token={info['token']}").status == 200
    finally:
        server.terminate()
        server.wait()
