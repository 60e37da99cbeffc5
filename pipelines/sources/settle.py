"""Fills the table from the proposals. A flag wins; what agrees or stands alone is taken; what disagrees is refused."""

import re
from collections import Counter
from functools import cache

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.files.text import composed, some
from alexnet_cupy.pipelines.sources.imagenet import Nearby
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, SPLIT_TITLES, folded, is_container
from alexnet_cupy.pipelines.sources.proposals import Proposals, split_of_file
from alexnet_cupy.pipelines.sources.source import UNLABELLED, Cell, Flags, ImageTable, Row, in_class_order

_NO_CLASS = re.compile(r"-?\d*\.\d+(e-?\d+)?|[\[{].*[:,].*[\]}]")  # a measurement, or boxes


def training_classes(rows: list[Row]) -> list[str]:
    return in_class_order(row.label.value for row in rows if row.label and row.label.value and row.is_in("train"))


def settle_labels(table: ImageTable, files: list[Proposals], flags: Flags, nearby: Nearby) -> None:
    rows, folders = table.rows, training_classes(table.rows)
    pairs = {own: _pairs(own, rows, folders) for own in files}
    agreeing = {own: dict(pairs[own]) for own in files if _agrees(own, pairs[own], folders)}
    training = [own for own in files if any(rows[n].is_in("train") for n, labels in own.labels.items() if labels)]
    flagged = [own for own in training if own.rank == 2 or flags.file_column or flags.label_column]
    if flags.by_folders:
        by_tables = False
    elif flagged:  # a table that only has a number for each folder says less than the folders' names
        numbered = {folder for own in flagged for label, folder in agreeing.get(own, {}).items() if label.isdecimal()}
        by_tables = not folders or numbered != set(folders)
    else:
        rivals = [own for own in files if own not in agreeing and own.rank < 2]
        for own in rivals if len(folders) > 1 else ():
            _require_no_contradiction(own, pairs[own], rows, folders)
        by_tables = any(own in training for own in rivals)
        for own in files if folders and not by_tables else ():
            if own.claims_labels and "labels" in own.doubts and not flags.label_file:
                raise AlexNetError(f"{own.doubts['labels']} If the folders are the classes, give --labels folders.")
    if by_tables or any(label == folded(folder) for own in training for label, folder in agreeing.get(own, {}).items()):
        table.doubt = None

    for row in rows if by_tables else ():
        row.label = None if row.is_in("train") and row.label != UNLABELLED else row.label
    aliases = {} if by_tables else {label: folder for own in agreeing.values() for label, folder in own.items()}
    for split in SPLIT_NAMES:
        classes = training_classes(rows)
        known, used = set(map(folded, classes)), Counter[Proposals]()
        others = [own for own in files if own.rank or not (flagged and split == "train") or split_of_file(own.file)]
        for number, (label, own) in _labels_for(split, rows, others + flagged).items():
            has_class = (cell := rows[number].label) is not None and folded(cell.value) in known
            if not has_class or (split != "train" and (own.rank == 2 or by_tables)) or (by_tables and label):
                rows[number].label = Cell(aliases.get(folded(label), label), own.file) if label else UNLABELLED
                used[own] += bool(label)
        for own in +used:
            table.remarks.append(f"{SPLIT_TITLES[split].capitalize()} labels come from {own.file}: {own.columns}.")
            _check_labels(own, [row for row in rows if row.label and row.label.reason == own.file], flags)
            if split != "train":
                _number_the_classes(own, [row for row in rows if row.is_in(split)], classes, nearby)
            elif own.rows_without_image and len(table.split_folders) == 1:
                table.warnings.append(f"{own.rows_without_image:,} row(s) of {own.file} name no image that is here.")
    if by_tables and not table.is_published:
        table.layout = "images labelled by a table"
    _merge_spellings(rows, folders)


def settle_splits(table: ImageTable, files: list[Proposals], flags: Flags) -> None:
    """Lists may set training images apart. One that is in two of them is not trained on."""
    rows, folders = table.rows, table.split_folders
    said: dict[int, dict[str, Proposals]] = {}
    for own in sorted(files, key=lambda own: own.rank):
        for number, splits in own.splits.items():
            said.setdefault(number, {}).update(dict.fromkeys(splits, own))
    said = {number: splits for number, splits in said.items() if rows[number].is_in("train")}
    is_all_said = len(said) == sum(row.is_in("train") for row in rows)
    doubts = [
        str(own.doubts["splits"])
        for own in files
        if "splits" in own.doubts and (own.labels or not is_all_said) and not _has_folder(own, table)
    ]
    wanted = [
        split for split in ("test", "val") if split not in folders and not (split == "val" and flags.val_fraction)
    ]
    moved = {n: Cell(split, own[split].file) for n, own in said.items() for split in wanted[::-1] if split in own}
    kept = {row.label.value for n, row in enumerate(rows) if row.label and row.is_in("train") and n not in moved}
    lists = {(split_of_file(own.file), own.file.stem) for own in files if own.splits}
    folds = sorted(stem for split, stem in lists if split in wanted and sum(split == other for other, _ in lists) > 1)
    if folds and any(len(splits) > 1 for splits in said.values()):
        doubts, moved = [*doubts, f"The lists {some(folds)} overlap, as folds do. Keep one fold's."], {}
    elif not kept and len({cell.value for cell in moved.values()}) == 1:
        moved = {}  # they are all that there is
    elif lost := [n for n in moved if (label := rows[n].label) and label.value and label.value not in kept]:
        doubt = f"{moved[lost[0]].reason} leaves no training image in the class of {rows[lost[0]].file}. Correct it."
        doubts, moved = [*doubts, doubt], {}
    if doubts and not flags.val_fraction:
        raise AlexNetError(f"The splits cannot be read. {doubts[0]} Or go on without them, with --val-fraction 0.1.")
    table.remarks += [f"Going on without these splits: {doubt}" for doubt in doubts]
    for number, cell in moved.items():
        rows[number].split = cell
    for (split, file), count in Counter(moved.values()).items():
        table.remarks.append(f"{file} sets {count:,} {SPLIT_TITLES[split]} image(s) apart from training.")


def settle_groups(table: ImageTable, files: list[Proposals], flags: Flags) -> None:
    rows, having = table.rows, [own for own in files if own.groups]
    if flags.group_by not in (None, "none") and not having:
        raise AlexNetError(f"No table that names the images has a column '{flags.group_by}'. Check --group-by.")
    for own in files:
        if "groups" in own.doubts:
            raise own.doubts["groups"]
    for own in having:
        pairs = {(label.value, group) for number, group in own.groups.items() if (label := rows[number].label)}
        if flags.group_by or len(pairs) > len(dict(pairs)):  # or else it is one more name for the class
            table.remarks.append(f"Column {own.group_column} of {own.file} names the subject. --group-by changes that.")
            for number, group in own.groups.items():
                if (other := rows[number].group) and other.value != group:
                    raise AlexNetError(f"{other.reason} and {own.file} name different subjects. Give --group-by.")
                rows[number].group = Cell(group, own.file)


def _has_folder(own: Proposals, table: ImageTable) -> bool:
    """Whether the folders already make the splits that this file is about."""
    split, folders = split_of_file(own.file), table.split_folders
    is_trained_whole = split == "train" and bool(own.labels)
    return is_trained_whole or (split in folders and split != "train") or (split in (None, "train") and table.is_split)


def _pairs(own: Proposals, rows: list[Row], folders: list[str]) -> set[tuple[str, str]]:
    """Each label that it gives to an image in a class folder, with that folder."""
    fold = cache(folded)
    known = {fold(name): name for name in folders}
    cells = ((label, rows[number].label) for number, labels in own.labels.items() for label in labels)
    return {(fold(label), known[fold(cell.value)]) for label, cell in cells if cell and fold(cell.value) in known}


def _agrees(own: Proposals, pairs: set[tuple[str, str]], folders: list[str]) -> bool:
    """It has the folders' names, or another name for each. A column that may be about anything need not part them."""
    names = set(map(folded, folders))
    if not pairs:
        return all(folded(label) in names for labels in own.labels.values() for label in labels)
    renamed = {label for label, folder in pairs if label != folded(folder)}
    is_swapped = bool(renamed & names) and not all(map(str.isdecimal, renamed))
    is_one_each = len(pairs) == len({folder for _, folder in pairs}) and (
        own.is_guessed or len(pairs) == len(dict(pairs))
    )
    is_free_text = own.is_guessed and len(folders) > 1 and len(dict(pairs)) > 0.9 * len(own.labels)
    return not renamed or is_free_text or (is_one_each and not is_swapped and len(folders) > 1)


def _require_no_contradiction(own: Proposals, pairs: set[tuple[str, str]], rows: list[Row], folders: list[str]) -> None:
    """Folders such as `part1` are no classes, nor are those above the folders that the table does name."""
    paths = ((labels, rows[number].file.folder) for number, labels in own.labels.items() if labels)
    is_deeper = all(set(map(folded, labels)) <= set(map(folded, path.split("/"))) for labels, path in paths)
    if not (is_deeper or all(is_container(folder) for _, folder in pairs)):
        label, folder = min(pair for pair in pairs if pair[0] != folded(pair[1]))
        classes = in_class_order(label for labels in own.labels.values() for label in labels)
        raise AlexNetError(
            f"{own.file} and the folders disagree: it gives an image in '{folder}' the label '{label[:50]}'. For its classes "
            f"({some(key[:50] for key in classes)}) give --labels {own.file}, and for theirs ({some(folders)}) --labels folders."
        )


def _labels_for(split: str, rows: list[Row], files: list[Proposals]) -> dict[int, tuple[str, Proposals]]:
    """For each image of this split, the label from the files of the highest rank. It is empty if they have none."""
    best: dict[int, tuple[str, Proposals]] = {}
    for own in sorted(dict.fromkeys(files), key=lambda own: -own.rank):
        for number, labels in own.labels.items():
            earlier, first = best.get(number, ("", own))
            if not rows[number].is_in(split) or first.rank > own.rank or (earlier and not labels):
                continue
            spelt = list({folded(label): label for label in (*filter(None, [earlier]), *labels)}.values())
            if len(spelt) > 1 and not (rows[number].label and split == "train"):
                tables = f"{own.file}" if first is own else f"{first.file} and {own.file}"
                way_out = "Keep one, or give --label-column" if first is own else "Name the right table with --labels"
                raise AlexNetError(
                    f"{tables}: {rows[number].file.name} has two labels, '{spelt[0]}' and '{spelt[1]}'. {way_out}."
                )
            best[number] = (earlier, first) if earlier else (spelt[0] if spelt else "", own)
    return best


def _check_labels(own: Proposals, rows: list[Row], flags: Flags) -> None:
    labels = {folded(row.label.value): row.label.value for row in rows if row.label}
    odd = [label for label in labels.values() if _NO_CLASS.fullmatch(label)]
    if 2 * len(odd) > len(labels) and not flags.label_column:
        raise AlexNetError(
            f"{own.file} gives labels such as '{min(odd)[:50]}', which are not classes. Name the column with --label-column."
        )
    for key, label in labels.items():
        splittings = (re.split(rf"\s*(?:{separator})\s*", key) for separator in (r"[,+&/]|\band\b", r"\s"))
        if re.search(r"[;|]", key) or any(len(parts) > 1 and labels.keys() >= set(parts) for parts in splittings):
            raise AlexNetError(
                f"{own.file} has several labels in a cell, as in '{label[:50]}', but an image has one class. "
                "Keep one label for each, or name another column with --label-column."
            )
    for row in rows if {"-1", "0", "2"} <= labels.keys() else ():  # where classes count from 0, -1 is none
        row.label = UNLABELLED if row.label == ("-1", own.file) else row.label


def _number_the_classes(own: Proposals, rows: list[Row], classes: list[str], nearby: Nearby) -> None:
    """Numbers for held-out images count the sorted classes from 0. One class more or fewer would shift them all."""
    cells = [(row, row.label.value) for row in rows if row.label and row.label.reason == own.file]
    if (
        2 * sum(label.isdecimal() for _, label in cells) <= len(cells)
        or any(map(str.isdecimal, classes))
        or not classes
    ):
        return
    for file in nearby.files(r"(classes|class_?names|labels|categories)\.(txt|names)"):
        listed = [line.strip() for line in file.text().splitlines() if line.strip()]
        if listed != classes and sorted(listed) == sorted(classes):
            raise AlexNetError(
                f"The numbers in {own.file} may count the classes as they sort, or as {file} lists them. "
                "Label by name; or if it is as they sort, move that list away."
            )
    listed, highest = nearby.class_list(), own.highest_number
    if len(classes) <= highest < len(listed):
        classes = listed
    elif highest != len(classes) - 1 and not (highest < len(listed) and listed == classes):
        raise AlexNetError(
            f"The class numbers in {own.file} go up to {highest}, but the {len(classes):,} training classes would be "
            f"0 to {len(classes) - 1}. Put the list of all wnids beside it as synsets.txt, or label by name."
        )
    keys = {str(number): key for number, key in enumerate(classes)}
    for row, label in cells:
        row.label = Cell(keys.get(label, label), own.file)


def _merge_spellings(rows: list[Row], folders: list[str]) -> None:
    """A class is spelt as its folder is, or else as most of its training images have it."""
    counts, names = Counter(row.label.value for row in rows if row.label and row.is_in("train")), set(folders)
    ranked = sorted(
        counts.keys() | names, key=lambda key: (key in names, key == composed(key.strip()), counts[key], key)
    )
    spelling = {folded(key): key for key in ranked}
    respelt = cache(lambda cell: Cell(spelling.get(folded(cell.value), cell.value), cell.reason))
    for row in rows:
        row.label = row.label and respelt(row.label)
