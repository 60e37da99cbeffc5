import unicodedata

import pytest

from alexnet_cupy import AlexNetError
from tests.pipelines.photos import (
    VAL_LABELS,
    WNIDS,
    devkit,
    flat_val,
    ground_truth,
    lines,
    tar,
    train_tree,
    val_table,
    write_tree,
)
from tests.pipelines.sources.reading import source_at

EXPECTED = [WNIDS[label] for label in VAL_LABELS]
CSV = val_table(lambda name, label: f"{name},{WNIDS[label]}")
CAFFE = val_table("{} {}".format)
KAGGLE = "ImageId,PredictionString\n" + val_table(lambda n, c: f"{n[:-5]},{WNIDS[c]} 1 2 3 4 {WNIDS[c]} 5 6 7 8 ")
CLEAN = {"csv": CSV, "caffe": CAFFE, "kaggle": KAGGLE, "list": lines(EXPECTED)}


@pytest.fixture
def keys_from(tmp_path):
    def keys_from(files, train=None, val=None):
        """The first of `files` is given as --labels."""
        source = write_tree(tmp_path / "source", {"train": train or train_tree(), "val": val or flat_val()})
        labels = write_tree(tmp_path / "labels", files) / next(iter(files))
        return [sample.key for sample in source_at(source, labels).splits["val"]]

    return keys_from


SAVED_AS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "title": lambda text: "Validation labels\n" + text,
    "no last newline": str.rstrip,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "empty cells": lambda text: text.replace("\n", ",,\n") + ",,,\n" if "," in text else text,
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("kind", CLEAN)
def test_a_file_as_people_save_it_reads_like_a_clean_one(kind, saved_as, keys_from):
    assert keys_from({"labels.txt": SAVED_AS[saved_as](CLEAN[kind])}) == EXPECTED


TABLES = {
    "another order": lines(reversed(KAGGLE.splitlines())),
    "no boxes": val_table(lambda name, label: f"{name[:-5]},{WNIDS[label]}"),
    "quoted": val_table(lambda name, label: f'"{name}", "{WNIDS[label]}"'),
    "class first": "class,file\n" + val_table(lambda name, label: f"{WNIDS[label]},{name}"),
    "row numbers": ",file,class\n" + lines(f"{i},{row}" for i, row in enumerate(CSV.splitlines())),
    "paths": val_table(lambda name, label: f"C:\\my photos\\val\\{name.lower()} {label}"),
    "numbers as floats": val_table("{},{}.0".format),
    "more images than are here": CSV + "other.JPEG,n09999999\n",
}


@pytest.mark.parametrize("case", TABLES)
def test_tables_of_other_shapes(case, keys_from):
    assert keys_from({"labels.csv": TABLES[case]}) == EXPECTED


@pytest.mark.parametrize(
    "files",
    [
        {"devkit.tar.gz": tar({"ILSVRC2012_devkit_t12": devkit()}, "gz")},
        {"kit": devkit()},
        devkit()["data"],
        {"ILSVRC2012_validation_ground_truth.txt": ground_truth()} | devkit()["data"],
    ],
    ids=["archive", "folder", "meta.mat", "ground truth"],
)
def test_labels_may_be_a_devkit(files, keys_from):
    assert keys_from(files) == EXPECTED


def test_names_with_spaces_commas_and_accents(keys_from):
    decomposed = unicodedata.normalize("NFD", "café, noir")
    train = {decomposed: {"a.jpg": b""}, "thé vert": {"a.jpg": b""}}
    table = '"mon été, 1.jpg","café, noir"\nb c.png,thé vert\n'
    val = {unicodedata.normalize("NFD", "mon été, 1.jpg"): b"", "b c.png": b""}
    assert keys_from({"labels.csv": table}, train, val) == ["thé vert", decomposed]


def test_numbers_are_names_where_the_folders_are_numbered(keys_from):
    train = {key: {"a.jpg": b""} for key in ("001", "002", "003")}
    table = val_table(lambda name, label: f"{name},{label + 1}")
    assert keys_from({"labels.csv": table}, train) == [f"00{label + 1}" for label in VAL_LABELS]


def test_a_class_list_gives_numbers_their_meaning_when_training_has_fewer_classes(keys_from):
    files = {"val.txt": val_table(lambda n, c: f"{n} {c + 1}"), "synsets.txt": lines(["n00000001", *WNIDS])}
    assert keys_from(files) == EXPECTED


def test_numbers_are_refused_when_an_extra_folder_would_shift_them(keys_from):
    with pytest.raises(AlexNetError, match="go up to 2, but the 4 training classes"):
        keys_from({"val.txt": CAFFE}, train_tree() | {"backup": {"a.jpg": b""}})


@pytest.mark.parametrize("text", [CSV.replace(EXPECTED[0], "", 1), CAFFE.replace("1.JPEG 1", "1.JPEG NA")])
def test_an_image_marked_as_having_no_label_is_left_out(text, keys_from):
    assert keys_from({"a.txt": text}) == EXPECTED[1:]


REFUSED = {
    "a row short": ({"a.csv": lines(CSV.splitlines()[1:])}, "no label for 1 of 6 images.*00000001"),
    "a line short": ({"a.txt": lines(EXPECTED[:-1])}, "no label for 1 of 6 images.*00000006"),
    "a stray line": ({"a.txt": lines([*EXPECTED[:3], "oops", *EXPECTED[3:]])}, "the line 'oops'"),
    "two labels": ({"a.csv": CSV + f"ILSVRC2012_val_00000001,{WNIDS[0]}\n"}, "two labels"),
    "unknown class": ({"a.csv": CSV.replace(WNIDS[0], "n09999999")}, "training lacks.*n09999999"),
    "counted from 1": ({"a.txt": val_table(lambda n, c: f"{n} {c + 1}")}, "go up to 3"),
    "no meta.mat": ({"ILSVRC2012_validation_ground_truth.txt": ground_truth()}, "no ILSVRC2012 devkit"),
    "not the devkit's numbers": ({"a.txt": ground_truth(), "devkit": devkit()}, "bare numbers"),
    "other year's devkit": ({"devkit": devkit("ILSVRC2010")}, "no ILSVRC2012 devkit"),
    "test labels": ({"ILSVRC2012_test_ground_truth.txt": ground_truth(), "devkit": devkit()}, "test images"),
    "list of classes": ({"synsets.txt": lines(f"n{i:08}" for i in range(9))}, "lists classes"),
    "empty": ({"a.txt": ""}, "does not name the images"),
    "MATLAB": ({"labels.mat": bytes(range(256))}, "labels.mat is a MATLAB file"),
    "binary": ({"a.xlsx": bytes(range(256))}, "a.xlsx"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_nothing_is_guessed(case, keys_from):
    files, message = REFUSED[case]
    with pytest.raises(AlexNetError, match=message):
        keys_from(files)


def test_labels_with_nothing_to_label_are_refused(tmp_path):
    write_tree(tmp_path, train_tree() | {"a.csv": CSV})
    with pytest.raises(AlexNetError, match="does not name the images"):
        source_at(tmp_path, tmp_path / "a.csv")
