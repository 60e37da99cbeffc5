"""Which folders are classes, which are splits, and which are neither."""

import unicodedata

import pytest

from alexnet_cupy import AlexNetError
from tests.pipelines.photos import lines, zipped
from tests.pipelines.sources.reading import KINDS, classes, counts, flat, read

TRAIN, VAL, TEST = classes(4), classes(2), classes(1)
HELD_OUT = [9, 3]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training_Data", "Validation Data"),
        ("train-images", "valid-images"),
        ("TrainImages", "TestImages"),
        ("trainset", "testset"),
        ("train2017", "val2017"),
        ("chest_train", "val"),
        ("train", "dev"),
        ("rps", "rps-test-set"),
        ("Final_Training/Images", "Final_Test/Images"),
        ("data/train/images", "data/val/images"),
        ("train/pets", "val/pets"),
    ],
)
def test_a_split_is_known_by_the_words_in_its_name(train, val, tmp_path):
    source = read(tmp_path, {train: TRAIN, val: VAL})
    assert (counts(source), source.warnings, source.remarks) == ([12, 6], [], [])


@pytest.mark.parametrize(
    "names",
    [
        ["bullet_train", "test_tube"],
        ["bus", "freight train", "steam train"],
        ["bus", "test_tube", "train"],
        ["train_1", "train_2", "tram"],
        ["masks", "no_masks"],
        ["drawings", "photos"],
        ["invalid", "valid"],
        ["cooked", "raw"],
        ["labels", "stamps"],
    ],
)
@pytest.mark.parametrize("wrapper", [".", "mine"])
def test_classes_may_have_such_words_too(names, wrapper, tmp_path):
    source = read(tmp_path, {wrapper: classes(4, names)})
    assert (source.classes, counts(source), source.warnings) == (names, [3 * len(names), len(names)], [])


def listed(numbers, row="{}/{}"):
    return lines(row.format(kind, n) for kind in KINDS for n in numbers)


# The tree, the splits' sizes, and what must be said to have been left out.
READ = {
    "images beside notes": ({"images": TRAIN, "docs/a.txt": "x"}, HELD_OUT, "docs"),
    "any lone folder of pictures": ({"pets_256": TRAIN, "Annotation/cat/1": "<xml>"}, HELD_OUT, "Annotation"),
    "food-101": ({"images": TRAIN, "meta/train.txt": listed([0, 1]), "meta/test.txt": listed([2, 3])}, [6, 6], None),
    "three lists": (
        {"Images": TRAIN}
        | {f"{s}Images.txt": listed([n], "{}/{}.jpg") for n, s in enumerate(["Train", "Val", "Test"])},
        [6, 3, 3],
        None,
    ),
    "flat test": ({"train": TRAIN, "test": flat()}, HELD_OUT, "test, which has no labels"),
    "test in a dummy class": ({"train": TRAIN, "test/unknown": flat()}, HELD_OUT, "test, which has no labels"),
    "test of other classes": ({"train": TRAIN, "test": classes(1, "ab")}, HELD_OUT, "none of training's classes"),
    "empty test": ({"train": TRAIN, "test/a.txt": "x"}, HELD_OUT, "test"),
    "flat val_images": ({"train": TRAIN, "val_images": flat()}, HELD_OUT, "val_images"),
    "pred": ({"seg_train": TRAIN, "seg_pred": flat()}, HELD_OUT, "seg_pred"),
    "evaluation": ({"training": TRAIN, "validation": VAL, "evaluation": TEST}, [12, 6, 3], None),
    "a second training folder": ({"train": TRAIN, "train_extra": TEST, "val": VAL}, [12, 6], "train_extra"),
    "masks of a split": ({"train_images": TRAIN, "train_masks": TRAIN, "val_images": VAL}, [12, 6], "train_masks"),
    "masks in each class": (
        {kind: {"images": files, "masks": dict.fromkeys(files, "mask")} for kind, files in TRAIN.items()},
        HELD_OUT,
        "cat/masks",
    ),
    "an empty class": (TRAIN | {"yak/a.cr2": "raw"}, HELD_OUT, "yak"),
    "loose images": (TRAIN | {"cover.jpg": "x"}, HELD_OUT, "1 image(s)"),
    "runs among the classes": (TRAIN | {"runs/a": {"last.h5": "", "curves.png": ""}}, HELD_OUT, "runs"),
    "a damaged archive beside": ({"train": TRAIN, "val": VAL, "backup.zip": b"PK"}, [12, 6], "backup.zip"),
    "zipped splits": ({"a_train.zip": zipped({"a_train": TRAIN}), "a_test.zip": zipped(VAL)}, [12, 6], None),
    "a val of one class": ({"train": TRAIN, "val/cat": {"x/1.jpg": "cat", "y/1.jpg": "cat"}}, [12, 2], None),
}


@pytest.mark.parametrize("case", READ)
def test_what_is_not_a_class_is_stepped_into_or_left_out_by_name(case, tmp_path):
    tree, sizes, left_out = READ[case]
    source = read(tmp_path, tree)
    assert (source.classes, counts(source), source.warnings) == (KINDS, sizes, [])
    said = [remark for remark in source.remarks if remark.startswith("Left out")]
    assert [left_out in remark for remark in said] == ([True] if left_out else [])


WARNED = {
    "letters": (
        {"c": classes(2, ["cat", "cow"]), "d": classes(2, ["dog"])},
        "2 of 2 classes hold only further folders",
    ),
    "one class": (classes(4, ["cat"]), "a single class, 'cat'"),
    "one class, split": ({"train": classes(4, ["cat"]), "val": classes(1, ["cat"])}, "a single class"),
    "test among the classes": (TRAIN | {"test": flat()}, "test is taken for a class"),
    "images among the classes": (TRAIN | {"images": flat()}, "images is taken for a class"),
    "a split in each name": (classes(4, ["testA", "testB", "trainA", "trainB"]), "trainA and its like"),
    "splits' words among classes": (classes(4, ["weight_testing", "weight_training", "yoga"]), "and its like"),
    "a class called train": ({kind: classes(2, ["day", "night"]) for kind in ("bus", "train")}, "a class like bus"),
    "masks among the photos": (TRAIN | {"cat/0_mask.png": "mask"}, "0_mask in"),
    "lists of other classes": (TRAIN | {"train.txt": "cat/0\n", "val.txt": listed(range(4), "owl/{1}")}, "'owl' no"),
    "letter case": ({"a": TRAIN["cat"], "cat": TRAIN["cat"], "cat ": TRAIN["cat"]}, "taken for two classes"),
    "folds": (
        {
            "images": TRAIN,
            "labels": {f"{s}{n}.txt": listed([(n + i) % 2]) for i, s in enumerate(["train", "val"]) for n in (1, 2)},
        },
        "in two splits",
    ),
}


@pytest.mark.parametrize("case", WARNED)
def test_what_may_be_a_mistake_gets_a_warning(case, tmp_path):
    tree, message = WARNED[case]
    assert message in " ".join(read(tmp_path, tree).warnings)


def test_photos_and_masks_of_other_names_are_classes(tmp_path):
    tree = {"photos": {"a.jpg": "photos", "b.jpg": "photos"}, "masks": TRAIN["cat"]}
    assert read(tmp_path, tree).classes == ["masks", "photos"]


PARTS = "parts, not classes.*--labels"
REFUSED = {
    "annotations": ({"images": flat(), "annotations/trimaps": flat()}, PARTS),
    "masks": ({"train": {"img": flat(), "masks": flat()}, "val": {"img": flat(), "masks": flat()}}, PARTS),
    "labels": ({"photos": flat(), "labels": flat()}, PARTS),
    "voc": ({"JPEGImages": flat(), "SegmentationClass": flat(), "SegmentationObject": flat()}, PARTS),
    "ground truth": ({"Images": flat(), "Ground_Truth": flat()}, PARTS),
    "batches": ({"images_001": flat(), "images_002": flat()}, PARTS),
    "parts": ({"HAM_images_part_1": flat(), "HAM_images_part_2": flat()}, PARTS),
    "classes one level down": ({"images": TRAIN, "segmentations": TRAIN}, "images holds the classes, give that"),
    "beside examples": ({"data": TRAIN, "examples": flat()}, "data holds the classes, give that"),
    "detection": (
        {"train/images": flat(), "train/labels/000.txt": "0 .5 .5", "valid/images": flat()},
        "no class folders",
    ),
    "images alone": ({"images": flat(), "meta/a.txt": "x"}, "images holds 12 images but no class folders"),
    "flat splits": ({"train_images": flat(), "test_images": flat()}, "train_images holds 12 images"),
    "two training folders": ({"train_1": TRAIN, "train_2": TRAIN, "val": VAL}, "might each be the training split"),
    "splits in each class": ({kind: {"x_train": flat(), "x_test": flat()} for kind in KINDS}, "cat is not a class"),
    "splits further down": ({"x/x/train": TRAIN, "test/test": flat()}, "x/x is not a class"),
    "test beside the classes": (TRAIN | {"test": TEST}, "holds test but no train folder"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_plain_structure_is_refused_with_the_way_out(case, tmp_path):
    tree, message = REFUSED[case]
    with pytest.raises(AlexNetError, match=message):
        read(tmp_path, tree)


@pytest.mark.parametrize(
    ("in_train", "in_val", "kept"), [(["NFC"], "NFD", "NFC"), (["NFD"], "NFC", "NFD"), (["NFD", "NFC"], "NFD", "NFC")]
)
def test_two_spellings_of_an_accent_are_one_class(in_train, in_val, kept, tmp_path):
    def spelt(form):
        return unicodedata.normalize(form, "carré")

    source = read(tmp_path, {"train": classes(2, [*map(spelt, in_train), "disc"]), "val": classes(1, [spelt(in_val)])})
    assert source.classes == [spelt(kept), "disc"]
    assert [key for _, key in source.splits["train"]].count(spelt(kept)) == 2 * len(in_train)
    assert [key for _, key in source.splits["val"]] == [spelt(kept)]
