"""`export`: a weights file as ONNX or as safetensors."""

import json
from pathlib import Path

import safetensors.numpy

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.extras import needing
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.models.weights import by_full_name


def export_weights(file: WeightsFile, path: Path) -> None:
    metadata = {
        "producer": "alexnet-cupy",
        "model": file.model.model_dump_json(),
        "classes": json.dumps(file.classes),
        "class_names": json.dumps(file.class_names),
    }
    if path.suffix.lower() == ".onnx":
        with needing("onnx", "Exporting to ONNX"):
            from alexnet_cupy.interchange.onnx_graph import serialise
        contents = serialise(file, metadata)
    else:
        contents = safetensors.numpy.save(by_full_name(file.weights) | {"mean": file.mean}, metadata)
    with replacing(path) as draft:
        draft.write(contents)
