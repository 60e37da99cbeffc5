"""Packs a source, and draws its validation images anew where the draw would part copies of one image."""

from alexnet_cupy.pipelines.preparing import copies
from alexnet_cupy.pipelines.preparing.convert import Workers
from alexnet_cupy.pipelines.preparing.packing import Part, cut_into_parts, pack_the_rest, read_packed
from alexnet_cupy.pipelines.sources.hold_out import keep_together
from alexnet_cupy.pipelines.sources.source import Source
from alexnet_cupy.progress import ShowProgress


class Packer:
    def __init__(self, source: Source, parts: list[Part], workers: Workers, show_progress: ShowProgress) -> None:
        self._source, self._workers, self._show_progress = source, workers, show_progress
        self._held_out, self.parts = source.held_out, parts
        self.identical: list[list[copies.Copy]] = []
        self.has_written = False
        self.reused = 0
        """How many files an earlier run had dealt with."""

    @property
    def redrawn(self) -> list[int]:
        return [] if self._held_out == self._source.held_out else sorted(self._held_out)

    def pack(self, held_out: set[int]) -> None:
        if held_out != self._held_out:
            out, size = self.parts[0].path.parent, self.parts[0].size
            self._held_out, self.parts = held_out, cut_into_parts(self._source.holding_out(held_out), out, size)
        kept = pack_the_rest(self.parts, self._workers, self._show_progress)
        self.reused = self.reused if self.has_written else kept
        self.has_written |= kept < sum(len(part.samples) for part in self.parts)
        self.identical = copies.identical_images(self.parts)

    def pack_keeping_copies_together(self) -> None:
        pool, first_draw = self._source.pool, self._source.held_out
        self.pack(keep_together(pool, first_draw, copies.identical_files(pool, self._show_progress)))

        # Files that differ may yet decode alike. That shows only now, and costs a second pass.
        place_of = {sample: place for place, sample in enumerate(pool)} if self.identical else {}
        groups = ([place_of[copy.sample] for copy in group if copy.split != "test"] for group in self.identical)
        if (again := keep_together(pool, self._held_out, groups)) != self._held_out:
            self.pack(again)
        if self.redrawn and not any(len(read_packed(part).table.labels) for part in self.parts if part.split == "val"):
            self.pack(first_draw)  # only unreadable files were free to be drawn
