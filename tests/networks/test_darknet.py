import struct
from pathlib import Path

import numpy as np
import pytest

import workbench as wb

GOLDEN = Path(__file__).parents[1] / "golden"
CFG, WEIGHTS = GOLDEN / "local_net.cfg", GOLDEN / "local_net.weights"
TEXT, BYTES = CFG.read_text(), WEIGHTS.read_bytes()
DARKNET = dict(np.load(GOLDEN / "local_net.npz"))
CLOSE = {"rtol": 1e-5, "atol": 1e-5, "equal_nan": False}


@pytest.fixture
def read(tmp_path):
    def from_content(text=TEXT, weights=None, **overrides):
        (tmp_path / "a.cfg").write_bytes(text.encode())
        if weights is not None:
            (tmp_path / "a.weights").write_bytes(weights)
            weights = tmp_path / "a.weights"
        return wb.Network.from_darknet(tmp_path / "a.cfg", weights, **{"device": "cpu"} | overrides)

    return from_content


@pytest.fixture
def net(device):
    return wb.Network.from_darknet(CFG, WEIGHTS, precision="float32", device=device)


def test_each_layer_and_the_whole_network(net, device):
    np.testing.assert_allclose(net.predict_proba(DARKNET["x"]), DARKNET["y"], **CLOSE)
    layers, parameters = net.get_settings()["layers"], net.get_parameters()
    for count in range(1, len(layers) + 1):
        head = wb.Network((2, 10, 9), layers[:count], "squared", precision="float32", device=device)
        head.set_parameters({name: x for name, x in parameters.items() if int(name[1:]) <= count})
        expected = DARKNET[f"layer{count - 1}"].reshape(4, -1)
        np.testing.assert_allclose(head.predict(DARKNET["x"]), expected, **CLOSE)


def test_two_training_steps(net, tmp_path):
    net.save_darknet(tmp_path / "saved")
    assert (tmp_path / "saved").read_bytes() == BYTES
    steps = [net.step(DARKNET["x"], DARKNET["labels"]) for _ in range(2)]
    losses = [4 * (row["loss"] - row["regularization"]) for row in steps]
    np.testing.assert_allclose(losses, DARKNET["losses"], **CLOSE)
    net.save_darknet(tmp_path / "saved")
    ours, theirs = (
        (tmp_path / "saved").read_bytes(),
        (GOLDEN / "local_net_after2.weights").read_bytes(),
    )
    assert ours[:20] == theirs[:20]
    np.testing.assert_allclose(*(np.frombuffer(x[20:], "<f4") for x in (ours, theirs)), **CLOSE)


def test_seen_places_a_run_in_its_schedule(read, device):
    text = TEXT.replace("policy=constant", "policy=steps\nsteps=100\nscales=0")
    for seen, moves in [(4 * 98, True), (4 * 99, False)]:
        net = read(
            text,
            struct.pack("<3iQ", 0, 2, 5, seen) + BYTES[20:],
            device=device,
            precision="float32",
        )
        before = net.get_parameters()["W3"]
        net.step(DARKNET["x"], DARKNET["labels"])
        assert (net.get_parameters()["W3"] != before).any() == moves


def test_training_settings(read):
    text = TEXT.replace("batch=4\nsubdivisions=1", "batch=10\nsubdivisions=4\nburn_in=7\npower=2")
    text = text.replace("policy=constant", "policy=step\nstep=30\nscale=.5\nmax_batches=9")
    settings = read(text.replace("[local]", "[local]\nlearning_rate=0")).get_settings()
    assert settings["batch_size"] == 8 and not settings["layers"][2].trainable
    assert settings["schedule"] == wb.Schedule(7, 2, 30, 0.5)
    assert settings["optimizer"] == wb.SGD(0.02, 0.9, weight_decay=0.005)
    assert read(TEXT.replace("[softmax]\ngroups=1", "[cost]")).get_settings()["loss"] == "squared"
    assert read(TEXT.replace("constant", "poly"), schedule=None).get_settings()["schedule"] is None
    with pytest.warns(UserWarning, match="ignoring hue"):
        read(TEXT.replace("[net]", "[net]\nhue=.1"))


def test_pooling_and_dropout_sections(read):
    text = (GOLDEN / "local_netbn.cfg").read_text().replace("batch_normalize=1", "")
    golden = np.load(GOLDEN / "local_netbn.npz")
    net = read(text)
    sizes = [np.prod(shape) for shape in net.summary().output]
    assert sizes == [golden[f"layer{index}"][0].size for index in range(7)]
    layers = [wb.Conv(4, 1), net.get_settings()["layers"][1]]
    pool = wb.Network((4, 8, 8), layers, "squared", device="cpu")
    pool.set_parameters({"W1": np.eye(4)[:, :, None, None]})
    np.testing.assert_allclose(
        pool.predict(golden["layer0"]), golden["layer1"].reshape(6, -1), **CLOSE
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        "# é\n; note\n" + TEXT.replace("=", " \t= ").replace("leaky", "leaky # why not"),
        TEXT.upper(),
        TEXT.replace("[net]", "[network]").replace("[convolutional]", "[conv]\nbatch_normalize=0"),
        TEXT.replace("output=5", "output=5\noutput=6"),
    ],
    ids=range(5),
)
def test_other_spellings(text, read):
    assert read(text).get_settings() == read().get_settings()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[maxpool]", "[route]", r"line 19, \[route\]: this section is not supported"),
        ("filters=4", "filters=4\ngroups=2", "line 14, .*groups=2 is not supported"),
        ("filters=4", "fliters=4", "line 13, .*fliters=4 is not supported"),
        ("filters=3\nsize=3", "filters=3\nsize=5", r"line 27, \[local\]: pad=1 makes Darknet"),
        ("=linear", "=mish", "line 32, .*activation must be"),
        ("=0.9", "=0,9", "line 8, .*momentum=0,9 is not a number"),
        ("=0.9", "=nan", "line 8, .*momentum must be"),
        ("constant", "poly", "line 10, .*policy=poly"),
        ("constant", "steps\nsteps=5,9\nscales=.1", "line 11, .*one of scales each"),
        ("constant", "steps", "line 10, .*needs steps and scales"),
        ("constant", "constant\nadam=1", "line 11, .*adam=1"),
        ("groups=1", "temperature=2", "line 35, .*temperature=2"),
        ("groups=1", "[cost]", "line 35, .*no section may follow"),
        ("height=10", "", "line 1, .*height must be at least 1"),
        ("height=10", "height 10", "line 4, 'height 10'"),
        ("[net]", "[conv]", r"must be \[net\]"),
        ("output=5", "output=20000000", r"line 30, .*limit of 2\^30"),
        ("batch=4", "batch=999999999", r"under 2\^31"),
        pytest.param("[net]", "#" * 2**20, "under 1 MiB", id="long"),
    ],
)
def test_what_would_change_the_result_is_refused(old, new, message, read):
    with pytest.raises(ValueError, match=f"a.cfg: .*{message}"):
        read(TEXT.replace(old, new))


def test_batch_norm_is_refused():
    with pytest.raises(ValueError, match=r"line 13, \[convolutional\]: batch_normalize=1"):
        wb.Network.from_darknet(GOLDEN / "local_netbn.cfg", GOLDEN / "local_netbn.weights")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "ends within layer 1"),
        (BYTES[:1000], "ends within layer 3"),
        (BYTES[:-1], "ends within layer 4: the cfg needs 12,944 bytes, not 12,943"),
        (BYTES + bytes(4), "too long"),
        (BYTES[:-4] + np.float32("nan").tobytes(), "W4 must hold finite"),
    ],
    ids=range(5),
)
def test_weights_that_do_not_fit_are_refused(content, message, read):
    with pytest.raises(ValueError, match=message):
        read(weights=content)


def test_old_headers(read):
    expected = read(weights=BYTES).get_parameters()
    transposed = BYTES[20 : -expected["W4"].nbytes] + expected["W4"].T.tobytes()
    for major, body in [(0, BYTES[20:]), (1001, transposed)]:
        found = read(weights=struct.pack("<4i", major, 1, 0, 8) + body).get_parameters()
        assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    (path := tmp_path / "a.weights").write_bytes(BYTES)
    with pytest.raises(ValueError, match="layer 1 to have finite weights and biases"):
        wb.Network((4,), [wb.Dense(2, bias=False)], device="cpu").save_darknet(path)
    assert path.read_bytes() == BYTES
