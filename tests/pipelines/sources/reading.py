"""Sources whose files hold their true class in place of pixels, since reading a source decodes nothing."""

from pathlib import Path

from alexnet_cupy.pipelines.dataset.splitting import into_splits
from alexnet_cupy.pipelines.sources.read import read_source
from alexnet_cupy.pipelines.sources.table import Flags
from tests.pipelines.photos import lines, write_tree

KINDS = ["cat", "dog", "owl"]


def classes(count=4, kinds=KINDS):
    return {kind: {f"{n}.jpg": kind for n in range(count)} for kind in kinds}


def flat(count=12, turn=0):
    """Every flat folder uses the same names. `turn` gives them other classes."""
    return {f"{n:03}.jpg": KINDS[(n + turn) % 3] for n in range(count)}


def table(header, row, images=None):
    """`row` is a format of the file's name, its stem, its class, the class's number and the row's."""
    cells = [(name, name[:-4], kind, KINDS.index(kind)) for name, kind in (images or flat()).items()]
    rows = [row.format(file=c[0], stem=c[1], kind=c[2], id=c[3], n=n, odd=n % 2) for n, c in enumerate(cells)]
    return lines([header] * bool(header) + rows)


def source_at(path, *arguments, **options):
    flags = Flags(*arguments, **options)
    return into_splits(read_source(path, flags), flags)


def read(folder, tree, labels=None, columns=(), **options):
    labels = Path(labels) if labels == "folders" else labels and folder / labels
    return source_at(write_tree(folder, tree), labels, *columns, **options)


def listing(source):
    return {split: [(str(file), key) for file, key in samples] for split, samples in source.splits.items()}


def said(source):
    return " ".join(source.table.remarks)


def counts(source):
    """Of each split, having checked every label."""
    for samples in source.splits.values():
        assert [key for _, key in samples] == [file.text() for file, _ in samples]
    return [len(samples) for samples in source.splits.values()]
