"""Finds related photos by their paths: augmented copies, a patient's scans, a video's frames.

Photos of one class that share the leading fields of their paths may be a group. Shared dates or words are no group,
so the pixels must bear it out: a photo must usually be nearer to one of its mates than to any of as many strangers.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alexnet_cupy.pipelines.dataset.similarity import Numbers, Thumbnails, in_each_turn
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES

LARGEST_SHARE, USUAL_SHARE = 1 / 3, 1 / 10
"""No group is a larger part of its class than the first. Above the second, it may be a kind, such as a breed."""
LEAST_WINS, LEAST_WINS_OF_LARGE = 0.8, 0.95
"""Real groups win 90% of the trials or more, and chance ones 60% or fewer."""
LEAST_Z_SCORE = 3.5
LEAST_CLASS = 12  # a smaller one has too few strangers for a fair trial
TRIALS, MATES, STRANGERS = 30, 8, 64  # of each class

_FIELD = re.compile(r"[^\W_]+")
_SPLIT_WORDS = set("|".join(SPLIT_NAMES.values()).split("|"))


class _Trial(NamedTuple):
    photo: int
    mates: Numbers
    strangers: Numbers
    group: int
    is_large: bool


def group_by_path(
    path_of: Callable[[int], str], labels: Numbers, sides: Numbers, thumbnails_of: Callable[[Numbers], Thumbnails]
) -> Numbers:
    """Returns (2, n) pairs of related photos. `sides` numbers the user's own splits.

    `train/cat/clip1` and `val/cat/clip1` may well be two clips, so groups that span splits have trials of their own.
    """

    def fields_of(photo: int) -> list[str]:
        fields = _FIELD.findall(path_of(photo).rpartition(".")[0].casefold())
        return [field for field in fields if field not in _SPLIT_WORDS]

    def cut(photos: Numbers) -> list[Numbers]:
        return list(_candidates(photos, fields_of, LARGEST_SHARE * len(photos)))

    order = np.argsort(labels, kind="stable")
    classes = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    coarsest, pairs = [(own, cut(own)) for own in classes if len(own) >= LEAST_CLASS], [np.empty((2, 0), np.int64)]
    for across in (False, True) if sides.any() else (False,):
        undecided = coarsest
        while undecided := [(photos, groups) for photos, groups in undecided if groups]:
            verdicts = _borne_out([list(_trials(*own, sides, across)) for own in undecided], thumbnails_of)
            finer = []
            for (photos, groups), real_kinds in zip(undecided, verdicts, strict=True):
                finer.append((photos, parts := list[Numbers]()))
                for group in groups:
                    if _is_large(group, photos) in real_kinds:
                        pairs.append(_links(group, sides[group] * (not across)))
                    else:  # a date may hold several patients
                        parts += _candidates(group, fields_of, len(group) - 1)
            undecided = finer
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


def _is_large(group: Numbers, of_class: Numbers) -> bool:
    return len(group) > max(USUAL_SHARE * len(of_class), MATES)


def _links(group: Numbers, sides: Numbers) -> Numbers:
    """Pairs each photo with the first one on its side."""
    _, firsts, inverse = np.unique(sides, return_index=True, return_inverse=True)
    return np.stack([group, group[firsts[inverse]]])


def _trials(photos: Numbers, groups: list[Numbers], sides: Numbers, across: bool) -> Iterator[_Trial]:
    random = np.random.default_rng(int(photos[0]))
    strangers = random.permutation(photos)[:STRANGERS]
    chosen = [groups[number] for number in random.permutation(len(groups))]
    if across:
        chosen = [group for group in chosen if np.ptp(sides[group])]
    by_kind = ([group for group in chosen if _is_large(group, photos) == kind][:TRIALS] for kind in (False, True))
    for group in (group for own in by_kind for group in islice(cycle(own), TRIALS)):
        photo, *rest = random.permutation(group).tolist()
        mates, others = np.array(rest), random.permutation(np.setdiff1d(strangers, group))
        mates = mates[(sides[mates] != sides[photo]) == across][: min(MATES, len(others))]
        if len(mates):
            as_many = others[: len(others) // len(mates) * len(mates)]
            yield _Trial(photo, mates, as_many, group[0], _is_large(group, photos))


def _borne_out(by_class: list[list[_Trial]], thumbnails_of: Callable[[Numbers], Thumbnails]) -> list[set[bool]]:
    """Returns the values of `is_large` whose groups are real in each class, by its own trials or by all classes'."""
    trials = [trial for own in by_class for trial in own]
    if not trials:
        return [set() for _ in by_class]
    wanted = np.unique(np.concatenate([np.r_[trial.photo, trial.mates, trial.strangers] for trial in trials]))
    thumbnails = thumbnails_of(wanted)

    def share_won(trial: _Trial) -> float:
        rows = wanted.searchsorted(np.r_[trial.photo, trial.mates, trial.strangers])
        nearest = _unlikeness(thumbnails[rows]).reshape(2, -1, len(trial.mates)).min(axis=2).prod(axis=0)
        return float(np.mean(nearest[0] < nearest[1:]))

    def real_kinds(own: list[_Trial], wins: list[float]) -> set[bool]:
        won, is_large, real = np.array(wins), np.array([trial.is_large for trial in own]), set()
        groups = len({trial.group for trial in own})
        if own and (won.mean() - 0.5) * np.sqrt(12 * groups) >= LEAST_Z_SCORE:  # by chance, the shares are uniform
            for kind in set(is_large.tolist()):
                if won[is_large == kind].mean() >= (LEAST_WINS_OF_LARGE if kind else LEAST_WINS):
                    real.add(kind)
        return real

    wins = [list(map(share_won, own)) for own in by_class]
    in_all = real_kinds(trials, [share for own in wins for share in own])
    return [in_all | real_kinds(*own) for own in zip(by_class, wins, strict=True)]


def _unlikeness(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Returns how the others differ from the first: in their sorted colours, and as grey pictures in any turn.

    The colours survive a tilt or a crop, and the pictures a change of light.
    """
    colours = np.sort(thumbnails.reshape(len(thumbnails), -1, 3).swapaxes(1, 2).astype(np.float32, order="C"))
    greys = thumbnails @ np.full(3, 1 / 3, np.float32)
    greys = (greys - greys.mean(axis=(1, 2), keepdims=True)) / (greys.std(axis=(1, 2), keepdims=True) + 1)
    by_grey = np.abs(np.stack(in_each_turn(greys[:1])) - greys[1:]).mean(axis=(2, 3)).min(axis=0)
    return np.stack([np.abs(colours[0] - colours[1:]).mean(axis=(1, 2)), by_grey])
