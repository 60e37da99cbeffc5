"""Inference on the CPU: `python -m benchmarks.inference_rate FILE PHOTOS`. Prints images per second as JSON.

An .onnx file runs in ONNX Runtime, on finished crops. Weights run in `Model.predict`, which also crops its photos.
"""

import json
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

import alexnet_cupy
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.checks.speed import random_mean
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.weights import initial_weights
from benchmarks.runner import cpu_seconds


def untrained(model: ModelSpec, classes: list[str]) -> WeightsFile:
    return WeightsFile(model, classes, classes, random_mean(model), initial_weights(model, len(classes), seed=0))


def predictor(path: str, photos: int) -> Callable[[], object]:
    random = np.random.default_rng(0)
    if not path.endswith(".onnx"):
        model = alexnet_cupy.load(path, "cpu")
        size = model._classifier.model.input.size
        return partial(model.predict, random.integers(0, 256, (photos, size, size, 3), np.uint8))

    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (images,) = session.get_inputs()
    return partial(session.run, None, {images.name: 255 * random.random((photos, *images.shape[1:]), np.float32)})


if __name__ == "__main__":
    photos = int(sys.argv[2])
    print(json.dumps(photos / cpu_seconds(predictor(sys.argv[1], photos))))
