"""Fills the table from the proposals. A flag wins; what agrees or stands alone is taken; what disagrees is refused."""

import re
from collections import Counter, defaultdict
from functools import cache

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.imagenet import Nearby
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, SPLIT_TITLES, folded, in_class_order, is_container
from alexnet_cupy.pipelines.sources.proposals import Proposals, split_of_file
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable, Row
from alexnet_cupy.text import composed, some

_NO_CLASS = re.compile(r"-?\d*\.\d+(e-?\d+)?|[\[{].*[:,].*[\]}]")  # a measurement, or boxes


def labels(table: ImageTable, files: list[Proposals], flags: Flags, nearby: Nearby) -> None:
    """The training classes are the folders' or the label files'. Then the files label whatever else lacks a class."""
    folders = table.classes()
    training = [own for own in files if any(row.split == "train" for row, said in own.labels.items() if said)]
    flagged = [own for own in training if own.rank == 2 or flags.file_column or flags.label_column]
    is_settled = bool(flagged) or flags.by_folders
    folder_of = {own: _compare_with_folders(own, folders, is_settled or own.rank == 2) for own in files}
    aliases = {label: folder for own in folder_of.values() for label, folder in (own or {}).items()}
    # A flagged table counts, unless it only has a number for each folder, whose name says more.
    numbered = {folder for own in flagged for label, folder in (folder_of[own] or {}).items() if label.isdecimal()}
    by_tables = numbered != set(folders) or not folders if flagged else None in map(folder_of.get, training)
    by_tables &= not flags.by_folders
    for own in files if folders and not (by_tables or is_settled) else ():
        if own.claims_labels and "labels" in own.doubts:
            raise AlexNetError(f"{own.doubts['labels']} If the folders are the classes, give --labels folders.")
    if by_tables or any(label == folded(folder) for label, folder in aliases.items()):
        table.doubt = None
    if by_tables:
        table.layout, aliases = "images labelled by a table", {}
        for row in table.rows_in("train"):
            row.label = None if row.label else row.label

    for split in SPLIT_NAMES if files else ():
        classes, own_rows = table.classes(), table.rows_in(split)
        heard = files if split != "train" else [own for own in files if by_tables or folder_of[own] is not None]
        heard = [f for f in heard if split != "train" or not flagged or f in flagged or f.rank or split_of_file(f.file)]
        for own in _fill(split, heard, set(map(folded, classes)), aliases, by_tables):
            table.remarks.append(f"{SPLIT_TITLES[split].capitalize()} labels come from {own.file}: {own.columns}.")
            _check_labels(own, filled := [row for row in own_rows if row.label and row.label_from == own.file], flags)
            if split != "train" and classes and not any(map(str.isdecimal, classes)):
                _number_the_classes(own, filled, classes, nearby)
            elif own.rows_without_image and len(table.ways) == 1:
                table.warnings.append(f"{own.rows_without_image:,} row(s) of {own.file} name no image that is here.")
    _spell_and_sort(table, set(folders))


def splits(table: ImageTable, files: list[Proposals], flags: Flags) -> None:
    """Lists may set training images apart. One that is in two of them is not trained on."""
    training, said = table.rows_in("train"), defaultdict[Row, dict[str, Proposals]](dict)
    for own in files:
        for row in (row for row in own.splits if row.split == "train"):
            said[row] |= dict.fromkeys(own.splits[row], own)
    # A file that cannot be read matters only if it might have moved an image.
    doubts = [
        str(own.doubts["splits"])
        for own in files
        if "splits" in own.doubts and (own.labels or len(said) < len(training))
        if len(table.ways) == 1 or split_of_file(own.file) not in (None, *table.ways)
    ]
    wanted = [split for split in ("val", "test")[bool(flags.val_fraction) :] if split not in table.ways]
    moved = {row: (split, own[split].file) for row, own in said.items() for split in wanted if split in own}
    kept = {None, "", *(row.label for row in training if row not in moved)}
    lists = {(split_of_file(own.file), own.file.stem) for own in files if own.splits}
    folds = sorted(stem for split, stem in lists if split in wanted and sum(split == other for other, _ in lists) > 1)
    if folds and any(len(own) > 1 for own in said.values()):
        doubts, moved = [*doubts, f"The lists {some(folds)} overlap, as folds do. Keep one fold's."], {}
    elif not any(kept) and len({split for split, _ in moved.values()}) == 1:
        moved = {}  # they are all that there is
    elif lost := [(row.label, file) for row, (_, file) in moved.items() if row.label not in kept]:
        doubts, moved = [*doubts, f"{lost[0][1]} leaves '{lost[0][0]}' no training images. Correct it."], {}
    if doubts and not flags.val_fraction:
        raise AlexNetError(f"The splits cannot be read. {doubts[0]} Or go on without them, with --val-fraction 0.1.")
    table.remarks += [f"Going on without these splits: {doubt}" for doubt in doubts]
    for row, cell in moved.items():
        row.split, row.split_from = cell
    for (split, file), count in Counter(moved.values()).items():
        table.remarks.append(f"{file} sets {count:,} {SPLIT_TITLES[split]} image(s) apart from training.")


def groups(table: ImageTable, files: list[Proposals], flags: Flags) -> None:
    """Splits that were given stay as they are, unless the flag asks for one subject on one side."""
    for own in files:
        if "groups" in own.doubts:
            raise own.doubts["groups"]
        pairs = {(row.label, group) for row, group in own.groups.items()}
        if pairs and (flags.group_by or len(pairs) > len(dict(pairs))):  # or else it is one more name for the class
            table.remarks.append(f"Column {own.group_column} of {own.file} names the subject. --group-by changes that.")
            for row, group in own.groups.items():
                if row.group not in (None, group):
                    raise AlexNetError(f"{row.group_from} and {own.file} name different subjects. Give --group-by.")
                row.group, row.group_from = group, own.file
    held_out = {row.group for row in table.rows if row.group and row.label and row.split != "train"}
    if shared := [row for row in table.rows_in("train") if row.group in held_out]:
        said = f"{len(shared):,} training image(s) show a subject that is also in validation or test"
        if not flags.group_by:
            raise AlexNetError(
                f"{said}, which would flatter the error. Give --group-by that column to drop them, or --group-by none."
            )
        table.rows = [row for row in table.rows if row.split != "train" or row.group not in held_out]
        if not table.classes():
            raise AlexNetError(f"All {said}. Correct the splits, or give --group-by none.")
        table.remarks.append(f"{said}, and are dropped.")


def _compare_with_folders(own: Proposals, folders: list[str], settled: bool) -> dict[str, str] | None:
    """The folder that each label stands for, if they agree. If not, None, or a refusal unless it is `settled`."""
    known, fold = {folded(name): name for name in folders}, cache(folded)
    said = [(fold(label), row) for row, cell in own.labels.items() for label in cell]
    pairs = {(label, known[key]) for label, row in said if (key := fold(row.label or "")) in known}
    renamed, folder_of = {label for label, folder in pairs if label != fold(folder)}, dict(pairs)
    if not renamed:
        return folder_of if pairs or all(label in known for label, _ in said) else None
    is_one_each, is_swapped = len(pairs) == len({folder for _, folder in pairs}), bool(renamed & known.keys())
    is_renaming = is_one_each and len(pairs) == len(folder_of) and (not is_swapped or "".join(renamed).isdecimal())
    if is_renaming and len(folders) > 1:
        return folder_of
    if settled or len(folders) < 2:
        return None
    is_unsure = own.is_guessed and not is_swapped and "label" not in own.file.stem.lower()
    if is_unsure and (is_one_each or len(folder_of) > 0.9 * len(said)):
        own.labels = {}  # it parts no folder or it is free text, and no header says that it is the class
        return {}
    is_deeper = all(label in map(fold, row.file.folder.split("/")) for label, row in said)
    if is_deeper or all(is_container(folder) for _, folder in pairs):  # such as `part1`
        return None
    label, folder = min(pair for pair in pairs if pair[0] != fold(pair[1]))
    raise AlexNetError(
        f"{own.file} and the folders disagree: it labels an image in '{folder}' as '{label[:50]}'. For its classes "
        f"({some(key[:50] for key in in_class_order(folder_of))}) give --labels {own.file}, "
        f"and for theirs ({some(folders)}) give --labels folders."
    )


def _fill(
    split: str, files: list[Proposals], known: set[str], aliases: dict[str, str], by_tables: bool
) -> list[Proposals]:
    """Labels the images of a split that are in no `known` class. Returns the files that gave a label."""
    fold, giver = cache(folded), dict[Row, Proposals]()
    for own in sorted(files, key=lambda own: -own.rank):
        wins = by_tables or (own.rank == 2 and split != "train")
        for row, said in own.labels.items():
            first = giver.get(row, own)
            keeps_its_class = first is own and fold(row.label or "") in known and not wins
            if row.split != split or first.rank > own.rank or keeps_its_class:
                continue
            said = tuple(aliases.get(fold(label), label) for label in said)
            earlier = None if first is own else row.label
            both = {fold(label): label for label in (*said, earlier) if label}
            if len(both) > 1:
                tables = " and ".join(map(str, dict.fromkeys([first.file, own.file])))
                way_out = "Keep one, or give --label-column" if first is own else "Name the right table with --labels"
                one, other, *_ = both.values()
                raise AlexNetError(f"{tables}: {row.file.name} has two labels, '{one}' and '{other}'. {way_out}.")
            if said and first is own:
                row.label, row.label_from, giver[row] = said[0], own.file, own
            elif row.label is None:
                row.label = ""
    return list(dict.fromkeys(giver.values()))


def _check_labels(own: Proposals, rows: list[Row], flags: Flags) -> None:
    typed = {folded(label): label for label in {str(row.label) for row in rows}}
    odd = sorted(label[:50] for label in typed.values() if _NO_CLASS.fullmatch(label))
    if 2 * len(odd) > len(typed) and not flags.label_column:
        raise AlexNetError(f"{own.file} has labels such as '{odd[0]}', which are not classes. Give --label-column.")
    for key, label in sorted(typed.items()):
        parts = [] if flags.label_column else re.split(r"\s*[+&/]\s*|\s+(?:and\s+)?", key)
        is_joined = len(parts) > 1 and all(part in typed or part.isdecimal() for part in parts)
        if is_joined or re.search(r"[;|]", key) or ("," in key and typed.keys() & set(re.split(r"\s*,\s*", key))):
            raise AlexNetError(
                f"{own.file} has several labels in a cell, as in '{label[:50]}', but an image has one class. "
                "Keep one label for each. If that is one class, use no , ; or | in it, and give --label-column."
            )
    for row in rows if {"-1", "0", "2"} <= typed.keys() else ():  # where classes count from 0, -1 is none
        row.label = "" if row.label == "-1" else row.label


def _number_the_classes(own: Proposals, rows: list[Row], classes: list[str], nearby: Nearby) -> None:
    """Numbers for held-out images count the sorted classes from 0. One class more or fewer would shift them all."""
    if 2 * sum(str(row.label).isdecimal() for row in rows) <= len(rows):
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
    keys: dict[str | None, str] = {str(number): key for number, key in enumerate(classes)}
    for row in rows:
        row.label = keys.get(row.label, row.label)


def _spell_and_sort(table: ImageTable, folders: set[str]) -> None:
    """A class is spelt as its folder is, or else as most of its training images have it."""
    counts = Counter(row.label for row in table.rows_in("train") if row.label)
    ranked = sorted((key in folders, key == composed(key.strip()), counts[key], key) for key in counts.keys() | folders)
    spelling = {folded(key): key for *_, key in ranked}
    if merged := sorted(f"'{key}'" for key in counts if key != spelling[folded(key)]):
        table.remarks.append(f"Taken for other spellings of a class: {some(merged)}.")
    respelt = cache(lambda label: label and spelling.get(folded(label), label))
    # Fingerprints depend on this order. It is the same whether images were held flat or sorted. Shards keep their own.
    rank = {key: number for number, key in enumerate(in_class_order(spelling.values()))}
    first = {key: 2 * rank[spelling[folded(key)]] + (key == composed(key)) for key in counts}
    if table.ways:
        table.rows.sort(key=lambda row: (first.get(row.label or "", 0), row.file.name, row.file.folder))
    for row in table.rows:
        row.label = respelt(row.label)
