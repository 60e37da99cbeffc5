"""Exact and Hamming search at ImageNet's size, on random features. The index takes 10.6 GB in DIR while it runs.

python -m benchmarks.search_speed DIR
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from alexnet_cupy.inference.retrieval import CodeIndex, Encoder, FeatureIndex, write_features

IMAGES, WIDTH, BITS, BATCH = 1_300_000, 4096, 256, 1000

if __name__ == "__main__":
    random = np.random.default_rng(0)
    batch = random.random((BATCH, WIDTH), np.float32)
    encoder = Encoder(random.standard_normal((BITS, WIDTH), np.float32), np.zeros(BITS, np.float32))
    short = CodeIndex(encoder, random.integers(0, 256, (IMAGES, BITS // 8), np.uint8))
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        batches = ((range(first, first + BATCH), batch) for first in range(0, IMAGES, BATCH))
        write_features(path := Path(folder, "features.h5"), "", (IMAGES, WIDTH), batches)
        exact = FeatureIndex(path, (IMAGES, WIDTH))
        for name, index, size in (("exact", exact, exact.path.stat().st_size), ("codes", short, short.codes.nbytes)):
            start = time.perf_counter()
            index.nearest(batch[:1], 10)
            print(f"{name}: {size / 1e6:,.0f} MB, {time.perf_counter() - start:.3f} s a search")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")
