import json
import struct
from datetime import date
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import workbench as wb

# Stopped in its second epoch on the `data` fixture. Never regenerate it: it must open for ever.
VERSION_1 = Path(__file__).parents[1] / "golden" / "checkpoint_v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("optimizer", [None, wb.SGD(0.01, momentum=0.9, nesterov=True)], ids=str)
def test_stop_save_load_and_go_on(optimizer, new_model, data, stop_after, assert_same_run, path):
    model = new_model(optimizer=optimizer, sparsity=(0.5, 2))
    model.fit(data[0], validation=data[1], stop=stop_after(10)).save(path)
    loaded = wb.load(path, device=model.get_settings()["device"])
    assert loaded.get_settings() == model.get_settings()
    assert loaded.history.equals(model.history)
    assert loaded.items.tolist() == data[0].items.tolist()
    assert_same_run(loaded.fit(data[0], epochs=2), model.configure().fit(data[0], epochs=3))


@pytest.mark.usefixtures("gpu")
def test_going_on_with_the_other_device(new_model, device, data, stop_after, assert_same_run, path):
    model = new_model().fit(data[0], stop=stop_after(11))
    model.save(path)
    other = wb.load(path, device="cuda" if device == "cpu" else "cpu")
    assert_same_run(other.fit(data[0], epochs=1), model.fit(data[0], epochs=1))


def test_version_1_opens_and_goes_on(data, device):
    model = wb.load(VERSION_1, device=device)
    assert model.optimizer == wb.Adam(0.01, weight_decay=0.001)
    assert model.recommend(data[0], 3, users=0)["item"].tolist() == ["063", "019", "059"]
    losses = model.fit(data[0], epochs=2).history["loss"].tolist()
    assert losses == pytest.approx([30.67129, 30.43443, 30.24376], rel=1e-5)


def test_a_failed_save_leaves_the_earlier_file(new_model, data, path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("no space left")

    model = new_model().fit(data[0], epochs=1)
    model.save(path)
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="no space"):
        model.fit(data[0], epochs=1).save(path)
    assert len(wb.load(path, device="cpu").history) == 1
    assert list(path.parent.iterdir()) == [path]


def rewritten(path, change):
    with safe_open(VERSION_1, "numpy") as file:
        metadata = file.metadata()
    arrays, description = load_file(VERSION_1), json.loads(metadata["description"])
    change(metadata, description, arrays)
    save_file(arrays, path, metadata | {"description": json.dumps(description)})
    return path


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata, _, __: metadata.update(version="2"), "version 2; upgrade"),
        (lambda metadata, _, __: metadata.pop("format"), "another program"),
        (lambda _, text, __: text.update(model="Oracle"), "'Oracle' is missing or unknown"),
        (lambda _, text, __: text["settings"].update(hidden=10**12), "hidden must be"),
        (lambda _, text, __: text["settings"].update(hidden=1024), "must have shape"),
        (lambda _, text, __: text["position"].update(batch=-1), "batch must be"),
        (lambda _, __, arrays: arrays.pop("W1.u"), "lacks W1.u"),
        (lambda _, __, arrays: arrays.update(b1=arrays["b1"] * np.nan), "b1 must hold finite"),
        (lambda _, __, arrays: arrays.update(items=np.frombuffer(b"[1]", np.uint8)), "item ids"),
    ],
)
def test_a_damaged_checkpoint_is_refused(change, message, path):
    with pytest.raises(ValueError, match=message):
        wb.load(rewritten(path, change), device="cpu")


def test_claimed_sizes_allocate_nothing(path, device):
    rewritten(path, lambda _, text, __: text["settings"].update(batch_size=10**15))
    assert wb.load(path, device=device).get_parameters()["b2"].shape == (70,)

    huge = {"W1": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}
    header = json.dumps(huge).encode()
    for content in (struct.pack("<Q", len(header)) + header, VERSION_1.read_bytes()[:-1], b""):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a whole safetensors file"):
            wb.load(path, device=device)


@pytest.mark.parametrize(
    "make_id",
    [
        lambda n: UUID(int=n),
        lambda n: pd.Timestamp(n, tz="Asia/Tokyo"),
        lambda n: date.fromordinal(n + 1),
        lambda n: Decimal(n) / 10,
        lambda n: ("shop", n),
        lambda n: np.int64(n) if n % 2 else str(n),
    ],
)
def test_item_ids_of_many_types_come_back(make_id, new_model, data, path):
    named = wb.Interactions(data[0].matrix, items=[*map(make_id, range(70))])
    (model := new_model().fit(named, epochs=1)).save(path)
    loaded = wb.load(path, model.device.name)
    assert loaded.items.tolist() == named.items.tolist()
    assert loaded.recommend(named)["item"].tolist() == model.recommend(named)["item"].tolist()


def test_other_ids_are_refused_by_their_type(new_model, data, path):
    named = wb.Interactions(data[0].matrix, items=[*map(Path, data[0].items)])
    with pytest.raises(TypeError, match=r"item ids of type .*Path"):
        new_model().fit(named, epochs=0).save(path)
