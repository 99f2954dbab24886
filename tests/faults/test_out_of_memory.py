"""Memory runs out at each of a call's allocations in turn. The card itself is never filled."""

import gc
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest

import workbench as wb
from workbench.networks import cpu_engine
from workbench.runtime.memory import Arena


@pytest.fixture
def room_for(gpu, monkeypatch):
    """In its block, the driver grants so many allocations and refuses the rest."""
    allocate = gpu.driver.mem_alloc

    @contextmanager
    def limited(allocations):
        requests = count()

        def mem_alloc(size):
            if next(requests) >= allocations:
                raise gpu.driver.MemoryError("cuMemAlloc failed: out of memory")
            return allocate(size)

        with gpu:
            for stream in list(gpu.streams.values()):
                stream.pool.release()
        with monkeypatch.context() as patch:
            patch.setattr(gpu.driver, "mem_alloc", mem_alloc)
            yield

    return limited


def runs_out(call, *arguments):
    try:
        call(*arguments)
    except MemoryError as error:
        assert "is out of memory" in str(error)
        return True
    return False


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


CALLS = {
    "cdist": lambda: wb.cdist(noise(40, 24), noise(70, 24), "correlation", device="cuda"),
    "knn": lambda: wb.knn(noise(40, 24), noise(70, 24), device="cuda")[0],
    "local2d": lambda: wb.local2d(noise(16, 2, 6, 6), noise(4, 4, 4, 2, 3, 3), device="cuda"),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_next_call_works(name, room_for):
    expected = CALLS[name]()
    for allocations in count():
        with room_for(allocations):
            if not runs_out(CALLS[name]):
                break
        assert np.array_equal(CALLS[name](), expected)
    assert allocations > 0


def test_a_result_that_no_card_holds(gpu):
    with gpu:
        X = gpu.default_stream.upload(noise(10**6, 2))
    with pytest.raises(MemoryError, match="is out of memory"):
        wb.cdist(X)  # 4 TB
    expected = wb.cdist(noise(9, 2), device="cpu")
    np.testing.assert_allclose(wb.cdist(X[:9]), expected, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize("trained", [0, 1])
def test_a_model_goes_on_as_if_nothing_had_happened(training, trained, room_for, assert_same_model):
    new, data = training
    expected = new(device="cuda").fit(*data, 2)
    for allocations in count():
        model = new(device="cuda").fit(*data, 1) if trained else new(device="cuda")
        with room_for(allocations):
            if not runs_out(model.fit, *data, 2 - trained):
                break
        assert len(model.history) >= trained
        assert_same_model(model.fit(*data, 2 - len(model.history)), expected)
    assert allocations > 0


def test_a_block_that_dies_in_a_cycle_keeps_one_owner(gpu):
    """As those do that a traceback holds."""
    with gpu:
        arena = Arena(pool := gpu.default_stream.pool)
        cycle = [arena.allocate(12345)]
        cycle.append(cycle)
        del cycle
        gc.collect()
        blocks = [arena.allocate(12345), *(pool.allocate(12345) for _ in range(9))]
    assert len({block.pointer for block in blocks}) == 10


def test_half_a_step_is_undone(monkeypatch, assert_same_model):
    """The CPU updates each layer on its way back, so the last has moved when the first fails."""
    data, backward, calls = (noise(40, 5), np.arange(40) % 2), cpu_engine.backward, count()
    model, expected = (wb.Network((5,), [wb.Dense(4), wb.Dense(2)], device="cpu") for _ in "ab")

    def fails_once(*arguments):
        if next(calls) == 7:
            raise MemoryError
        return backward(*arguments)

    monkeypatch.setattr(cpu_engine, "backward", fails_once)
    with pytest.raises(MemoryError):
        model.fit(*data, 3)
    assert len(model.history) == 1
    assert_same_model(model.fit(*data, 2), expected.fit(*data, 3))
