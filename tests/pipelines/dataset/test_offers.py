"""A refusal offers layouts. Each must work as it says, and the first must be the right one."""

import re
import shlex
import sys
import zlib

import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset import offers
from alexnet_cupy.pipelines.dataset.split import split_names
from tests.commands import refusal, succeed, train_words
from tests.pipelines.photos import encode, lines, scene, tar, write_tree, zipped

KINDS = ["ash", "elm", "oak"]


def photos(name, kinds=KINDS, count=10, view=lambda image: image, of=None):
    """Trees whose `of` is equal show the same scenes. By default none do."""
    files = {}
    for kind in kinds:
        for n in range(count):
            image = view(scene(zlib.crc32(f"{of or name} {kind} {n}".encode()), 64))
            files[name.format(kind=kind, n=n)] = encode(image, "PNG" if name.endswith("png") else "JPEG")
    return files


def mask(image):
    drawn, (right, bottom, _) = Image.new("L", (64, 64)), image.getpixel((9, 9))
    ImageDraw.Draw(drawn).ellipse((5, 9, 20 + right // 6, 20 + bottom // 6), 255)
    return drawn


def merged(trees):
    return {name: data for tree in trees for name, data in tree.items()}


def folds(images):
    rows = (
        f"{k},{path.split('/')[3][:-1]},{'test' if f'{k}/' in path else 'train'},{path}"
        for k in range(3)
        for path in images
    )
    return {"Folds.csv": lines(["fold,mag,grp,filename", *rows])}


ASH = photos("{kind}/{kind}{n}.jpg", of="x")
RENDERINGS = (
    photos("color/{kind}/{kind}{n}.JPG", of="x")
    | photos("grayscale/{kind}/{kind}{n}.JPG", of="x", view=ImageOps.grayscale)
    | photos(
        "segmented/{kind}/{kind}{n}_final_masked.jpg", of="x", view=lambda x: ImageOps.expand(ImageOps.crop(x, 9), 9)
    )
)
SLIDES = merged(
    photos(f"slides/{{kind}}/{{kind}}{p}/{mag}X/{p}-{mag}-{{n}}.png", ["benign", "malignant"], 2)
    for p in range(5)
    for mag in (40, 100)
)
YEARS = merged(photos(f"Photos from {year}/IMG_{year}{{n}}.jpg", [year], 24, of="x") for year in (2022, 2023))
ALBUMS = {f"{KINDS[n % 3]}/{path.partition('/')[2]}": YEARS[path] for n, path in enumerate([*YEARS][::4])}
FACES = {f"{20 + n % 20}_{n % 2}_2017{n:04}.jpg": data for n, data in enumerate(photos("{n}.jpg", "x", 40).values())}
PETS = ["Bengal", "american_bulldog", "american_pit_bull"]

# The tree, the first offer, its classes and its number of images.
TREES = {
    "patients above classes": (
        merged(photos(f"{p}/{{kind}}/{p}_x{{n}}_class{{kind}}.png", "01", 3) for p in range(100, 112)),
        ("{group}/{class}/*", ["0", "1"], 72),
    ),
    "videos in classes": (
        merged(photos(f"{{kind}}/clip{p}/{{n}}.jpg", count=3) for p in range(5)),
        ("{class}/{group}/*", KINDS, 45),
    ),
    "photographers": (photos("anna/{kind}/{n}.jpg") | photos("bob/{kind}/{n}.jpg"), ("*/{class}/*", KINDS, 60)),
    "three renderings": (RENDERINGS, ("color/{class}/*", KINDS, 30)),
    "beside a damaged archive": (
        photos("train/{kind}.{n}.jpg") | photos("test/{n}.jpg", "x") | {"old.zip": b"PK"},
        ("train/{class}.*.jpg", KINDS, 30),
    ),
    "renderings in an archive": ({"a.tar.gz": tar(RENDERINGS, "gz")}, ("a/color/{class}/*", KINDS, 30)),
    "renderings in each class": (
        photos("{kind}/rgb/{n}.png", of="x")
        | photos("{kind}/heat/{n}.png", of="x", view=lambda x: ImageOps.invert(x.convert("L"))),
        ("{class}/rgb/*", KINDS, 30),
    ),
    "masks in a GT folder": (
        photos("{kind}/{kind}/{n}.png") | photos("{kind}/{kind} GT/{n}.png", view=mask),
        ("{class}/{class}/*", KINDS, 30),
    ),
    "masks of any name": (
        photos("{kind}/front/{n}.png") | photos("{kind}/outline/{n}.png", view=mask),
        ("{class}/front/*", KINDS, 30),
    ),
    "masks among the photos": (
        merged(
            photos(f"{at}/{{kind}}/{{n}}.png") | photos(f"{at}/{{kind}}/{{n}}_mask.png", view=mask) for at in ("x", "y")
        ),
        ("*/{class}/* !*_mask*", KINDS, 60),
    ),
    "classes at two depths": (
        photos("{kind}/{n}.jpg", ["a/arch", "p/pier", "p/porch/inside", "p/porch/outside"], 6),
        ("*/{class/}/*", ["arch", "pier", "porch/inside", "porch/outside"], 24),
    ),
    "one disease in two crops": (
        photos("{kind}/{n}.jpg", crops := ["apple/healthy", "apple/scab", "corn/healthy", "corn/rust"], 6),
        ("{class/}/*", crops, 24),
    ),
    "class in the file name": (
        photos("train/{kind}.{n}.jpg", ["cat", "dog"]) | photos("test1/{n}.jpg", "x"),
        ("train/{class}.*.jpg", ["cat", "dog"], 20),
    ),
    "class in the name, zipped": (
        {"train.zip": zipped(photos("train/{kind}{n}.jpg"))},
        ("train/train/{class}*.jpg", KINDS, 30),
    ),
    "breeds of several words": (
        photos("images/{kind}_{n}.jpg", PETS) | photos("annotations/trimaps/{kind}_{n}.png", PETS, view=mask),
        ("images/{class}_*.jpg", PETS, 30),
    ),
    "numbered by Windows": (photos("images/{kind} ({n}).jpg", PETS), ("images/{class} *.jpg", PETS, 30)),
    "digits in the classes": (photos("{kind}_{n}.jpg", jets := ["A320", "A330", "B737"]), ("{class}_*.jpg", jets, 30)),
    "splits in the names": (
        photos("train_{kind}_{n}.jpg") | photos("test_{kind}_{n}.jpg", count=3),
        ("{split}_{class}_*.jpg", KINDS, 39),
    ),
    "training in folds": (
        merged(photos(f"{at}/{{kind}}/{{n}}.jpg", count=4) for at in ("train/site a", "train/site b", "test")),
        ("{split}/**/{class}/*", KINDS, 36),
    ),
    "domains": (
        merged(photos(f"{at}/images/{{kind}}/{{n}}.jpg", count=4) for at in ("art", "cam", "web")),
        ("*/images/{class}/*", KINDS, 36),
    ),
    "training in parts": (
        photos("train.X1/{kind}/{n}.jpg", ["n00000001"])
        | photos("train.X2/{kind}/{n}.jpg", ["n00000002"])
        | photos("val.X/{kind}/{n}.jpg", wnids := ["n00000001", "n00000002"], 3),
        ("{split}/{class}/*", wnids, 26),
    ),
    "splits in each class": (
        photos("{kind}/train/{n}.jpg") | photos("{kind}/test/{n}.jpg", count=3),
        ("{class}/{split}/*", KINDS, 39),
    ),
    "splits beside loose test photos": (
        photos("Leaves/Leaves/train/{kind}/{n}.jpg")
        | photos("Leaves/Leaves/valid/{kind}/{n}.jpg", count=3)
        | photos("test/test/{n}.jpg", "x", 4),
        ("Leaves/Leaves/{split}/{class}/*", KINDS, 39),
    ),
    "folds in one table": (SLIDES | folds(SLIDES), ("slides/{class}/{group}/*/*", ["benign", "malignant"], 40)),
    "a copy one level down": ({"trees": ASH, "data/trees": ASH}, ("trees/{class}/*", KINDS, 30)),
    "a copy of the albums": (ASH | photos("All/{kind}{n}.jpg", of="x"), ("{class}/* !All", KINDS, 30)),
    "albums beside years": ({"Google Photos": YEARS | ALBUMS}, ("Google Photos/{class}/* !Photos from *", KINDS, 12)),
    "small favourites": (
        ASH | photos("Mum's best/f{kind}{n}.jpg", count=2, of="x", view=lambda image: image.resize((48, 48))),
        ("{class}/* !Mum*s best", KINDS, 30),
    ),
    "a part repeated": (
        {"Faces": FACES, "crop_1": dict([*FACES.items()][:15])},
        ("Faces/*_{class}_*.jpg", ["0", "1"], 40),
    ),
}


def prepare_words(source, out):
    return "prepare", "--imagenet", source, "--out", out, "--size", 16, "--workers", 1


Q = '"' if sys.platform == "win32" else "'"


def follow(message, source):
    """Returns each offered layout with the classes and the paths that it gives, having checked what was promised."""
    results = []
    for flag, images, classes in re.findall(rf"(--layout {Q}[^{Q}]*{Q}) gives (\d+) images in (\d+) classes", message):
        out = source.parent / f"set{len(results)}"
        succeed(*prepare_words(source, out), *shlex.split(flag))
        splits = {name: open_split(out, name) for name in split_names(out)}
        paths = {name: list(split.paths) for name, split in splits.items()}
        assert (sum(map(len, paths.values())), len(splits["train"].classes)) == (int(images), int(classes))
        results.append((shlex.split(flag)[1], splits["train"].classes, paths))
    assert len(results) == message.count("--layout") <= 4
    return results


@pytest.mark.parametrize("case", TREES)
def test_every_offer_works_and_the_first_is_right(case, tmp_path):
    tree, expected = TREES[case]
    source = write_tree(tmp_path / "source", tree)
    message = refusal(*prepare_words(source, tmp_path / "set0"))  # the first offer goes into what this leaves
    results = follow(message, source)
    layout, classes, paths = results[0]
    assert (layout, classes, sum(map(len, paths.values()))) == expected
    if "{group}" in layout:
        level = layout.split("/").index("{group}")
        assert not set.intersection(*({path.split("/")[level] for path in split} for split in paths.values()))
    assert "--class-depth" not in message
    for _, classes, paths in results:
        assert not {"train", "valid", "test", "test1", "40", "40X", "data"} & set(classes)
        assert not re.search("mask|GT|outline|trimaps", str(paths))
        assert not ("color" in str(paths) and "grayscale" in str(paths))


def test_repeats_that_the_sample_misses_are_still_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(offers, "PHOTOS_DECODED", 2)
    source = write_tree(tmp_path / "source", TREES["small favourites"][0])
    assert follow(refusal(*prepare_words(source, tmp_path / "out")), source)[0][1] == KINDS


def test_a_layout_does_not_excuse_a_class_of_repeats_and_a_wrong_one_gets_offers(tmp_path):
    source = write_tree(tmp_path / "source", TREES["a copy of the albums"][0])
    for layout, cause in (("{class}/*", "also in another class"), ("photos/{class}/*", "paths such as All/ash0.jpg")):
        message = refusal(*prepare_words(source, tmp_path / "out"), "--layout", layout)
        assert cause in message
        assert [result[0] for result in follow(message, source)] == ["{class}/* !All"]


@pytest.mark.parametrize("command", ["train", "adapt"])
def test_the_commands_that_take_photos_refuse_repeats_too(command, tiny_run, tmp_path):
    source = write_tree(tmp_path / "source", TREES["a copy of the albums"][0])
    adapt = ["adapt", "--data", source, "--run", tmp_path / "run", "--weights", tiny_run, "--cpu"]
    message = refusal(*(adapt if command == "adapt" else train_words(source, tmp_path / "run")))
    assert re.search(rf"--layout {Q}\{{class\}}/\* !All{Q} gives 30.*Such flags are `prepare`'s", message)


def test_two_names_for_one_class_leave_nothing_to_offer(tmp_path):
    source = write_tree(tmp_path / "source", photos("cat/{n}.jpg", "x", of="x") | photos("kitten/{n}.jpg", "x", of="x"))
    assert re.search(
        "'cat', 'kitten' are also in.*--layout can say how", refusal(*prepare_words(source, tmp_path / "out"))
    )


def test_versions_of_the_same_scenes_may_be_the_classes(tmp_path):
    blurred = photos("blurred/{n}.jpg", "x", of="x", view=lambda image: image.filter(ImageFilter.GaussianBlur(1)))
    source = write_tree(tmp_path / "source", photos("sharp/{n}.jpg", "x", of="x") | blurred)
    assert "duplicates in another class" in succeed(*prepare_words(source, tmp_path / "two")).stderr
    write_tree(source, photos("other/{n}.jpg", "x"))
    assert "give --group-by none" in refusal(*prepare_words(source, tmp_path / "three"))
    assert "in 3 classes" in succeed(*prepare_words(source, tmp_path / "three"), "--group-by", "none").stdout
