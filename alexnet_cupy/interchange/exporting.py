"""`export`: a weights file as ONNX or as safetensors."""

import json
from base64 import b64encode
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy
from pydantic import Base64Bytes, BaseModel, FiniteFloat, Json, model_validator

from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.files.atomic import replacing
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.weights import by_full_name


class Metadata(BaseModel):
    """What both formats carry, as `import` reads it."""

    model: Json[ModelSpec]
    classes: Json[list[str]]
    class_names: Json[list[str]]
    sample_ranges: Json[dict[str, tuple[FiniteFloat, FiniteFloat]]] = {}
    digests: Base64Bytes = b""

    @model_validator(mode="after")
    def _names_every_class(self) -> Self:
        if len(self.class_names) != len(self.classes):
            raise ValueError("its classes and their names differ in number")
        return self

    def applied_to(self, file: WeightsFile) -> WeightsFile:
        file = replace(file, classes=self.classes, class_names=self.class_names, sample_ranges=self.sample_ranges)
        return file.having_learnt(np.frombuffer(self.digests, "<u8"))


def export_weights(file: WeightsFile, path: Path) -> None:
    metadata = {
        "producer": "alexnet-cupy",
        "model": file.model.model_dump_json(),
        "classes": json.dumps(file.classes),
        "class_names": json.dumps(file.class_names),
    } | ({"sample_ranges": json.dumps(file.sample_ranges)} if file.sample_ranges else {})
    if file.digests.size:
        metadata["digests"] = b64encode(file.digests.astype("<u8").tobytes()).decode()
    if path.suffix.lower() == ".onnx":
        from alexnet_cupy.interchange.onnx_graph import serialise  # slow to import

        contents = serialise(file, metadata)
    else:
        contents = safetensors.numpy.save(by_full_name(file.weights) | {"mean": file.mean}, metadata)
    with replacing(path) as draft:
        draft.write(contents)
