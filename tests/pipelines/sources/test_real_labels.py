"""The published label files, on all 50,000 validation names."""

import pytest

from alexnet_cupy.pipelines.sources.imagenet import Nearby
from alexnet_cupy.pipelines.sources.tree import open_folder
from tests.outside_data import unpack_outside
from tests.pipelines.photos import write_tree, zipped
from tests.pipelines.sources.reading import source_at


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return unpack_outside("ilsvrc-labels.tar.xz", tmp_path_factory.mktemp("labels")) / "ilsvrc-labels"


def read(folder, edition):
    classes = Nearby([open_folder(folder)]).class_list()
    train, val = {f"{wnid}/a.JPEG": b"" for wnid in classes}, (f"{edition}_val_{n:08}.JPEG" for n in range(1, 50_001))
    source = source_at(write_tree(folder, {"train.zip": zipped(train), "val.zip": zipped(dict.fromkeys(val, b""))}))
    return classes, [sample.key for sample in source.splits["val"]], source.table.readable_names


def test_the_four_sources_of_2012_agree(published):
    classes, keys, names = read(published / "ILSVRC2012_devkit_t12", "ILSVRC2012")
    assert (keys[0], classes.index(keys[0]), names[keys[0]]) == ("n01751748", 65, "sea snake")
    assert read(published / "kaggle", "ILSVRC2012") == (classes, keys, names)
    assert read(published / "caffe", "ILSVRC2012") == (classes, keys, names)
    assert read(published / "tensorflow", "ILSVRC2012") == (classes, keys, {})


def test_2010_has_fifty_images_of_each_of_its_own_classes(published):
    classes, keys, names = read(published / "ILSVRC2010_devkit-1.0", "ILSVRC2010")
    assert len(classes) == 1000
    assert sorted(keys) == sorted(classes * 50)
    assert names["n07711080"].startswith("french fries")
