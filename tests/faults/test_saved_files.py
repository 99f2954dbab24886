"""Files that outlive a killed process or a release, and files that claim too much."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import workbench as wb
from workbench.networks.labels import pack
from workbench.training import checkpoint

# Never regenerate the files of version 1: they must open for ever.
GOLDEN = Path(__file__).parents[1] / "golden"
NETWORK = GOLDEN / "network_v1.safetensors"  # stopped in its second epoch on X and LABELS
X = np.sin(np.arange(40 * 72)).reshape(40, 2, 6, 6)
LABELS = np.resize(["cat", "dog", "émeu"], 40)

# The system kills a process that writes past its limit, which is here the middle of the file.
KILLED = """
import resource, signal, sys
import workbench as wb
source, method, path = sys.argv[1:]
model = wb.load(source, "cpu")
model.set_parameters({"b6": [1, 2, 3]})
getattr(model, method)(path + ".whole")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
getattr(model, method)(path)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on a file's size")
@pytest.mark.parametrize("method", ["save", "save_darknet"])
def test_a_process_killed_while_saving_leaves_the_earlier_file(method, tmp_path):
    getattr(wb.load(NETWORK, "cpu"), method)(path := tmp_path / "model")
    earlier = path.read_bytes()
    child = subprocess.run([sys.executable, "-c", KILLED, NETWORK, method, path], check=False)
    assert child.returncode == -signal.SIGXFSZ
    assert [*tmp_path.glob(".model.*/*")], "it died before it began to write"
    assert path.read_bytes() == earlier != path.with_suffix(".whole").read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on a file's size")
def test_a_write_that_fails_is_an_os_error_and_leaves_nothing_behind(tmp_path):
    script = KILLED.replace("SIG_DFL", "SIG_IGN")
    command = [sys.executable, "-c", script, NETWORK, "save", tmp_path / "model"]
    child = subprocess.run(command, check=False, capture_output=True, text=True)
    assert child.stderr.splitlines()[-1].startswith("OSError: cannot save to")
    assert [file.name for file in tmp_path.iterdir()] == ["model.whole"]
    (plain := tmp_path / "plain").touch()
    assert (tmp_path / "model.whole").stat().st_mode == plain.stat().st_mode


def test_a_network_of_version_1_opens_and_goes_on(device):
    network = wb.load(NETWORK, device)
    assert network.classes.tolist() == ["cat", "dog", "émeu"]
    assert network.get_settings()["schedule"] == wb.Schedule(3, steps=(9,), scales=(0.5,))
    assert network.predict_proba(X[:1])[0] == pytest.approx(
        [0.327857, 0.342261, 0.329882], rel=1e-4
    )
    losses = network.fit(X, LABELS, epochs=2).history["loss"].tolist()
    assert losses == pytest.approx([1.17927, 1.176799, 1.182677], rel=1e-4)


def test_a_network_of_version_1_is_described_as_it_was(tmp_path):
    """Or a sweep that has it as an input would no longer know its saved rows."""
    wb.load(NETWORK, "cpu").save(again := tmp_path / "model")
    with safe_open(NETWORK, "numpy") as old, safe_open(again, "numpy") as new:
        assert new.metadata() == old.metadata()


def test_a_sweep_of_version_1_is_not_run_again(tmp_path):
    """The function is a built-in, since one's own is known by its Python's byte code."""
    path = shutil.copy(GOLDEN / "sweep_v1.jsonl", tmp_path)
    grid, inputs, new = {"rate": [0.5, 2, 8]}, {"name": "é"}, []
    table = wb.sweep(dict, grid, inputs, path, callback=new.append)
    assert [row["rate"] for row in new] == [8]
    assert table.equals(wb.sweep(dict, grid, inputs))


def test_safetensors_reads_arrays_of_any_layout(tmp_path):
    arrays = {"a": np.uint8([1, 2, 3]), "b": np.float32(X[0]).T, "é": np.zeros((0, 2), np.float32)}
    checkpoint.write(tmp_path / "model", {}, arrays)
    found = load_file(tmp_path / "model")
    assert found.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def claiming(path, arrays=(), **settings):
    with safe_open(NETWORK, "numpy") as file:
        metadata = file.metadata()
    description = json.loads(metadata["description"])
    description["settings"] |= settings
    metadata["description"] = json.dumps(description)
    save_file(load_file(NETWORK) | dict(arrays), path / "model", metadata)
    return path / "model"


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"input_shape": [2, 6000, 6000]}, "W2 must have shape"),
        ({"input_shape": [2, 10**6, 10**6]}, r"under 2\^31"),
        ({"layers": [{"class": "Dense", "outputs": 10**7}]}, "W1 must have shape|no parameter"),
        ({"layers": [{"class": "Dense", "outputs": 10**12}]}, r"under 2\^31"),
        ({"layers": [{"class": "Popen"}]}, "'Popen' is missing or unknown"),
        ({"arrays": {"classes": pack(pd.Series(range(9)))}}, "3 distinct classes"),
        ({"arrays": {"classes": pack(pd.Series(range(3)))[:-30]}}, "not a usable checkpoint"),
    ],
)
def test_a_network_is_no_larger_than_its_file(claim, message, tmp_path, device):
    with pytest.raises(ValueError, match=message):
        wb.load(claiming(tmp_path, **claim), device)


@pytest.mark.parametrize(
    ("classes", "compression"),
    [
        (pa.array(["a" * 10**5, "b", "c"]), "zstd"),
        (pa.array(["a" * 10**5, "b", "c"]), "lz4"),
        (pa.array(["a" * 10**5, "b", "c"]).dictionary_encode(), "zstd"),
        (pa.nulls(10**6), None),
        (pa.ListArray.from_arrays([0, 1, 2, 10**6], pa.nulls(10**6)), None),
        (pa.RunEndEncodedArray.from_arrays([1, 2, 999], ["a", "b", "c" * 999]), None),
        (pa.array(["a", "b", "c"], pa.string_view()), None),
        (pa.array([], pa.string()), None),
    ],
)
def test_classes_are_no_larger_than_their_file(classes, compression, tmp_path):
    table = pa.table({"classes": classes}, metadata={"coding": "null"})
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema, options=options) as file:
        file.write(table)
    with pytest.raises(ValueError, match="compressed, or claim more"):
        wb.load(claiming(tmp_path, {"classes": np.frombuffer(sink.getvalue(), np.uint8)}), "cpu")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_saving_keeps_a_private_file_private(tmp_path):
    (path := tmp_path / "model").touch(0o600)
    wb.load(NETWORK, "cpu").save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_claimed_batch_is_cut_to_the_rows(tmp_path, device):
    network = wb.load(claiming(tmp_path, batch_size=10**15), device)
    assert len(network.fit(X, LABELS, epochs=1).history) == 2


def test_a_whole_batch_of_few_large_images_loads(tmp_path):
    images = np.ones((2, 1, 800, 800))
    network = wb.Network((1, 800, 800), [wb.AvgPool(), wb.Dense(2)], batch_size=10**6, device="cpu")
    network.fit(images, [0, 1], epochs=1).save(tmp_path / "model")
    loaded = wb.load(tmp_path / "model", "cpu")
    assert np.array_equal(loaded.predict_proba(images), network.predict_proba(images))
