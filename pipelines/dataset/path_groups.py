"""Finds related photos by their paths: augmented copies, a patient's scans, a video's frames.

Photos of one class that share the leading fields of their paths may be a group. Shared dates or words are no group,
so the pixels must bear it out: a photo must usually be nearer to one of its mates than to any of as many strangers.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from math import sqrt
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.pipelines.dataset.similarity import Numbers, Thumbnails, in_each_turn
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES

LARGEST_SHARE, USUAL_SHARE = 2 / 3, 1 / 10
"""No group is a larger part of its class than the first. Above the second, it may well be a breed or a camera."""
LEAST_WINS, LEAST_WINS_OF_LARGE = 0.8, 0.95
"""Real groups win 90% of the trials or more, and chance ones 60% or fewer."""
LEAST_WINS_AMONG_REAL = 0.7  # for one kind of group, if all kinds together are real
LEAST_Z_SCORE = 3.5
LEAST_CLASS = 12  # a smaller one has too few strangers for a fair trial
TRIALS, MATES, STRANGERS = 30, 8, 64

_FIELD, _NUMBER = re.compile(r"[^\W_]+"), re.compile(r"\d+")
_SPLIT_WORDS = set("|".join(SPLIT_NAMES.values()).split("|"))


class _Kind(NamedTuple):
    """Groups of one kind are judged together, since one group alone proves little."""

    is_large: bool
    pattern: str
    """The file names without their numbers, if several groups share that."""


class _Trial(NamedTuple):
    photo: int
    mates: Numbers
    strangers: Numbers
    kind: _Kind


class _Class(NamedTuple):
    photos: Numbers
    candidates: dict[_Kind, list[Numbers]]


def group_by_path(
    path_of: Callable[[int], str], labels: Numbers, sides: Numbers, thumbnails_of: Callable[[Numbers], Thumbnails]
) -> Numbers:
    """Returns (2, n) pairs of related photos. `sides` numbers the user's own splits.

    `train/cat/clip1` and `val/cat/clip1` may well be two clips, so groups that span splits have trials of their own.
    """

    def name_of(photo: int) -> str:
        return path_of(photo).replace("\\", "/").rpartition("/")[2].rpartition(".")[0]

    def all_fields(photo: int) -> list[str]:
        fields = _FIELD.findall(path_of(photo).rpartition(".")[0].casefold())
        return [field for field in fields if field not in _SPLIT_WORDS]

    def numbers_alone(photo: int) -> list[str]:
        """Words may come before the shared field, as in `img3` and `rotated_img3`."""
        return _NUMBER.findall(name_of(photo))

    def by_kind(photos: Numbers, groups: Iterator[Numbers]) -> _Class:
        patterns = [(group, _NUMBER.sub("#", name_of(group[0]))) for group in groups]
        counts, candidates = Counter(pattern for _, pattern in patterns), defaultdict(list)
        for group, pattern in patterns:
            is_large = len(group) > max(USUAL_SHARE * len(photos), MATES)
            candidates[_Kind(is_large, pattern if counts[pattern] > 2 else "")].append(group)
        return _Class(photos, candidates)

    def real_groups(classes: list[_Class], fields_of: Callable[[int], list[str]], across: bool) -> Iterator[Numbers]:
        while classes := [own for own in classes if own.candidates]:
            verdicts = _real_kinds([list(_trials(own, sides, across)) for own in classes], thumbnails_of)
            for number, ((photos, candidates), real) in enumerate(zip(classes, verdicts, strict=True)):
                yield from (group for kind in candidates if kind in real for group in candidates[kind])
                # A date is no group, but it may hold several patients.
                rest = (group for kind in candidates if kind not in real for group in candidates[kind])
                classes[number] = by_kind(
                    photos, (g for old in rest for g in _candidates(old, fields_of, len(old) - 1))
                )

    order, pairs = np.argsort(labels, kind="stable"), [np.empty((2, 0), np.int64)]
    classes = [own for own in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(own) >= LEAST_CLASS]
    for fields_of in (all_fields, numbers_alone):
        coarsest = [by_kind(own, _candidates(own, fields_of, LARGEST_SHARE * len(own))) for own in classes]
        for across in (True, False) if sides.any() else (False,):
            pairs += [_links(group, sides[group] * (not across)) for group in real_groups(coarsest, fields_of, across)]
    return np.concatenate(pairs, axis=1)


def _candidates(photos: Numbers, fields_of: Callable[[int], list[str]], most: float) -> Iterator[Numbers]:
    """Divides the photos by one field after another, until no part has more than `most`."""
    parts = [([(photo, fields_of(photo)) for photo in photos.tolist()], 0)]
    while parts:
        members, depth = parts.pop()
        if len(members) <= most:
            yield np.array([photo for photo, _ in members])
            continue
        branches = defaultdict(list)
        for photo, fields in members:
            if depth < len(fields):
                branches[fields[depth]].append((photo, fields))
        parts += [(branch, depth + 1) for branch in branches.values() if len(branch) > 1]


def _links(group: Numbers, sides: Numbers) -> Numbers:
    """Pairs each photo with the first one on its side."""
    _, firsts, inverse = np.unique(sides, return_index=True, return_inverse=True)
    return np.stack([group, group[firsts[inverse]]])


def _trials(of_class: _Class, sides: Numbers, across: bool) -> Iterator[_Trial]:
    random = np.random.default_rng(int(of_class.photos[0]))
    strangers = random.permutation(of_class.photos)[:STRANGERS]
    for kind, groups in of_class.candidates.items():
        shuffled = (groups[number] for number in random.permutation(len(groups)))
        chosen = list(islice((group for group in shuffled if not across or np.ptp(sides[group])), TRIALS))
        for group in islice(cycle(chosen), min(TRIALS, sum(map(len, chosen)))):
            photo, mates = np.split(random.permutation(group), [1])
            others = random.permutation(np.setdiff1d(strangers, group))
            mates = mates[(sides[mates] != sides[photo]) == across][: min(MATES, len(others))]
            if len(mates):
                yield _Trial(photo.item(), mates, others[: len(others) // len(mates) * len(mates)], kind)


def _real_kinds(by_class: list[list[_Trial]], thumbnails_of: Callable[[Numbers], Thumbnails]) -> list[set[_Kind]]:
    """Returns the kinds of group that are real in each class, by its own trials or by those of all classes."""
    if not (trials := [trial for own in by_class for trial in own]):
        return [set() for _ in by_class]
    wanted = np.unique(np.concatenate([np.r_[trial.photo, trial.mates, trial.strangers] for trial in trials]))
    thumbnails = thumbnails_of(wanted)

    def share_won(trial: _Trial) -> float:
        rows = wanted.searchsorted(np.r_[trial.photo, trial.mates, trial.strangers])
        nearest = _unlikeness(thumbnails[rows]).reshape(2, -1, len(trial.mates)).min(axis=2).prod(axis=0)
        return float(np.mean(nearest[0] < nearest[1:]))

    results = [[(trial, share_won(trial)) for trial in own] for own in by_class]
    in_all = _judge([result for own in results for result in own])
    return [in_all | _judge(own) for own in results]


def _judge(results: list[tuple[_Trial, float]]) -> set[_Kind]:
    def passes(some: list[tuple[_Trial, float]]) -> bool:
        # By chance the shares are uniform. Two mates that are tried against each other make one trial.
        wins, independent = fmean(won for _, won in some), len({trial.photo for trial, _ in some}) / 2
        return wins >= LEAST_WINS and (wins - 0.5) * sqrt(12 * independent) >= LEAST_Z_SCORE

    by_kind, real = defaultdict(list), set()
    for trial, won in results:
        by_kind[trial.kind].append((trial, won))
    all_pass = bool(results) and passes(results)
    for kind, own in by_kind.items():
        least = LEAST_WINS_OF_LARGE if kind.is_large else LEAST_WINS_AMONG_REAL
        if (all_pass or passes(own)) and fmean(won for _, won in own) >= least:
            real.add(kind)
    return real


def _unlikeness(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Returns how the others differ from the first: in their sorted colours, and as grey pictures in any turn.

    The colours survive a tilt or a crop, and the pictures a change of light.
    """
    colours = np.sort(thumbnails.reshape(len(thumbnails), -1, 3).swapaxes(1, 2).astype(np.float32, order="C"))
    greys = thumbnails @ np.full(3, 1 / 3, np.float32)
    greys = (greys - greys.mean(axis=(1, 2), keepdims=True)) / (greys.std(axis=(1, 2), keepdims=True) + 1)
    by_grey = np.abs(np.stack(in_each_turn(greys[:1])) - greys[1:]).mean(axis=(2, 3)).min(axis=0)
    return np.stack([np.abs(colours[0] - colours[1:]).mean(axis=(1, 2)), by_grey])
