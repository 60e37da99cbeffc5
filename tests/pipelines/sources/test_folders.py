"""Which folders are classes, which are splits, and which are neither."""

import unicodedata

import pytest

from alexnet_cupy import AlexNetError
from tests.marks import posix_only
from tests.pipelines.photos import lines, zipped
from tests.pipelines.sources.reading import KINDS, classes, counts, flat, read, said

TRAIN, VAL, TEST = classes(4), classes(2), classes(1)
HELD_OUT = [9, 3]


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("seg_train/seg_train", "seg_val/seg_val"),
        ("Training_Data", "Validation Data"),
        ("train-images", "valid-images"),
        ("TrainImages", "ValImages"),
        ("trainset", "valset"),
        ("train2017", "val2017"),
        ("chest_train", "val"),
        ("train", "dev"),
        ("rps", "rps-validation-set"),
        ("Final_Training/Images", "Final_Validation/Images"),
        ("data/train/images", "data/val/images"),
        ("train/pets", "val/pets"),
    ],
)
def test_a_split_is_known_by_the_words_in_its_name(train, val, tmp_path):
    source = read(tmp_path, {train: TRAIN, val: VAL})
    assert (counts(source), source.table.warnings, source.table.remarks) == ([12, 6], [], [])


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainImages", "TestImages"),
        ("trainset", "testset"),
        ("rps", "rps-test-set"),
        ("Final_Training/Images", "Final_Test/Images"),
        ("x/x/train", "test/test"),
        (".", "test"),
    ],
)
@pytest.mark.parametrize(("fraction", "sizes"), [(None, [9, 3, 6]), (0.5, [6, 6, 6])])
def test_test_images_stay_the_test_split(train, test, fraction, sizes, tmp_path):
    source = read(tmp_path, {train: TRAIN, test: VAL}, val_fraction=fraction)
    assert (list(source.splits), counts(source)) == (["train", "val", "test"], sizes)
    assert all(file.folder.startswith(f"{tmp_path.as_posix()}/{test}") for file, _ in source.splits["test"])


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
        ["incorrect", "mask", "no_mask"],
        ["design", "dev", "ops"],
        ["pred", "prey"],
        ["EU", "NA", "SA"],
    ],
)
@pytest.mark.parametrize("wrapper", [".", "mine"])
def test_classes_may_have_such_words_too(names, wrapper, tmp_path):
    source = read(tmp_path, {wrapper: classes(4, names)})
    assert (source.classes, counts(source), source.table.warnings) == (names, [3 * len(names), len(names)], [])


def listed(numbers, row="{}/{}"):
    return lines(row.format(kind, n) for kind in KINDS for n in numbers)


# The tree, the splits' sizes, and what must be said to have been left out.
READ = {
    "images beside notes": ({"images": TRAIN, "docs/a.txt": "x"}, HELD_OUT, "docs"),
    "any lone folder of pictures": ({"pets_256": TRAIN, "Annotation/cat/1": "<xml>"}, HELD_OUT, "Annotation"),
    "food-101": ({"images": TRAIN, "meta/train.txt": listed([0, 1]), "meta/test.txt": listed([2, 3])}, [3, 3, 6], None),
    "three lists": (
        {"Images": TRAIN}
        | {f"{s}Images.txt": listed([n], "{}/{}.jpg") for n, s in enumerate(["Train", "Val", "Test"])},
        [6, 3, 3],
        None,
    ),
    "flat test": ({"train": TRAIN, "test": flat()}, HELD_OUT, "test, which have no labels"),
    "a stray test image": (TRAIN | {"test/z.jpg": "z"}, HELD_OUT, "1 image(s)"),
    "test in a dummy class": ({"train": TRAIN, "test/unknown": flat()}, HELD_OUT, "unknown, which have no labels"),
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
    "masks beside loose photos": (
        {kind: files | {"masks/m.png": "mask"} for kind, files in TRAIN.items()},
        HELD_OUT,
        "masks",
    ),
    "masks in a tree of their own": ({"images": TRAIN, "segmentations": TRAIN}, HELD_OUT, "segmentations"),
    "masks beside the classes": (
        {f"{k}/{f}": k for f, k in flat().items()} | {"masks": dict.fromkeys(flat(), "mask")},
        HELD_OUT,
        "masks",
    ),
    "masks of something": (TRAIN | {"cat/lung masks/0.png": "mask"}, HELD_OUT, "lung masks"),
    "lists in JSON": (
        {"images": TRAIN, "Partitions/val.json": '["cat/0.jpg", "dog/0.jpg", "owl/0.jpg"]'},
        HELD_OUT,
        None,
    ),
    "masks of one class": (TRAIN | {"cat_masks": {f"{n}.png": "mask" for n in range(4)}}, HELD_OUT, "cat_masks"),
    "masks among the photos": (
        TRAIN
        | {
            f"cat/{name}.png": "mask"
            for name in (
                "0_mask",
                "0_mask_1",
                "1-Mask",
                "mask_2",
                "3_segmentation",
                "0_lesion_mask",
                "1Mask",
                "2.jpg_mask",
            )
        },
        HELD_OUT,
        "as masks",
    ),
    "unlabelled": (TRAIN | {"Unlabeled": flat()}, HELD_OUT, "12 image(s)"),
    "a twin class": (
        TRAIN | {"cat - Copy": TRAIN["cat"], "dog (1)": TRAIN["dog"], "Copy of owl": TRAIN["owl"]},
        HELD_OUT,
        "duplicates",
    ),
    "duplicates by case": ({"Images": TRAIN, "images": TRAIN}, HELD_OUT, "duplicates"),
    "packed into itself": (TRAIN | {"pets": TRAIN}, HELD_OUT, "duplicates"),
    "split and packed into itself": (
        {"train": TRAIN, "val": VAL, "a/train": TRAIN, "a/val": VAL},
        [12, 6],
        "duplicates",
    ),
    "one class with subfolders": (TRAIN | {"cat": {"a": VAL["cat"], "b": VAL["cat"]}}, HELD_OUT, None),
    "an image in both lists": (
        {"images": TRAIN, "train.txt": listed([0, 1, 2, 3]), "val.txt": "cat/0\n"},
        [11, 1],
        None,
    ),
    "lists in annot": ({"images": TRAIN, "annot/val.csv": "file\n" + listed([0], "{}/{}.jpg")}, HELD_OUT, None),
    "a MATLAB file for each photo": (
        {"photos": TRAIN} | {f"Annotations/{k}/annotation_{n}.mat": "MATLAB" for k in KINDS for n in range(4)},
        HELD_OUT,
        "Annotations",
    ),
    "a spreadsheet for each class": (TRAIN | {f"{kind.title()}.metadata.xlsx": "PK" for kind in KINDS}, HELD_OUT, None),
    "ground truth for each photo": (TRAIN | {f"truth/GT_IMG_{n}.mat": "MATLAB" for n in range(4)}, HELD_OUT, "truth"),
    "an unrelated list in a code page": (TRAIN | {"images.txt": "café".encode("cp1252")}, HELD_OUT, None),
    "a log is no list": (TRAIN | {"training_log.csv": "epoch,loss\n9,0.5\n", "test_notes.txt": "x"}, HELD_OUT, None),
    "splits by number": (
        {
            "images": TRAIN,
            "images.txt": lines(f"{n + 1} {KINDS[n // 4]}/{n % 4}.jpg" for n in range(12)),
            "image_class_labels.txt": lines(f"{n + 1} {n // 4 + 1}" for n in range(12)),
            "train_test_split.txt": lines(f"{n + 1} {int(n % 4 > 0)}" for n in range(12)),
        },
        [6, 3, 3],
        None,
    ),
    "an empty class": (TRAIN | {"yak/a.cr2": "raw"}, HELD_OUT, "yak"),
    "loose images": (TRAIN | {"cover.jpg": "x"}, HELD_OUT, "1 image(s)"),
    "runs among the classes": (TRAIN | {"runs/a": {"last.h5": "", "curves.png": ""}}, HELD_OUT, "runs"),
    "a damaged archive beside": ({"train": TRAIN, "val": VAL, "backup.zip": b"PK"}, [12, 6], "backup.zip"),
    "zipped splits": ({"a_train.zip": zipped({"a_train": TRAIN}), "a_test.zip": zipped(VAL)}, [9, 3, 6], None),
    "a val of one class": ({"train": TRAIN, "val/cat": {"x/1.jpg": "cat", "y/1.jpg": "cat"}}, [12, 2], None),
}


@pytest.mark.parametrize("case", [pytest.param(case, marks=[posix_only] * ("by case" in case)) for case in READ])
def test_what_is_not_a_class_is_stepped_into_or_left_out_by_name(case, tmp_path):
    tree, sizes, left_out = READ[case]
    source = read(tmp_path, tree)
    assert (source.classes, counts(source), source.table.warnings) == (KINDS, sizes, [])
    told = [remark for remark in source.table.remarks if remark.startswith("Left out")]
    assert [left_out in remark for remark in told] == ([True] if left_out else [])


@pytest.mark.parametrize("tree", [classes(4, ["cat"]), {"train": classes(4, ["cat"]), "val": classes(1, ["cat"])}])
def test_a_single_class_gets_a_warning(tree, tmp_path):
    assert read(tmp_path, tree).table.warnings == ["There is a single class, 'cat'. `train` needs two or more."]


DEEP = "hold mostly further folders"
YEARS = {"2023": VAL, "2024": classes(3)}
WAYS = dict.fromkeys(("bus/city", "car/small", "train/steam", "train/diesel"), VAL["cat"])
# The tree, what the refusal says, the flag that settles it, and the classes then.
TWO_READINGS = {
    "classes under years": (YEARS, DEEP, {"class_depth": 2}, KINDS),
    "years": (YEARS, DEEP, {"class_depth": 1}, ["2023", "2024"]),
    "years with a loose image": (
        YEARS | {"2023/a.jpg": "x", "2024/a.jpg": "x"},
        DEEP,
        {"class_depth": 2},
        KINDS,
    ),
    "years in each split": ({"train": YEARS, "val": YEARS}, DEEP, {"class_depth": 2}, KINDS),
    "letters": (
        {"c": classes(2, ["cat", "cow"]), "d": classes(2, ["dog"])},
        DEEP,
        {"class_depth": 1},
        ["c", "d"],
    ),
    "a class called train": (
        WAYS,
        "a class like bus, car",
        {"class_depth": 1},
        ["bus", "car", "train"],
    ),
    "splits' words": (
        classes(4, ["testA", "trainA", "trainB"]),
        "trainA holds 4 images but no class folders",
        {"class_depth": 1},
        ["testA", "trainA", "trainB"],
    ),
    "a class called val": (
        classes(4, ["amy", "val", "zoe"]),
        "4 images in .*val are in no class",
        {"class_depth": 1},
        ["amy", "val", "zoe"],
    ),
    "a class called test": (
        classes(4, ["odi", "t20", "test"]) | {"test/more.jpg": "x"},
        "5 images in .*test are in no class",
        {"class_depth": 1},
        ["odi", "t20", "test"],
    ),
    "test among the classes": (TRAIN | {"test": flat()}, "--labels folders", {"labels": "folders"}, KINDS),
    "a class called images": (
        TRAIN | {"images": flat()},
        "12 images",
        {"class_depth": 1},
        ["cat", "dog", "images", "owl"],
    ),
    "many loose images": (TRAIN | flat(), "12 images .* in no class.*--labels folders", {"labels": "folders"}, KINDS),
    "more beside the splits": (
        {"train": TRAIN, "val": VAL, "extra": flat()},
        "--labels folders",
        {"labels": "folders"},
        KINDS,
    ),
}


@pytest.mark.parametrize("case", TWO_READINGS)
def test_two_readings_are_refused_and_a_flag_settles_them(case, tmp_path):
    tree, message, flags, expected = TWO_READINGS[case]
    with pytest.raises(AlexNetError, match=message):
        read(tmp_path, tree)
    assert read(tmp_path, {}, **flags).classes == expected


def test_a_depth_with_no_folders_is_refused(tmp_path):
    with pytest.raises(AlexNetError, match="no class folders at that depth"):
        read(tmp_path, YEARS, class_depth=3)


FOLDS = [
    f"{fold},x{n % 2},{'test' if n == fold else 'train'},{kind}/{n}.jpg"
    for fold in range(3)
    for kind in KINDS
    for n in range(4)
]
UNREAD_SPLITS = {
    "MATLAB": ({"lists/test_list.mat": b"MATLAB 5.0"}, "test_list.mat is a MATLAB file"),
    "other names": ({"test.txt": "a.jpg\n"}, "test.txt does not name the images"),
    "numbers with no key": ({"train_test_split.txt": "71 0\n72 1\n"}, "train_test_split.txt"),
    "JSON of another shape": ({"splits.json": '{"train": ["cat/0.jpg"], "test": ["cat/1.jpg"]}'}, "splits.json"),
    "cp1252": ({"val.txt": "cat/0.jpg\ncafé.jpg\n".encode("cp1252")}, "not text in UTF-8"),
    "CelebA's": ({"list_eval_partition.txt": listed(range(4), "{0}/{1}.jpg {1}")}, "No column of .*partition"),
    "an odd split": ({"a.csv": "file,set\ncat/0.jpg,train\ncat/1.jpg,test\ncat/2.jpg,extra\n"}, "other values than"),
    "numbered splits": ({"a.csv": "file,split\n" + listed(range(4), "{0}/{1}.jpg,{1}")}, "other values than train"),
    "other classes": ({"test.txt": listed(range(4), "owl/{1}")}, "leaves 'owl' no training images"),
    "folds": (
        {f"labels/{s}{n}.txt": listed([(n + i) % 2]) for i, s in enumerate(["train", "test"]) for n in (1, 2)},
        "test1, test2 overlap",
    ),
    "folds in one table": ({"a.csv": lines(["fold,stain,set,file", *FOLDS])}, "puts its images in several splits"),
}


@pytest.mark.parametrize("case", UNREAD_SPLITS)
def test_splits_that_cannot_be_read_stop_it_and_a_fraction_goes_on(case, tmp_path):
    files, message = UNREAD_SPLITS[case]
    with pytest.raises(AlexNetError, match=f"{message}.*--val-fraction"):
        read(tmp_path, {"images": TRAIN} | files)
    source = read(tmp_path, {}, val_fraction=0.5)
    assert counts(source) == [6, 6]
    assert "Going on without these splits" in said(source)
    assert counts(read(tmp_path, {}, layout="images/{class}/*")) == HELD_OUT


@posix_only
def test_folders_spelt_two_ways_are_one_class_but_letters_keep_their_case(tmp_path):
    train = {
        name: {f"{n}{k}.jpg": "" for k in range(size)}
        for n, (name, size) in enumerate([("cat", 3), ("Cat", 1), ("cat ", 4), ("a", 1), ("A", 1)])
    }
    source = read(tmp_path, {"train": train, "val/CAT/0.jpg": ""})
    assert [key for _, key in source.splits["train"]] == ["A", "a", *["cat"] * 8]
    assert [key for _, key in source.splits["val"]] == ["cat"]


def test_a_photo_may_have_mask_in_its_name(tmp_path):
    tree = {kind: {f"{n}_{kind}.jpg": kind for n in range(4)} for kind in ("hat", "mask")}
    tree |= {"car": dict.fromkeys(["mustang.jpg", "mustang_gt.jpg"], "car"), "no_mask/0_mask.png": "no_mask"}
    assert counts(read(tmp_path, tree)) == [8, 3]
    uneven = classes(9, ["mask", "no_mask"]) | classes(2, ["incorrect"])
    assert read(tmp_path / "faces", uneven).classes == ["incorrect", "mask", "no_mask"]


def test_photos_and_masks_of_other_names_are_classes(tmp_path):
    tree = {"photos": {"a.jpg": "photos", "b.jpg": "photos"}, "masks": TRAIN["cat"]}
    assert read(tmp_path, tree).classes == ["masks", "photos"]


PARTS, NO_CLASSES = "parts, not classes.*--labels", "holds 12 images but no class folders.*--labels"
REFUSED = {
    "annotations": ({"images": flat(), "annotations/trimaps": flat()}, NO_CLASSES),
    "masks": ({"train": {"img": flat(), "masks": flat()}, "val": {"img": flat(), "masks": flat()}}, NO_CLASSES),
    "labels": ({"photos": flat(), "labels": flat()}, NO_CLASSES),
    "voc": ({"JPEGImages": flat(), "SegmentationClass": flat(), "SegmentationObject": flat()}, NO_CLASSES),
    "ground truth": ({"Images": flat(), "Ground_Truth": flat()}, NO_CLASSES),
    "batches": ({"images_001": flat(), "images_002": flat(turn=1)}, PARTS),
    "parts": ({"HAM_images_part_1": flat(), "HAM_images_part_2": flat()}, PARTS),
    "beside examples": ({"data": TRAIN, "examples": flat()}, "data/cat.* are in no class"),
    "detection": (
        {"train/images": flat(), "train/labels/000.txt": "0 .5 .5", "valid/images": flat()},
        "no class folders",
    ),
    "images alone": ({"images": flat(), "meta/a.txt": "x"}, "images holds 12 images but no class folders"),
    "flat splits": ({"train_images": flat(), "test_images": flat()}, "train_images holds 12 images"),
    "two training folders": ({"train_1": TRAIN, "train_2": VAL, "val": VAL}, "might each be the split 'train'"),
    "splits in each class": ({kind: {"x_train": flat(), "x_test": flat()} for kind in KINDS}, "cat holds x_train"),
    "splits further down": (
        {"x/train": TRAIN, "x/val": VAL, "test/test": flat()},
        "x holds train, which looks like a split",
    ),
    "MATLAB labels": ({"jpg": flat(), "imagelabels.mat": b"MATLAB 5.0"}, "imagelabels.mat is a MATLAB file"),
    "MATLAB images": ({"train_32x32.mat": b"MATLAB 5.0"}, "train_32x32.mat is a MATLAB file"),
    "pixels in a cell": ({"faces.csv": "emotion,pixels\n0," + "17 " * 2304}, "faces.csv is a table of pixels"),
    "pixels in columns": ({"train.csv": "label,pixel0\n" + "0," * 785}, "train.csv is a table of pixels"),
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
