"""The simulator must refuse what CUDA refuses, or its silence proves nothing."""

import numpy as np
import pytest

from alexnet_cupy.backends.devices import choose_devices


@pytest.fixture
def card(machine):
    return choose_devices([0], precision="fp32")[0]


@pytest.fixture
def complaints(machine):
    def take():
        text = "\n".join(machine.faults)
        machine.faults.clear()
        return text

    return take


def test_fresh_memory_is_poisoned(card):
    assert np.isnan(card.download(card.empty((5,)))).all()


@pytest.mark.parametrize("waits", [True, False])
def test_a_race_is_reported_although_the_values_are_right(waits, card, complaints):
    a, b, c = card.zeros((4,)), card.empty((4,)), card.empty((4,))
    card.main.copy(a, b)
    (copied := card.main.event()).record()
    if waits:
        card.side.wait(copied)
    card.side.copy(b, c)
    assert ("race" in complaints()) != waits


def test_the_host_must_wait_before_touching_pinned_memory(card, complaints):
    pinned, array, done = card.pinned((4,), np.float32), card.zeros((4,)), card.main.event()
    card.main.copy(array, pinned)
    done.record()
    assert np.isnan(pinned).all()
    done.synchronize()
    assert not pinned.any()

    source = card.pinned((4,), np.float32)
    card.main.copy(source, array)
    source[0] = 1
    card.download(array)
    assert "the host changed pinned memory" in complaints()


def test_cupys_own_arithmetic_is_refused(card, complaints):
    with pytest.raises(RuntimeError), card.main.handle.stream:
        card.zeros((4,)).fill(1)
    assert "CuPy's own kernels" in complaints()


def test_an_event_belongs_to_its_card_and_must_be_recorded(machine, complaints):
    first, second = choose_devices([0, 1])
    with pytest.raises(RuntimeError):
        second.main.wait(first.main.event())
    assert "never recorded" in complaints()
    with pytest.raises(RuntimeError):
        first.main.event().event.record(second.main.handle.stream)
    assert "another's stream" in complaints()


def _fork_and_forget(card, array, earlier):
    (fork := card.main.event()).record()
    card.side.wait(fork)
    card.side.copy(array[:2], array[2:])


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda card, array, earlier: card.empty((4,)), "cudaMalloc is not allowed"),
        (lambda card, array, earlier: card.main.handle.stream.synchronize(), "cudaStreamSynchronize is not allowed"),
        (lambda card, array, earlier: card.main.copy(np.zeros(4, np.float32), array), "cudaMemcpyAsync is not allowed"),
        (lambda card, array, earlier: card.main.wait(earlier), "across a capture's boundary"),
        (_fork_and_forget, "unjoined"),
    ],
)
def test_what_a_capture_forbids(mistake, complaint, card, complaints):
    array, earlier = card.zeros((4,)), card.side.event()
    earlier.record()
    card.main.handle.stream.begin_capture()
    with pytest.raises(RuntimeError):
        try:
            mistake(card, array, earlier)
        finally:
            card.main.handle.stream.end_capture()
    assert complaint in complaints()


def test_a_graph_does_not_keep_its_arrays_alive(card, complaints):
    arrays = [card.zeros((4,)), card.zeros((4,))]
    replay = card.compile(lambda: card.main.copy(*arrays))
    arrays.clear()
    with pytest.raises(RuntimeError):
        replay()
    assert "has been freed" in complaints()


@pytest.mark.parametrize(
    ("operands", "complaint"),
    [
        (lambda c, x: (c.strided(x, (4, 4), (2, 1)), c.zeros((4, 4)), c.zeros((4, 4))), "leading dimension"),
        (lambda c, x: (c.zeros((4, 4), np.float16), c.zeros((4, 4)), c.zeros((4, 4))), "do not go together"),
        (lambda c, x: (c.zeros((2, 4, 4)), c.zeros((4, 4)), c.strided(x, (2, 4, 4), (8, 4, 1))), "overlap"),
        (lambda c, x: (c.strided(x, (4, 4), (30, 1)), c.zeros((4, 4)), c.zeros((4, 4))), "outside allocated memory"),
    ],
)
def test_what_cublas_refuses(operands, complaint, card, complaints):
    arrays = operands(card, card.zeros((64,)))
    with pytest.raises(RuntimeError, match="cuBLAS"):
        card.main.matmul(*arrays)
    assert complaint in complaints()


def test_a_dali_batch_released_too_soon_is_a_race(card, complaints):
    from nvidia import dali

    pipeline = dali.Pipeline(batch_size=2, num_threads=1, device_id=0)
    with pipeline:
        pipeline.set_outputs(dali.types.Constant(np.ones(4, np.float32), device="gpu"))
    target = card.empty((2, 4))
    pipeline.schedule_run()
    card.feed.copy(card.feed.borrow(pipeline.share_outputs(card.feed)[0].as_tensor()), target)
    assert "DALI's reuse of a batch is not ordered after copy" in complaints()
