"""Sweeps on two worker processes. Their functions are local, so that they travel by value."""

import os
import time

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.runtime.cpu import thread_count


def test_workers_give_the_one_process_table(client, device):
    def trial(series, k, scale):
        distances, _ = wb.knn(series * scale, k=k, metric="l1", device=device)
        return {"mean": distances.mean()}

    series = np.random.default_rng(0).standard_normal((40, 12), np.float32)
    arguments = trial, {"k": [1, 3, 99], "scale": [1, 2]}, {"series": series}
    table = wb.sweep(*arguments, client=client)
    pd.testing.assert_frame_equal(table, wb.sweep(*arguments), check_exact=True)
    assert table["error"].notna().tolist() == [False] * 4 + [True] * 2


def test_inputs_reach_each_worker_once_and_it_keeps_to_its_threads(client, tmp_path):
    def arrive():
        with (tmp_path / "arrivals").open("a") as file:
            print(os.getpid(), file=file)

    class Parcel:
        def __reduce__(self):
            return arrive, ()

    def trial(parcel, n):
        return {"process": os.getpid(), "threads": thread_count()}

    table = wb.sweep(trial, {"n": range(20)}, {"parcel": Parcel()}, client=client)
    arrivals = list(map(int, (tmp_path / "arrivals").read_text().split()))
    assert len(arrivals) == 2
    assert set(table["process"]) == set(arrivals) - {os.getpid()}
    assert set(table["threads"]) == {int(os.environ.get("WORKBENCH_THREADS", 1))}
    assert not client.cluster.scheduler.worker_plugins.keys() - {"shuffle"}


def test_ctrl_c_keeps_what_is_done_and_cancels_the_rest(client, tmp_path):
    def trial(folder, n):
        (folder / f"started {n}").touch()
        while len(list(folder.glob("started*"))) > 2 and not (folder / "go").exists():
            time.sleep(0.01)
        return {"square": n * n}

    def interrupt(row):
        raise KeyboardInterrupt

    arguments = trial, {"n": range(30)}, {"folder": tmp_path}, tmp_path / "rows.jsonl"
    with pytest.warns(UserWarning, match="1 of 30"):
        done = wb.sweep(*arguments, client=client, callback=interrupt)
    (tmp_path / "go").touch()
    client.gather([client.submit(int, workers=[w], pure=False) for w in client.nthreads()])
    assert len(list(tmp_path.glob("started*"))) < 10
    new = []
    table = wb.sweep(*arguments, client=client, callback=new.append)
    assert sorted([*done["n"], *(row["n"] for row in new)]) == list(range(30))
    assert table["square"].tolist() == [n * n for n in range(30)]


def test_a_setting_that_kills_its_worker_becomes_a_row(client, monkeypatch):
    def trial(values, n):
        if n == 1:
            os._exit(1)
        return {"value": values[n]}

    # With no second chance, the settings that wait on the same worker are blamed as well.
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    table = wb.sweep(trial, {"n": range(6)}, {"values": "abcdef"}, client=client)
    assert table["value"].fillna("-").sum() == "a-cdef"
    assert table["error"].dropna().str.startswith("KilledWorker").to_dict() == {1: True}


def test_a_wrong_result_or_client_is_refused(client):
    with pytest.raises(TypeError, match="must return a dict"):
        wb.sweep(lambda a: a, {"a": [1]}, client=client)
    with pytest.raises(TypeError, match="client must be"):
        wb.sweep(dict, {"a": [1]}, client=2)
