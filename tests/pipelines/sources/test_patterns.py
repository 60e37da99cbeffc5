"""`--layout`: the user says what the paths mean."""

import re
import unicodedata

import pytest

from alexnet_cupy import AlexNetError
from tests.pipelines.photos import lines, tar, write_tree, zipped
from tests.pipelines.sources.reading import KINDS, classes, counts, flat, listing, read, said, source_at, table

TRAIN, VAL, HELD_OUT = classes(4), classes(2), [9, 3]
MASKS = {kind: dict.fromkeys(files, "mask") for kind, files in TRAIN.items()}


def named(name, kinds=KINDS, count=4):
    return {name.format(kind=kind, n=n): kind for kind in kinds for n in range(count)}


# The tree, its layout, the splits' sizes, and the number of images that are left out.
READ = {
    "one rendering": ({"color": TRAIN, "grey": MASKS}, "color/{class}/*", HELD_OUT, 12),
    "as Windows writes it": ({"color": TRAIN, "grey": MASKS}, ".\\color\\{class}\\*", HELD_OUT, 12),
    "the class twice": (
        named("{kind}/{kind}/{n}.png") | {"cat/cat GT": MASKS["cat"]},
        "{class}/{class}/*",
        HELD_OUT,
        4,
    ),
    "in the name": (named("train/{kind}.{n}.jpg") | {"test1": flat()}, "train/{class}.*.jpg", HELD_OUT, 12),
    "a capital extension": (named("{kind}.{n}.JPG"), "{class}.*.jpg", HELD_OUT, 0),
    "of several words": (named("{kind}_{n}.jpg", ["a_b", "a_b_c", "d"]), "{class}_*", HELD_OUT, 0),
    "a middle field": (named("{n}_{kind}_7_x.jpg"), "*_{class}_*_*", HELD_OUT, 0),
    "before a number": (named("{kind}1{n}.jpg"), "{class}*", HELD_OUT, 0),
    "two depths": (named("p/{kind}/{n}.jpg", ["pier", "porch/in", "porch/out"]), "*/{class/}/*", HELD_OUT, 0),
    "any folders above": (classes(4, ["cat"]) | {"a/b": classes(4, ["dog", "owl"])}, "**/{class}/*", HELD_OUT, 0),
    "any folders below": (named("{kind}/a/b/{n}.jpg", count=2) | VAL, "{class}/**", HELD_OUT, 0),
    "a split in parts": ({"train.X1": TRAIN, "train.X2": VAL, "val.X": VAL}, "{split}.X*/{class}/*", [18, 6], 0),
    "splits in each class": (
        named("{kind}/Training/{n}.jpg") | {"cat/dev/0.jpg": "cat"},
        "{class}/{split}/*",
        [12, 1],
        0,
    ),
    "splits in the names": (named("train_{kind}_{n}.jpg") | {"val_cat_0.jpg": "cat"}, "{split}_{class}_*", [12, 1], 0),
    "no split's name": ({"train": TRAIN, "val": VAL, "contest": VAL, "pred": VAL}, "{split}/{class}/*", [12, 6], 12),
    "nothing is guessed": (classes(4, ["masks", "unlabeled", "val"]), "{class}/*", HELD_OUT, 0),
    "names left out": (TRAIN | {"All 2023": flat(), "cat/0_m.png": ""}, "{class}/* !All * !*_m.png", HELD_OUT, 13),
    "a regex's signs": ({"a+b (1) [x]": TRAIN}, "a+b (1) [x]/{class}/*", HELD_OUT, 0),
    "an accent from macOS": ({unicodedata.normalize("NFD", "été"): TRAIN}, "été/{class}/*", HELD_OUT, 0),
    "archives": ({"train.zip": zipped(TRAIN), "val.tar": tar(VAL)}, "{split}/{class}/*", [12, 6], 0),
    "a named archive": ({"a.zip": zipped({"b": TRAIN}), "damaged.zip": b"PK"}, "a.zip/b/{class}/*", HELD_OUT, 0),
    "a tar for each class": ({f"{k}.tar.gz": tar(files, "gz") for k, files in TRAIN.items()}, "{class}/*", HELD_OUT, 0),
    "lists still split": ({"images": TRAIN, "meta/val.txt": "cat/0\ncat/1\n"}, "images/{class}/*", [10, 2], 0),
    "another table's classes": (TRAIN | {"a.csv": "file,label\ncat/0.jpg,x\ncat/1.jpg,y\n"}, "{class}/*", HELD_OUT, 0),
    "a table that is found": (
        {"big": flat(), "small": flat(turn=1), "a.csv": table("", "{file},{kind}")},
        "big/*",
        HELD_OUT,
        12,
    ),
}


@pytest.mark.parametrize("case", READ)
def test_each_image_gets_what_its_path_says_and_the_rest_are_counted(case, tmp_path):
    tree, layout, sizes, left_out = READ[case]
    source = read(tmp_path, tree, layout=layout)
    assert counts(source) == sizes
    told = [remark.split()[2] for remark in source.table.remarks if "do not match the layout" in remark]
    assert told == [str(left_out)] * bool(left_out)


@pytest.mark.parametrize("layout", [None, "{class}/*"])
def test_archives_that_are_not_read_are_named(layout, tmp_path):
    write_tree(tmp_path, {"a.zip": zipped(TRAIN | {"yak.zip": zipped(flat()), "emu.7z": b"7z"})})
    assert re.search(r"Left out .*emu.7z, .*yak.zip", said(source_at(tmp_path / "a.zip", layout=layout)))


@pytest.mark.parametrize("twin", [unicodedata.normalize("NFD", "carré"), "carré.zip"])
def test_folders_with_one_name_in_a_layout_are_both_read(twin, tmp_path):
    tree = classes(4, ["carré", "disc"]) | {twin: {f"b{n}.jpg": "carré" for n in range(4)}}
    assert counts(read(tmp_path, tree, layout="{class}/*")) == [10, 2]


def test_the_source_may_be_an_archive(tmp_path):
    write_tree(tmp_path, {"a.zip": zipped({"color": TRAIN, "grey": MASKS})})
    assert counts(source_at(tmp_path / "a.zip", layout="color/{class}/*")) == HELD_OUT


@pytest.mark.parametrize(
    ("tree", "layout"), [(TRAIN, "{class}/*"), ({"train": TRAIN, "test": VAL}, "{split}/{class}/*")]
)
def test_it_gives_the_rows_that_no_flag_gives(tree, layout, tmp_path):
    assert listing(read(tmp_path, tree, layout=layout)) == listing(read(tmp_path, {}))


def test_with_labels_it_chooses_the_images_and_the_splits(tmp_path):
    val = {f"v{name}": kind for name, kind in flat(6).items()}
    tree = {"x/train/a": flat(), "x/val/a": val, "x/train/b": flat(turn=1)}
    tree["mine.csv"] = table("file,label", "{file},{kind}", flat() | val)
    assert counts(read(tmp_path, tree, "mine.csv", layout="x/{split}/a/*")) == [12, 6]
    assert counts(read(tmp_path, {}, "mine.csv", layout="x/{split}/a/*", val_fraction=0.5)) == [6, 6]


@pytest.mark.parametrize(
    ("name", "layout"),
    [("p{}/{{kind}}/{{n}}.jpg", "{group}/{class}/*"), ("{{kind}}/p{}_{{n}}_x.jpg", "{class}/{group}_*")],
)
def test_a_group_stays_in_one_split(name, layout, tmp_path):
    def patients(source):
        return [{source.path_of(file).partition("p")[2][0] for file, _ in rows} for rows in source.splits.values()]

    source = read(tmp_path, {k: v for p in range(10) for k, v in named(name.format(p)).items()}, layout=layout)
    train, val = patients(source)
    assert (counts(source), len(val), train & val) == ([108, 12], 1, set())
    assert "Each of 10 group(s)" in said(source)
    assert set.intersection(*patients(read(tmp_path, {}, layout=layout, group_by="none")))


def test_a_group_in_two_given_splits_is_dropped_from_training(tmp_path):
    tree = {"train/p1": TRAIN, "train/p2": VAL, "val/p2": VAL}
    assert counts(read(tmp_path, tree, layout="{split}/{group}/{class}/*")) == [12, 6]


def test_a_tables_subjects_hold_without_a_group(tmp_path):
    rows = lines(f"{kind}/{n}.jpg,{n // 2}" for kind in KINDS for n in range(4))
    assert counts(read(tmp_path, TRAIN | {"a.csv": "file,patient\n" + rows}, layout="{class}/*")) == [6, 6]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"layout": "colour/{class}/*"}, "matches no image.*such as color/cat/0.jpg, color/dog/1.jpg, color/owl/2.jpg"),
        ({"layout": "color/{class}"}, "matches no image"),
        ({"layout": ""}, "matches no image"),
        ({"layout": "{split}/{class}/*"}, "matches no training image"),
        ({"layout": "color/{label}/*"}, "has no {label}"),
        ({"layout": "color/{class/*"}, "has no {"),
        ({"layout": "color/{class}/*.{jpg,png}"}, "has no {jpg,png}"),
        ({"layout": "color/{class}/* !Cat"}, "No image .* has 'Cat' in its path"),
        ({"layout": "color/*/*"}, "has no {class}, and no table"),
        ({"layout": "color/{class}/*", "class_depth": 2}, "Leave out --class-depth"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(flags, message, tmp_path):
    with pytest.raises(AlexNetError, match=message):
        read(tmp_path, {"color": TRAIN}, **flags)
