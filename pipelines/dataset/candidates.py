"""Proposes the layouts that a tree's paths suggest, the likeliest first. `offers.py` then tries them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from alexnet_cupy.pipelines.sources.folders import UNLABELLED
from alexnet_cupy.pipelines.sources.layout import Layout, has_name
from alexnet_cupy.pipelines.sources.names import is_unlikely_class, split_name

MOST_ROOTS, MOST_DEPTHS, MOST_KINDS, MOST_LEFT_OUT = 20, 3, 4, 5
LEAST_GROUPS = 4  # in a class. With fewer, holding one out would take too much.

_NO_CLASS = re.compile(r"(part|batch|fold)[ _-]?\d+|\d+(x\d*|px)", re.IGNORECASE)
_COUNTED = re.compile(r"\D*[^\W\d_]\d+")
_Path = list[str]


def candidates(sizes: Mapping[str, int], masks: Collection[str]) -> list[str]:
    """Takes each image's size by its path, and the names that hold masks."""
    paths, ranks = [path.split("/") for path in sizes], {}
    for pattern in dict.fromkeys(_patterns(paths)):
        classes = _classes(pattern, sizes)
        pattern = without(pattern, [name for name in masks if any(has_name(path, name) for path in classes)])
        odd = {label for label in set(classes.values()) if _is_odd(label)}
        for layout in dict.fromkeys([without(pattern, sorted(map(literal, odd))), pattern]):
            if (classes := _classes(layout, sizes)) and _is_sensible(layout, classes, odd):
                ranks[layout] = _rank(layout, classes, odd, sizes)
    return sorted(ranks, key=ranks.__getitem__)


def without(layout: str, names: Sequence[str]) -> str:
    return " !".join([layout, *names])


def literal(name: str) -> str:
    """Returns a pattern for the name that can be pasted between quotes."""
    return re.sub(r"([{}*'\\]| !)+", "*", "".join(letter if letter.isprintable() else "*" for letter in name))


def _patterns(paths: list[_Path]) -> Iterator[str]:
    """The images may be those under any large folder, at one depth or from that depth on."""
    roots = Counter(tuple(path[:depth]) for path in paths for depth in range(len(path)))
    for root in (root for root, count in roots.most_common(MOST_ROOTS) if 10 * count >= len(paths)):
        below = [path for path in paths if tuple(path[: len(root)]) == root]
        for depth, _ in Counter(map(len, below)).most_common(MOST_DEPTHS):
            yield from _at_one_depth([path for path in below if len(path) == depth])
            yield from _at_any_depth([path for path in below if len(path) >= depth], depth)


def _levels(paths: list[_Path], depth: int) -> tuple[list[str], list[int]]:
    """Returns a pattern for each level of folders, and the levels that may be the classes."""
    names, free = list[str](), []
    for level in range(depth - 1):
        distinct = {path[level] for path in paths}
        is_split = _are_splits(distinct)
        is_index = level < depth - 2 and all(path[level].lower() == path[level + 1][:1].lower() for path in paths)
        if len(distinct) == 1:
            names.append(literal(*distinct))
        else:
            names.append("{split}" if is_split and "{split}" not in names else "*")
            free += [level] * (not (is_split or is_index or all(map(_is_odd, distinct))))
    return names, free


def _are_splits(names: set[str]) -> bool:
    splits = [named.split for named in map(split_name, names) if named]
    return "train" in splits and ("val" in splits or "test" in splits) and 2 * len(splits) > len(names)


def _at_one_depth(paths: list[_Path]) -> Iterator[str]:
    names, free = _levels(paths, len(paths[0]))
    for level in free:
        others, count = [other for other in free if other != level], len({path[level] for path in paths})
        groups = [n for n in others if len({(path[level], path[n]) for path in paths}) >= LEAST_GROUPS * count]
        echoes = [n for n in others if 3 * sum(path[n] == path[level] for path in paths) >= len(paths)]
        kinds = {n: sorted({path[n] for path in paths}) for n in others}
        below = [n for n in others if n > level and len(kinds[n]) <= MOST_KINDS]  # such as `rgb` and `depth`
        one_kind = [{n: literal(name)} for n in below for name in kinds[n]]
        for roles in ({}, dict.fromkeys(echoes, "{class}"), dict.fromkeys(groups[:1], "{group}"), *one_kind):
            yield "/".join((roles | {level: "{class}"}).get(n, name) for n, name in enumerate([*names, "*"]))
    if not free:
        yield "/".join([*names, "*"])  # for a table to label
        yield from ("/".join([*names, name]) for name in _file_names([path[-1] for path in paths]))


def _at_any_depth(paths: list[_Path], depth: int) -> Iterator[str]:
    """The deeper folders are either parts of a class or classes of their own."""
    (names, free), has_deeper = _levels(paths, depth), any(len(path) > depth for path in paths)
    if has_deeper and "{split}" in names:
        yield "/".join([*names[: names.index("{split}")], "{split}/**/{class}/*"])
    for level in free:
        folders = {tuple(path[level:-1]) for path in paths}
        is_nested = any(folder[:n] in folders for folder in folders for n in range(len(folder)))
        last = {folder[-1] for folder in folders}
        # A name that recurs is one class, unless it only counts, as Omniglot's `character01` does.
        if not is_nested and (2 * len(last) > len(folders) or all(map(_COUNTED.fullmatch, last))):
            yield "/".join([*names[:level], "{class/}/*"])
        if has_deeper and (is_nested or "*" not in names[:level]):
            yield "/".join([*names[:level], "{class}/**/*"])


def _file_names(names: list[str]) -> Iterator[str]:
    """Yields patterns in which a field of the name is the class, as in `cat.7.jpg`."""
    stems, _, extensions = zip(*(name.rpartition(".") for name in names), strict=True)
    end = f".{literal(extensions[0])}" if len(set(extensions)) == 1 else ".*"
    patterns = ["{class} (*)", *["{class}*"] * (2 * sum(bool(_COUNTED.fullmatch(stem)) for stem in stems) > len(stems))]
    for mark in "._- ":
        [(count, _)] = Counter(min(stem.count(mark), 6) for stem in stems).most_common(1)
        start = ["{split}"] * _are_splits({stem.partition(mark)[0] for stem in stems})
        fields = [["*"] * n + ["{class}"] + ["*"] * (count - n - len(start)) for n in range(count + 1 - len(start))]
        patterns += [mark.join(start + rest) for rest in (*fields, ["{class}", "*"])]
    for pattern in patterns:
        classes = Counter(match["class"] for match in map(Layout(pattern + end).match, names) if match)
        is_serial = any(re.search(r"\d", label) for label in classes) and len(classes) ** 2 > len(names)
        fits = classes.total() >= 0.9 * len(names) and 4 * sum(size == 1 for size in classes.values()) < len(classes)
        if fits and (pattern.startswith("{class}") or not is_serial):
            yield pattern + end


def _classes(layout: str, paths: Collection[str]) -> dict[str, str]:
    """Returns the class of each path that matches, or "" if the layout has none. A class needs training images."""
    found = {m.string: {"class": "", "split": "train"} | m.groupdict() for m in map(Layout(layout).match, paths) if m}
    trained = {of["class"] for of in found.values() if (named := split_name(of["split"])) and named.split == "train"}
    return {path: of["class"] for path, of in found.items() if of["class"] in trained}


def _is_odd(label: str) -> bool:
    """True of a name that is more often a data set's part than a class."""
    return any(
        is_unlikely_class(name)
        or UNLABELLED.fullmatch(name)
        or _NO_CLASS.fullmatch(name)
        or ((named := split_name(name)) and not named.rest)
        for name in label.split("/")
    )


def _is_sensible(layout: str, classes: dict[str, str], odd: set[str]) -> bool:
    labels = set(classes.values())
    folders = {name for path in classes for name in path.split("/")[:-1]} - labels
    splits = {named.split for named in map(split_name, folders) if named and not named.rest}
    merges_splits = "train" in splits and {"val", "test"} & splits and "{split}" not in layout
    has_classes = max(1, 2 * len(odd & labels)) < len(labels) <= len(classes) / 2 or labels == {""}
    return has_classes and not merges_splits and layout.count(" !") <= MOST_LEFT_OUT


def _rank(layout: str, classes: dict[str, str], odd: set[str], sizes: Mapping[str, int]) -> tuple[float, ...]:
    labels = set(classes.values())
    are_numbered = 2 * sum(bool(re.search(r"\d", label)) for label in labels) > len(labels)  # as patients or years are
    return (
        -sum(label not in odd for label in classes.values()),
        bool(odd & labels),
        len(labels) if are_numbered else -len(labels),
        -sum(map(sizes.__getitem__, classes)),  # colour before grey, and originals before thumbnails
        layout.rpartition("{class")[2].partition("}")[2].count("/"),  # the nearer to the photos, the likelier
        sum(map(len, labels)),
        "{group}" not in layout,
        layout.count(" !"),
        len(layout),
    )
