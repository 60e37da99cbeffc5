"""The published label files, on all 50,000 validation names."""

import pytest

from alexnet_cupy.pipelines.sources.files import File, Store
from alexnet_cupy.pipelines.sources.label_list import find_val_labels
from alexnet_cupy.pipelines.sources.nearby import Nearby
from alexnet_cupy.pipelines.sources.tables.labeller import label_images
from alexnet_cupy.pipelines.sources.tree import open_folder
from tests.outside_data import unpack_outside


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return unpack_outside("ilsvrc-labels.tar.xz", tmp_path_factory.mktemp("labels")) / "ilsvrc-labels"


def read(folder, edition):
    images = [File(Store("val"), "val", f"{edition}_val_{n:08}.JPEG", 0, 0) for n in range(1, 50_001)]
    nearby = Nearby([open_folder(folder)])
    classes = nearby.class_list()
    samples = label_images(images, find_val_labels(nearby, images), classes, nearby)
    return classes, [sample.key for sample in samples], nearby.readable_names()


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
