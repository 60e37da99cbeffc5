"""Every layout gives each image its own class. The photos' colours say what that is."""

import gc
import gzip
import io
import json
import re
import sys

import psutil
import pyarrow
import pytest
from pyarrow import parquet

from alexnet_cupy import AlexNetError
from alexnet_cupy.pipelines import open_split
from alexnet_cupy.pipelines.dataset.split import split_names
from alexnet_cupy.pipelines.sources.table import Flags
from tests.marks import posix_only
from tests.pipelines.photos import (
    VAL_LABELS,
    WNIDS,
    WORDS,
    assert_labels_match_pixels,
    class_photos,
    devkit,
    flat_val,
    ground_truth,
    lines,
    photo,
    sorted_val,
    tar,
    train_tree,
    val_table,
    write_tree,
    zipped,
)
from tests.pipelines.preparing import prepare

TRAIN, VAL, FLAT = train_tree(), sorted_val(), flat_val()
CLASS_TARS = {f"{wnid}.tar": tar(photos) for wnid, photos in TRAIN.items()}
MAPPING = lines(f"{wnid} {words}" for wnid, words in zip(WNIDS, WORDS, strict=True))
OFFICIAL = {
    "ILSVRC2012_img_train.tar": tar(CLASS_TARS),
    "ILSVRC2012_img_val.tar": tar(FLAT),
    "ILSVRC2012_devkit_t12.tar.gz": tar({"ILSVRC2012_devkit_t12": devkit()}, "gz"),
}
OFFICIAL_2010 = {
    "ILSVRC2010_images_train.tar": tar(CLASS_TARS),
    "ILSVRC2010_images_val.tar": tar({"val": flat_val("ILSVRC2010_val")}),
    "ILSVRC2010_images_test.tar": tar({"test": flat_val("ILSVRC2010_test")}),
    "ILSVRC2010_devkit-1.0.tar.gz": tar({"devkit-1.0": devkit("ILSVRC2010")}, "gz"),
}
KAGGLE = {
    "ILSVRC/Data/CLS-LOC": {"train": TRAIN, "val": FLAT, "test": flat_val("ILSVRC2012_test")},
    "ILSVRC/ImageSets/CLS-LOC/val.txt": val_table(lambda name, _: f"{name[:-5]} {int(name[-13:-5])}"),
    "LOC_val_solution.csv": "ImageId,PredictionString\n"
    + val_table(lambda name, label: f"{name[:-5]},{WNIDS[label]} 1 2 3 4 {WNIDS[label]} 5 6 7 8 "),
    "LOC_synset_mapping.txt": MAPPING,
}
TINY = {
    "train": {wnid: {"images": photos, f"{wnid}_boxes.txt": "0 0 9 9"} for wnid, photos in TRAIN.items()},
    "val": {"images": FLAT, "val_annotations.txt": val_table(lambda n, c: f"{n}\t{WNIDS[c]}\t0\t1\t2\t3")},
    "test": {"images": {"test_0.JPEG": photo(0)}},
    "words.txt": "n00001740\tentity\n" + lines(f"{n}\t{w}" for n, w in zip(WNIDS, WORDS, strict=True)),
}
CLUTTER = {
    "train/.ipynb_checkpoints/a.jpg": photo(0),
    "train/__MACOSX/a.jpg": photo(0),
    f"train/{WNIDS[0]}": {"._a.JPEG": b"\0\5\26\7", "Thumbs.db": b"x", "notes": "text"},
    "val/.DS_Store": b"x",
}
TRAIN_ROWS = [(name, data, label) for label in range(3) for name, data in class_photos(label).items()]
VAL_ROWS = [(name, data, label) for (name, data), label in zip(FLAT.items(), VAL_LABELS, strict=True)]


def parquet_shard(rows, names=WORDS):
    table = pyarrow.table(
        {"image": [{"bytes": data, "path": name} for name, data, _ in rows], "label": [r[2] for r in rows]}
    )
    features = json.dumps({"info": {"features": {"label": {"names": names}}}})
    stream = io.BytesIO()
    parquet.write_table(table.replace_schema_metadata({"huggingface": features}), stream, row_group_size=2)
    return stream.getvalue()


def webdataset_shard(rows, compression=""):
    members = {}
    for name, data, label in rows:
        members |= {f"{name[:-5]}.jpg": data, f"{name[:-5]}.cls": str(label), f"{name[:-5]}.json": "{}"}
    return tar(members, compression)


def without(tree, name):
    return {key: content for key, content in tree.items() if key != name}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "prepared"


@pytest.fixture
def run(tmp_path, out):
    def run(tree, inside="", announce=print, **options):
        return prepare(write_tree(tmp_path / "source", tree) / inside, out, 8, Flags(**options), announce=announce)

    return run


@pytest.fixture(scope="module")
def plain_set(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    prepare(write_tree(folder / "source", {"train": TRAIN, "val": VAL}), folder / "prepared", 8)
    return open_split(folder / "prepared", "val")


SAME_PHOTOS = {
    "official": (OFFICIAL, "ILSVRC2012", WORDS),
    "official, class tars out": (
        without(OFFICIAL, "ILSVRC2012_img_train.tar") | {"train": CLASS_TARS},
        "ILSVRC2012",
        WORDS,
    ),
    "official, unpacking cut short": (
        {
            "ILSVRC2012_img_train": {
                WNIDS[0]: TRAIN[WNIDS[0]],
                WNIDS[1]: class_photos(1, count=1),
                **without(CLASS_TARS, f"{WNIDS[0]}.tar"),
            },
            "ILSVRC2012_img_val": FLAT,
            "ILSVRC2012_devkit_t12": devkit(),
        },
        "ILSVRC2012",
        WORDS,
    ),
    "official, moved into train": (
        without(OFFICIAL, "ILSVRC2012_img_train.tar")
        | {"train": {"ILSVRC2012_img_train.tar": tar(CLASS_TARS), WNIDS[0]: TRAIN[WNIDS[0]]}},
        "ILSVRC2012",
        WORDS,
    ),
    "official, val sorted, no devkit": (
        without(OFFICIAL, "ILSVRC2012_devkit_t12.tar.gz") | {"val": VAL},
        "ILSVRC2012",
        WNIDS,
    ),
    "kaggle": (KAGGLE, "Kaggle", WORDS),
    "kaggle's zip": ({"imagenet-object-localization-challenge.zip": zipped(KAGGLE)}, "Kaggle", WORDS),
    "tiny": ({"tiny-imagenet-200": TINY}, "Tiny", WORDS),
    "caffe": (
        {"train": TRAIN, "val": FLAT, "val.txt": val_table("{} {}".format), "synset_words.txt": MAPPING},
        "class folders",
        WORDS,
    ),
    "tensorflow": (
        {
            "train": TRAIN,
            "validation": FLAT,
            "imagenet_2012_validation_synset_labels.txt": lines(WNIDS[label] for label in VAL_LABELS),
        },
        "class folders",
        WNIDS,
    ),
    "devkit": ({"train": TRAIN, "val": FLAT, "ILSVRC2012_devkit_t12": devkit()}, "class folders", WORDS),
    "val half sorted": (
        {"train": TRAIN, "val": {WNIDS[0]: VAL[WNIDS[0]], **VAL[WNIDS[1]], **VAL[WNIDS[2]]}, "devkit": devkit()},
        "class folders",
        WORDS,
    ),
    "Valid": ({"Train": TRAIN, "Valid": VAL}, "class folders", WNIDS),
    "VALIDATION": ({"TRAIN": TRAIN, "VALIDATION": VAL}, "class folders", WNIDS),
    "doubled": ({"train/train": TRAIN, "val/val": VAL}, "class folders", WNIDS),
    "clutter": ({"train": TRAIN, "val": VAL, **CLUTTER}, "class folders", WNIDS),
    "parquet": (
        {
            "README.md": "card",
            "data/train-00000-of-00002.parquet": parquet_shard(TRAIN_ROWS[:5]),
            "data/train-00001-of-00002.parquet": parquet_shard(TRAIN_ROWS[5:]),
            "data/validation-00000-of-00001.parquet": parquet_shard(VAL_ROWS),
            "data/test-00000-of-00001.parquet": parquet_shard([("a.JPEG", photo(0), -1)]),
        },
        "parquet",
        WORDS,
    ),
    "webdataset": (
        {
            "imagenet1k-train-0000.tar": webdataset_shard(TRAIN_ROWS[:3][::-1]),
            "imagenet1k-train-0001.tar": webdataset_shard(TRAIN_ROWS[3:][::-1]),
            "imagenet1k-validation-00.tar": webdataset_shard(VAL_ROWS[::-1]),
        },
        "WebDataset",
        WNIDS,
    ),
}


@pytest.mark.parametrize("case", SAME_PHOTOS)
def test_the_same_photos_give_the_same_set_however_they_are_held(case, run, out, plain_set):
    tree, layout, class_names = SAME_PHOTOS[case]
    summary = run(tree)
    assert layout in summary.layout
    assert summary.skipped == 0
    assert split_names(out) == ["train", "val"]
    assert_labels_match_pixels(out, "train", 6)
    assert_labels_match_pixels(out, "val", 6)
    val = open_split(out, "val")
    assert (val.classes, val.class_names) == (WNIDS, class_names)
    assert val.fingerprint == plain_set.fingerprint


@pytest.mark.parametrize("inside", ["ILSVRC", "ILSVRC/Data/CLS-LOC"])
def test_kaggles_tree_is_found_from_inside_and_left_untouched(inside, run, out, tmp_path):
    source = write_tree(tmp_path / "source", KAGGLE)
    before = {path: path.stat().st_mtime_ns for path in source.rglob("*")}
    run({}, inside)
    assert_labels_match_pixels(out, "val", 6)
    assert {path: path.stat().st_mtime_ns for path in source.rglob("*")} == before


def test_2010_has_a_test_split_a_patch_and_gzipped_images(run, out):
    first, second = TRAIN[WNIDS[0]]
    odd_class = {first: b"a blank", second: gzip.compress(photo(0))}
    run(
        OFFICIAL_2010
        | {
            "ILSVRC2010_images_train.tar": tar(CLASS_TARS | {f"{WNIDS[0]}.tar": tar(odd_class)}),
            "ILSVRC2010_test_ground_truth.txt": ground_truth(),
            "patch_images.tar": tar({"patch_images/train": {first: photo(0)}}),
        }
    )
    for split in ("train", "val", "test"):
        assert_labels_match_pixels(out, split, 6)
    assert open_split(out, "test").names[0] == "ILSVRC2010_test_00000001.JPEG"


def test_a_test_split_without_labels_is_left_out_with_a_word(run, out):
    said = []
    run(OFFICIAL_2010, announce=said.append)
    assert split_names(out) == ["train", "val"]
    assert any("ILSVRC2010_test_ground_truth.txt is not beside it" in line for line in said)


def test_class_folders_may_have_all_three_splits(run, out):
    run({"train": TRAIN, "val": VAL, "test": train_tree(1)})
    assert_labels_match_pixels(out, "test", 3)


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_a_compressed_archive_is_read_in_place(compression, run, out):
    name = f"photos.tar.{compression}"
    run({name: tar({"photos": {"train": TRAIN, "val": VAL}}, compression)}, name)
    assert_labels_match_pixels(out, "train", 6)
    assert_labels_match_pixels(out, "val", 6)


def test_member_names_never_become_paths(run, out, tmp_path):
    run({"a.tar": tar({"/train": TRAIN, "../val": VAL})})
    assert_labels_match_pixels(out, "val", 6)
    assert {path.name for path in tmp_path.rglob("*") if out not in path.parents} == {"source", "a.tar", "prepared"}


def test_numeric_classes_sort_as_numbers_and_images_need_no_extension(run, out):
    run({key: {"a": photo(label), "b.dat": photo(label, 1)} for label, key in enumerate(["2", "10", "train"])})
    assert open_split(out, "val").classes == ["2", "10", "train"]
    assert_labels_match_pixels(out, "val", 3)


@posix_only
def test_links_are_followed_but_not_in_circles(run, out, tmp_path):
    source = write_tree(tmp_path / "source", {"train": TRAIN})
    (source / "val").symlink_to(write_tree(tmp_path / "elsewhere", VAL))
    (source / "train" / WNIDS[0] / "again").symlink_to(source / "train")
    assert run({}).images == {"train": 6, "val": 6}


@pytest.mark.parametrize(("fraction", "held"), [(None, [2, 1, 0]), (0.25, [5, 1, 0]), (0.99, [19, 3, 0])])
def test_bare_class_folders_get_a_stratified_split(fraction, held, run, out):
    run({WNIDS[label]: class_photos(label, n) for label, n in enumerate([20, 4, 1])}, val_fraction=fraction)
    train, val = open_split(out, "train"), open_split(out, "val")
    assert [val.labels.tolist().count(label) for label in range(3)] == held
    assert len({*train.names, *val.names}) == len(train) + len(val) == 25
    assert_labels_match_pixels(out, "val", sum(held))


def test_the_held_out_images_never_change(run, out):
    run(train_tree(10))
    assert open_split(out, "val").names == ["n01440764_4.JPEG", "n01751748_1.JPEG", "n02119789_4.JPEG"]


def test_a_fraction_replaces_an_unlabelled_validation_folder(run):
    assert run({"train": TRAIN, "test": FLAT}, val_fraction=0.5).images == {"train": 3, "val": 3}


@pytest.mark.parametrize(("shard", "ending"), [(parquet_shard, "parquet"), (webdataset_shard, "tar")])
@pytest.mark.parametrize(("name", "split"), [("dev-0", "val"), ("pets-eval-0", "test"), ("holdout/0", "test")])
def test_shards_with_another_word_for_held_out_are_not_trained_on(shard, ending, name, split, run, out):
    training = "train/0" if "/" in name else "eval-set-train-0"
    run({f"{training}.{ending}": shard(TRAIN_ROWS), f"{name}.{ending}": shard(VAL_ROWS)})
    held_out = {name[:-5] for name, *_ in VAL_ROWS}
    assert {name.partition(".")[0] for name in open_split(out, split).names} == held_out
    assert not held_out & {name.partition(".")[0] for name in open_split(out, "train").names}


def test_a_shard_is_closed_once_it_is_read(run):
    run({"data/train-00000.parquet": parquet_shard(TRAIN_ROWS)})
    gc.collect()
    assert not [file for file in psutil.Process().open_files() if file.path.endswith(".parquet")]


def test_shards_without_wnids_keep_their_numbers_and_can_be_split(run, out):
    rows = [(None, data, label) for _, data, label in TRAIN_ROWS]
    run({"plain_text/train/0000.parquet": parquet_shard(rows, ["red", "green", "blue"])})
    val = open_split(out, "val")
    assert (val.classes, val.class_names) == (["0", "1", "2"], ["red", "green", "blue"])
    assert_labels_match_pixels(out, "train", 3)
    assert_labels_match_pixels(out, "val", 3)


def test_compressed_webdataset_shards_take_wnids_from_a_class_list(run, out):
    shard = webdataset_shard(VAL_ROWS, "gz")
    run({"train/000.tar.gz": shard, "test/000.tar.gz": shard, "synset_words.txt": MAPPING})
    assert open_split(out, "val").class_names == WORDS
    for split, count in (("train", 3), ("val", 3), ("test", 6)):
        assert_labels_match_pixels(out, split, count)


def zip_without_the_utf8_flag(name, encoding):
    """As `zip -r` writes it."""
    placeholder = "x" * len(encoded := name.encode(encoding))
    return zipped({placeholder: class_photos(0), "z": class_photos(1)}).replace(
        f"{placeholder}/".encode(), encoded + b"/"
    )


def test_a_zips_names_are_utf8_with_or_without_its_flag(run, out):
    run({"a.zip": zip_without_the_utf8_flag("квадрат", "utf-8")})
    assert open_split(out, "val").classes == ["z", "квадрат"]


def zip_with(offset, value):
    """Sets a byte of each entry in the zip's directory."""
    data = bytearray(zipped(TINY))
    for entry in re.finditer(b"PK\1\2", bytes(data)):
        data[entry.start() + offset] = value
    return bytes(data)


def cut(name, keep, pad=0):
    return OFFICIAL | {name: OFFICIAL[name][:keep] + bytes(pad)}


FIRST_MEMBER = 512 + -(-len(list(FLAT.values())[-1]) // 512) * 512
REFUSED = {
    "nothing": ({"README.md": "x"}, "holds no images"),
    "no classes": (FLAT, "6 images but no class folders"),
    "flat train": ({"train": FLAT, "val": VAL}, "train holds 6 images but no class folders"),
    "no train": ({"val": VAL}, "no train folder"),
    "empty val": ({"train": TRAIN, "val/notes.txt": "x"}, "val holds no images"),
    "one each": (train_tree(1), "at least two"),
    "two data sets": ({"a/train": TRAIN, "b/train": TRAIN}, "a holds train, which looks like a split"),
    "flat val": ({"train": TRAIN, "val": FLAT}, "6 image.* have no labels.*--labels"),
    "stranger": ({"train": TRAIN, "val": VAL | {"owl": class_photos(0)}}, "training lacks.*'owl'"),
    "no devkit": (without(OFFICIAL, "ILSVRC2012_devkit_t12.tar.gz"), "have no labels.*devkit"),
    "other year's devkit": ({"train": TRAIN, "val": FLAT, "devkit": devkit("ILSVRC2010")}, "have no labels"),
    "no train archive": (without(OFFICIAL, "ILSVRC2012_img_train.tar"), "no training archive"),
    "no val archive": (without(OFFICIAL, "ILSVRC2012_img_val.tar"), "no validation archive"),
    "cut in a member": (cut("ILSVRC2012_img_train.tar", 15000), "img_train.tar is truncated"),
    "cut between members": (cut("ILSVRC2012_img_val.tar", FIRST_MEMBER), "img_val.tar is truncated"),
    "cut in a header": (cut("ILSVRC2012_img_val.tar", FIRST_MEMBER + 99), "img_val.tar is truncated"),
    "zero-filled": (cut("ILSVRC2012_img_val.tar", FIRST_MEMBER, 2 << 20), "img_val.tar is truncated"),
    "empty archive": (cut("ILSVRC2012_img_val.tar", 0), "img_val.tar is truncated"),
    "cut devkit": (cut("ILSVRC2012_devkit_t12.tar.gz", -20), "t12.tar.gz is truncated"),
    "cut zip": ({"a.zip": zipped(KAGGLE)[:-99]}, "a.zip is truncated"),
    "a zip in a code page": ({"a.zip": zip_without_the_utf8_flag("квадрат", "cp866")}, "not UTF-8. Unpack it"),
    "a zip with a password": ({"a.zip": zip_with(8, 1)}, r"a.zip needs a password. Unpack it"),
    "a zip in Deflate64": ({"a.zip": zip_with(10, 9)}, r"a.zip is packed in a way .*method.*Unpack it"),
    "a zip of a later version": ({"a.zip": zip_with(6, 99)}, r"a.zip is packed in a way .*version.*Unpack it"),
    "a zip in parts": ({"a.zip": zipped(TINY)[999:], "a.z01": zipped(TINY)[:999]}, "several parts. Unpack it"),
    "zips in a zip": ({"a.zip": zipped({"train.zip": zipped(TRAIN)})}, "train.zip cannot be read in place. Unpack"),
    "names in a code page": (
        {"train": TRAIN, "val": VAL, "words.txt": f"{WNIDS[0]} café".encode("cp1252")},
        "words.txt is not text in UTF-8",
    ),
    "cut meta.mat": ({"train": TRAIN, "val": VAL, "devkit/data/meta.mat": b"MATLAB"}, "meta.mat is damaged"),
    "cut parquet": ({"train-0.parquet": parquet_shard(TRAIN_ROWS)[:-99]}, "train-0.parquet is truncated"),
    "no train shards": ({"validation-0.parquet": parquet_shard(VAL_ROWS)}, "no training images"),
    "unlabelled row": ({"train-0.parquet": parquet_shard([("a.jpg", photo(0), -1)])}, "a.jpg has no label"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_source_in_doubt_is_refused_before_any_work(case, run, out):
    tree, message = REFUSED[case]
    with pytest.raises(AlexNetError, match=message) as refusal:
        run(tree)
    assert "\n" not in str(refusal.value)
    assert not out.exists()


def test_parquet_without_pyarrow_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(AlexNetError, match=r"\.\[parquet\]"):
        run(SAME_PHOTOS["parquet"][0])
