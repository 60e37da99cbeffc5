"""What a model file may say. The schema is public: `docs/models.md` describes it."""

from itertools import accumulate
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from alexnet_cupy.config import Schedule

Activation = Literal["relu", "tanh", "sigmoid", "none"]


_Number = Annotated[float, Field(strict=True)]
_Positive = Annotated[_Number, Field(gt=0)]
_NonNegative = Annotated[_Number, Field(ge=0)]
_Fraction = Annotated[_Number, Field(ge=0, lt=1)]
_Count = Annotated[StrictInt, Field(ge=1, le=1_000_000)]
_Side = Annotated[StrictInt, Field(ge=1, le=2048)]
_Pixels = Annotated[StrictInt, Field(ge=0, le=64)]
_Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$", max_length=40)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class InputSpec(_Table):
    """From a photo to the network's input (sections 2 and 4.1 of the paper)."""

    size: _Side
    resize: Literal["shorter-side", "squash", "whole"] = "shorter-side"
    crop: _Side
    mean: Literal["image", "channels"] | tuple[_Number, _Number, _Number] = "image"
    scale: _Positive | tuple[_Positive, _Positive, _Positive] = 1.0

    @property
    def channel_scales(self) -> tuple[float, float, float]:
        return self.scale if isinstance(self.scale, tuple) else (self.scale,) * 3

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.crop > self.size:
            raise ValueError(f"a crop of {self.crop} does not fit in a size of {self.size}")
        return self


class SlidingSpec(_Table):
    kernel: Annotated[StrictInt, Field(ge=1, le=64)]
    stride: Annotated[StrictInt, Field(ge=1, le=64)] = 1
    padding: _Pixels | tuple[_Pixels, _Pixels, _Pixels, _Pixels] = 0
    rounding: Literal["floor", "ceil"] = "floor"

    @property
    def edges(self) -> tuple[int, int, int, int]:
        """The padding at the top, bottom, left and right."""
        return self.padding if isinstance(self.padding, tuple) else (self.padding,) * 4

    @model_validator(mode="after")
    def _windows_touch_the_map(self) -> Self:
        if max(self.edges) >= self.kernel:
            raise ValueError("the padding must be smaller than the kernel")
        return self


class NamedSpec(_Table):
    """A layer that learns. It ends in a bias and a nonlinearity."""

    name: _Name
    activation: Activation = "relu"


class WeightedSpec(NamedSpec):
    weight_std: _Positive | Literal["he"] = 0.01
    bias: _Number = 0.0
    weight_decay: _NonNegative | None = None


class ConvSpec(SlidingSpec, WeightedSpec):
    """A convolution; with type "local", it has separate weights and biases at every position."""

    type: Literal["conv", "local"]
    filters: _Count
    reads: Literal["own", "all"] = "all"


class DenseSpec(WeightedSpec):
    type: Literal["dense"]
    units: _Count | None = None


class LrnSpec(_Table):
    """b = a (k + alpha * sum of a^2 over n neighbouring channels)^-beta (section 3.3)."""

    type: Literal["lrn"]
    k: _Positive = 2.0
    n: Annotated[StrictInt, Field(ge=3, le=15)] = 5
    alpha: _NonNegative = 1e-4
    beta: _NonNegative = 0.75
    reads: Literal["own", "all"] = "own"
    """The paper normalises within each column. Caffe normalises across both."""

    @model_validator(mode="after")
    def _is_centred(self) -> Self:
        if self.n % 2 == 0:
            raise ValueError("n must be odd")
        return self


class BatchNormSpec(NamedSpec):
    """y = gain (x - mean) / sqrt(variance + epsilon) + bias, for each channel (Ioffe and Szegedy, 2015)."""

    type: Literal["batch_norm"]
    activation: Activation = "none"
    epsilon: Annotated[_Number, Field(ge=1e-12, le=1e6)] = 1e-5
    averaging_rate: Annotated[_Number, Field(gt=0, le=1)] = 0.1


class PoolSpec(SlidingSpec):
    type: Literal["max_pool", "average_pool"]
    kernel: Annotated[StrictInt, Field(ge=1, le=15)]  # the winner's place in its window must fit a byte


class DropoutSpec(_Table):
    type: Literal["dropout"]
    probability: _Fraction = 0.5
    rescale: Literal["test", "training"] = "test"


LayerSpec = ConvSpec | DenseSpec | LrnSpec | BatchNormSpec | PoolSpec | DropoutSpec


class TrainingSpec(_Table):
    """The recipe (section 5), and the defaults of `train`'s flags."""

    batch_size: _Count = 128
    epochs: _Count = 90
    learning_rate: _Positive = 0.01
    bias_rate_factor: _NonNegative = 1.0
    momentum: _Fraction = 0.9
    weight_decay: _NonNegative = 0.0005
    schedule: Schedule = "steps"
    milestones: Annotated[tuple[_Positive, ...], Field(max_length=20)] = (25, 51, 79)
    rate_divisor: Annotated[_Number, Field(ge=1)] = 10.0
    plateau_patience: _Count = 3
    plateau_drops: Annotated[StrictInt, Field(ge=0, le=20)] = 3
    crops: bool = True
    mirrors: bool = True
    lighting: Literal["none", "sqrt-eigenvalues", "eigenvalues"] = "sqrt-eigenvalues"
    lighting_std: _NonNegative = 0.1
    warmup: Annotated[StrictInt, Field(ge=0, le=1_000_000)] = 0
    label_smoothing: _Fraction = 0.0
    batch_norm_group: _Count = 32


class ModelSpec(_Table):
    name: Annotated[str, Field(min_length=1, max_length=200)]
    columns: Annotated[StrictInt, Field(ge=1, le=2)] = 1
    input: InputSpec
    layers: Annotated[
        tuple[Annotated[LayerSpec, Field(discriminator="type")], ...], Field(min_length=1, max_length=100)
    ]
    training: TrainingSpec = TrainingSpec()

    @property
    def images_together(self) -> int:
        """How many neighbouring images of a batch share statistics in training. It is 1 without batch norm."""
        return self.training.batch_norm_group if any(layer.type == "batch_norm" for layer in self.layers) else 1

    @field_validator("layers", mode="before")
    @classmethod
    def _name_the_norms(cls, layers: Any) -> Any:
        """Gives each batch norm a default name: norm3, if it follows the third weighted layer."""
        if not (isinstance(layers, list | tuple) and all(isinstance(layer, dict) for layer in layers)):
            return layers
        numbers = accumulate(int(layer.get("type") in ("conv", "local", "dense")) for layer in layers)
        return [
            {"name": f"norm{number}", **layer} if layer.get("type") == "batch_norm" else layer
            for number, layer in zip(numbers, layers, strict=True)
        ]

    @model_validator(mode="after")
    def _is_a_classifier(self) -> Self:
        first, last = self.layers[0], self.layers[-1]
        if not isinstance(first, WeightedSpec):
            raise ValueError("the first layer must be conv, local or dense")
        if isinstance(first, ConvSpec) and first.reads == "own":
            raise ValueError(f'{first.name} reads the image, which no column owns: remove reads = "own"')
        if not isinstance(last, DenseSpec) or last.units is not None or last.activation != "none":
            raise ValueError('the last layer must be dense, with activation = "none" and no units')
        if self.columns > len(self.layers):
            raise ValueError("two columns need a layer before the last")
        names = [layer.name for layer in self.layers if isinstance(layer, NamedSpec)]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f"two layers are named {min(repeated)}")
        return self

    @model_validator(mode="after")
    def _splits_into_columns(self) -> Self:
        for layer in self.layers[:-1]:
            if isinstance(layer, ConvSpec | DenseSpec):
                width = layer.filters if isinstance(layer, ConvSpec) else layer.units
                if width is None:
                    raise ValueError(f"{layer.name} needs units: only the last layer takes them from the data")
                if width % self.columns:
                    raise ValueError(f"the {width} outputs of {layer.name} do not split into two columns")
        return self
