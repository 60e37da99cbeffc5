"""Fills the table's labels, splits and groups from what the folders and the label files propose.

A flag wins. Otherwise proposals that agree or stand alone are accepted, and proposals that disagree are refused.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

from alexnet_cupy.errors import AlexNetError
from alexnet_cupy.pipelines.sources.imagenet import Nearby
from alexnet_cupy.pipelines.sources.label_files import split_of_file
from alexnet_cupy.pipelines.sources.names import SPLIT_NAMES, SPLIT_TITLES, folded, in_class_order, is_container
from alexnet_cupy.pipelines.sources.proposals import FOUND, NAMED, Proposal
from alexnet_cupy.pipelines.sources.stores import File
from alexnet_cupy.pipelines.sources.table import Flags, ImageTable, Row
from alexnet_cupy.text import composed, some

_NO_CLASS = re.compile(r"-?\d*\.\d+(e-?\d+)?|[\[{].*[:,].*[\]}]")  # a measurement, or bounding boxes
_Aliases = dict[str, str]  # the class folder that each label stands for


def labels(table: ImageTable, proposals: list[Proposal], flags: Flags, nearby: Nearby) -> None:
    """Takes the training classes from the folders or from the label files, and then labels the other images."""
    folders = table.classes()
    flag = "a --layout" if table.ambiguity else "--labels folders"  # the one that would choose the folders
    by_tables, aliases, for_training = _choose_folders_or_tables(folders, proposals, flags, flag)
    if by_tables or any(label == folded(folder) for label, folder in aliases.items()):
        table.ambiguity = None  # a table shows what the classes are
    if by_tables:
        table.layout, table.is_by_tables, aliases = "images labelled by a table", True, {}
        for row in table.rows_in("train"):
            if row.label:
                row.label = None

    for split in SPLIT_NAMES if proposals else ():
        classes, rows = table.classes(), table.rows_in(split)
        for proposal in _fill(split, for_training if split == "train" else proposals, classes, aliases, by_tables):
            file = proposal.file
            table.remarks.append(
                f"{SPLIT_TITLES[split].capitalize()} labels come from {file}: {proposal.columns_used}."
            )
            labelled = [row for row in rows if row.label and row.label_from == file]
            _check_labels(proposal, labelled, flags)
            if split != "train" and classes and not any(map(str.isdecimal, classes)):
                _numbers_to_classes(proposal, labelled, classes, nearby)
            elif proposal.lines_without_image and len(table.chains) == 1:
                table.warnings.append(f"{proposal.lines_without_image:,} row(s) of {file} name no image that is here.")
    _respell_and_sort(table, set(folders))


def _choose_folders_or_tables(
    folders: list[str], proposals: list[Proposal], flags: Flags, flag: str
) -> tuple[bool, _Aliases, list[Proposal]]:
    """Returns whether tables give the classes, the folders' aliases, and the files that may label training images."""
    training = [p for p in proposals if any(row.split == "train" and p.labels[row] for row in p.labels)]
    flagged = [p for p in training if p.priority == NAMED or flags.file_column or flags.label_column]
    is_settled = bool(flagged) or flags.by_folders
    agreeing: dict[Proposal, _Aliases] = {}
    for proposal in proposals:
        if (aliases := _match_folders(proposal, folders, is_settled or proposal.priority == NAMED, flag)) is not None:
            agreeing[proposal] = aliases

    if flags.by_folders:
        by_tables = False
    elif flagged:  # a flagged table wins, unless it only numbers the folders, whose names say more
        numbered = {folder for p in flagged for label, folder in agreeing.get(p, {}).items() if label.isdecimal()}
        by_tables = not folders or numbered != set(folders)
    else:
        by_tables = any(proposal not in agreeing for proposal in training)
        unread = [p.errors["labels"] for p in proposals if p.claims_labels and "labels" in p.errors]
        if unread and folders and not by_tables:
            raise AlexNetError(f"{unread[0]} If the folders are the classes, give {flag}.")

    usable = proposals if by_tables else list(agreeing)
    if flagged:
        usable = [p for p in usable if p in flagged or p.priority != FOUND or split_of_file(p.file)]
    return by_tables, {label: folder for aliases in agreeing.values() for label, folder in aliases.items()}, usable


def _match_folders(proposal: Proposal, folders: list[str], is_settled: bool, flag: str) -> _Aliases | None:
    """Returns None if the file has other classes than the folders. A contradiction is refused unless `is_settled`."""
    fold = cache(folded)
    folder_called = {fold(name): name for name in folders}
    proposed = [(fold(label), row) for row, labels in proposal.labels.items() for label in labels]
    pairs = {(label, folder_called[key]) for label, row in proposed if (key := fold(row.label or "")) in folder_called}
    aliases = dict(pairs)
    renamed = {label for label, folder in pairs if label != fold(folder)}
    if not renamed:
        return aliases if pairs or all(label in folder_called for label, _ in proposed) else None
    if len(folders) < 2:
        return None

    one_label_per_folder = len(pairs) == len({folder for _, folder in pairs})
    is_one_to_one = one_label_per_folder and len(pairs) == len(aliases)
    is_swapped = bool(renamed & folder_called.keys())  # a label is the name of another folder
    if is_one_to_one and (not is_swapped or "".join(renamed).isdecimal()):
        return aliases
    if is_settled:
        return None
    may_be_other_fact = proposal.is_inferred and not is_swapped and "label" not in proposal.file.stem.lower()
    is_free_text = len(aliases) > 0.9 * len(proposed)
    if may_be_other_fact and (one_label_per_folder or is_free_text or proposal.has_folds):
        proposal.labels = {}
        return {}
    names_deeper_folders = all(label in map(fold, row.file.folder.split("/")) for label, row in proposed)
    if names_deeper_folders or all(is_container(folder) for _, folder in pairs):  # such as `part1`
        return None
    label, folder = min((label, folder) for label, folder in pairs if label != fold(folder))
    raise AlexNetError(
        f"{proposal.file} and the folders disagree: it labels an image in '{folder}' as '{label[:50]}'. For its "
        f"classes ({some(key[:50] for key in in_class_order(aliases))}) give --labels {proposal.file}, "
        f"and for theirs ({some(folders)}) give {flag}."
    )


def _fill(
    split: str, proposals: list[Proposal], classes: list[str], aliases: _Aliases, by_tables: bool
) -> list[Proposal]:
    """Labels a split's images, and returns the proposals that were used. The highest priority wins."""
    fold = cache(folded)
    known = set(map(fold, classes))
    labelled_by: dict[Row, Proposal] = {}
    for proposal in sorted(proposals, key=lambda p: -p.priority):
        overrides_folders = by_tables or (proposal.priority == NAMED and split != "train")
        for row, cell in proposal.labels.items():
            if row.split != split:
                continue
            labels = [aliases.get(fold(label), label) for label in cell]
            if earlier := labelled_by.get(row):
                if earlier.priority == proposal.priority:
                    remedy = "Name the right table with --labels"
                    _require_one_label(row, [*labels, row.label], f"{earlier.file} and {proposal.file}", remedy)
            elif overrides_folders or fold(row.label or "") not in known:
                if len(labels) > 1:
                    _require_one_label(row, labels, str(proposal.file), "Keep one, or give --label-column")
                if labels:
                    row.label, row.label_from = labels[0], proposal.file
                    labelled_by[row] = proposal
                elif row.label is None:
                    row.label = ""
    return list(dict.fromkeys(labelled_by.values()))


def _require_one_label(row: Row, labels: Sequence[str | None], files: str, remedy: str) -> None:
    distinct = list({folded(label): label for label in labels if label}.values())
    if len(distinct) > 1:
        raise AlexNetError(f"{files}: {row.file.name} has two labels, '{distinct[0]}' and '{distinct[1]}'. {remedy}.")


def _check_labels(proposal: Proposal, rows: list[Row], flags: Flags) -> None:
    """Refuses labels that are not single classes. Where the classes count from 0, it clears the label -1."""
    labels = {folded(label): label for label in {str(row.label) for row in rows}}
    odd = sorted(label[:50] for label in labels.values() if _NO_CLASS.fullmatch(label))
    if 2 * len(odd) > len(labels) and not flags.label_column:
        raise AlexNetError(
            f"{proposal.file} has labels such as '{odd[0]}', which are not classes. Give --label-column."
        )
    for key, label in sorted(labels.items()):
        parts = [] if flags.label_column else re.split(r"\s*[+&/]\s*|\s+(?:and\s+)?", key)
        is_joined = len(parts) > 1 and all(part in labels or part.isdecimal() for part in parts)
        is_list = "," in key and any(part in labels for part in re.split(r"\s*,\s*", key))
        if is_joined or is_list or re.search(r"[;|]", key):
            raise AlexNetError(
                f"{proposal.file} has several labels in a cell, as in '{label[:50]}', but an image has one class. "
                "Keep one label for each. If that is one class, use no , ; or | in it, and give --label-column."
            )
    if {"-1", "0", "2"} <= labels.keys():
        for row in rows:
            row.label = "" if row.label == "-1" else row.label


def _numbers_to_classes(proposal: Proposal, rows: list[Row], classes: list[str], nearby: Nearby) -> None:
    """Reads numeric labels as indices into the sorted classes. One class more or fewer would shift them all."""
    if 2 * sum(str(row.label).isdecimal() for row in rows) <= len(rows):
        return
    for file in nearby.files(r"(classes|class_?names|labels|categories)\.(txt|names)"):
        listed = [line.strip() for line in file.text().splitlines() if line.strip()]
        if listed != classes and sorted(listed) == sorted(classes):
            raise AlexNetError(
                f"The numbers in {proposal.file} may count the classes as they sort, or as {file} lists them. "
                "Label by name; or if it is as they sort, move that list away."
            )
    wnids, highest = nearby.class_list(), proposal.highest_number
    if highest < len(wnids) and (highest >= len(classes) or wnids == classes):
        classes = wnids
    elif highest != len(classes) - 1:
        raise AlexNetError(
            f"The class numbers in {proposal.file} go up to {highest}, but the {len(classes):,} training classes would "
            f"be 0 to {len(classes) - 1}. Put the list of all wnids beside it as synsets.txt, or label by name."
        )
    by_number: dict[str | None, str] = {str(number): key for number, key in enumerate(classes)}
    for row in rows:
        row.label = by_number.get(row.label, row.label)


def _respell_and_sort(table: ImageTable, folders: set[str]) -> None:
    """Spells each class as its folder does, or else as most of its training images do, and sorts the rows by class."""
    counts = Counter(row.label for row in table.rows_in("train") if row.label)
    ranked = sorted((key in folders, key == composed(key.strip()), counts[key], key) for key in counts.keys() | folders)
    spelling = {folded(key): key for *_, key in ranked}  # the last, which is the best, stays
    if merged := sorted(f"'{key}'" for key in counts if key != spelling[folded(key)]):
        table.remarks.append(f"Taken for other spellings of a class: {some(merged)}.")
    # Fingerprints depend on this order. It is the same for flat and for sorted folders. Shards keep their own order.
    class_index = {key: index for index, key in enumerate(in_class_order(spelling.values()))}
    order = {key: 2 * class_index[spelling[folded(key)]] + (key == composed(key)) for key in counts}
    if table.chains:
        table.rows.sort(key=lambda row: (order.get(row.label or "", 0), row.file.name, row.file.folder))
    respell = cache(lambda label: label and spelling.get(folded(label), label))
    for row in table.rows:
        row.label = respell(row.label)


def splits(table: ImageTable, proposals: list[Proposal], flags: Flags) -> None:
    """Moves the training images that a list assigns to validation or test, even if another lists them too."""
    training = table.rows_in("train")
    listed: defaultdict[Row, dict[str, File]] = defaultdict(dict)  # the splits that an image is listed for, and where
    for proposal in proposals:
        for row, row_splits in proposal.splits.items():
            if row.split == "train":
                listed[row] |= dict.fromkeys(row_splits, proposal.file)
    # A file that cannot be read matters only if it might have moved an image.
    problems = [
        str(p.errors["splits"])
        for p in proposals
        if "splits" in p.errors and (p.labels or len(listed) < len(training))
        if len(table.chains) == 1 or split_of_file(p.file) not in (None, *table.chains)
    ]
    wanted = [split for split in (["test"] if flags.val_fraction else ["val", "test"]) if split not in table.chains]
    moves = {row: (split, files[split]) for row, files in listed.items() for split in wanted if split in files}
    classes_left = {row.label for row in training if row.label and row not in moves}

    lists = {(split_of_file(p.file), p.file.stem) for p in proposals if p.splits}
    lists_per_split = Counter(split for split, _ in lists)
    folds = sorted(stem for split, stem in lists if split in wanted and lists_per_split[split] > 1)
    emptied = [(row.label, file) for row, (_, file) in moves.items() if row.label and row.label not in classes_left]
    if folds and any(len(files) > 1 for files in listed.values()):
        problems.append(f"The lists {some(folds)} overlap, as folds do. Keep one fold's.")
    elif folded_table := next((p.file for p in proposals if p.has_folds and moves), None):
        problems.append(f"{folded_table} puts its images in several splits, as folds do. Keep one fold's rows.")
    elif not classes_left and len({split for split, _ in moves.values()}) == 1:
        pass  # the source is that one split, so there is nothing to set it apart from
    elif emptied:
        label, file = emptied[0]
        problems.append(f"{file} leaves '{label}' no training images. Correct it.")
    else:
        for row, (split, _) in moves.items():
            row.split = split
    if problems and not (flags.val_fraction or flags.layout):
        raise AlexNetError(f"The splits cannot be read. {problems[0]} Or go on without them, with --val-fraction 0.1.")
    table.remarks += [f"Going on without these splits: {problem}" for problem in problems]
    for (split, file), count in Counter(move for row, move in moves.items() if row.split != "train").items():
        table.remarks.append(f"{file} sets {count:,} {SPLIT_TITLES[split]} image(s) apart from training.")


def groups(table: ImageTable, proposals: list[Proposal], flags: Flags) -> None:
    """Records each image's subject. A subject in training and in another split is refused, or dropped if flagged."""
    if by_layout := sorted({row.group for row in table.rows if row.group}):
        table.remarks.append(f"Each of {len(by_layout):,} group(s) stays in one split: {some(by_layout, 3)}.")
    for proposal in () if by_layout else proposals:
        if "groups" in proposal.errors:
            raise proposal.errors["groups"]
        file, pairs = proposal.file, {(row.label, group) for row, group in proposal.groups.items()}
        if not pairs or (len(pairs) == len(dict(pairs)) and not flags.group_by):
            continue  # with one subject in each class, the column is only another name for the class
        table.remarks.append(f"Column {proposal.group_column} of {file} names the subject. --group-by changes that.")
        for row, group in proposal.groups.items():
            if row.group not in (None, group):
                raise AlexNetError(f"{row.group_from} and {file} name different subjects. Give --group-by.")
            row.group, row.group_from = group, file
    held_out = {row.group for row in table.rows if row.group and row.label and row.split != "train"}
    if leaked := sum(row.group in held_out for row in table.rows_in("train")):
        leak = f"{leaked:,} training image(s) show a subject that is also in validation or test"
        if not (flags.group_by or by_layout):
            raise AlexNetError(
                f"{leak}, which would flatter the error. Give --group-by that column to drop them, or --group-by none."
            )
        table.rows = [row for row in table.rows if row.split != "train" or row.group not in held_out]
        if not table.classes():
            raise AlexNetError(f"All {leak}. Correct the splits, or give --group-by none.")
        table.remarks.append(f"{leak}, and are dropped.")
