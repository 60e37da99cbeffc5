"""The report's table of the runs' settings and layers, with the differences marked."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from alexnet_cupy.checkpoint.state import file_name
from alexnet_cupy.checkpoint.weights_file import WeightsFile
from alexnet_cupy.models.schema import LayerSpec, ModelSpec
from alexnet_cupy.pipelines.jobs.compare import Run

NONE = "none"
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
    rows += _layers([_numbered(run.header.model) if run.header else {} for run in runs])
    return [row for row in rows if any(cell != [NONE] for cell in row.values)]


def _settings_of(file: WeightsFile, set_name: str) -> dict[str, Any]:
    values: dict[str, Any] = {"model": file.model.name, "classes": len(file.classes)}
    if made := file.settings or file.adaptation:
        values["command"] = "train" if file.settings else "adapt"
        values |= {name: value for name, value in made if not name.startswith(("val_", "init_key"))}
        values |= {name: file_name(values[name]) for name in values.keys() & {"init", "origin"}}
        values["data"] = f"set {set_name}" if set_name else None
    if file.state:
        schedule = file.state.schedule
        unused = set() if schedule.kind == "plateau" else {"plateau_patience", "plateau_drops"}
        unused |= {"batch_norm_group"} if file.model.images_together == 1 else set()
        values["lr divided at steps"] = [step for step in schedule.milestones if step < schedule.end]
        values |= file.model.training.model_dump(exclude=_SET_BY_FLAGS | unused)
    values["mirrors"] = file.model.training.mirrors  # `adapt` chooses this too
    return values | {"columns": file.model.columns} | file.model.input.model_dump()


def _numbered(model: ModelSpec) -> dict[str, LayerSpec]:
    """Calls each layer by its place among those of its kind, such as "pooling 2", since nets differ in their names."""
    counts, layers = Counter[str](), {}
    for spec in model.layers[:-1]:
        counts[kind := _KINDS.get(spec.type, spec.type.replace("_", " "))] += 1
        layers[f"{kind} {counts[kind]}"] = spec
    return layers | {"last layer": model.layers[-1]}


def _layers(nets: Sequence[dict[str, LayerSpec]]) -> Iterator[Setting]:
    order: list[str] = []
    for net in nets:
        for before, name in pairwise(["", *net]):
            if name not in order:
                order.insert(order.index(before) + 1 if before else 0, name)
    yield Setting("order of the layers", [list(net) for net in nets])
    for name in order:
        specs = [net[name] for net in nets if name in net]
        shown = {key for spec in specs for key in spec.model_dump(exclude_defaults=True)} - {"name"}
        yield Setting(name, [_phrases(net[name], shown) if name in net else [NONE] * bool(net) for net in nets])


def _phrases(spec: LayerSpec, shown: set[str]) -> list[str]:
    options = spec.model_dump(include=shown)
    words = [options.pop("type"), *(f"{key} {_in_words(value)}" for key, value in options.items())]
    return [phrase.replace("_", " ") for phrase in words]


def _in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        return ", ".join(map(_in_words, value)) or NONE
    return NONE if value is None else f"{value:g}" if isinstance(value, float) else str(value)
