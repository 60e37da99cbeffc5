"""From launches to a step: what each finds in L2, and how the streams overlap."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import pairwise

from benchmarks.estimate.cards import Card
from benchmarks.estimate.kernel_time import kernel_time, sample_profile
from benchmarks.estimate.product_time import product_time
from benchmarks.estimate.profile import Profile
from benchmarks.estimate.timing import Timing
from tests.gpusim.records import Copy, Launch, Record, Region


@dataclass(frozen=True)
class TimedLaunch:
    record: Record
    timing: Timing
    dram_bytes: int


class StepModel:
    def __init__(self, records: list[Record], card: Card) -> None:
        self._records, self._profiles, known = records, [], {}
        for record in records:
            if isinstance(launch := record.detail, Launch):
                # Launches that differ only in their pointers, as the two columns' do, run alike.
                numbers = tuple(argument for argument in launch.arguments if len(argument) < 8 or not any(argument))
                if (key := replace(launch, arguments=numbers)) not in known:
                    known[key] = sample_profile(record, card)
            self._profiles.append(known[key] if isinstance(launch, Launch) else None)

    def launches(self, card: Card) -> list[TimedLaunch]:
        """`card` may have other rates than the one that the kernels were profiled for."""
        launches, touched = [], defaultdict(list)
        for record, profile in zip(self._records, self._profiles, strict=True):
            missed = sum(r.size for r in _inputs(record, profile) if not _is_cached(r, touched[record.gpu], card))
            dram_bytes = missed + sum(region.size for region in record.regions if region.writes)
            touched[record.gpu] += record.regions
            if profile:
                timing = kernel_time(record.detail, profile, card, dram_bytes)
            elif isinstance(record.detail, Copy):
                timing = _copy_time(record.detail, card)
            else:
                timing = product_time(record.detail, card, missed)
            launches.append(TimedLaunch(record, timing, dram_bytes))
        return launches

    def microseconds(self, card: Card, first: int | None = None) -> float:
        """Streams hide each other's gaps and small launches. Launches that fill the card, or the link, take turns."""
        launches, records = self.launches(card), self._records[:first]
        numbers = {(record.stream, record.tick): number for number, record in enumerate(records)}
        waiting = {
            number: [numbers[key] for key in record.after.items() if key in numbers]
            for number, record in enumerate(records)
        }
        if not card.has_peer_access:  # then a card's copies are reported to start in the order of their queuing
            for gpu in range(card.count):
                for earlier, later in pairwise(n for n, r in enumerate(records) if r.gpu == gpu and r.crosses):
                    waiting[later].append(earlier)
        ends, busy_until = {}, defaultdict(float)
        while waiting:
            start, number = min(
                (max((ends[other] for other in needs), default=0) + launches[number].timing.gap, number)
                for number, needs in waiting.items()
                if all(other in ends for other in needs)
            )
            del waiting[number]
            timing, record = launches[number].timing, launches[number].record
            used = record.gpu, isinstance(record.detail, Copy)  # a card, or the link out of it
            busy_until[used] = max(busy_until[used], start) + timing.body * timing.fill
            ends[number] = max(start + timing.body, busy_until[used])
        return max(ends.values())


def _inputs(record: Record, profile: Profile | None) -> list[Region]:
    """With those that a kernel both reads and writes."""
    loaded = profile.loaded if profile else ()
    return [region for number, region in enumerate(record.regions) if not region.writes or number in loaded]


def _is_cached(region: Region, touched: list[Region], card: Card) -> bool:
    """If it, and all that has been touched since, fit in L2."""
    distance = 0
    for other in reversed(touched):
        distance += other.size
        if other.start == region.start or distance > card.l2_bytes:
            return distance <= card.l2_bytes
    return False


def _copy_time(copy: Copy, card: Card) -> Timing:
    time = copy.size / (card.dram_rate / 2 if copy.within_card else card.link_rate)
    return Timing(2 * card.launch_time, time, fill=1, limits={"link": time}, remark=f"{copy.size:,} bytes")
