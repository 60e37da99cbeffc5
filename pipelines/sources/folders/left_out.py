"""Telling the user of every folder that gave the set nothing."""

import os
from collections.abc import Iterator

from alexnet_cupy.files.locking import LOCK_NAME
from alexnet_cupy.files.text import some
from alexnet_cupy.pipelines.sources.nearby import is_devkit
from alexnet_cupy.pipelines.sources.source import Source
from alexnet_cupy.pipelines.sources.tree import Folder


def remarks_on_the_rest(root: Folder, source: Source) -> Iterator[str]:
    """Unused folders are not looked into: they may be huge, or damaged archives."""
    with_samples = {sample.file.folder for samples in source.splits.values() for sample in samples}
    used: set[str] = set()
    for path in (*with_samples, *(table.folder for table in source.tables)):
        while path and path not in used:
            used.add(path)
            path = path.rpartition(os.sep)[0]

    unused, loose, waiting = [], {}, [root]
    while waiting:
        folder = waiting.pop()
        if folder.path not in with_samples and (images := folder.images()):
            loose[folder.path] = len(images)
        for inner in folder.folders:
            if inner.path in used:
                waiting += [inner] if inner.is_listed else []
            elif not (inner.path in source.explained or is_devkit(inner) or _is_output(inner)):
                unused.append(inner.path)
    if unused:
        yield f"Left out {some(sorted(unused), 10)}."
    if loose:
        yield f"Left out {sum(loose.values()):,} image(s) in {some(sorted(loose))} that are in no class."


def _is_output(folder: Folder) -> bool:
    return os.path.lexists(f"{folder.path}{os.sep}{LOCK_NAME}")
