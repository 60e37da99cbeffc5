"""The weights file. It is the same whatever devices, precision or inner layout wrote it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from alexnet_cupy.checkpoint.state import Adaptation, Settings, TrainerState
from alexnet_cupy.config import Fit
from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files import hdf5
from alexnet_cupy.files.atomic import HeldFolder
from alexnet_cupy.files.deep_samples import SampleRanges, Span, parse_ranges
from alexnet_cupy.files.images import NO_DIGESTS, NO_SPECTRA, SPECTRUM_BYTES, Digests, Spectra
from alexnet_cupy.files.preprocessing import Preprocessing
from alexnet_cupy.models.reading import first_problem, validate_model, with_fit
from alexnet_cupy.models.schema import ModelSpec
from alexnet_cupy.models.shapes import ArraySpec, declared_arrays
from alexnet_cupy.models.weights import Weights, by_full_name

KIND = "weights"


@dataclass(frozen=True)
class WeightsFile:
    model: ModelSpec
    classes: list[str]
    class_names: list[str]
    mean: NDArray[np.float32]
    """The image that is subtracted."""
    weights: Weights
    step: int = 0
    settings: Settings | None = None
    state: TrainerState | None = None
    momentum: Weights | None = None
    adaptation: Adaptation | None = None
    sample_ranges: SampleRanges = field(default_factory=dict)
    """How its training images of more than 8 bits were scaled."""
    digests: Digests = field(default_factory=lambda: NO_DIGESTS)
    """The sorted digests of all photos that it was trained on, in any run."""
    spectra: Spectra = field(default_factory=lambda: NO_SPECTRA)
    """Their spectra, by which `pipelines/dataset/spectra.py` recognises copies of them."""
    given_range: Span | None = None  # not stored

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.of(self.model.input, self.sample_ranges, self.given_range)

    def seeing(self, fit: Fit | None, sample_range: Span | None = None) -> "WeightsFile":
        """Returns a copy with another preprocessing, as far as one is given."""
        given = self.given_range if sample_range is None else sample_range
        file = replace(self, model=with_fit(self.model, fit), given_range=given)
        return replace(file, sample_ranges=file.preprocessing.ranges)

    @property
    def run_settings(self) -> Settings:
        """`settings`, for a file that is known to belong to a run."""
        assert self.settings
        return self.settings

    @property
    def run_state(self) -> TrainerState:
        assert self.state
        return self.state

    def has_reached(self, step: int) -> bool:
        """Whether this is a checkpoint of that step or a later one, with no validation still to do."""
        is_validated = len(self.run_state.history) == self.step // self.run_settings.steps_per_epoch
        return bool(self.momentum) and self.step >= step and is_validated

    @property
    def trained_on(self) -> str | None:
        """The fingerprint of the prepared set or the photos that it learnt from."""
        return made.data if (made := self.settings or self.adaptation) else None

    @property
    def title(self) -> str:
        """The model's name, and the ideas that the run's flags changed."""
        ideas = [idea for idea in (self.settings.departures if self.settings else ()) if idea.startswith("with")]
        return f"{self.model.name} ({', '.join(ideas)})" if ideas else self.model.name

    def called(self, path: Path) -> str:
        """Names the file with its step, since a run's files change as it goes on."""
        return f"{path}, at step {self.step:,}" if self.settings else str(path)

    def having_learnt(self, digests: Digests, spectra: Spectra = NO_SPECTRA) -> "WeightsFile":
        """Returns a copy that also records these training photos. A digest of 0 is unknown, and is dropped."""
        digests = np.union1d(self.digests, digests)
        spectra = np.unique(np.concatenate([self.spectra, spectra]), axis=0)
        return replace(self, digests=digests[digests != 0], spectra=spectra)

    @property
    def knows_its_photos(self) -> bool:
        return bool(self.digests.size or self.spectra.size)

    def header(self) -> "WeightsFile":
        """Returns a copy without the weights and the momentum."""
        return replace(self, weights={}, momentum=None)


def write_weights(path: Path, contents: WeightsFile, lock: HeldFolder | None = None) -> None:
    with hdf5.create(path, KIND, lock) as file:
        file.attrs["step"] = contents.step
        for name in ("model", "settings", "state", *["adaptation"] * bool(contents.adaptation)):
            record: BaseModel | None = getattr(contents, name)
            file.attrs[name] = hdf5.encode_text(record.model_dump_json() if record else "null")
        if contents.sample_ranges:
            file.attrs["sample_ranges"] = hdf5.encode_text(json.dumps(contents.sample_ranges))
        hdf5.write_array(file, "classes", hdf5.encode_text(contents.classes))
        hdf5.write_array(file, "class_names", hdf5.encode_text(contents.class_names))
        hdf5.write_array(file, "mean", contents.mean)
        for name, photos in (("digests", contents.digests), ("spectra", contents.spectra)):
            if photos.size:
                hdf5.write_array(file, name, photos)
        for group, layers in (("weights", contents.weights), ("momentum", contents.momentum or {})):
            for name, array in by_full_name(layers, "/").items():
                hdf5.write_array(file, f"{group}/{name}", np.asarray(array, np.float32))


def read_weights(path: Path, with_momentum: bool = False, with_weights: bool = True) -> WeightsFile:
    if path.suffix in (".safetensors", ".pth", ".pt", ".onnx"):
        raise AlexNetError(f"{path} is not an .h5 weights file. `alexnet-cupy import` converts it.")
    with hdf5.read(path, KIND) as file:
        model = validate_model(json.loads(hdf5.read_text(file, "model")), str(path))
        classes = hdf5.read_texts(file, "classes")
        step, size = int(file.attrs["step"]), model.input.size
        if step < 0 or not classes:
            raise ValueError("it has no classes, or a negative step")
        layers = declared_arrays(model, len(classes))
        settings, state = (json.loads(hdf5.read_text(file, name)) for name in ("settings", "state"))
        adaptation = json.loads(hdf5.read_text(file, "adaptation") or "null")
        try:
            return WeightsFile(
                model,
                classes,
                hdf5.read_texts(file, "class_names", len(classes)),
                _read_floats(file, "mean", (size, size, 3)),
                _read_layers(file, "weights", layers) if with_weights else {},
                step,
                None if settings is None else Settings.model_validate(settings),
                None if state is None else TrainerState.model_validate(state),
                _read_layers(file, "momentum", layers) if with_momentum and "momentum" in list(file) else None,
                None if adaptation is None else Adaptation.model_validate(adaptation),
                parse_ranges(hdf5.read_text(file, "sample_ranges")),
                np.sort(hdf5.dataset(file, "digests", (None,), "u")[()]) if "digests" in file else NO_DIGESTS,
                hdf5.dataset(file, "spectra", (None, SPECTRUM_BYTES), "u")[()] if "spectra" in file else NO_SPECTRA,
            )
        except ValidationError as error:
            raise ValueError(first_problem(error)) from error


def _read_layers(file: h5py.File, group: str, layers: dict[str, dict[str, ArraySpec]]) -> Weights:
    return {
        layer: {
            name: _read_floats(file, f"{group}/{layer}/{name}", spec.shape)
            for name, spec in specs.items()
            if spec.learns or group == "weights"
        }
        for layer, specs in layers.items()
    }


def _read_floats(file: h5py.File, name: str, shape: Sequence[int]) -> NDArray[np.float32]:
    values = np.asarray(hdf5.dataset(file, name, shape, "f")[()], np.float32)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} holds values that are not finite")
    return values
