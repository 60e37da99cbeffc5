"""What the reading of one split passes on to that of the next."""

from collections.abc import Sequence

from alexnet_cupy.pipelines.sources.files import File
from alexnet_cupy.pipelines.sources.names import SPLIT_TITLES
from alexnet_cupy.pipelines.sources.source import Hints, Source
from alexnet_cupy.pipelines.sources.tables.finding import find_tables
from alexnet_cupy.pipelines.sources.tables.labeller import Labeller
from alexnet_cupy.pipelines.sources.tables.labels import Labels
from alexnet_cupy.pipelines.sources.tree import Folder


class Reading:
    def __init__(self, layout: str, folders: dict[str, Folder], hints: Hints, seeks_tables: bool) -> None:
        self.source, self.folders, self.hints, self._seeks_tables = Source(layout, {}), folders, hints, seeks_tables
        self.numbering: dict[str, str] = {}
        """The class folder that each number means, if a table of the training images shows it."""
        self.labeller = Labeller(hints.columns, {split: f.name for split, f in folders.items()})

    def tables_near(self, way: Sequence[Folder]) -> list[File]:
        """Other than the one that `--labels` names."""
        return find_tables([*way, *self.hints.nearby.folders], self.hints.labels) if self._seeks_tables else []

    def use(self, labels: Labels, split: str) -> None:
        self.labeller.spend(labels)
        self.source.tables += labels.tables
        title = SPLIT_TITLES[split].capitalize()
        self.source.remarks += [f"{title} labels come from {t}{how}." for t, how in labels.tables.items()]
