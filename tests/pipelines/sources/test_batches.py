import gzip
import io
import pickle
import struct

import numpy as np
import pytest
from scipy.io import savemat

from alexnet_cupy import AlexNetError
from alexnet_cupy.pipelines import open_split
from tests.pipelines.photos import decode, tar, write_tree
from tests.pipelines.preparing import prepare
from tests.pipelines.sources.reading import source_at

NAMES, LABELS = ["airplane", "bird", "cat"], [2, 0, 1]
IMAGES = np.random.default_rng(0).integers(0, 100, (3, 32, 32, 3), np.uint8)
IMAGES[range(3), ..., LABELS] += 150
ROWS = IMAGES.transpose(0, 3, 1, 2).reshape(3, -1)


def python_2(values):
    """Byte for byte as the published pickles hold strings and arrays."""

    def string(data):
        return b"T" + struct.pack("<i", len(data)) + data

    def dump(value):
        if isinstance(value, np.ndarray):
            empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
            dtype = b"cnumpy\ndtype\nU\2u1K\0K\1\x87R(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
            shape = b"M%bM%b\x86" % tuple(struct.pack("<H", n) for n in value.shape)
            return empty + b"(K\1" + shape + dtype + b"\x88" + string(value.tobytes("F")) + b"tb"
        if isinstance(value, list):
            return b"](" + b"".join(map(dump, value)) + b"e"
        return string(value.encode()) if isinstance(value, str) else b"K" + bytes([value])

    return b"\x80\2}(" + b"".join(dump(key) + dump(value) for key, value in values.items()) + b"u."


def matlab(values):
    savemat(stream := io.BytesIO(), {k: np.array(v, object) if "names" in k else v for k, v in values.items()})
    return stream.getvalue()


WRITERS = {"python 2": python_2, "mat": matlab} | {n: lambda v, n=n: pickle.dumps(v, n) for n in (2, 4, 5)}


def cifar_10(form):
    batches = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    if form == "bin":
        batch = np.column_stack([np.uint8(LABELS), ROWS]).tobytes()
        return {f"{name}.bin": batch for name in batches} | {"batches.meta.txt": "\n".join(NAMES) + "\n\n"}
    write, ending = WRITERS[form], ".mat" * (form == "mat")
    batch = write({"data": ROWS, "labels": LABELS})
    return {name + ending: batch for name in batches} | {f"batches.meta{ending}": write({"label_names": NAMES})}


def cifar_100(form):
    if form == "bin":
        batch = np.column_stack([np.uint8([0, 0, 0]), np.uint8(LABELS), ROWS]).tobytes()
        names = {"fine_label_names.txt": "\n".join(NAMES), "coarse_label_names.txt": "things"}
        return {"train.bin": batch, "test.bin": batch} | names
    write, ending = WRITERS[form], ".mat" * (form == "mat")
    batch = write({"data": ROWS, "coarse_labels": [0, 0, 0], "fine_labels": LABELS})
    meta = write({"fine_label_names": NAMES, "coarse_label_names": ["things"]})
    return {f"train{ending}": batch, f"test{ending}": batch, f"meta{ending}": meta}


@pytest.mark.parametrize("form", ["bin", *WRITERS])
@pytest.mark.parametrize(("edition", "batches"), [(cifar_10, 5), (cifar_100, 1)])
def test_every_published_form_gives_its_pixels_and_labels(edition, batches, form, tmp_path):
    write_tree(tmp_path, {"cifar.tar.gz": tar({"batches": edition(form)}, "gz")})
    source = source_at(tmp_path / "cifar.tar.gz")
    assert (source.classes, source.table.warnings) == (NAMES, [])
    for split, repeats in (("train", batches), ("val", 1)):
        assert [NAMES.index(key) for _, key in source.splits[split]] == LABELS * repeats
        assert np.array_equal([decode(file.read()) for file, _ in source.splits[split]], [*IMAGES] * repeats)


def test_torchvisions_folder_has_the_archive_beside_its_contents(tmp_path):
    write_tree(tmp_path, {"cifar-10-python.tar.gz": b"unread", "cifar-10-batches-py": cifar_10(2)})
    assert len(source_at(tmp_path).splits["train"]) == 15
    write_tree(tmp_path, {"cifar-100-python": cifar_100(2)})
    with pytest.raises(AlexNetError, match="both CIFAR-10 and CIFAR-100"):
        source_at(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("test_batch", b"cos\nmkdir\n(Vsprung\ntR.", "names os.mkdir"),
        ("batches.meta", b"cbuiltins\nopen\n(Vsprung\nVw\ntR.", "names builtins.open"),
        ("test_batch", b"cnumpy\nsave\n(Vsprung\nI1\ntR.", "names numpy.save"),
        ("test_batch", pickle.dumps({"data": ROWS.astype(object), "labels": LABELS}), "not of integers"),
        ("test_batch", b"Nr\xff\xff\xff\x7f.", "too many objects"),
        ("test_batch", pickle.dumps({"data": ROWS, "labels": [0, 1, 3]}), "out of range"),
        ("data_batch_2", cifar_10(2)["data_batch_2"][:-99], "data_batch_2 is damaged"),
    ],
    ids=["os", "open", "numpy", "objects", "memo", "label", "cut"],
)
def test_a_strangers_pickle_runs_nothing(name, content, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AlexNetError, match=message):
        source_at(write_tree(tmp_path / "cifar", cifar_10(2) | {name: content}))
    assert not list(tmp_path.glob("sprung*"))


def test_cifar_is_stored_without_loss_and_as_published(tmp_path):
    """Here every test image is a training image too."""
    prepare(write_tree(tmp_path / "cifar", cifar_10("bin")), tmp_path / "set")
    for split, repeats in (("train", 5), ("val", 1)):
        images = open_split(tmp_path / "set", split)
        assert np.array_equal([images.image(i) for i in range(len(images))], [*IMAGES] * repeats)


GREY = IMAGES[:, :28, :28, 0]


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def idx_files(name="{}-{}-idx{}-ubyte", pack=bytes, test="t10k", pixels=GREY):
    arrays = {"images": pixels, "labels": np.uint8(LABELS)}
    return {name.format(s, kind, a.ndim): pack(idx(a)) for s in ("train", test) for kind, a in arrays.items()}


@pytest.mark.parametrize(
    "tree",
    [
        idx_files("{}-{}-idx{}-ubyte.gz", gzip.compress),
        idx_files("{}-{}.idx{}-ubyte"),
        {"FashionMNIST/raw": idx_files() | idx_files("{}-{}-idx{}-ubyte.gz", gzip.compress)},
        {"raw": idx_files(), "processed/test.pt": b""},
        idx_files("emnist-digits-{}-{}-idx{}-ubyte", test="test", pixels=GREY.swapaxes(1, 2)),
    ],
    ids=["as published", "kaggle", "torchvision", "older torchvision", "emnist"],
)
def test_idx_files_give_their_pixels_and_labels(tree, tmp_path):
    assert prepare(write_tree(tmp_path / "mnist", tree), tmp_path / "set").images == {"train": 3, "val": 3}
    val = open_split(tmp_path / "set", "val")
    assert (val.classes, val.labels.tolist()) == (["0", "1", "2"], LABELS)
    assert np.array_equal([val.image(i) for i in range(3)], np.stack([GREY] * 3, axis=-1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train-images-idx3-ubyte": idx(GREY)[:-9]}, "train-images-idx3-ubyte is damaged"),
        ({"train-images-idx3-ubyte": b"<html>"}, "not an idx file"),
        ({"t10k-labels-idx1-ubyte": idx(np.uint8([0]))}, "has 3 images, but .* has 1 labels"),
        ({"other-train-images-idx3-ubyte": b""}, "2 data sets"),
    ],
)
def test_idx_files_that_do_not_fit_are_refused(changes, message, tmp_path):
    with pytest.raises(AlexNetError, match=message):
        source_at(write_tree(tmp_path, idx_files() | changes))
