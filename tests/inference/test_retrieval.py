import tracemalloc

import numpy as np

from alexnet_cupy.backends.cpu.device import CpuDevice
from alexnet_cupy.inference import retrieval
from alexnet_cupy.inference.retrieval import CodeIndex, Encoder, train_encoder
from tests.nets import assert_close, devices_for


def test_memory_does_not_grow_with_the_index(tmp_path, monkeypatch):
    monkeypatch.setattr(retrieval, "BLOCK_VALUES", 1 << 16)
    shape, random = (1_300_000, 16), np.random.default_rng(0)
    tracemalloc.start()
    try:
        batches = (
            (range(n, n + 10_000), random.standard_normal((10_000, 16), np.float32)) for n in range(0, shape[0], 10_000)
        )
        retrieval.write_features(tmp_path / "index.h5", "", shape, batches)
        index = retrieval.FeatureIndex(tmp_path / "index.h5", shape)
        rows, distances = index.nearest(index.rows([5, 1_299_999]), 3)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (rows[:, 0].tolist(), distances[:, 0].tolist()) == ([5, 1_299_999], [0, 0])
    assert peak < (tmp_path / "index.h5").stat().st_size / 10


def test_hamming_search():
    vectors = np.random.default_rng(0).standard_normal((200, 48), np.float32)
    encoder = Encoder(np.eye(48, dtype=np.float32), np.zeros(48, np.float32))
    expected = ((vectors > 0) != (vectors[3] > 0)).sum(axis=1)
    (rows,), (distances,) = CodeIndex(encoder, encoder(vectors)).nearest(vectors[3:4], 10)
    assert rows.tolist() == expected.argsort(kind="stable")[:10].tolist()
    assert distances.tolist() == sorted(expected)[:10]


def test_trained_codes_restore_more_than_untrained_ones(monkeypatch):
    random = np.random.default_rng(0)
    vectors = (50 + 10 * random.standard_normal((2000, 16)) @ random.standard_normal((16, 96))).astype(np.float32)

    def unexplained(steps):
        monkeypatch.setattr(retrieval, "STEPS", steps)
        bits = np.unpackbits(train_encoder(vectors, 16, CpuDevice())(vectors), axis=1)
        residuals = np.linalg.lstsq(np.c_[bits, np.ones(2000)], vectors)[1]
        return residuals.sum() / 2000 / vectors.var(axis=0).sum()

    assert unexplained(600) < 0.8 * unexplained(0)


def test_a_gpu_trains_the_same_encoder(gpus, request, monkeypatch):
    monkeypatch.setattr(retrieval, "STEPS", 4)
    vectors = np.random.default_rng(0).standard_normal((50, 21), np.float32)
    ours, reference = (train_encoder(vectors, 8, devices_for(p, request)[0]) for p in ("gpu", "cpu"))
    assert_close(ours.weight, reference.weight, 1e-5)
    assert_close(ours.bias, reference.bias, 1e-4)
