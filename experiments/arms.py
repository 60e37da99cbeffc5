"""What is trained. An arm is one setting, run once with each seed; a claim compares two arms, seed by seed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib.resources import files
from importlib.resources.abc import Traversable

NETS, PRESETS = files("experiments") / "nets", files("alexnet_cupy.models")


@dataclass(frozen=True)
class Arm:
    folder: str
    net: Traversable
    epochs: int
    edits: Mapping[str, str] = field(default_factory=dict)
    """Regular expressions, and what replaces them in the net's file."""
    flags: tuple[str, ...] = ()
    on_few_images: bool = False
    seeds: tuple[int, ...] = (0, 1, 2)
    scores: tuple[str, ...] = ()
    """What is measured at the end: the top-1 errors "test", "train" and "ten_crops", or conv1's "colour"."""

    def model_text(self) -> str:
        text = self.net.read_text("utf-8")
        for pattern, replacement in self.edits.items():
            text, count = re.subn(pattern, replacement, text)
            if not count:
                raise ValueError(f"{self.folder} edits '{pattern}', which is not in {self.net.name}.")
        return text


_SMALL = Arm("", NETS / "small.toml", epochs=120, on_few_images=True, scores=("test", "train"))


def _without(idea: str) -> Arm:
    return replace(_SMALL, folder=f"{idea}/without", flags=("--without", idea))


BASELINE = replace(_SMALL, folder="baseline/all", scores=("test", "train", "ten_crops"))
NO_CROPS, NO_DROPOUT, NO_LIGHTING, NO_OVERLAP, NO_LRN = map(
    _without, ("crops", "dropout", "lighting", "overlap", "lrn")
)
NO_CONV4 = replace(_SMALL, folder="depth/without-conv4", edits={r'.*"conv4".*\n': ""})
NO_DECAY = replace(_SMALL, folder="decay/without", edits={"weight_decay = 0.0005": "weight_decay = 0"})
# As in the paper's footnote, conv5 and the dense layers keep their width.
HALF = replace(
    _SMALL,
    folder="width/half",
    edits={
        "columns = 2": "columns = 1",
        '"conv1", filters = 32': '"conv1", filters = 16',
        '"conv2", filters = 48': '"conv2", filters = 24',
        "filters = 64": "filters = 32",
    },
)
# The claim is about the start, so these runs stop there.
ZERO_BIASES = replace(_SMALL, folder="biases/zero", epochs=5, edits={", bias = 1": ""}, scores=())

CIFAR_13 = Arm("cifar/13", PRESETS / "cifar-13.toml", epochs=140, seeds=(0,), scores=("test", "ten_crops"))
CIFAR_11 = replace(CIFAR_13, folder="cifar/11", net=PRESETS / "cifar-11.toml", epochs=450)
_SCHEDULE_OF_13 = {r"epochs = \d+": "epochs = 140", r"milestones = .*": "milestones = [120, 130]"}
CIFAR_11_SHORT = replace(CIFAR_11, folder="cifar/11-short", epochs=140, edits=_SCHEDULE_OF_13)
CIFAR_11_NO_LRN = replace(CIFAR_11_SHORT, folder="cifar/11-short-without-lrn", flags=("--without", "lrn"))

_MEETING_AT = {"conv2": {'reads = "own"': 'reads = "all"'}, "conv3": {}, "fc4": {'reads = "all"': 'reads = "own"'}}


def colour_net(filters: int, meeting_at: str) -> Arm:
    """Trials with seeds 0 to 3 chose the net, so it is judged on others."""
    edits = {'"conv1", filters = 64': f'"conv1", filters = {filters}', **_MEETING_AT[meeting_at]}
    folder = f"colour/{filters}-{meeting_at}"
    return Arm(folder, NETS / "colour.toml", epochs=6, edits=edits, seeds=(10, 11, 12, 13, 14), scores=("colour",))
