"""Healthy work on a real GPU raises no warning."""

import numpy as np
import pytest
import scipy.sparse

import workbench as wb

pytestmark = pytest.mark.usefixtures("gpu")


def assert_no_alarm(work):
    work()
    with wb.profile("cuda") as prof:
        work()
    findings = prof.findings()
    assert "Hot spots" in set(findings.rule)
    assert "warning" not in set(findings.level), f"{prof}\n{findings}"


def test_a_large_product_raises_no_alarm(torch):
    a = torch.ones(8192, 8192)
    assert_no_alarm(lambda: (a.cuda() @ a.cuda()).cpu())


def test_a_well_fed_training_loop_raises_no_alarm(torch):
    nn = torch.nn
    net = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)).cuda()
    optimizer = torch.optim.Adam(net.parameters())
    x, y = torch.randn(4096, 2048, device="cuda"), torch.randint(10, (4096,), device="cuda")

    def train():
        for _ in range(120):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x), y).backward()
            optimizer.step()

    assert_no_alarm(train)


@pytest.mark.parametrize("metric", ["l1", "dtw"])
def test_distances_raise_no_alarm(metric):
    series = np.random.default_rng(0).random((2000, 256), np.float32)
    assert_no_alarm(lambda: wb.cdist(series, series[:1000], metric, device="cuda"))


def test_the_autoencoder_raises_no_alarm():
    model = wb.Autoencoder(device="cuda")
    rows = scipy.sparse.random(8192, 2000, 0.02, "csr", random_state=0)
    assert_no_alarm(lambda: model.fit(rows, epochs=10))


def test_a_network_raises_no_alarm():
    digits = wb.datasets.mnist()
    net = wb.Network((1, 28, 28), [wb.Local(8, 5, stride=2), wb.Dense(10)], device="cuda")
    assert_no_alarm(lambda: net.fit(*digits, epochs=10))
