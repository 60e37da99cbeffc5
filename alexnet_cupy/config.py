"""`TrainConfig`: every flag of `train`, declared once with its type, limits, default and help.

The command's options (`cli/options.py`), the keywords of `alexnet_cupy.train` and the settings in a checkpoint
(`checkpoint/state.py`) all come from these fields. `--help` waits for this module, so it imports nothing heavy.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from os import PathLike
from typing import Any, Literal

StrPath = str | PathLike[str]
Schedule = Literal["steps", "plateau", "cosine", "constant"]
GpuPrecision = Literal["fp32", "tf32", "bf16", "fp16"]
Decoder = Literal["dali", "pillow"]
Fit = Literal["crop", "whole"]
Ablation = Literal["lrn", "overlap", "dropout", "lighting", "crops", "mirrors"]


def flag(default: Any, help: str, metavar: str | None = None, **limits: float) -> Any:
    """Declares a flag. The limits are pydantic's `ge`, `gt` and `le`, which it reads from the metadata."""
    return field(default=default, metadata={"help": help, "metavar": metavar, **limits})


@dataclass
class RunOptions:
    """What a run reads and writes, and when it stops."""

    data: StrPath = flag("prepared", "The set that `prepare` wrote, or a folder of photos.", "DIR")
    _: KW_ONLY
    run: StrPath = flag("run", "Where the weights and curves go.", "DIR")
    model: StrPath | None = flag(
        None, "A preset (see `info`) or a TOML file.  [default: alexnet, or that of --init]", "NAME|FILE"
    )
    init: StrPath | None = flag(None, "Start from these weights: a file, a run, caffe or torchvision.", "FILE|NAME")
    steps: int | None = flag(None, "Save and stop at this step, leaving the schedule as it is.", "N", ge=0)
    keep_epochs: list[int] | Literal["all"] | None = flag(
        None, "Also write RUN/epochs/N.h5 after these epochs, such as 0,2,5, or after all. 0 is the start.", "LIST"
    )
    tensorboard: bool = flag(False, "Also log to RUN/tensorboard.")
    fit: Fit | None = flag(
        None, "The centre crop, as in the paper; or the whole image, scaled to the net's input.  [default: the net's]"
    )
    sample_range: tuple[float, float] | None = flag(
        None, "The scale of images of more than 8 bits.  [default: the net's, or else theirs]", "BLACK WHITE"
    )


@dataclass(kw_only=True)
class Hyperparameters:
    """The flags that shape the result. A checkpoint stores them, and only `epochs` and `lr` may change on resuming.

    Where a number or the schedule is None, the model's file gives it.
    """

    freeze: str | None = flag(None, "Do not train this layer or any before it.", "LAYER")
    batch_size: int | None = flag(None, "Images in a step, on all devices together.", "N", ge=1, le=65536)
    epochs: int | None = flag(None, "The schedule is stretched to fit.", "N", ge=1, le=1_000_000)
    lr: float | None = flag(None, "The learning rate.", "X", gt=0)
    schedule: Schedule | None = flag(None, "How the learning rate falls.")
    warmup: int | None = flag(None, "Epochs over which the learning rate rises from zero.", "N", ge=0)
    balance: bool | None = flag(
        None, "Show the classes equally often, and judge by the mean error per class.  [default: if they are uneven]"
    )
    mirrors: bool | None = flag(None, "Flip photos at random.  [default: unless that would confuse the classes]")
    seed: int = flag(0, "For the weights, the order, the crops and dropout.", "N", ge=0, le=2**32 - 1)
    without: Ablation | Sequence[Ablation] | None = flag((), "Leave out one of the paper's ideas. May be repeated.")
    activation: Literal["relu", "tanh", "sigmoid"] | None = flag(
        None,
        "Replace the model's nonlinearity. cifar-figure1 shows ReLU's advantage; mini, where tanh seldom saturates, "
        "does not.",
    )

    @property
    def ablations(self) -> list[str]:
        return [self.without] if isinstance(self.without, str) else sorted(set(self.without or ()))


@dataclass(kw_only=True)
class DeviceOptions:
    gpus: int | Sequence[int] | None = flag((), "One GPU, or two with a column each. `train` takes more.", "ID...")
    cpu: bool = flag(False, "Use the CPU even if there is a GPU.")
    gpus_per_replica: int | None = flag(
        None, "More GPUs than this make replicas.  [default: the model's columns]", "1|2", ge=1, le=2
    )
    precision: GpuPrecision | None = flag(None, "[default: bf16; fp16 on older GPUs; fp32 on the CPU]")

    @property
    def gpu_ids(self) -> list[int]:
        return [self.gpus] if isinstance(self.gpus, int) else list(self.gpus or ())


@dataclass(kw_only=True)
class LoaderOptions:
    loader: Decoder | None = flag(
        None, "What decodes the images.  [default: the set's raw pixels if any, else dali on a GPU]"
    )
    workers: int | None = flag(None, "Decoding threads.  [default: one per core, up to 16]", "N", ge=1, le=1024)
    hw_decoder_load: float = flag(0.65, "DALI's share of JPEGs for the card's hardware decoder.", "F", ge=0, le=1)
    cache_gb: float | None = flag(
        None, "The most that decoded images may take on each device.  [default: most of what is free]", "N", ge=0
    )
    no_cache: bool = flag(False, "Keep no decoded images, as with --cache-gb 0.")


@dataclass(kw_only=True)
class TrainConfig(LoaderOptions, DeviceOptions, Hyperparameters, RunOptions):
    def group(self, kind: type) -> dict[str, Any]:
        """Returns the values of the flags that one of the classes above declares."""
        return {declared.name: getattr(self, declared.name) for declared in fields(kind)}
