"""Tries layouts on a source that was refused, and offers those that work.

A trial is `prepare` itself, without the writing. Only a sample of the photos is decoded, so that it takes seconds.
"""

import re
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import accumulate, chain, groupby, islice, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np

from alexnet_cupy.errors import AlexNetError, LayoutError
from alexnet_cupy.files.preprocessing import Preprocessing, Square
from alexnet_cupy.pipelines.dataset.candidates import MOST_LEFT_OUT, candidates, literal, without
from alexnet_cupy.pipelines.dataset.duplicates import separate
from alexnet_cupy.pipelines.dataset.images import DEFAULT_THREADS
from alexnet_cupy.pipelines.dataset.related import Looks
from alexnet_cupy.pipelines.dataset.repeats import RepeatsError
from alexnet_cupy.pipelines.dataset.similarity import SIGNATURE, signature
from alexnet_cupy.pipelines.dataset.splitting import Sample, Source, into_splits
from alexnet_cupy.pipelines.sources.folders import MASK
from alexnet_cupy.pipelines.sources.layout import has_name, path_of, photos_by_path
from alexnet_cupy.pipelines.sources.read import read_tree
from alexnet_cupy.pipelines.sources.stores import Content, File, read_content
from alexnet_cupy.pipelines.sources.table import Flags
from alexnet_cupy.pipelines.sources.tree import Folder, open_folder
from alexnet_cupy.system import quote
from alexnet_cupy.text import some

MOST_OFFERS, MOST_TRIALS = 4, 16
PATHS_STUDIED, PHOTOS_DECODED, BYTES_DECODED = 20_000, 2000, 200e6


@contextmanager
def offering_layouts(photos: Path, flags: Flags) -> Iterator[None]:
    try:
        yield
    except LayoutError as error:
        offers = []
        with suppress(AlexNetError):  # such as a zip's password, which must not hide the first cause
            offers = list(islice(_Trials(photos, flags, error).offers(), MOST_OFFERS))
        advice = "" if flags.layout or " --" in str(error) else " If the paths name the classes, --layout can say how."
        advice = f" These layouts fit: {'; '.join(offers)}." if offers else advice
        raise AlexNetError(f"{error}{advice}") from error


class _Offer:
    def __init__(self, layout: str, source: Source) -> None:
        self._layout, self._source = layout, source
        # These are equal for a copy of the tree, and for other names of the classes.
        self._files = Counter((file.name, file.size) for file, _ in source.samples())
        self._classes = Counter(
            frozenset((file.name, file.size) for file, _ in members)
            for _, members in groupby(sorted(source.samples(), key=itemgetter(1)), itemgetter(1))
        )

    def adds_to(self, earlier: list["_Offer"]) -> bool:
        """A part of an earlier offer counts if it is one version of that set, or that set without what lay beside."""
        if any(self._classes == other._classes and self._files.total() == other._files.total() for other in earlier):
            return False
        if not (whole := next((other for other in earlier if self._files < other._files), None)):
            return True
        if "**" in whole._layout or "{class/}" in whole._layout:  # these sweep up any folder
            is_most = 2 * self._files.total() > whole._files.total()
            return is_most and bool(re.fullmatch(r"[^*]*\{class\}/\*", self._layout))
        ours, theirs = (offer._layout.partition("{")[2] for offer in (self, whole))
        return ours == theirs and self._source.classes == whole._source.classes

    def __str__(self) -> str:
        names, groups = self._source.class_names, len(set(self._source.subject_of.values()))
        classes = f"{len(names):,} classes ({some((name[:40] for name in names), 4)})"
        counts = f"{self._files.total():,} images in {classes}" + f" and {groups:,} groups" * bool(groups)
        return f"--layout {quote(self._layout)} gives {counts}"


class _Trials:
    def __init__(self, photos: Path, flags: Flags, refusal: LayoutError) -> None:
        self._top, self._flags, self._refusal = open_folder(photos), flags._replace(class_depth=None), refusal
        files = dict(photos_by_path({folder: path_of(folder, self._top) for folder in self._top.walk(_is_sound)}))
        # A photo's copies and masks have its numbers in their names, so they come into the sample together.
        order = sorted(files, key=lambda path: (zlib.crc32(ascii(_numbers(files[path])).encode()), path))
        self._files = {path: files[path] for path in order[:PATHS_STUDIED]}
        sample = list(self._files.values())[:PHOTOS_DECODED]
        sample = sample[: sum(total <= BYTES_DECODED for total in accumulate(file.size for file in sample))]
        sample.sort(key=lambda file: (file.store.path, file.position))
        with ThreadPoolExecutor(DEFAULT_THREADS) as threads:
            squares = zip(sample, threads.map(_decode, map(File.fetch, sample)), strict=True)
            self._squares = {file: square for file, square in squares if square}
        self._signatures = {file: signature(square) for file, square in self._squares.items()}

    def offers(self) -> Iterator[str]:
        earlier: list[_Offer] = []
        layouts = candidates({path: file.size for path, file in self._files.items()}, self._mask_names())
        for offer in chain.from_iterable(map(self._mended, layouts[:MOST_TRIALS])):
            if offer.adds_to(earlier):
                earlier.append(offer)
                yield str(offer)

    def _mended(self, layout: str, may_mend: bool = True) -> Iterator[_Offer]:
        """Yields the layout if it works. If a class repeats others, it yields the forms that leave a class out."""
        try:
            if source := self._try(layout):
                yield _Offer(layout, source)
        except RepeatsError as error:
            ways = [list(map(literal, way)) for way in error.ways_out if may_mend and "{class/}" not in layout]
            families = [sorted({re.sub(r"\**\d[\d*]*", "*", name) for name in way}) for way in ways]  # all the years
            for family, way in sorted(zip(families, ways, strict=True), key=lambda pair: len(pair[0])):
                forms = [without(layout, names) for names in (family, way) if len(names) <= MOST_LEFT_OUT]
                yield from islice((worked for form in forms for worked in self._mended(form, False)), 1)
        except AlexNetError:
            pass

    def _try(self, layout: str) -> Source | None:
        flags = self._flags._replace(layout=layout)
        source = into_splits(read_tree(self._top, flags), flags)
        if isinstance(self._refusal, RepeatsError) and self._refusal.classes == source.classes:
            raise self._refusal  # which has seen every photo
        if sample := [sample for sample in source.samples() if sample.file in self._squares]:
            signatures = np.array([self._signatures[file] for file, _ in sample], SIGNATURE)
            labels, paths = [source.label_of[key] for _, key in sample], [source.path_of(file) for file, _ in sample]
            looks = Looks.of(signatures, np.array(labels), paths)
            source = separate(source, [f in self._squares for f, _ in source.samples()], looks, lambda _: None).source
        return source if len(source.classes) > 1 and not self._mixes_renderings(sample) else None

    def _mixes_renderings(self, sample: list[Sample]) -> bool:
        """True if namesakes in two folders show one scene, as in `color/oak/7.jpg` and `grey/oak/7.jpg`."""

        greys = {file: thumbnail.mean(axis=2).ravel() for file, (*_, thumbnail) in self._signatures.items()}

        def likeness(*files: File) -> float:
            one, other = (greys[file] for file in files)
            return float(abs(np.cov(one, other)[0, 1]) / (one.std() * other.std() + 1))

        for places in ([key for _, key in sample], ["".join(file.folder.rsplit(key, 1)) for file, key in sample]):
            named = sorted(((at, _numbers(s.file), s.file) for at, s in zip(places, sample, strict=True)), key=ascii)
            pairs = [(a[2], b[2]) for a, b in pairwise(named) if a[:2] == b[:2] and a[2].folder != b[2].folder]
            wins = [likeness(*pair) > likeness(pair[0], pairs[n - 3][1]) for n, pair in enumerate(pairs) if pairs[7:]]
            if 4 * len(wins) > len(sample) and np.mean(wins) >= 0.85:
                return True
        return False

    def _mask_names(self) -> list[str]:
        """Returns names such as `* GT`, under which nearly every image is the mask of a photo with its numbers."""
        files = {path: file for path, file in self._files.items() if file in self._squares}
        suspects = {path for path, file in files.items() if _may_be_mask(path, self._squares[file])}
        photos = {_numbers(file) for path, file in files.items() if path not in suspects}
        masks, names = {path for path in suspects if _numbers(files[path]) in photos}, list[str]()
        for name in dict.fromkeys(name for path in sorted(masks) for name in _names_for(path)):
            inside = [path for path in files if has_name(path, name)]
            if sum(path in suspects for path in inside) > 0.9 * len(inside) and not masks.isdisjoint(inside):
                names.append(name)
                masks.difference_update(inside)
        return names


def _is_sound(archive: Folder) -> bool:
    with suppress(AlexNetError):
        return bool(archive.files or archive.folders)
    return False


def _decode(content: Content) -> Square | None:
    with suppress(AlexNetError):
        return Preprocessing(64).read(read_content(content))
    return None


def _numbers(file: File) -> str:
    return " ".join(re.findall(r"\d+", file.stem)) or file.stem


def _may_be_mask(path: str, square: Square) -> bool:
    """It has few edges and no texture, or its path says so. A JPEG's must say "mask", since a Ford GT is a car."""
    is_named = any(MASK.search(f"_{name}") for name in path.rpartition(".")[0].split("/"))
    is_flat = np.mean(square.pixels[:, 1:] == square.pixels[:, :-1]) > 0.8
    return bool(is_flat or (is_named and not re.fullmatch(r"(?i)(?!.*mask).*\.jpe?g", path)))


def _names_for(path: str) -> list[str]:
    """Returns the patterns that could leave out this file and others like it, the widest of each kind first."""
    *folders, name = path.split("/")
    stem, _, extension = name.rpartition(".")
    marks = [f"*{mark[0]}" for mark in map(MASK.search, folders) if mark]
    in_name = [f"*{mark[0].rstrip('0123456789')}*"] if (mark := MASK.search(stem)) else []
    return [*marks, *map(literal, folders), *in_name, f"*.{literal(extension)}"]
