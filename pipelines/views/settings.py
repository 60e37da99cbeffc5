"""The report's table of the runs' settings and layers, with the differences marked."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from alexnet_cupy.checkpoint.state import file_name
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.models.schema import LayerSpec, NamedSpec
from alexnet_cupy.models.shapes import stages_of
from alexnet_cupy.pipelines.jobs.compare import Run

NONE, PLATEAUS = "none", "plateaus at steps"
_SET_BY_FLAGS = {"batch_size", "epochs", "learning_rate", "schedule", "warmup", "milestones"}
_KINDS = {"conv": "convolution", "local": "convolution", "max_pool": "pooling", "average_pool": "pooling"}


class Setting(NamedTuple):
    name: str
    cells: list[list[str]]
    """Each run's value, in phrases. It has none if the setting does not apply to that run."""

    @property
    def values(self) -> list[list[str]]:
        return [cell for cell in self.cells if cell]

    @property
    def differs(self) -> bool:
        return any(cell != self.values[0] for cell in self.values)

    def stands_out(self, phrase: str) -> bool:
        return 2 * sum(phrase in cell for cell in self.values) <= len(self.values)


def compare_settings(runs: Sequence[Run]) -> list[Setting]:
    by_run = [_settings_of(run.header, run.set_name) if run.header else {} for run in runs]
    rows = [
        Setting(name.replace("_", " "), [[_in_words(own[name])] if name in own else [] for own in by_run])
        for name in dict.fromkeys(name for own in by_run for name in own)
    ]
    rows += _layers([run.header for run in runs])
    return [row for row in rows if any(cell != [NONE] for cell in row.values)]


def _settings_of(file: WeightsFile, set_name: str) -> dict[str, Any]:
    values: dict[str, Any] = {"model": file.model.name, "classes": len(file.classes)}
    if made := file.settings or file.adaptation:
        values["command"] = "train" if file.settings else "adapt"
        values |= {name: value for name, value in made if not name.startswith(("val_", "init_key", "scored", "keep_"))}
        values |= {name: file_name(values[name]) for name in values.keys() & {"init", "origin"}}
        values = {"pretrained net" if name in ("init", "origin") else name: value for name, value in values.items()}
        values["data"] = f"set {set_name}" if set_name else None
    if file.state:
        schedule = file.state.schedule
        unused = set() if schedule.kind == "plateau" else {"plateau_patience", "plateau_drops"}
        unused |= {"batch_norm_group"} if file.model.images_together == 1 else set()
        drops = [step for step in schedule.milestones if step < schedule.end]
        values[PLATEAUS if schedule.kind == "plateau" else "lr divided at steps"] = drops
        values["lr changed at step"] = schedule.since or None
        values |= file.model.training.model_dump(exclude=_SET_BY_FLAGS | unused)
        used = (spec.activation for spec in file.model.layers if isinstance(spec, NamedSpec))
        values["activation"] = sorted(set(used) - {"none"})
    values["mirrors"] = file.model.training.mirrors  # `adapt` chooses this too
    values |= {"fit": file.preprocessing.fit, "sample_range": sorted(set(file.sample_ranges.values()))}
    return values | {"columns": file.model.columns} | file.model.input.model_dump(exclude={"resize"})


def _numbered(file: WeightsFile) -> dict[str, tuple[str, LayerSpec]]:
    """Returns each layer's name and spec by its place among those of its kind, which lines up nets of other names."""
    names = {stage.number: stage.name for stage in stages_of(file.model, 1) if not stage.layer.arrays}
    counts, layers = Counter[str](), {}
    for number, spec in enumerate(file.model.layers):
        counts[kind := _KINDS.get(spec.type, spec.type.replace("_", " "))] += 1
        place = "last layer" if spec is file.model.layers[-1] else f"{kind} {counts[kind]}"
        layers[place] = spec.name if isinstance(spec, NamedSpec) else names.get(number, place), spec
    return layers


def _layers(files: Sequence[WeightsFile | None]) -> Iterator[Setting]:
    nets, order = [_numbered(file) if file else {} for file in files], list[str]()
    for net in nets:
        for before, place in pairwise(["", *net]):
            if place not in order:
                order.insert(order.index(before) + 1 if before else 0, place)
    yield Setting("order of the layers", [[name for name, _ in net.values()] for net in nets])
    for place in order:
        layers = [net[place] for net in nets if place in net]
        shown = {key for _, spec in layers for key in spec.model_dump(exclude_defaults=True)} - {"name"}
        cells = [
            _phrases(net[place][1], shown - _unused(file)) if file and place in net else [NONE] * bool(net)
            for file, net in zip(files, nets, strict=True)
        ]
        yield Setting(" or ".join(dict.fromkeys(name for name, _ in layers)), cells)


def _unused(file: WeightsFile) -> set[str]:
    """A pretrained layer's weights were not drawn, and `adapt` decays none."""
    initial = {"weight_std", "bias"}
    return initial | {"weight_decay"} if not file.settings else initial if file.settings.init else set()


def _phrases(spec: LayerSpec, shown: set[str]) -> list[str]:
    options = spec.model_dump(include=shown)
    words = [options.pop("type"), *(f"{key} {_in_words(value)}" for key, value in options.items())]
    return [phrase.replace("_", " ") for phrase in words]


def _in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(_in_words, value)) or NONE
    return NONE if value is None else f"{value:.12g}" if isinstance(value, float) else str(value)
