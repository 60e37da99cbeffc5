"""Moves packed images between splits. Copies show only once all are decoded, and decoding twice would be slow."""

import shutil
from dataclasses import replace

import numpy as np

from alexnet_cupy.pipelines.prepared.records import RecordFile, Records
from alexnet_cupy.pipelines.preparing import packing
from alexnet_cupy.pipelines.preparing.colour import ColourSums
from alexnet_cupy.pipelines.preparing.convert import Converted, Encoding, Workers
from alexnet_cupy.pipelines.preparing.packing import Part
from alexnet_cupy.pipelines.preparing.splitting import Source
from alexnet_cupy.progress import ShowProgress


def training_colours(
    packed: Source, dealt: Source, parts: list[Part], encoding: Encoding, workers: Workers
) -> ColourSums:
    """Those of `dealt`, from the `parts` of `packed`. Only the images that came or went are decoded again."""
    sums = ColourSums.zero(encoding.size)
    for part in parts:
        if part.split == "train":
            sums.add(packing.read_sums(part))
    before, after = packed.splits["train"], dealt.splits["train"]
    for change, samples, others in ((sums.add, after, before), (sums.remove, before, after)):
        staying = set(map(id, others))
        change(packing.sum_colours([sample for sample in samples if id(sample) not in staying], encoding, workers))
    return sums


def repack(old: list[Part], new: list[Part], show_progress: ShowProgress) -> None:
    """The new shards are written aside, since each draws on several of the old."""
    files, reasons, digests = [], [], []
    for part in old:
        table, position, own = packing.read_packed(part)
        files.append(RecordFile(part.path, position + table.offsets, table.crc32))
        reasons += own
        digests += packing.read_digests(part)
    place_of = {id(sample): place for place, sample in enumerate(sample for part in old for sample in part.samples)}
    records, numbers = Records(files), np.cumsum([not reason for reason in reasons]) - 1
    unchanged = {(part.path, part.made_from) for part in old}
    changed = [part for part in new if (part.path, part.made_from) not in unchanged]
    (aside := old[0].path.with_name(".repacking")).mkdir(exist_ok=True)
    try:
        for done, part in enumerate(changed):
            show_progress(0, None, f"keeping copies on one side: shard {done + 1} of {len(changed)}")
            places = [place_of[id(sample)] for sample in part.samples]
            results = [reasons[place] or records.read(numbers[place]) for place in places]
            kept = [digests[numbers[place]] for place in places if not reasons[place]]
            packing.write(replace(part, path=aside / part.path.name), Converted(results, None, [], kept), None)
        for part in changed:
            (aside / part.path.name).replace(part.path)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
